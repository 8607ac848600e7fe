//! Giving up a job whose scope has stopped.
//!
//! A job that has a helper becomes stuck, and that helper drops its outcome. One that has not
//! started frees its place at once, and then its work has to be dropped. Its own caller does that,
//! if it is the one who noticed. Anybody else leaves it to a hook thread: the `Drop` is user code,
//! which must not delay an unrelated caller, or run under that caller's locks, scope and `interrupt`.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use super::job::{Job, Status};
use super::shared::Shared;
use super::state::State;
use crate::primitives::{MutexGuard, now, tuning};
use crate::scope;
use crate::watchdog::dispatch;

/// How long a helper whose work has just been stopped gets to return before a call is refused.
const RETURN_GRACE: Duration = tuning(Duration::from_millis(1));
/// The same, where another thread must first wake up and cut what the work waits on.
const INTERRUPT_GRACE: Duration = tuning(Duration::from_millis(20));
/// How long a caller waits for the hook thread to finish dropping its work. It has a limit because
/// that `Drop` may be what is calling, if the work owned its own task.
const DROP_GRACE: Duration = tuning(Duration::from_millis(100));
/// How many more jobs than the queue holds may wait for the hook thread. Past that, callers drop
/// the work after all, so that a `Drop` that never returns cannot make memory grow without limit.
const EXTRA_BACKLOG: usize = 1024;

/// Jobs that were given up before they started, and whose work has yet to be dropped.
#[derive(Default)]
pub(super) struct Unstarted {
    pub(super) undropped: usize,
    /// Those of them that are left to the hook thread, by job number.
    backlog: BTreeMap<u64, Arc<dyn Job>>,
    /// The one that the hook thread is dropping.
    being_dropped: Option<u64>,
    has_hook_thread: bool,
}

/// How far a job had got when it was given up.
#[derive(PartialEq)]
enum Progress {
    /// The caller must see to it that `drop_work` is called.
    Unstarted,
    Started,
    AlreadyGivenUp,
    Finished,
}

impl Shared {
    /// Gives up a job whose token has stopped, unless it has finished. Says whether it had. If it
    /// has not started, its work is dropped on this thread.
    pub(super) fn abandon(&self, job: &dyn Job) -> bool {
        match self.give_up(job) {
            Progress::Unstarted => self.drop_work(job),
            Progress::AlreadyGivenUp => self.reclaim(job),
            Progress::Started => {}
            Progress::Finished => return true,
        }
        false
    }

    /// Sees to it that work which was left to the hook thread is gone when its own caller returns.
    fn reclaim(&self, job: &dyn Job) {
        let (header, mut state) = (job.header(), self.state.lock());
        if let Some(job) = state.unstarted.backlog.remove(&header.number()) {
            drop(state);
            self.drop_work(&*job);
        } else if state.unstarted.being_dropped == Some(header.number()) {
            state.departures.waiting_for_one += 1;
            drop(state);
            let is_dropped = || header.status() == Status::Finished;
            let _ = scope::block_on(&self.departed, now().plus(DROP_GRACE), is_dropped);
            self.state.lock().departures.waiting_for_one -= 1;
        }
    }

    /// Gives up the queued and keyed jobs that have stopped.
    #[inline]
    pub(super) fn abandon_listed(self: &Arc<Self>) {
        for job in self.stopped.take() {
            if let Some(job) = job.upgrade() {
                self.abandon_for_another(job);
            }
        }
    }

    /// Gives up every running job that has stopped, so that it counts as stuck. Searching for them
    /// here, when somebody asks, spares each spawned job a watch on its scope.
    pub(super) fn abandon_stopped(self: &Arc<Self>, state: &mut MutexGuard<'_, State>) {
        let stopped = stopped_among(state.running_jobs().map(|(job, _)| job));
        self.abandon_all(state, stopped);
    }

    pub(super) fn abandon_all(
        self: &Arc<Self>,
        state: &mut MutexGuard<'_, State>,
        stopped: Vec<Arc<dyn Job>>,
    ) {
        if !stopped.is_empty() {
            MutexGuard::unlocked(state, || {
                for job in stopped {
                    self.abandon_for_another(job);
                }
            });
        }
    }

    fn abandon_for_another(self: &Arc<Self>, job: Arc<dyn Job>) {
        if self.give_up(&*job) != Progress::Unstarted {
            return;
        }
        let mut state = self.state.lock();
        if state.unstarted.backlog.len() >= self.options.queue.saturating_add(EXTRA_BACKLOG) {
            drop(state);
            let stopped_scope = &job.header().token;
            return stopped_scope.run_isolated(|| self.drop_work(&*job));
        }
        state.unstarted.backlog.insert(job.header().number(), job);
        if !mem::replace(&mut state.unstarted.has_hook_thread, true) {
            drop(state);
            let pool = self.clone();
            dispatch::run(move || pool.drop_backlog());
        }
    }

    fn drop_backlog(&self) {
        let mut state = self.state.lock();
        while let Some((number, job)) = state.unstarted.backlog.pop_first() {
            state.unstarted.being_dropped = Some(number);
            MutexGuard::unlocked(&mut state, move || self.drop_work(&*job));
        }
        state.unstarted.being_dropped = None;
        state.unstarted.has_hook_thread = false;
    }

    fn give_up(&self, job: &dyn Job) -> Progress {
        let header = job.header();
        let cause = header.token.check();
        let mut state = self.state.lock();
        match header.status() {
            Status::Finished => return Progress::Finished,
            Status::Abandoned => return Progress::AlreadyGivenUp,
            Status::Awaited | Status::Detached => state.count(cause.as_ref().copied()),
        }
        header.set_status(Status::Abandoned);
        if !state.remove_pending(job) {
            state.counts.stuck += 1;
            state.keys.mark_stuck(&header.key);
            state.grace_ends = Some(now().plus(self.grace()));
            state.has_warned = false;
            return Progress::Started;
        }
        state.keys.remove(&header.key, false);
        state.unstarted.undropped += 1;
        self.announce_departure(state);
        Progress::Unstarted
    }

    fn drop_work(&self, job: &dyn Job) {
        self.discard(job);
        let mut state = self.state.lock();
        job.header().set_status(Status::Finished);
        state.unstarted.undropped -= 1;
        self.announce_departure(state);
    }

    fn announce_departure(&self, mut state: MutexGuard<'_, State>) {
        let is_awaited = state.record_departure();
        self.unlock_and_wake(state);
        if is_awaited {
            self.departed.notify();
        }
    }

    fn grace(&self) -> Duration {
        if self.options.interrupt {
            INTERRUPT_GRACE
        } else {
            RETURN_GRACE
        }
    }
}

/// The jobs that have stopped, and that nobody has abandoned yet.
pub(super) fn stopped_among<'a>(jobs: impl Iterator<Item = &'a Arc<dyn Job>>) -> Vec<Arc<dyn Job>> {
    let is_unnoticed = |job: &&Arc<dyn Job>| {
        job.header().status() != Status::Abandoned && !job.header().token.is_live()
    };
    jobs.filter(is_unnoticed).cloned().collect()
}
