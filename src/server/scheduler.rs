//! Decides which thread polls and which runs a request.
//!
//! A worker is a job on a `Pool`, which starts, bounds and retires the threads. It runs queued
//! requests, polls for more if nobody else does, and otherwise returns to the pool. So while
//! handlers are quick, one worker does everything and no request passes between threads. Once they
//! prove slow, a worker calls another before each request. The supervisor is a thread that runs no
//! handler, and polls whenever the workers do not.
//!
//! Invariants:
//! 1. Timers fire and sockets are served even with every worker stuck. While the poller is free the
//!    supervisor is awake, and it takes the poller within `TICK`.
//! 2. No job waits for much more than `TICK` while there could be a worker for it. A worker polls
//!    only if the queue is empty, and the supervisor calls a worker before it polls. Whoever then
//!    adds a job, or fails to call a worker, wakes the thread that polls.
//!
//! Locks: `state` is a leaf. Of the driver's methods, only `wake_poller` is called under it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use crate::primitives::{self, Condvar, Mutex, MutexGuard, Time, now, tuning};
use crate::{Pool, Task};

/// How long the poller may stand free.
const TICK: Duration = tuning(Duration::from_millis(1));
/// About what it costs to call another worker.
const HAND_OFF: Duration = Duration::from_micros(4);
/// A handler that takes longer than this is worth a hand-off.
const SLOW: Duration = Duration::from_micros(40);
/// How soon to ask again for a thread that the system refused.
const RETRY: Duration = Duration::from_millis(10);

/// What the scheduler's threads do. That is `Reactor`, except in the loom models.
pub(crate) trait Driver: Send + Sync + Sized + 'static {
    type Job: Send;

    fn scheduler(&self) -> &Scheduler<Self>;

    /// Waits for events, no later than `until`, and adds the jobs that they give to `found`.
    fn poll(self: &Arc<Self>, until: Time, found: &mut Vec<Self::Job>);

    /// Ends the wait of the `poll` that is under way, or else of the next.
    fn wake_poller(&self);

    /// Returns how long the user's code took. Must not unwind.
    fn run(self: &Arc<Self>, job: Self::Job) -> Duration;
}

pub(crate) struct Scheduler<D: Driver> {
    pub(super) workers: Pool,
    max_workers: usize,
    /// How many workers to keep at work even when handlers are quick.
    eager_workers: usize,
    /// How long a worker polls in vain before it returns to the pool.
    max_poll: Duration,
    state: Mutex<State<D::Job>>,
    poller_freed: Condvar,
}

struct State<J> {
    queue: VecDeque<J>,
    poller: PollerOwner,
    running: usize,
    /// Whether a worker has been called, and has not yet looked at the queue.
    is_worker_coming: bool,
    /// How many more jobs are presumed slow.
    slow_jobs: usize,
    is_supervisor_asleep: bool,
    is_stopped: bool,
}

#[derive(Clone, Copy)]
enum PollerOwner {
    FreeUntil(Time),
    Worker { since: Time },
    Supervisor,
}

impl PollerOwner {
    fn is_free(self) -> bool {
        matches!(self, PollerOwner::FreeUntil(_))
    }
}

type Locked<'a, D> = MutexGuard<'a, State<<D as Driver>::Job>>;

impl<D: Driver> Scheduler<D> {
    pub(crate) fn new(
        max_workers: usize,
        eager_workers: usize,
        idle_timeout: Duration,
    ) -> Scheduler<D> {
        let workers = Pool::builder()
            .name("hardstop-worker")
            .max_threads(max_workers)
            .idle_timeout(idle_timeout)
            .independent_jobs()
            // A call may come just before the last worker is back in the pool.
            .queue(1);
        Scheduler {
            workers: workers.build(),
            max_workers,
            eager_workers,
            max_poll: idle_timeout / 8,
            poller_freed: Condvar::default(),
            state: Mutex::new(State {
                queue: VecDeque::new(),
                poller: PollerOwner::FreeUntil(now()),
                running: 0,
                is_worker_coming: false,
                slow_jobs: 0,
                is_supervisor_asleep: false,
                is_stopped: false,
            }),
        }
    }

    pub(crate) fn start(driver: &Arc<D>) -> io::Result<()> {
        let driver = driver.clone();
        primitives::spawn("hardstop-server", None, move || {
            driver.scheduler().supervise(&driver);
        })
    }

    /// Queues a job from outside `poll`.
    pub(crate) fn submit(&self, driver: &D, job: D::Job) {
        let mut state = self.state.lock();
        state.queue.push_back(job);
        if !state.poller.is_free() {
            driver.wake_poller();
        }
    }

    /// Takes the first job that `is_it` picks out of the queue.
    pub(super) fn remove(&self, is_it: impl FnMut(&D::Job) -> bool) -> Option<D::Job> {
        let queue = &mut self.state.lock().queue;
        queue.remove(queue.iter().position(is_it)?)
    }

    /// Tells the supervisor and the workers to return, and waits for none.
    pub(crate) fn stop(&self, driver: &D) {
        self.state.lock().is_stopped = true;
        self.poller_freed.notify_one();
        driver.wake_poller();
    }

    fn supervise(&self, driver: &Arc<D>) {
        let mut found = Vec::new();
        let mut state = self.state.lock();
        while !state.is_stopped {
            match state.poller {
                PollerOwner::FreeUntil(until) if now() < until => {
                    self.poller_freed.wait_until(&mut state, until);
                }
                // A busy worker is back soon. A timed wait spares it from waking us at every poll.
                PollerOwner::Worker { since } if now() < since.plus(TICK) => {
                    self.poller_freed.wait_until(&mut state, now().plus(TICK));
                }
                PollerOwner::Worker { .. } => {
                    state.is_supervisor_asleep = true;
                    self.poller_freed.wait_until(&mut state, Time::NEVER);
                    state.is_supervisor_asleep = false;
                }
                PollerOwner::FreeUntil(_) | PollerOwner::Supervisor => {
                    self.poll_as_supervisor(driver, &mut state, &mut found);
                }
            }
        }
    }

    /// The supervisor keeps the poller until it has a job for a worker, which can then take over.
    fn poll_as_supervisor(&self, driver: &Arc<D>, state: &mut Locked<D>, found: &mut Vec<D::Job>) {
        state.poller = PollerOwner::Supervisor;
        // The running jobs may all be blocked, and so may those that follow them. This way the
        // workers multiply at each tick, so a burst of such jobs is soon passed.
        state.slow_jobs = state.slow_jobs.max(2 * state.running);
        let mut until = Time::NEVER;
        if !state.queue.is_empty() && !self.call_worker(driver, state) {
            until = now().plus(RETRY);
        }
        MutexGuard::unlocked(state, || driver.poll(until, found));
        state.queue.extend(found.drain(..));
        if !state.queue.is_empty() && state.running < self.max_workers {
            self.free_poller(state);
            self.call_worker(driver, state);
        }
    }

    fn work(&self, driver: &Arc<D>) {
        let mut found = Vec::new();
        let mut idle_until = None;
        let mut state = self.state.lock();
        state.is_worker_coming = false;
        while !state.is_stopped {
            if let Some(job) = state.queue.pop_front() {
                self.run(driver, &mut state, job);
                idle_until = None;
                continue;
            }
            let now = now();
            let until = *idle_until.get_or_insert(now.plus(self.max_poll));
            if until <= now || !state.poller.is_free() {
                break;
            }
            state.poller = PollerOwner::Worker { since: now };
            MutexGuard::unlocked(&mut state, || driver.poll(until, &mut found));
            state.queue.extend(found.drain(..));
            self.free_poller(&mut state);
        }
    }

    fn run(&self, driver: &Arc<D>, state: &mut Locked<D>, job: D::Job) {
        state.running += 1;
        let wants_help = if state.poller.is_free() {
            state.slow_jobs > 0 || state.running < self.eager_workers
        } else {
            !state.queue.is_empty()
        };
        state.slow_jobs = state.slow_jobs.saturating_sub(1);
        if wants_help && !self.call_worker(driver, state) && !state.poller.is_free() {
            driver.wake_poller();
        }
        let took = MutexGuard::unlocked(state, || driver.run(job));
        state.running -= 1;
        if took > SLOW {
            // Spend as much on hand-offs as another such job would cost without one.
            let worth = took.min(TICK).as_nanos() / HAND_OFF.as_nanos();
            state.slow_jobs = state.slow_jobs.max(worth as usize);
        }
    }

    fn free_poller(&self, state: &mut Locked<D>) {
        state.poller = PollerOwner::FreeUntil(now().plus(TICK));
        if mem::take(&mut state.is_supervisor_asleep) {
            self.poller_freed.notify_one();
        }
    }

    /// Has one more worker look at the queue. Returns `false` if the pool refused.
    fn call_worker(&self, driver: &Arc<D>, state: &mut Locked<D>) -> bool {
        // Whoever is coming calls the next, and whoever is running looks at the queue afterwards.
        if state.is_worker_coming || state.running == self.max_workers {
            return true;
        }
        state.is_worker_coming = true;
        let driver = driver.clone();
        let work = move || driver.scheduler().work(&driver);
        let is_called = MutexGuard::unlocked(state, || spawn_detached(&self.workers, work));
        if !is_called {
            state.is_worker_coming = false;
        }
        is_called
    }
}

/// Runs `work` on `pool`, outside the caller's scope. Returns `false` if the pool refused.
pub(super) fn spawn_detached(pool: &Pool, work: impl FnOnce() + Send + 'static) -> bool {
    crate::shield(|| pool.spawn(work)).map(Task::detach).is_ok()
}
