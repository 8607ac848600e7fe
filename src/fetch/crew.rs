//! The workers of `fetch_all`. A job is one URL's turn at one host.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, unbounded};

use super::schedule::Host;
use super::visit::{Hop, Step, Visit};
use super::{Caller, Error, Shared};
use crate::Token;

/// Any `Instant` can take this much more.
const LONGEST_REST: Duration = Duration::from_secs(365 * 24 * 60 * 60);

pub(super) struct Item {
    /// As it was in the list.
    pub(super) url: String,
    pub(super) hop: Hop,
    pub(super) retries: u32,
}

type Job = (Host, Item);

pub(super) struct Outcome {
    pub(super) host: Host,
    pub(super) item: Item,
    pub(super) result: thread::Result<Result<Step, Error>>,
    /// How long the host should now be left alone.
    pub(super) rest: Duration,
}

/// What every job runs with.
#[derive(Clone)]
struct Context {
    shared: Arc<Shared>,
    scope: Token,
    caller: Caller,
}

impl Context {
    fn run(&self, (host, item): Job) -> Outcome {
        let (mut visit, options) = (Visit::new(&self.shared), &self.shared.options);
        let fetch = || visit.fetch_at(&host, item.hop.clone(), self.caller);
        let result = panic::catch_unwind(AssertUnwindSafe(|| self.scope.run(fetch)));
        let delay = (visit.crawl_delay.min(options.max_crawl_delay)).max(options.host_delay);
        let rest = match visit.made_contact {
            true => delay.min(LONGEST_REST),
            false => Duration::ZERO,
        };
        Outcome {
            host,
            item,
            result,
            rest,
        }
    }
}

/// The workers. They start on demand, and have all ended once this is dropped.
pub(super) struct Crew {
    context: Context,
    /// `None` dismisses one worker.
    jobs: (Sender<Option<Job>>, Receiver<Option<Job>>),
    outcomes: (Sender<Outcome>, Receiver<Outcome>),
    workers: Vec<JoinHandle<()>>,
    busy: usize,
}

impl Crew {
    pub(super) fn new(shared: &Arc<Shared>, caller: Caller) -> Crew {
        Crew {
            context: Context {
                shared: shared.clone(),
                scope: Token::inherit(),
                caller,
            },
            jobs: unbounded(),
            outcomes: unbounded(),
            workers: Vec::new(),
            busy: 0,
        }
    }

    /// The jobs whose outcomes have not been taken.
    pub(super) fn busy(&self) -> usize {
        self.busy
    }

    /// No send can fail, here or in a worker, since `self` holds both receivers.
    pub(super) fn start(&mut self, host: Host, item: Item) {
        let job = (host, item);
        self.busy += 1;
        // If the system refuses a thread, the job waits for another, or with none it runs here.
        if self.busy <= self.workers.len() || self.hire() || !self.workers.is_empty() {
            let _ = self.jobs.0.send(Some(job));
        } else {
            let _ = self.outcomes.0.send(self.context.run(job));
        }
    }

    fn hire(&mut self) -> bool {
        let context = self.context.clone();
        let (jobs, outcomes) = (self.jobs.1.clone(), self.outcomes.0.clone());
        let work = move || {
            while let Ok(Some(job)) = jobs.recv() {
                let _ = outcomes.send(context.run(job));
            }
        };
        let worker = thread::Builder::new()
            .name("hardstop-crawl".to_owned())
            .spawn(work);
        worker.map(|worker| self.workers.push(worker)).is_ok()
    }

    /// Waits for an outcome, for `patience` to pass, or for the scope to stop.
    pub(super) fn wait(&mut self, patience: Duration) -> Option<Outcome> {
        let outcome = if patience.is_zero() {
            self.outcomes.1.try_recv().ok()
        } else if self.busy > 0 {
            // A stop ends the jobs, and so this wait.
            self.outcomes.1.recv_timeout(patience).ok()
        } else {
            crate::sleep(patience).ok().and(None)
        };
        outcome.inspect(|_| self.busy -= 1)
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        if self.busy > 0 {
            self.context.scope.cancel_with("fetch_all panicked");
        }
        for _ in &self.workers {
            let _ = self.jobs.0.send(None);
        }
        for worker in self.workers.drain(..) {
            let _ = worker.join();
        }
    }
}
