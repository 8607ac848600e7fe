//! Runs one call's jobs on the helpers of a pool, and hands their results back as they finish.
//!
//! Each helper runs a loop that takes jobs from one queue, which costs less than a pool call for
//! each job. Invariants:
//! 1. Unless the system has refused a thread, there is a worker for each job that has been started
//!    and whose result has not been taken. So no job waits for another.
//! 2. Every job gives exactly one result, even after a stop. A pool drops work whose scope has
//!    stopped, so the loops run under a shield, and each job enters the caller's scope for itself.
//!
//! Locks: `Queues::finished`'s, then `Queues::results`. `Queues::jobs` is a leaf.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use crate::primitives::{Condvar, Mutex, Signal, Time};
use crate::{Pool, Task, Token, scope, shield};

const YIELDS: usize = if cfg!(hardstop_loom) { 0 } else { 8 };

type Work<T> = Box<dyn FnOnce() -> T + Send>;

pub(crate) struct Workers<T> {
    pool: Pool,
    loops: Vec<Task<()>>,
    queues: Arc<Queues<T>>,
    busy: usize,
}

struct Queues<T> {
    scope: Token,
    /// `None` tells one worker to return.
    jobs: Mutex<VecDeque<Option<Work<T>>>>,
    job_added: Condvar,
    results: Mutex<VecDeque<thread::Result<T>>>,
    finished: Arc<Signal>,
}

impl<T: Send + 'static> Workers<T> {
    pub(crate) fn new(max_threads: usize) -> Workers<T> {
        let pool = Pool::builder().name("hardstop-crawl");
        Workers {
            pool: pool.max_threads(max_threads).build(),
            loops: Vec::new(),
            queues: Arc::new(Queues {
                scope: Token::inherit(),
                jobs: Mutex::default(),
                job_added: Condvar::default(),
                results: Mutex::default(),
                finished: Arc::default(),
            }),
            busy: 0,
        }
    }

    /// If the system refuses a thread, the job waits for another worker, or with none it runs here.
    pub(crate) fn start(&mut self, job: impl FnOnce() -> T + Send + 'static) {
        self.busy += 1;
        if self.busy > self.loops.len() {
            let queues = self.queues.clone();
            let spawned = shield(|| self.pool.spawn(move || queues.work()));
            self.loops.extend(spawned);
        }
        if self.loops.is_empty() {
            self.queues.run(job);
        } else {
            self.queues.add(Some(Box::new(job)));
        }
    }
}

impl<T> Workers<T> {
    /// The number of jobs whose results have not been taken.
    pub(crate) fn busy(&self) -> usize {
        self.busy
    }

    /// The oldest result, which is `Err` if its job panicked.
    pub(crate) fn take_result(&mut self) -> Option<thread::Result<T>> {
        let result = self.queues.results.lock().pop_front()?;
        self.busy -= 1;
        Some(result)
    }

    /// Waits until there is a result, the scope's clock reaches `until`, or the scope stops.
    pub(crate) fn wait(&self, until: Option<Instant>) {
        let (signal, results) = (&self.queues.finished, &self.queues.results);
        let has_result = || !results.lock().is_empty();
        if holds_soon(has_result) {
            return;
        }
        // The caller checks its scope next.
        let _ = match until {
            Some(until) => scope::sleep_until(signal, Time::of(until), has_result),
            None => scope::block_on(signal, Time::NEVER, has_result),
        };
    }

    /// Waits for the next result even if the scope has stopped. `None` once no job is left.
    pub(crate) fn join_next(&mut self) -> Option<thread::Result<T>> {
        if self.busy > 0 {
            shield(|| self.wait(None));
        }
        self.take_result()
    }
}

impl<T> Queues<T> {
    fn add(&self, job: Option<Work<T>>) {
        self.jobs.lock().push_back(job);
        self.job_added.notify_one();
    }

    fn next(&self) -> Option<Work<T>> {
        holds_soon(|| !self.jobs.lock().is_empty());
        let mut jobs = self.jobs.lock();
        while jobs.is_empty() {
            self.job_added.wait_until(&mut jobs, Time::NEVER);
        }
        jobs.pop_front().flatten()
    }

    fn work(&self) {
        while let Some(job) = self.next() {
            self.run(job);
        }
    }

    fn run(&self, job: impl FnOnce() -> T) {
        let result = catch_unwind(AssertUnwindSafe(|| self.scope.run_isolated(job)));
        self.results.lock().push_back(result);
        self.finished.notify();
    }
}

/// Gives the other side a few turns before this thread sleeps. In a busy crawl that saves most
/// wake-ups. The pool's spin gives up sooner, and is slower here.
fn holds_soon(ready: impl Fn() -> bool) -> bool {
    for _ in 0..YIELDS {
        if ready() {
            return true;
        }
        thread::yield_now();
    }
    false
}

/// No job outlives the call. Some are left here only if the caller is panicking.
impl<T> Drop for Workers<T> {
    fn drop(&mut self) {
        if self.busy > 0 {
            self.queues.scope.cancel_with("the crawl panicked");
        }
        for _ in &self.loops {
            self.queues.add(None);
        }
        for task in self.loops.drain(..) {
            // This cannot fail under a shield, since nobody cancels the task.
            let _ = shield(|| task.join());
        }
    }
}
