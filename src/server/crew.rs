//! The threads of a server: workers that take turns at the poller, and one supervisor.
//!
//! A worker with nothing to do polls, and then runs the jobs that it found. While handlers are
//! quick, that takes no hand-off between threads at all. Once they prove slow, a worker calls
//! another before each job. The supervisor runs no handler, and covers for the workers.
//!
//! Invariants:
//! 1. While the poller is free, the supervisor is awake, and takes it within `TICK`. So timers
//!    fire and sockets are served with every worker stuck.
//! 2. While a job is queued and the poller is taken, a worker is `coming`, or every worker is in
//!    a job. With 1, no job waits behind another for much more than `TICK`.
//!
//! Locks: `state` is a leaf. No duty but `interrupt` is done under it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use crate::primitives::{self, Condvar, Mutex, MutexGuard, Time, now};

/// How long the poller may stand free.
const TICK: Duration = Duration::from_millis(1);
/// About what it costs to call another worker.
const HAND_OFF: Duration = Duration::from_micros(4);
/// A handler that takes longer than this is worth a hand-off.
const SLOW: Duration = Duration::from_micros(40);
const RETRY_SPAWN: Duration = Duration::from_millis(10);

/// What the crew does.
pub(crate) trait Duties: Send + Sync + Sized + 'static {
    type Job: Send;

    fn crew(&self) -> &Crew<Self>;

    /// Waits for events, no later than `until`, and adds the jobs that they give to `found`.
    fn poll(self: &Arc<Self>, until: Time, found: &mut Vec<Self::Job>);

    /// Ends the wait of the `poll` that is under way, or else of the next.
    fn interrupt(&self);

    /// Returns how long the user's code took. Must not unwind.
    fn run(self: &Arc<Self>, job: Self::Job) -> Duration;
}

pub(crate) struct Crew<D: Duties> {
    max_workers: usize,
    /// How many workers to keep at work even when handlers are quick.
    parallel: usize,
    idle_timeout: Duration,
    state: Mutex<State<D::Job>>,
    supervisor: Condvar,
}

struct State<J> {
    jobs: VecDeque<J>,
    poller: Poller,
    workers: usize,
    running: usize,
    /// Whether a worker has been called, and has not yet looked at `jobs`.
    coming: bool,
    /// The most recently idle comes last, so that the others can time out.
    idle: Vec<Arc<Condvar>>,
    /// How many more jobs are presumed slow.
    slow_jobs: usize,
    supervisor_asleep: bool,
    stopped: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Poller {
    FreeUntil(Time),
    Worker { since: Time },
    Supervisor,
}

impl<J> State<J> {
    fn is_finished(&self) -> bool {
        self.stopped && self.jobs.is_empty()
    }

    fn poller_is_free(&self) -> bool {
        matches!(self.poller, Poller::FreeUntil(_))
    }
}

type Guard<'a, D> = MutexGuard<'a, State<<D as Duties>::Job>>;

impl<D: Duties> Crew<D> {
    pub(crate) fn new(max_workers: usize, parallel: usize, idle_timeout: Duration) -> Crew<D> {
        Crew {
            max_workers,
            parallel,
            idle_timeout,
            supervisor: Condvar::default(),
            state: Mutex::new(State {
                jobs: VecDeque::new(),
                poller: Poller::FreeUntil(now()),
                workers: 0,
                running: 0,
                coming: false,
                idle: Vec::new(),
                slow_jobs: 0,
                supervisor_asleep: false,
                stopped: false,
            }),
        }
    }

    pub(crate) fn start(duties: &Arc<D>) -> io::Result<()> {
        let duties = duties.clone();
        primitives::spawn("hardstop-server", None, move || {
            duties.crew().supervise(&duties);
        })
    }

    pub(super) fn workers(&self) -> usize {
        self.state.lock().workers
    }

    /// Queues a job from outside `poll`.
    pub(crate) fn submit(&self, duties: &Arc<D>, job: D::Job) {
        let mut state = self.state.lock();
        state.jobs.push_back(job);
        if !state.poller_is_free() {
            self.call_worker(duties, &mut state);
        }
    }

    /// Takes the first job that `is_it` picks out of the queue.
    pub(super) fn withdraw(&self, is_it: impl FnMut(&D::Job) -> bool) -> Option<D::Job> {
        let jobs = &mut self.state.lock().jobs;
        jobs.remove(jobs.iter().position(is_it)?)
    }

    /// Tells every thread to exit, and waits for none. Workers empty the queue first, since even
    /// dropping a job may run the user's code.
    pub(crate) fn stop(&self, duties: &Arc<D>) {
        let mut state = self.state.lock();
        state.stopped = true;
        state.idle.drain(..).for_each(|idle| idle.notify_one());
        self.call_worker(duties, &mut state);
        drop(state);
        self.supervisor.notify_one();
        duties.interrupt();
    }

    fn supervise(&self, duties: &Arc<D>) {
        let mut found = Vec::new();
        let mut state = self.state.lock();
        while !state.stopped {
            match state.poller {
                Poller::FreeUntil(until) if now() < until => {
                    self.supervisor.wait_until(&mut state, until);
                }
                // A busy worker is back soon. Dozing spares it from waking us after every poll.
                Poller::Worker { since } if now() < since.plus(tick()) => {
                    self.supervisor.wait_until(&mut state, now().plus(tick()));
                }
                Poller::Worker { .. } => {
                    state.supervisor_asleep = true;
                    self.supervisor.wait_until(&mut state, Time::NEVER);
                    state.supervisor_asleep = false;
                }
                Poller::FreeUntil(_) | Poller::Supervisor => {
                    state.poller = Poller::Supervisor;
                    // The running jobs may all be blocked, and so may those that follow them.
                    // Workers multiply at each tick, so a burst of those is soon passed.
                    state.slow_jobs = state.slow_jobs.max(2 * state.running);
                    self.cover(duties, &mut state, &mut found);
                }
            }
        }
    }

    /// The supervisor's turn at the poller. It keeps the poller until a worker is coming to take it.
    fn cover(&self, duties: &Arc<D>, state: &mut Guard<'_, D>, found: &mut Vec<D::Job>) {
        let refused = !state.jobs.is_empty() && !self.call_worker(duties, state);
        let until = match refused {
            true => now().plus(RETRY_SPAWN),
            false => Time::NEVER,
        };
        MutexGuard::unlocked(state, || duties.poll(until, found));
        state.jobs.extend(found.drain(..));
        if !state.jobs.is_empty() && state.running < self.max_workers {
            self.free_poller(state);
            self.call_worker(duties, state);
        }
    }

    fn work(&self, duties: &Arc<D>) {
        let (bell, mut found) = (Arc::new(Condvar::default()), Vec::new());
        let mut state = self.state.lock();
        state.coming = false;
        let mut exit = None;
        while !state.is_finished() {
            if let Some(job) = state.jobs.pop_front() {
                self.run(duties, &mut state, job);
                exit = None;
                continue;
            }
            let now = now();
            let until = *exit.get_or_insert(now.plus(self.idle_timeout));
            if until <= now {
                break;
            } else if state.poller_is_free() {
                state.poller = Poller::Worker { since: now };
                MutexGuard::unlocked(&mut state, || duties.poll(until, &mut found));
                state.jobs.extend(found.drain(..));
                self.free_poller(&mut state);
            } else {
                state.idle.push(bell.clone());
                bell.wait_until(&mut state, until);
                match state.idle.iter().position(|it| Arc::ptr_eq(it, &bell)) {
                    Some(place) => drop(state.idle.remove(place)),
                    None => state.coming = false,
                }
            }
        }
        state.workers -= 1;
    }

    fn run(&self, duties: &Arc<D>, state: &mut Guard<'_, D>, job: D::Job) {
        state.running += 1;
        let wants_help = match state.poller_is_free() {
            true => state.slow_jobs > 0 || state.running < self.parallel,
            false => !state.jobs.is_empty(),
        };
        state.slow_jobs = state.slow_jobs.saturating_sub(1);
        if wants_help {
            self.call_worker(duties, state);
        }
        let took = MutexGuard::unlocked(state, || duties.run(job));
        state.running -= 1;
        if took > SLOW {
            // Spend as much on hand-offs as another such job would cost without one.
            let worth = took.min(TICK).as_nanos() / HAND_OFF.as_nanos();
            state.slow_jobs = state.slow_jobs.max(worth as usize);
        }
    }

    fn free_poller(&self, state: &mut Guard<'_, D>) {
        state.poller = Poller::FreeUntil(now().plus(tick()));
        if mem::take(&mut state.supervisor_asleep) {
            self.supervisor.notify_one();
        }
    }

    /// Has one more worker look at the queue, if there can be one. Returns `false` if the system
    /// refused a thread.
    fn call_worker(&self, duties: &Arc<D>, state: &mut Guard<'_, D>) -> bool {
        if state.coming || state.is_finished() {
            // Whoever is coming calls the next.
        } else if let Some(idle) = state.idle.pop() {
            state.coming = true;
            MutexGuard::unlocked(state, || idle.notify_one());
        } else if state.workers < self.max_workers {
            state.coming = true;
            state.workers += 1;
            let worker = duties.clone();
            let work = move || worker.crew().work(&worker);
            let spawn = || primitives::spawn("hardstop-worker", None, work);
            if MutexGuard::unlocked(state, spawn).is_err() {
                state.coming = false;
                state.workers -= 1;
                return false;
            }
        } else if let Poller::Worker { .. } = state.poller {
            duties.interrupt();
        }
        true
    }
}

fn tick() -> Duration {
    primitives::tuning(TICK)
}
