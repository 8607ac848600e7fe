//! Saying which calls are stuck, and on what.

use std::cmp::Reverse;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use super::job::{Job, Status};
use super::keys::CallKey;
use super::shared::Shared;
use crate::error::Error;
use crate::interrupt::cut;
use crate::sys::threads::ThreadId;

/// A call whose scope has stopped, and whose work still holds a helper. From
/// [`Pool::stuck`](crate::Pool::stuck).
///
/// It prints as one line: `the call at src/jobs.rs:41:10 for key "cache", 3s overdue, waiting on
/// 127.0.0.1:6379`.
#[derive(Clone, Debug)]
pub struct StuckCall {
    location: &'static Location<'static>,
    key: CallKey,
    overdue: Duration,
    waiting_on: Option<String>,
}

impl StuckCall {
    /// The line that made the call or spawned the task.
    pub fn location(&self) -> &'static Location<'static> {
        self.location
    }

    /// Its key, if it was given one.
    pub fn key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    /// The time since its deadline passed or it was cancelled.
    pub fn overdue(&self) -> Duration {
        self.overdue
    }

    /// What its thread was blocked on, in words for people: a peer's address, for example. `None`
    /// if the thread was running, or if the system does not show it, as only Linux does.
    pub fn waiting_on(&self) -> Option<&str> {
        self.waiting_on.as_deref()
    }
}

impl fmt::Display for StuckCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the call at {}", self.location)?;
        if let Some(key) = &self.key {
            // Quoted and escaped, so that a key cannot forge a line of a log.
            write!(f, " for key {key:?}")?;
        }
        write!(f, ", {:.0?} overdue", self.overdue)?;
        if let Some(waiting_on) = &self.waiting_on {
            write!(f, ", waiting on {waiting_on}")?;
        }
        Ok(())
    }
}

/// A stuck job, before its thread has been looked at.
struct StuckJob {
    job: Arc<dyn Job>,
    thread: Option<ThreadId>,
    overdue: Duration,
}

impl StuckJob {
    /// `None` if the job has finished, since what was seen may then belong to the helper's next.
    fn describe(self) -> Option<StuckCall> {
        let header = self.job.header();
        let waiting_on = self.thread.and_then(cut::waiting_on);
        (header.status() != Status::Finished).then(|| StuckCall {
            location: header.location,
            key: header.key.clone(),
            overdue: self.overdue,
            waiting_on,
        })
    }
}

/// The most overdue is first.
fn stuck_jobs(pool: &Arc<Shared>) -> Vec<StuckJob> {
    let mut state = pool.state.lock();
    pool.abandon_stopped(&mut state);
    let running = state.running_jobs();
    let abandoned = running.filter(|(job, _)| job.header().status() == Status::Abandoned);
    let abandoned: Vec<_> = abandoned.map(|(job, id)| (job.clone(), id)).collect();
    drop(state);
    let with_overdue = |(job, thread): (Arc<dyn Job>, _)| StuckJob {
        overdue: job.header().token.stopped_for().unwrap_or_default(),
        job,
        thread,
    };
    let mut jobs: Vec<StuckJob> = abandoned.into_iter().map(with_overdue).collect();
    jobs.sort_by_key(|job| Reverse(job.overdue));
    jobs
}

pub(super) fn list(pool: &Arc<Shared>) -> Vec<StuckCall> {
    let jobs = stuck_jobs(pool).into_iter();
    jobs.filter_map(StuckJob::describe).collect()
}

/// Logs a refusal that stuck helpers caused. `key` is the one whose limit was reached, if any.
pub(super) fn warn(pool: &Arc<Shared>, refusal: &Error, key: &CallKey) {
    let mut jobs = stuck_jobs(pool);
    jobs.retain(|stuck| key.is_none() || stuck.job.header().key == *key);
    let (name, count) = (&pool.options.name, jobs.len());
    let advice = if pool.options.interrupt {
        ""
    } else {
        ", and `PoolBuilder::interrupt` may free them"
    };
    if let Some(oldest) = jobs.into_iter().find_map(StuckJob::describe) {
        pool.stuck_warning.log(format_args!(
            "pool {name:?} refused a call ({refusal}). Stuck helpers: {count}; the oldest is in \
             {oldest}. `Pool::stuck` lists them{advice}"
        ));
    }
}
