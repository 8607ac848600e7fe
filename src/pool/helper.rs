//! A helper thread: it takes pending jobs, searches for a moment when there is none, and then sleeps.
//!
//! `state.rs` has the invariants that it keeps. One more is its own: a helper is free before its
//! result is visible, because both happen under one lock. So its caller can reuse it at once.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::{io, mem, ptr};

use super::job::{Job, Status};
use super::lineage::Lineage;
use super::shared::Shared;
use super::spin::{self, Spinner};
use super::state::{Activity, HelperId, PendingJob, Phase, State};
use crate::error::Error;
use crate::primitives::{self, Condvar, MutexGuard, Time, now, per_thread};
use crate::sys::threads::ThreadId;

per_thread! {
    /// The pool that this thread is a helper of. It is compared, and never followed.
    static POOL: Cell<*const Shared> = const { Cell::new(ptr::null()) };
}

/// Starts a helper, and adds it to `state`.
pub(super) fn start(pool: &Arc<Shared>, state: &mut State) -> io::Result<()> {
    let wakeup = Arc::new(Condvar::default());
    let helper = Helper {
        pool: pool.clone(),
        id: state.helpers.vacant_key(),
        wakeup: wakeup.clone(),
        spinner: Spinner::default(),
    };
    let options = &pool.options;
    primitives::spawn(&options.name, options.stack_size, move || helper.serve())?;
    state.add_helper(wakeup);
    Ok(())
}

pub(super) fn is_helper_of(pool: &Shared) -> bool {
    POOL.try_with(|own| ptr::eq(own.get(), pool))
        .unwrap_or(false)
}

struct Helper {
    pool: Arc<Shared>,
    id: HelperId,
    wakeup: Arc<Condvar>,
    spinner: Spinner,
}

/// What a helper does after a job.
enum Next {
    Run(PendingJob),
    Search {
        /// How many helpers are searching, this one included.
        searchers: usize,
        last_number: u64,
    },
}

impl Helper {
    fn serve(self) {
        POOL.with(|own| own.set(Arc::as_ptr(&self.pool)));
        let mut lineage = Arc::new(Lineage::default());
        let thread = ThreadId::current();
        let mut state = self.pool.state.lock();
        state.helpers[self.id].thread = Some(thread);
        let mut taken = self.take_or_sleep(state);
        while let Some(pending) = taken {
            let verdict = self.run(&pending, &mut lineage);
            if self.pool.is_inherited() {
                // The work forked, and this is the child. The outcome and the pending jobs belong
                // to the parent, so they are neither run nor dropped here.
                return mem::forget((pending, self.pool.clone()));
            }
            taken = match self.finish(pending.job, verdict) {
                Next::Run(pending) => Some(pending),
                Next::Search {
                    searchers,
                    last_number,
                } => self.search(searchers, last_number),
            };
        }
    }

    fn run(&self, pending: &PendingJob, lineage: &mut Arc<Lineage>) -> Result<(), Error> {
        let (job, options) = (&pending.job, &self.pool.options);
        if pending.was_queued && job.header().key.is_some() {
            self.refuse_if_key_is_stuck(&**job);
        }
        // Unless the job's own calls could queue behind it, the caller's tag says enough.
        let needs_own_tag = options.queue > 0 && options.jobs_may_nest;
        let own_tag = needs_own_tag.then(|| lineage.tag_for(&self.pool, job));
        let tag = own_tag.as_ref().or(job.header().caller_tag.as_ref());
        job.run(tag, options.interrupt)
    }

    /// The key may have reached its limit while the job was queued.
    fn refuse_if_key_is_stuck(&self, job: &dyn Job) {
        self.pool.abandon_listed();
        let (header, state) = (job.header(), self.pool.state.lock());
        let verdict = state.keys.check_stuck(&header.key, &self.pool.options);
        drop(state);
        if let Err(refusal) = verdict {
            header.token.stop(refusal);
        }
    }

    /// Takes `job` by value, so that an idle helper keeps neither it nor its scope alive.
    fn finish(&self, job: Arc<dyn Job>, verdict: Result<(), Error>) -> Next {
        let header = job.header();
        let mut state = self.pool.state.lock();
        if header.status() != Status::Awaited {
            let panicked = MutexGuard::unlocked(&mut state, || job.discard());
            state.counts.late_panics += u64::from(panicked);
        }
        let was_stuck = header.status() == Status::Abandoned;
        if was_stuck {
            state.counts.stuck -= 1;
        } else {
            state.count(verdict.as_ref().copied());
        }
        state.keys.remove(&header.key, was_stuck);
        let next = match state.take_job(self.id) {
            Some(pending) => Next::Run(pending),
            None => {
                state.set_activity(self.id, Activity::Searching);
                Next::Search {
                    searchers: state.searching(),
                    last_number: state.last_number,
                }
            }
        };
        let is_awaited = state.record_departure();
        header.set_status(Status::Finished);
        self.pool.unlock_and_wake(state);
        header.wake_sleepers();
        if is_awaited {
            self.pool.departed.notify();
        }
        next
    }

    /// Stays awake for as long as jobs keep coming, even if other helpers get to them first.
    fn search(&self, searchers: usize, mut last_number: u64) -> Option<PendingJob> {
        let pool = &*self.pool;
        let has_work_hint = || pool.has_work_hint.load(Relaxed);
        let may_spin = spin::has_room_for(searchers);
        loop {
            let arrivals = || pool.state.lock().last_number - last_number;
            let saw_a_job =
                may_spin && self.spinner.spin(&pool.contention, has_work_hint, arrivals);
            let state = pool.state.lock();
            if !saw_a_job || state.has_pending() || state.phase != Phase::Open {
                return self.take_or_sleep(state);
            }
            last_number = state.last_number;
        }
    }

    /// Takes a job, sleeping until there is one. `None` if the helper has left the pool instead.
    fn take_or_sleep(&self, mut state: MutexGuard<'_, State>) -> Option<PendingJob> {
        let mut has_timed_out = false;
        loop {
            if let Some(pending) = state.take_job(self.id) {
                // This helper may have been the only one searching, and its job may never end.
                self.pool.unlock_and_wake(state);
                return Some(pending);
            }
            if has_timed_out || state.phase != Phase::Open {
                state.remove_helper(self.id);
                return None;
            }
            state.set_activity(self.id, Activity::Asleep);
            let until = now().plus(self.pool.options.idle_timeout);
            while state.is_asleep(self.id) && (until == Time::NEVER || now() < until) {
                self.wakeup.wait_until(&mut state, until);
            }
            has_timed_out = state.is_asleep(self.id);
        }
    }
}
