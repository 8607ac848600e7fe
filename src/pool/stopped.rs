//! Jobs that stopped with perhaps nobody waiting for them.
//!
//! A caller who waits gives its job up when the scope stops. A spawned job may have no such caller,
//! and yet it must free its place in the queue, or count against its key. So its stop lists it
//! here, and the next call to the pool gives it up. The stop cannot do that itself, because it may
//! run on the watchdog, and giving up a queued job drops user code.

use std::mem;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use super::job::Job;
use crate::error::Error;
use crate::primitives::Mutex;
use crate::scope::Action;

#[derive(Default)]
pub(super) struct StoppedJobs {
    jobs: Mutex<Vec<Weak<dyn Job>>>,
    /// Spares each call the lock. It is written under the lock, so it cannot stay wrong.
    has_any: AtomicBool,
}

impl StoppedJobs {
    /// Lists `job` when its scope stops.
    pub(super) fn watch(self: &Arc<Self>, job: &Arc<dyn Job>) {
        job.header().token.on_stop(Arc::new(ListOnStop {
            list: self.clone(),
            job: Arc::downgrade(job),
        }));
    }

    /// Empties the list.
    #[inline]
    pub(super) fn take(&self) -> Vec<Weak<dyn Job>> {
        if !self.has_any.load(Relaxed) {
            return Vec::new();
        }
        let mut jobs = self.jobs.lock();
        self.has_any.store(false, Relaxed);
        mem::take(&mut *jobs)
    }
}

struct ListOnStop {
    list: Arc<StoppedJobs>,
    /// Weak, because the job owns the token that owns this action.
    job: Weak<dyn Job>,
}

impl Action for ListOnStop {
    fn stopped(&self, _: &Error) {
        if self.job.strong_count() > 0 {
            let mut jobs = self.list.jobs.lock();
            jobs.push(self.job.clone());
            self.list.has_any.store(true, Relaxed);
        }
    }
}
