//! Runs one call's jobs on the helpers of a pool, and hands their results back as they finish.
//!
//! Every job that is started gives exactly one result, even after a stop. The pool would drop work
//! whose scope has stopped, so it is handed the job under a shield, and the job enters the caller's
//! scope for itself. A stop therefore ends each job early, and loses none.
//!
//! Locks: `Queues::finished`'s, then `Queues::results`. `Queues::jobs` is a leaf.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use crate::primitives::{Mutex, Signal, Time};
use crate::{Pool, Token, scope};

pub(crate) struct Workers<T> {
    pool: Pool,
    queues: Arc<Queues<T>>,
    busy: usize,
}

struct Queues<T> {
    scope: Token,
    jobs: Mutex<VecDeque<Box<dyn FnOnce() -> T + Send>>>,
    results: Mutex<VecDeque<thread::Result<T>>>,
    finished: Arc<Signal>,
}

impl<T: Send + 'static> Workers<T> {
    pub(crate) fn new(max_threads: usize) -> Workers<T> {
        let pool = Pool::builder()
            .name("hardstop-crawl")
            .max_threads(max_threads);
        Workers {
            // A job may have to queue for a moment, since a result comes before its helper is idle.
            pool: pool.queue(max_threads).build(),
            queues: Arc::new(Queues {
                scope: Token::inherit(),
                jobs: Mutex::default(),
                results: Mutex::default(),
                finished: Arc::default(),
            }),
            busy: 0,
        }
    }

    /// If the system refuses a thread, the job runs on this one.
    pub(crate) fn start(&mut self, job: impl FnOnce() -> T + Send + 'static) {
        self.queues.jobs.lock().push_back(Box::new(job));
        self.busy += 1;
        let queues = self.queues.clone();
        match crate::shield(|| self.pool.spawn(move || queues.run_next())) {
            Ok(task) => task.detach(),
            Err(_) => self.queues.run_next(),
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
        // The caller checks its scope next.
        let _ = match until {
            Some(until) => scope::sleep_until(signal, Time::of(until), has_result),
            None => scope::block_on(signal, Time::NEVER, has_result),
        };
    }

    /// Waits for the next result even if the scope has stopped. `None` once no job is left.
    pub(crate) fn join_next(&mut self) -> Option<thread::Result<T>> {
        if self.busy > 0 {
            crate::shield(|| self.wait(None));
        }
        self.take_result()
    }
}

impl<T> Queues<T> {
    fn run_next(&self) {
        let job = self.jobs.lock().pop_front().expect("one run for each job");
        let result = catch_unwind(AssertUnwindSafe(|| self.scope.run_isolated(job)));
        self.results.lock().push_back(result);
        self.finished.notify();
    }
}

/// Jobs are left only if the caller is panicking. None of them outlives the call.
impl<T> Drop for Workers<T> {
    fn drop(&mut self) {
        if self.busy > 0 {
            self.queues.scope.cancel_with("the crawl panicked");
        }
        while self.join_next().is_some() {}
    }
}
