//! A pool's books: who is busy, who is idle, who waits, and who is refused.
//!
//! Invariants:
//! 1. Each helper has a seat, which either holds a job or is listed in `idle`.
//! 2. The queue is empty unless every seat is taken and holds a job.
//! 3. A helper is idle before its result is visible, so its caller can reuse it at once.
//! 4. Whoever takes a seat off `idle` owes its helper one letter.
//! 5. A job is counted in the totals once: when it is refused, is abandoned or finishes.
//!
//! Locks: `Shared::state` is a leaf. Nothing under it stops a token or drops a job's contents.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use slab::Slab;

use super::helper::{self, Letter, Mailbox};
use super::job::{Job, Status, Ticket};
use super::keys::Keys;
use super::spin::{Contention, Spinner};
use super::{PoolBuilder, PoolStats};
use crate::error::{Error, Resource};
use crate::primitives::{Condvar, Mutex, MutexGuard, Time, now, tuning};
use crate::scope::Action;

/// How long a helper whose work has just been stopped gets to return before it counts as taken.
const RETURN_GRACE: Duration = tuning(Duration::from_millis(1));

pub(super) struct Shared {
    pub(super) options: PoolBuilder,
    pub(super) caller_spinner: Spinner,
    pub(super) contention: Contention,
    /// Padded, so that reading the fields above does not fetch a line that every call writes.
    state: CachePadded<Mutex<State>>,
    vacancy: Condvar,
    has_stale_jobs: Arc<StaleJobs>,
}

/// Set when a job that was queued stops. A task may have nobody waiting to take it off the queue,
/// and this spares each refusal a search for one.
#[derive(Default)]
struct StaleJobs(AtomicBool);

impl Action for StaleJobs {
    fn stopped(&self, _: &Error) {
        // Release: the search that this sets off must see the stop.
        self.0.store(true, Release);
    }
}

#[derive(Default)]
struct State {
    seats: Slab<Seat>,
    /// The most recently idle helper is last. It is reused first, so that the others can exit.
    idle: VecDeque<usize>,
    queue: BTreeMap<u64, Arc<dyn Job>>,
    last_queue_number: u64,
    keys: Keys,
    /// `stuck` and the totals. The other gauges are worked out on request.
    stats: PoolStats,
    grace_ends: Option<Time>,
    /// No more work will come, so helpers exit instead of idling.
    closed: bool,
}

struct Seat {
    mailbox: Arc<Mailbox>,
    job: Option<Arc<dyn Job>>,
    /// Whether the stop of this job has been given its grace.
    had_grace: bool,
}

/// What a helper does after a job.
pub(super) enum Next {
    Run(Arc<dyn Job>),
    /// Its key became stuck while it was queued.
    Refuse(Arc<dyn Job>, Error),
    Idle,
    Exit,
}

impl Shared {
    pub(super) fn new(options: PoolBuilder) -> Shared {
        Shared {
            options,
            caller_spinner: Spinner::default(),
            contention: Contention::default(),
            state: CachePadded::default(),
            vacancy: Condvar::default(),
            has_stale_jobs: Arc::default(),
        }
    }

    /// Hands `job` to a helper or queues it. `Ok(true)` if the helper was awake.
    pub(super) fn submit(self: &Arc<Self>, job: Arc<dyn Job>) -> Result<bool, Error> {
        let live = job.ticket().token.check();
        let mut state = self.state.lock();
        let seat = live.and_then(|()| self.admit(&mut state, job.ticket()));
        let seat = seat.inspect_err(|refusal| state.count(Err(refusal)))?;
        state.keys.add(&job.ticket().key);
        let Some(seat) = seat else {
            state.last_queue_number += 1;
            let number = state.last_queue_number;
            job.ticket().queue_number.store(number, Relaxed);
            state.queue.insert(number, job.clone());
            drop(state);
            job.ticket().token.on_stop(self.has_stale_jobs.clone());
            return Ok(false);
        };
        let mailbox = state.assign(seat, &job).mailbox.clone();
        drop(state);
        Ok(mailbox.deliver(Letter::Job(job)))
    }

    /// Finds a seat, or with `None` a place in the queue, once the pool has proved truly full.
    fn admit(
        self: &Arc<Self>,
        state: &mut MutexGuard<'_, State>,
        ticket: &Ticket,
    ) -> Result<Option<usize>, Error> {
        let mut grace_ends = None;
        loop {
            if state.closed {
                return Err(shut_down());
            }
            let refusal = match self.find_room(state, ticket) {
                Ok(room) => return Ok(room),
                Err(refusal) => refusal,
            };
            if self.has_stale_jobs.0.swap(false, Acquire) {
                let is_stale = |job: &&Arc<dyn Job>| !job.ticket().token.is_live();
                let stale: Vec<_> = state.queue.values().filter(is_stale).cloned().collect();
                MutexGuard::unlocked(state, || {
                    stale.into_iter().for_each(|it| _ = self.abandon(&*it))
                });
                continue;
            }
            match *grace_ends.get_or_insert_with(|| state.grace_ends()) {
                Some(end) if now() < end => self.vacancy.wait_until(state, end),
                _ => return Err(refusal),
            }
        }
    }

    fn find_room(
        self: &Arc<Self>,
        state: &mut State,
        ticket: &Ticket,
    ) -> Result<Option<usize>, Error> {
        state.keys.admit(&ticket.key, &self.options)?;
        if let Some(seat) = state.idle.pop_back() {
            return Ok(Some(seat));
        }
        let threads = state.seats.len();
        if threads < self.options.max_threads {
            // Under the lock, so that nobody queues behind a thread that then fails to start.
            let seat = state.seats.vacant_entry();
            let number = seat.key();
            let mailbox = helper::start(self, number)
                .map_err(|error| Error::saturated(Resource::Thread(error.kind()), threads))?;
            seat.insert(Seat {
                mailbox,
                job: None,
                had_grace: false,
            });
            return Ok(Some(number));
        }
        match state.queue.len() < self.options.queue && !helper::is_working_for(self) {
            true => Ok(None),
            false => Err(Error::saturated(Resource::Helpers, threads)),
        }
    }

    /// Called by the helper in `seat` once it has run `job`.
    pub(super) fn finish(&self, seat: usize, job: &dyn Job, verdict: Result<(), Error>) -> Next {
        let ticket = job.ticket();
        let mut state = self.state.lock();
        if ticket.status() != Status::Awaited {
            let panicked = MutexGuard::unlocked(&mut state, || job.discard());
            state.stats.late_panics += u64::from(panicked);
        }
        let was_stuck = ticket.status() == Status::Stuck;
        match was_stuck {
            true => state.stats.stuck -= 1,
            false => state.count(verdict.as_ref().copied()),
        }
        state.keys.remove(&ticket.key, was_stuck);
        let next = self.next_for(&mut state, seat);
        ticket.set_status(Status::Finished);
        drop(state);
        ticket.finished.notify();
        self.vacancy.notify_all();
        next
    }

    fn next_for(&self, state: &mut State, seat: usize) -> Next {
        if let Some((_, job)) = state.queue.pop_first() {
            state.assign(seat, &job);
            return match state.keys.check_stuck(&job.ticket().key, &self.options) {
                Ok(()) => Next::Run(job),
                Err(refusal) => Next::Refuse(job, refusal),
            };
        }
        if state.closed {
            state.seats.remove(seat);
            return Next::Exit;
        }
        state.seats[seat].job = None;
        state.idle.push_back(seat);
        Next::Idle
    }

    /// Gives up an idle seat. `false` if it has just been taken, so that a letter is on its way.
    pub(super) fn retire(&self, seat: usize) -> bool {
        let mut state = self.state.lock();
        let Some(position) = state.idle.iter().position(|&idle| idle == seat) else {
            return false;
        };
        state.idle.remove(position);
        state.seats.remove(seat);
        true
    }

    /// Gives up on a job whose token has stopped, unless it has finished. Says whether it had.
    pub(super) fn abandon(&self, job: &dyn Job) -> bool {
        let ticket = job.ticket();
        let cause = ticket.token.check();
        let mut state = self.state.lock();
        match ticket.status() {
            Status::Finished => return true,
            Status::Stuck => return false,
            Status::Awaited | Status::Detached => state.count(cause.as_ref().copied()),
        }
        ticket.set_status(Status::Stuck);
        let Some(queued) = state.queue.remove(&ticket.queue_number.load(Relaxed)) else {
            state.stats.stuck += 1;
            state.keys.mark_stuck(&ticket.key);
            state.grace_ends = Some(now().plus(RETURN_GRACE));
            return false;
        };
        state.keys.remove(&ticket.key, false);
        drop(state);
        self.discard(&*queued);
        // Nothing leaves `Stuck` but its helper, and this job has none, so no lock is needed.
        ticket.set_status(Status::Finished);
        false
    }

    /// Lets a job run on with nobody waiting for it.
    pub(super) fn detach(&self, job: &dyn Job) {
        let state = self.state.lock();
        match job.ticket().status() {
            Status::Awaited => job.ticket().set_status(Status::Detached),
            Status::Detached | Status::Stuck => {}
            Status::Finished => {
                drop(state);
                self.discard(job);
            }
        }
    }

    pub(super) fn discard(&self, job: &dyn Job) {
        if job.discard() {
            self.state.lock().stats.late_panics += 1;
        }
    }

    /// Refuses new work and dismisses the idle helpers.
    pub(super) fn close(&self) {
        let state = &mut self.state.lock();
        state.closed = true;
        let idle = std::mem::take(&mut state.idle);
        let dismissed: Vec<Seat> = idle.iter().map(|&seat| state.seats.remove(seat)).collect();
        MutexGuard::unlocked(state, || {
            for seat in dismissed {
                seat.mailbox.deliver(Letter::Dismissal);
            }
            self.vacancy.notify_all();
        });
    }

    pub(super) fn shutdown(&self) {
        self.close();
        let state = self.state.lock();
        // The queue first, or a helper that returns at its cancel could start a queued job.
        let running = state.seats.iter().filter_map(|(_, seat)| seat.job.as_ref());
        let jobs: Vec<Arc<dyn Job>> = state.queue.values().chain(running).cloned().collect();
        drop(state);
        jobs.iter()
            .for_each(|job| job.ticket().token.stop(shut_down()));
        for job in jobs {
            self.abandon(&*job);
        }
    }

    pub(super) fn stats(&self) -> PoolStats {
        let state = self.state.lock();
        PoolStats {
            threads: state.seats.len(),
            busy: state.seats.len() - state.idle.len(),
            queued: state.queue.len(),
            ..state.stats
        }
    }
}

impl State {
    fn assign(&mut self, seat: usize, job: &Arc<dyn Job>) -> &Seat {
        let seat = &mut self.seats[seat];
        seat.job = Some(job.clone());
        seat.had_grace = false;
        seat
    }

    /// Starts the grace of work that was stopped with no caller there to abandon it.
    fn grace_ends(&mut self) -> Option<Time> {
        for (_, seat) in &mut self.seats {
            if let Some(ticket) = seat.job.as_ref().map(|job| job.ticket())
                && !seat.had_grace
                && ticket.status() != Status::Stuck
                && !ticket.token.is_live()
            {
                seat.had_grace = true;
                self.grace_ends = Some(now().plus(RETURN_GRACE));
            }
        }
        self.grace_ends
    }

    fn count(&mut self, outcome: Result<(), &Error>) {
        *match outcome {
            Ok(()) => &mut self.stats.completed,
            Err(Error::Timeout(_)) => &mut self.stats.timed_out,
            Err(Error::Cancelled(_)) => &mut self.stats.cancelled,
            Err(Error::Saturated(_)) => &mut self.stats.rejected,
        } += 1;
    }
}

fn shut_down() -> Error {
    Error::cancelled(Some("the pool was shut down".into()))
}
