//! What callers do to a pool: submit a job, and wait for the pool to empty.
//!
//! `state.rs` has the invariants of the hand-off, `helper.rs` has the helpers' side of it, and
//! `abandon.rs` has what becomes of a job that stops.
//!
//! Locks: `departed`'s lock, then `state`. Nothing under `state` stops a token, since that may call
//! a waker, and nothing under it drops a job's work or value.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crossbeam_utils::CachePadded;

use super::abandon::stopped_among;
use super::job::{Job, Status};
use super::keys::CallKey;
use super::spin::{Contention, Spinner};
use super::state::{Phase, State};
use super::stopped::StoppedJobs;
use super::{PoolBuilder, PoolStats, helper, lineage, stuck};
use crate::diagnostics::Warning;
use crate::error::{Error, Resource};
use crate::primitives::{Generation, Mutex, MutexGuard, Signal, Time, now};
use crate::scope;

/// A pool, as one process has it.
pub(super) struct Shared {
    pub(super) options: PoolBuilder,
    generation: Generation,
    pub(super) caller_spinner: Spinner,
    pub(super) contention: Contention,
    /// Padded, so that reading the other fields does not fetch a line that every call writes.
    pub(super) state: CachePadded<Mutex<State>>,
    /// Tells searching helpers when to take the lock. It is only a hint: they look before they sleep.
    pub(super) has_work_hint: CachePadded<AtomicBool>,
    /// Notified when a job leaves the pool, if anybody waits for that.
    pub(super) departed: Arc<Signal>,
    pub(super) stopped: Arc<StoppedJobs>,
    pub(super) stuck_warning: Warning,
}

/// Where an admitted job waits.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Admission {
    Reserved,
    Queued,
}

struct Refusal {
    error: Error,
    /// Stuck helpers count towards the limit that was reached.
    blames_stuck: bool,
    /// The key whose limit it was, unless it was the whole pool's.
    key: CallKey,
}

impl Shared {
    pub(super) fn new(options: PoolBuilder) -> Shared {
        Shared {
            options,
            generation: Generation::current(),
            caller_spinner: Spinner::default(),
            contention: Contention::default(),
            state: CachePadded::default(),
            has_work_hint: CachePadded::default(),
            departed: Arc::default(),
            stopped: Arc::default(),
            stuck_warning: Warning::new(),
        }
    }

    /// Whether this is a forked child's copy. Its helpers do not exist, and one of them may have
    /// held the lock, so nothing else of it may be used.
    #[inline]
    pub(super) fn is_inherited(&self) -> bool {
        self.generation != Generation::current()
    }

    /// Admits `job`. `Ok(true)` if a helper is awake to take it.
    ///
    /// `caller_waits` says that the caller waits for the job, and so abandons it if it stops.
    pub(super) fn submit(
        self: &Arc<Self>,
        job: Arc<dyn Job>,
        caller_waits: bool,
    ) -> Result<bool, Error> {
        self.abandon_listed();
        let live = job.header().token.check();
        let mut state = self.state.lock();
        let admission = match live {
            Ok(()) => self.admit(&mut state, &*job),
            Err(cause) => Err(Refusal::plain(cause)),
        };
        let is_queued = match admission {
            Ok(admission) => admission == Admission::Queued,
            Err(refusal) => return Err(self.refuse(state, refusal)),
        };
        let needs_watch = is_queued || (job.header().key.is_some() && !caller_waits);
        let watched = needs_watch.then(|| job.clone());
        state.push_job(job, is_queued);
        let is_helper_awake = state.searching() > 0;
        self.unlock_and_wake(state);
        if let Some(job) = watched {
            self.stopped.watch(&job);
        }
        Ok(is_helper_awake && !is_queued)
    }

    /// Releases the lock after a change to the pending jobs or to what helpers are doing.
    pub(super) fn unlock_and_wake(&self, mut state: MutexGuard<'_, State>) {
        let wakeups = state.helpers_to_wake();
        let has_work_hint = state.has_pending() || state.phase != Phase::Open;
        // An unchanged value is not stored, since that would take the line from every searcher.
        if self.has_work_hint.load(Relaxed) != has_work_hint {
            self.has_work_hint.store(has_work_hint, Relaxed);
        }
        drop(state);
        for wakeup in wakeups {
            wakeup.notify_one();
        }
    }

    /// Finds room for `job`. It refuses only once stopped work has had its grace to return.
    fn admit(
        self: &Arc<Self>,
        state: &mut MutexGuard<'_, State>,
        job: &dyn Job,
    ) -> Result<Admission, Refusal> {
        if let Ok(admission) = self.find_room(state, job) {
            return Ok(admission);
        }
        let stopped = stopped_among(state.jobs_with_a_helper());
        self.abandon_all(state, stopped);
        // Read once, so that helpers which become stuck later cannot prolong the wait.
        let grace_ends = state.grace_ends;
        loop {
            let refusal = match self.find_room(state, job) {
                Ok(admission) => return Ok(admission),
                Err(refusal) => refusal,
            };
            let Some(until) = grace_ends.filter(|&end| refusal.blames_stuck && now() < end) else {
                return Err(refusal);
            };
            let seen = state.departures.total;
            state.departures.waiting_for_one += 1;
            let waited = MutexGuard::unlocked(state, || {
                let has_changed = || self.state.lock().departures.total != seen;
                let wait = || scope::block_on(&self.departed, until, has_changed);
                job.header().token.run_isolated(wait)
            });
            state.departures.waiting_for_one -= 1;
            if waited.is_err() {
                return Err(refusal);
            }
        }
    }

    fn find_room(self: &Arc<Self>, state: &mut State, job: &dyn Job) -> Result<Admission, Refusal> {
        if state.phase != Phase::Open {
            return Err(Refusal::plain(shut_down()));
        }
        let key = &job.header().key;
        if let Err(error) = state.keys.admit(key, &self.options) {
            let blames_stuck = state.keys.stuck(key) > 0;
            return Err(Refusal {
                error,
                blames_stuck,
                key: key.clone(),
            });
        }
        if state.has_free_helper() {
            return Ok(Admission::Reserved);
        }
        let threads = state.helpers.len();
        let resource = if threads < self.options.max_threads {
            // Under the lock, so that nobody queues behind a thread that then fails to start.
            match helper::start(self, state) {
                Ok(()) => return Ok(Admission::Reserved),
                Err(error) => Resource::Thread(error.kind()),
            }
        } else if state.queued() < self.options.queue && !self.could_be_waiting_for(job) {
            return Ok(Admission::Queued);
        } else {
            Resource::Helpers
        };
        Err(Refusal {
            error: Error::saturated(resource, threads),
            blames_stuck: state.counts.stuck > 0,
            key: None,
        })
    }

    /// Whether one of this pool's jobs is the caller, or has set the caller going.
    fn could_be_waiting_for(&self, job: &dyn Job) -> bool {
        self.options.jobs_may_nest
            && (helper::is_helper_of(self) || lineage::has_ancestor_in(self, job))
    }

    #[cold]
    fn refuse(self: &Arc<Self>, mut state: MutexGuard<'_, State>, refusal: Refusal) -> Error {
        state.count(Err(&refusal.error));
        if refusal.blames_stuck && !state.has_warned {
            state.has_warned = true;
            drop(state);
            stuck::warn(self, &refusal.error, &refusal.key);
        }
        refusal.error
    }

    /// Lets a job run on with nobody waiting for it.
    pub(super) fn detach(&self, job: &dyn Job) {
        let state = self.state.lock();
        match job.header().status() {
            Status::Awaited => job.header().set_status(Status::Detached),
            Status::Detached | Status::Abandoned => {}
            Status::Finished => {
                drop(state);
                self.discard(job);
            }
        }
    }

    pub(super) fn discard(&self, job: &dyn Job) {
        if job.discard() {
            self.state.lock().counts.late_panics += 1;
        }
    }

    /// Waits until the pool has been empty, if only for a moment.
    pub(super) fn drain(&self) -> Result<(), Error> {
        let state = self.state.lock();
        if state.is_empty() {
            return Ok(());
        }
        let seen = state.departures.total;
        drop(state);
        let has_emptied = || self.state.lock().departures.total_when_empty > seen;
        let finished = || self.state.lock().departures.total - seen;
        if self
            .caller_spinner
            .spin(&self.contention, has_emptied, finished)
        {
            return Ok(());
        }
        self.state.lock().departures.waiting_for_all += 1;
        let waited = scope::block_on(&self.departed, Time::NEVER, has_emptied);
        self.state.lock().departures.waiting_for_all -= 1;
        waited
    }

    /// Refuses new work, and tells the helpers to exit.
    pub(super) fn close(&self, phase: Phase) {
        let mut state = self.state.lock();
        state.phase = state.phase.max(phase);
        self.unlock_and_wake(state);
    }

    pub(super) fn shutdown(&self) {
        self.close(Phase::ShutDown);
        let state = self.state.lock();
        let running = state.running_jobs().map(|(job, _)| job);
        let jobs: Vec<Arc<dyn Job>> = running.chain(state.pending_jobs()).cloned().collect();
        drop(state);
        // All are stopped before any is dropped, since a slow `Drop` would hold the others up.
        for job in &jobs {
            job.header().token.stop(shut_down());
        }
        for job in jobs {
            self.abandon(&*job);
        }
    }

    pub(super) fn stats(self: &Arc<Self>) -> PoolStats {
        self.abandon_listed();
        let mut state = self.state.lock();
        self.abandon_stopped(&mut state);
        state.stats()
    }
}

impl Refusal {
    fn plain(error: Error) -> Refusal {
        Refusal {
            error,
            blames_stuck: false,
            key: None,
        }
    }
}

fn shut_down() -> Error {
    Error::cancelled(Some("the pool was shut down".into()))
}
