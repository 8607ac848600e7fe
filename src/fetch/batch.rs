//! The loop behind `fetch_all` and `crawl`. The calling thread owns the list and the schedule, and
//! hands each worker one attempt at a time.
//!
//! Each URL is reported exactly once, because its `Job` is never copied: it is in the schedule or
//! with a worker until `report` consumes it, and both are emptied before the call returns.

use std::collections::VecDeque;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{mem, thread};

use http::HeaderMap;

use super::attempt::{Attempt, Hop};
use super::error::{AttemptError, Error};
use super::options::CallSite;
use super::page::Page;
use super::schedule::{Host, Schedule, nth_pause};
use super::shared::Shared;
use super::urls::host_key;
use super::workers::Workers;
use crate::backoff::Backoff;

/// A resting host is remembered even with nothing waiting, so their number needs its own bound.
const MAX_RESTING_HOSTS: usize = 65_536;
/// How often a URL is tried again after `Saturated`.
const MAX_RETRIES: u32 = 4;
/// Each of these pauses is cut by up to half, at random.
const RETRY_PAUSES: Backoff = Backoff::new(Duration::from_millis(200), Duration::MAX);

/// The URLs that a [`crawl`](super::Fetcher::crawl) has yet to fetch.
#[derive(Debug)]
pub struct Frontier(VecDeque<String>);

impl Frontier {
    /// Adds an absolute URL. It is fetched as often as it is added, so keep a set of those seen.
    pub fn push(&mut self, url: impl Into<String>) {
        self.0.push_back(url.into());
    }
}

type Callback<'a> = dyn FnMut(String, Result<Page, Error>, &mut Frontier) + 'a;

struct Job {
    /// As the user gave it.
    url: String,
    is_from_list: bool,
    hop: Hop,
    retries: u32,
}

/// How a worker's attempt ended.
struct Outcome {
    host: Host,
    /// How long the host should now be left alone.
    rest: Duration,
    job: Job,
    result: Result<Page, AttemptError>,
}

struct Batch<'a> {
    shared: &'a Arc<Shared>,
    call_site: CallSite,
    each: &'a mut Callback<'a>,
    frontier: Frontier,
    schedule: Schedule<Job>,
    workers: Workers<Outcome>,
    /// How many unreported jobs came from the list, and how many from the frontier.
    from_list: usize,
    from_frontier: usize,
}

pub(super) fn run<'a>(
    shared: &'a Arc<Shared>,
    call_site: CallSite,
    list: &mut dyn Iterator<Item = String>,
    each: &'a mut Callback<'a>,
) -> Result<(), crate::Error> {
    let mut batch = Batch {
        shared,
        call_site,
        each,
        frontier: Frontier(VecDeque::new()),
        schedule: Schedule::new(),
        workers: Workers::new(shared.options.threads),
        from_list: 0,
        from_frontier: 0,
    };
    batch.run_until_done(list);
    while let Some(outcome) = batch.workers.join_next() {
        batch.settle(outcome);
    }
    if let Err(stop) = crate::remaining() {
        batch.report_unfinished(&stop);
        return Err(stop);
    }
    Ok(())
}

impl Batch<'_> {
    /// Returns early if the scope stops.
    fn run_until_done(&mut self, list: &mut dyn Iterator<Item = String>) {
        let mut list_has_more = true;
        while crate::check().is_ok() {
            if let Some(url) = self.frontier.0.pop_front() {
                self.add(url, false);
                continue;
            }
            if !list_has_more && self.schedule.is_empty() && self.workers.busy() == 0 {
                return;
            }
            let has_thread = self.workers.busy() < self.shared.options.threads;
            let has_started = has_thread && self.start_next();
            // The list is read only for an idle thread, unless the frontier could keep them all busy.
            let needs_more = (has_thread && !has_started) || self.from_frontier > 0;
            if needs_more && list_has_more && self.has_room() {
                match list.next() {
                    Some(url) => self.add(url, true),
                    None => list_has_more = false,
                }
            } else if !has_started {
                let next_wake = self.schedule.next_wake().filter(|_| has_thread);
                self.workers.wait(next_wake);
            }
            if let Some(outcome) = self.workers.take_result() {
                self.settle(outcome);
            }
        }
    }

    /// Whether another URL may be taken from the list. The frontier does not count, so a long run
    /// of one host in it holds up nobody else.
    fn has_room(&self) -> bool {
        let look_ahead = self.shared.options.look_ahead;
        self.from_list < look_ahead.saturating_add(self.workers.busy())
            && self.schedule.resting_hosts() < MAX_RESTING_HOSTS.max(look_ahead)
    }

    fn add(&mut self, url: String, is_from_list: bool) {
        let hop = match Hop::first(&url) {
            Ok(hop) => hop,
            Err(error) => return self.report(url, Err(error)),
        };
        *self.unreported(is_from_list) += 1;
        let host = queue_name(host_key(&hop.url));
        let job = Job {
            url,
            is_from_list,
            hop,
            retries: 0,
        };
        self.schedule.push_back(host, job);
    }

    fn unreported(&mut self, is_from_list: bool) -> &mut usize {
        if is_from_list {
            &mut self.from_list
        } else {
            &mut self.from_frontier
        }
    }

    /// Hands a worker the next job whose host is free, and says whether there was one.
    fn start_next(&mut self) -> bool {
        let now = crate::now();
        while let Some((host, mut job)) = self.schedule.take(now) {
            let turn = match self.shared.turns.take(&host, now) {
                Ok(turn) => turn,
                Err(until) => {
                    self.retry_at(until, host, job);
                    continue;
                }
            };
            let (shared, call_site) = (self.shared.clone(), self.call_site);
            self.workers.start(move || {
                let mut attempt = Attempt::new(&shared, Some(&host));
                let result = attempt.run(&mut job.hop, HeaderMap::new(), call_site);
                let rest = attempt.rest();
                turn.end(rest);
                Outcome {
                    host,
                    rest,
                    job,
                    result,
                }
            });
            return true;
        }
        false
    }

    /// Releases a busy host, with `job` as the first to run after its rest.
    fn retry_at(&mut self, until: Instant, host: Host, job: Job) {
        self.schedule.push_front(host.clone(), job);
        self.schedule.release(host, until);
    }

    fn settle(&mut self, outcome: thread::Result<Outcome>) {
        let Outcome {
            host,
            rest,
            mut job,
            result,
        } = outcome.unwrap_or_else(|panic| resume_unwind(panic));
        let now = crate::now();
        let result = match result {
            Err(AttemptError::Postponed { host: next, until }) => {
                let until = until.filter(|_| *next == *host).unwrap_or(now);
                self.schedule.release(host, until.max(now + rest));
                let next = queue_name(next);
                return self.schedule.push_front(next, job);
            }
            Err(AttemptError::Failed(error))
                if error.is_saturated() && job.retries < MAX_RETRIES =>
            {
                self.shared.counters.record(&Err(error));
                let pause = nth_pause(RETRY_PAUSES, job.retries);
                let pause = pause.mul_f64(1.0 - fastrand::f64() / 2.0);
                job.retries += 1;
                return self.retry_at(now + rest.max(pause), host, job);
            }
            Err(AttemptError::Failed(error)) => Err(error),
            Ok(page) => Ok(page),
        };
        self.schedule.release(host, now + rest);
        *self.unreported(job.is_from_list) -= 1;
        self.report(job.url, result);
    }

    fn report(&mut self, url: String, result: Result<Page, Error>) {
        self.shared.counters.record(&result);
        (self.each)(url, result, &mut self.frontier);
    }

    /// Gives `stop` as the result of all that is left, and once more of what the callback then adds.
    fn report_unfinished(&mut self, stop: &crate::Error) {
        let mut urls = mem::take(&mut self.frontier.0);
        urls.extend(self.schedule.clear().map(|job| job.url));
        for _ in 0..2 {
            for url in urls {
                (self.each)(url, Err(stop.clone().into()), &mut self.frontier);
            }
            urls = mem::take(&mut self.frontier.0);
        }
    }
}

/// A URL with no host waits for nobody, so it gets a queue to itself, under a name that no host has.
fn queue_name(host: String) -> Host {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    if host.is_empty() {
        format!("#{}", NEXT.fetch_add(1, Relaxed)).into()
    } else {
        host.into()
    }
}
