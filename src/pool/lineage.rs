//! Which running jobs a caller works for.
//!
//! A job may be waiting for anything that it has set going: a sub-task, a thread that carries one
//! of its tokens, or a job on another pool. If that queued on the job's own pool, each would wait
//! for the other. So a pool with a queue runs each job under a scope tag that lists the job and its
//! running ancestors. Tokens and jobs inherit the tag, even through `shield`, and a full pool
//! refuses a caller whose tag lists one of its own unfinished jobs.

use std::ptr;
use std::sync::{Arc, Weak};

use super::job::{Job, Status};
use super::shared::Shared;
use crate::scope::Tag;

#[derive(Clone, Default)]
pub(super) struct Lineage(Vec<Ancestor>);

#[derive(Clone)]
struct Ancestor {
    /// The address of its pool. No other pool can have it while the job is unfinished.
    pool: usize,
    job: Weak<dyn Job>,
}

impl Ancestor {
    fn is_running(&self) -> bool {
        let job = self.job.upgrade();
        job.is_some_and(|job| job.header().status() != Status::Finished)
    }
}

impl Lineage {
    /// The tag for `job` to run under. It reuses the memory of the helper's last one, unless some
    /// token still has that. Finished ancestors are left out, so respawning does not lengthen it.
    pub(super) fn tag_for(self: &mut Arc<Self>, pool: &Shared, job: &Arc<dyn Job>) -> Tag {
        let ancestors = &mut Arc::make_mut(self).0;
        ancestors.clear();
        ancestors.extend(running_ancestors(&**job).cloned());
        ancestors.push(Ancestor {
            pool: address(pool),
            job: Arc::downgrade(job),
        });
        self.clone()
    }
}

/// Whether a job that holds one of `pool`'s helpers could be waiting for `job`.
pub(super) fn has_ancestor_in(pool: &Shared, job: &dyn Job) -> bool {
    running_ancestors(job).any(|ancestor| ancestor.pool == address(pool))
}

fn running_ancestors(job: &dyn Job) -> impl Iterator<Item = &Ancestor> {
    let tag = job.header().caller_tag.as_deref();
    let lineage = tag.and_then(|tag| tag.downcast_ref::<Lineage>());
    let ancestors = lineage.into_iter().flat_map(|lineage| &lineage.0);
    ancestors.filter(|ancestor| ancestor.is_running())
}

fn address(pool: &Shared) -> usize {
    ptr::from_ref(pool).addr()
}
