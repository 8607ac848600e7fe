//! What a pool's lock guards: its helpers, the jobs that they have yet to take, and the counts.
//!
//! ```text
//! new | Asleep --there is a job for it--> Waking
//! Waking | Searching | Running --takes a job--> Running
//! Running --finds no next job--> Searching
//! Waking | Searching --finds no job--> Asleep --idle_timeout--> gone
//! ```
//!
//! Invariants:
//! 1. A job is admitted either with a free helper reserved for it, or as *queued* when all
//!    `max_threads` are taken. Both kinds wait in `pending`, in order, and any helper takes the
//!    first. So a helper that is awake runs one quick job after another, with no thread switch.
//! 2. No pending job depends on a running one while a helper sleeps: either a helper is searching,
//!    or as many are waking as jobs are pending. Both look at `pending` before they sleep or run
//!    user code. `helpers_to_wake` restores this, and follows each new job and each look.
//! 3. A job is counted in the totals once: when it is refused, is abandoned or finishes.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use slab::Slab;
use smallvec::SmallVec;

use super::PoolStats;
use super::abandon::Unstarted;
use super::job::Job;
use super::keys::Keys;
use crate::error::Error;
use crate::primitives::{Condvar, Time};
use crate::sys::threads::ThreadId;

/// A helper's index in the pool.
pub(super) type HelperId = usize;

/// Helpers to notify once the lock has been released.
pub(super) type Wakeups = SmallVec<[Arc<Condvar>; 1]>;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    #[default]
    Open,
    /// The last handle is gone. Helpers finish the pending jobs, and then exit.
    Dropped,
    /// Helpers start nothing more. Whoever shut the pool down drops the pending jobs.
    ShutDown,
}

pub(super) enum Activity {
    Waking,
    /// Awake with no job, for a moment after its last one.
    Searching,
    Asleep,
    Running(Arc<dyn Job>),
}

pub(super) struct HelperSlot {
    activity: Activity,
    wakeup: Arc<Condvar>,
    /// Set by the helper before it takes its first job.
    pub(super) thread: Option<ThreadId>,
}

pub(super) struct PendingJob {
    pub(super) job: Arc<dyn Job>,
    pub(super) was_queued: bool,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) phase: Phase,
    pub(super) helpers: Slab<HelperSlot>,
    /// The helper that fell asleep last is woken first, so that the others can exit.
    asleep: VecDeque<HelperId>,
    waking: usize,
    searching: usize,
    running: usize,
    /// By job number.
    pending: BTreeMap<u64, PendingJob>,
    pub(super) last_number: u64,
    pub(super) keys: Keys,
    /// `stuck` and the totals. The other gauges are worked out on request.
    pub(super) counts: PoolStats,
    /// Until then, a helper that has just become stuck may yet return.
    pub(super) grace_ends: Option<Time>,
    /// Whether a refusal has been logged since a helper last became stuck.
    pub(super) has_warned: bool,
    pub(super) departures: Departures,
    pub(super) unstarted: Unstarted,
}

/// Jobs that have left the pool, for the threads that wait for that.
#[derive(Default)]
pub(super) struct Departures {
    pub(super) total: u64,
    /// What `total` was when the pool last had no job.
    pub(super) total_when_empty: u64,
    pub(super) waiting_for_one: usize,
    pub(super) waiting_for_all: usize,
}

impl State {
    /// Running, stuck and pending.
    pub(super) fn jobs(&self) -> usize {
        self.running + self.pending.len()
    }

    /// Whether no job is left, and no work remains to be dropped.
    pub(super) fn is_empty(&self) -> bool {
        self.jobs() == 0 && self.unstarted.undropped == 0
    }

    pub(super) fn queued(&self) -> usize {
        self.jobs().saturating_sub(self.helpers.len())
    }

    pub(super) fn has_free_helper(&self) -> bool {
        self.jobs() < self.helpers.len()
    }

    pub(super) fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    pub(super) fn searching(&self) -> usize {
        self.searching
    }

    pub(super) fn running_jobs(&self) -> impl Iterator<Item = (&Arc<dyn Job>, Option<ThreadId>)> {
        let helpers = self.helpers.iter();
        helpers.filter_map(|(_, helper)| match &helper.activity {
            Activity::Running(job) => Some((job, helper.thread)),
            _ => None,
        })
    }

    pub(super) fn pending_jobs(&self) -> impl Iterator<Item = &Arc<dyn Job>> {
        self.pending.values().map(|pending| &pending.job)
    }

    /// Every job but the queued ones.
    pub(super) fn jobs_with_a_helper(&self) -> impl Iterator<Item = &Arc<dyn Job>> {
        let running = self.running_jobs().map(|(job, _)| job);
        running.chain(self.pending_jobs()).take(self.helpers.len())
    }

    pub(super) fn push_job(&mut self, job: Arc<dyn Job>, was_queued: bool) {
        self.last_number += 1;
        job.header().set_number(self.last_number);
        self.keys.add(&job.header().key);
        let pending = PendingJob { job, was_queued };
        self.pending.insert(self.last_number, pending);
    }

    /// Gives the first pending job to `helper`.
    pub(super) fn take_job(&mut self, helper: HelperId) -> Option<PendingJob> {
        if self.phase == Phase::ShutDown {
            return None;
        }
        let (_, pending) = self.pending.pop_first()?;
        self.set_activity(helper, Activity::Running(pending.job.clone()));
        Some(pending)
    }

    /// Says whether `job` was pending.
    pub(super) fn remove_pending(&mut self, job: &dyn Job) -> bool {
        self.pending.remove(&job.header().number()).is_some()
    }

    /// Records that a job has left. Says whether some thread waits to hear of it.
    pub(super) fn record_departure(&mut self) -> bool {
        let is_empty = self.is_empty();
        let departures = &mut self.departures;
        departures.total += 1;
        if is_empty {
            departures.total_when_empty = departures.total;
        }
        departures.waiting_for_one > 0 || (is_empty && departures.waiting_for_all > 0)
    }

    /// Adds the helper whose id `helpers.vacant_key()` gave.
    pub(super) fn add_helper(&mut self, wakeup: Arc<Condvar>) {
        self.waking += 1;
        self.helpers.insert(HelperSlot {
            activity: Activity::Waking,
            wakeup,
            thread: None,
        });
    }

    pub(super) fn remove_helper(&mut self, helper: HelperId) {
        let slot = self.helpers.remove(helper);
        self.leave(helper, &slot.activity);
    }

    pub(super) fn is_asleep(&self, helper: HelperId) -> bool {
        matches!(self.helpers[helper].activity, Activity::Asleep)
    }

    pub(super) fn set_activity(&mut self, helper: HelperId, activity: Activity) {
        match activity {
            Activity::Waking => self.waking += 1,
            Activity::Searching => self.searching += 1,
            Activity::Running(_) => self.running += 1,
            Activity::Asleep => self.asleep.push_back(helper),
        }
        let previous = std::mem::replace(&mut self.helpers[helper].activity, activity);
        self.leave(helper, &previous);
    }

    fn leave(&mut self, helper: HelperId, activity: &Activity) {
        match activity {
            Activity::Waking => self.waking -= 1,
            Activity::Searching => self.searching -= 1,
            Activity::Running(_) => self.running -= 1,
            // A helper that is woken is the last, and one that times out is among the first.
            Activity::Asleep if self.asleep.back() == Some(&helper) => _ = self.asleep.pop_back(),
            Activity::Asleep => {
                let position = self.asleep.iter().position(|&it| it == helper);
                self.asleep.remove(position.expect("a sleeper is listed"));
            }
        }
    }

    /// Restores invariant 2. In a pool that is no longer open, every sleeper is woken to exit.
    pub(super) fn helpers_to_wake(&mut self) -> Wakeups {
        let mut wakeups = Wakeups::new();
        while self.phase != Phase::Open || (self.searching == 0 && self.waking < self.pending.len())
        {
            let Some(&helper) = self.asleep.back() else {
                break;
            };
            self.set_activity(helper, Activity::Waking);
            wakeups.push(self.helpers[helper].wakeup.clone());
        }
        wakeups
    }

    pub(super) fn count(&mut self, outcome: Result<(), &Error>) {
        let total = match outcome {
            Ok(()) => &mut self.counts.completed,
            Err(Error::Timeout(_)) => &mut self.counts.timed_out,
            Err(Error::Cancelled(_)) => &mut self.counts.cancelled,
            Err(Error::Saturated(_)) => &mut self.counts.rejected,
        };
        *total += 1;
    }

    pub(super) fn stats(&self) -> PoolStats {
        PoolStats {
            threads: self.helpers.len(),
            busy: self.jobs() - self.queued(),
            queued: self.queued(),
            ..self.counts
        }
    }
}
