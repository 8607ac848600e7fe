//! `fetch_all`. The calling thread owns the list and the schedule, and hands each worker one fetch
//! at a time, so nothing is shared but two channels.
//!
//! Invariant: a URL that has been taken from the list is in exactly one place until it is
//! reported: the schedule, or a job. Every job gives one outcome, and ends when its scope stops.

use std::panic;
use std::sync::Arc;
use std::time::Duration;

use super::crew::{Crew, Item, Outcome};
use super::schedule::Schedule;
use super::visit::{Hop, Step};
use super::{Caller, Error, Page, Shared, urls};
use crate::now;

const MAX_RETRIES: u32 = 4;
/// The longest wait before the first retry. It doubles, and is cut by up to half at random.
const BACK_OFF: Duration = Duration::from_millis(200);

type Each<'a> = dyn FnMut(String, Result<Page, Error>) + 'a;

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
    while crate::check().is_ok() && (list_has_more || crew.busy() > 0 || !schedule.is_empty()) {
        let (now, has_thread) = (now(), crew.busy() < options.threads);
        let mut patience = Duration::ZERO;
        if has_thread && let Some((host, item)) = schedule.take(now) {
            crew.start(host, item);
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
            settle(shared, outcome, &mut schedule, each);
        }
    }
    while crew.busy() > 0 {
        if let Some(outcome) = crew.wait(Duration::MAX) {
            settle(shared, outcome, &mut schedule, each);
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
    match Hop::first(&url) {
        Ok(hop) => queue(url, hop, schedule),
        Err(error) => each(url, Err(error)),
    }
}

fn queue(url: String, hop: Hop, schedule: &mut Schedule<Item>) {
    let (host, retries) = (urls::host_key(&hop.url).into(), 0);
    schedule.add(host, Item { url, hop, retries });
}

fn settle(shared: &Shared, outcome: Outcome, schedule: &mut Schedule<Item>, each: &mut Each<'_>) {
    let Outcome {
        host,
        mut item,
        result,
        rest,
    } = outcome;
    let result = match result.unwrap_or_else(|payload| panic::resume_unwind(payload)) {
        Ok(Step::Redirect(hop)) => {
            schedule.release(host, now() + rest, None);
            return queue(item.url, hop, schedule);
        }
        Ok(Step::Page(page)) => Ok(page),
        Err(error) => Err(error),
    };
    shared.counters.record(&result);
    if item.retries < MAX_RETRIES && result.as_ref().is_err_and(Error::is_saturated) {
        let back_off = (BACK_OFF * (1 << item.retries)).mul_f64(1.0 - fastrand::f64() / 2.0);
        item.retries += 1;
        schedule.release(host, now() + rest.max(back_off), Some(item));
    } else {
        schedule.release(host, now() + rest, None);
        each(item.url, result);
    }
}
