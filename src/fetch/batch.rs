//! `fetch_all`. The calling thread owns the list and the schedule, and hands each worker one fetch
//! at a time, so nothing is shared but two channels.
//!
//! Invariant: a URL that has been taken from the list is in exactly one place until it is
//! reported: the schedule, or a job. Every job gives one outcome, and ends when its scope stops.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, unbounded};

use super::schedule::{Host, Schedule};
use super::visit::Visit;
use super::{Caller, Error, Page, Shared, urls};
use crate::{Token, now};

const MAX_RETRIES: u32 = 4;
/// The longest wait before the first retry. It doubles, and is cut by up to half at random.
const BACK_OFF: Duration = Duration::from_millis(200);
/// Any `Instant` can take this much more.
const LONGEST_REST: Duration = Duration::from_secs(365 * 24 * 60 * 60);

type Each<'a> = dyn FnMut(String, Result<Page, Error>) + 'a;

struct Item {
    url: String,
    retries: u32,
}

struct Job {
    host: Host,
    item: Item,
}

struct Outcome {
    host: Host,
    item: Item,
    result: thread::Result<Result<Page, Error>>,
    rest: Duration,
}

pub(super) fn run(
    shared: &Arc<Shared>,
    caller: Caller,
    list: &mut dyn Iterator<Item = String>,
    each: &mut Each<'_>,
) -> Result<(), crate::Error> {
    let options = &shared.options;
    let mut schedule = Schedule::new(options.look_ahead);
    let mut crew = Crew::new(shared, caller);
    let mut list_has_more = true;
    while crate::check().is_ok() && (list_has_more || crew.busy > 0 || !schedule.is_empty()) {
        let (now, has_thread) = (now(), crew.busy < options.threads);
        let mut patience = Duration::ZERO;
        if has_thread && let Some((host, item)) = schedule.take(now) {
            crew.start(Job { host, item });
        } else if has_thread && list_has_more && schedule.has_room() {
            match list.next() {
                Some(url) => enter(url, &mut schedule, each),
                None => list_has_more = false,
            }
        } else {
            let wake = schedule.next_wake().filter(|_| has_thread);
            patience = wake.map_or(Duration::MAX, |wake| wake - now);
        }
        if let Some(outcome) = crew.wait(patience) {
            settle(outcome, &mut schedule, each);
        }
    }
    while crew.busy > 0 {
        if let Some(outcome) = crew.wait(Duration::MAX) {
            settle(outcome, &mut schedule, each);
        }
    }
    let Err(stop) = crate::remaining() else {
        return Ok(());
    };
    for item in schedule.into_waiting() {
        each(item.url, Err(stop.clone().into()));
    }
    Err(stop)
}

fn enter(url: String, schedule: &mut Schedule<Item>, each: &mut Each<'_>) {
    match urls::parse(&url) {
        Ok(parsed) => schedule.add(urls::host_key(&parsed).into(), Item { url, retries: 0 }),
        Err(error) => each(url, Err(error)),
    }
}

fn settle(outcome: Outcome, schedule: &mut Schedule<Item>, each: &mut Each<'_>) {
    let Outcome {
        host,
        mut item,
        result,
        rest,
    } = outcome;
    let result = result.unwrap_or_else(|payload| panic::resume_unwind(payload));
    if item.retries < MAX_RETRIES && result.as_ref().is_err_and(Error::is_saturated) {
        let back_off = (BACK_OFF * (1 << item.retries)).mul_f64(1.0 - fastrand::f64() / 2.0);
        item.retries += 1;
        schedule.release(host, now() + rest.max(back_off), Some(item));
    } else {
        schedule.release(host, now() + rest, None);
        each(item.url, result);
    }
}

/// What every job runs with.
#[derive(Clone)]
struct Context {
    shared: Arc<Shared>,
    scope: Token,
    caller: Caller,
}

impl Context {
    fn run(&self, Job { host, item }: Job) -> Outcome {
        let (mut visit, options) = (Visit::new(&self.shared), &self.shared.options);
        let fetch = || self.scope.run(|| visit.fetch(&item.url, self.caller));
        let result = panic::catch_unwind(AssertUnwindSafe(fetch));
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
struct Crew {
    context: Context,
    /// `None` dismisses one worker.
    jobs: (Sender<Option<Job>>, Receiver<Option<Job>>),
    outcomes: (Sender<Outcome>, Receiver<Outcome>),
    workers: Vec<JoinHandle<()>>,
    busy: usize,
}

impl Crew {
    fn new(shared: &Arc<Shared>, caller: Caller) -> Crew {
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

    /// No send can fail, here or in a worker, since `self` holds both receivers.
    fn start(&mut self, job: Job) {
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
    fn wait(&mut self, patience: Duration) -> Option<Outcome> {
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
