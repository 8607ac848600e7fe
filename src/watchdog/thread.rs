//! The watchdog thread, which fires the system clock's timers.
//!
//! The timers are kept in several shards, each a wheel behind its own lock, and a thread always uses
//! the same one. So threads that set deadlines do not wait for each other.
//!
//! Invariants:
//! 1. The watchdog visits a shard no later than its `visit_by`, which is no later than the shard's
//!    next work. Whoever brings `visit_by` forward asks the watchdog for that visit before it
//!    releases the shard, so nobody relies on a visit that has not been granted.
//! 2. A request is never lost. The watchdog clears `requested` before it visits the shards, and
//!    reads it again, under the lock that it sleeps or exits with, after it has.
//! 3. Deadlines round up to a tick and the time rounds down, so nothing fires early.
//!
//! Locks: a shard, then `Watchdog::control`. Timers fire with both released.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use crossbeam_utils::CachePadded;

use super::wheel::{self, Wheel};
use super::{Key, Target, dispatch, fire};
use crate::error::{Error, Resource};
use crate::primitives::{self, Condvar, Global, Mutex, Time, is_demoted, now, per_thread};
use crate::sys::cache::prefetch;
use crate::sys::scheduler;

const TICK_NANOS: u64 = 1 << 14;
/// A key holds the number of its shard above the wheel's own bits.
const SHARDS: usize = if cfg!(hardstop_loom) { 2 } else { 16 };
/// The watchdog learns within this time that a shard has emptied, and exits as long after that.
const IDLE_CHECK: Duration = Duration::from_secs(30);
/// Timers fired or moved per hold of a lock, so that a burst does not shut other threads out.
const BATCH: usize = 128;
/// Earlier than any deadline, so that nobody asks for a visit while the watchdog is awake anyway.
const AT_ONCE: Time = Time(i64::MIN);

static WATCHDOG: Global<Watchdog> = Global::new(Watchdog::new);

per_thread! {
    static OWN_SHARD: Cell<Option<usize>> = const { Cell::new(None) };
}

per_thread! {
    /// The last demoted watchdog that this thread has tried to replace.
    static TRIED_TO_REPLACE: Cell<u64> = const { Cell::new(0) };
}

struct Watchdog {
    shards: [CachePadded<Mutex<Shard>>; SHARDS],
    next_shard: AtomicUsize,
    /// Its thread's number, if that has a lower priority than it should and could not be given more.
    /// Otherwise 0. It is written under `control`.
    demoted: AtomicU64,
    control: Mutex<Control>,
    changed: Condvar,
}

struct Shard {
    wheel: Wheel<Target>,
    visit_by: Time,
    /// Whether it has held a timer since the last visit.
    was_used: bool,
    /// Whether a visit has been asked for because it became empty.
    has_reported_empty: bool,
    counters: Counters,
}

struct Control {
    /// The number of the thread that is the watchdog, if there is one.
    current: Option<u64>,
    started: u64,
    requested: Time,
    sleeps_until: Time,
    wakeups: u64,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Counters {
    pub(crate) wakeups: u64,
    pub(crate) fired: u64,
    pub(crate) total_nanos_late: u128,
    pub(crate) max_nanos_late: u64,
}

#[inline]
pub(super) fn schedule(at: Time, target: Target) -> Result<Key, Error> {
    if !primitives::TIME_PASSES {
        return Ok(Key::NONE);
    }
    let watchdog = WATCHDOG.get();
    let number = match OWN_SHARD.try_with(Cell::get) {
        Ok(Some(number)) => number,
        _ => watchdog.assign_shard(),
    };
    let tick = at.nanos_since(Time(0)).div_ceil(TICK_NANOS);
    let mut shard = watchdog.shards[number].lock();
    let (key, first_work) = shard.wheel.insert(tick, target);
    if let Err(no_watchdog) = watchdog.request_visit(&mut shard, time_of(first_work)) {
        shard.wheel.remove_if(key, |_| true);
        return Err(no_watchdog);
    }
    shard.was_used = true;
    drop(shard);
    // Only now, because another thread may have been starting the watchdog.
    if let demoted @ 1.. = watchdog.demoted.load(Relaxed) {
        watchdog.replace(demoted);
    }
    Ok(Key(key.0 | (number as u32) << wheel::KEY_BITS))
}

pub(super) fn unschedule(key: Key, is_mine: impl FnOnce(&Target) -> bool) {
    let watchdog = WATCHDOG.get();
    let mut shard = watchdog.shards[(key.0 >> wheel::KEY_BITS) as usize].lock();
    let key = Key(key.0 % (1 << wheel::KEY_BITS));
    let removed = shard.wheel.remove_if(key, is_mine);
    if removed.is_some() && shard.wheel.is_empty() && !shard.has_reported_empty {
        shard.has_reported_empty = true;
        // The watchdog exists, since this shard held a timer.
        let _ = watchdog.request_visit(&mut shard, now().plus(IDLE_CHECK));
    }
}

pub(crate) fn counters() -> Counters {
    let watchdog = WATCHDOG.get();
    let mut total = Counters {
        wakeups: watchdog.control.lock().wakeups,
        ..Counters::default()
    };
    for shard in &watchdog.shards {
        let part = shard.lock().counters;
        total.fired += part.fired;
        total.total_nanos_late += part.total_nanos_late;
        total.max_nanos_late = total.max_nanos_late.max(part.max_nanos_late);
    }
    total
}

/// Stops short of `NEVER`, which stands for an empty shard.
fn time_of(tick: u64) -> Time {
    Time(i64::try_from(tick * TICK_NANOS).unwrap_or(i64::MAX - 1))
}

impl Watchdog {
    fn new() -> Watchdog {
        Watchdog {
            shards: [(); SHARDS].map(|()| CachePadded::new(Mutex::new(Shard::new()))),
            next_shard: AtomicUsize::new(0),
            demoted: AtomicU64::new(0),
            control: Mutex::new(Control {
                current: None,
                started: 0,
                requested: Time::NEVER,
                sleeps_until: AT_ONCE,
                wakeups: 0,
            }),
            changed: Condvar::default(),
        }
    }

    /// Gives the calling thread its shard.
    #[cold]
    fn assign_shard(&self) -> usize {
        let number = self.next_shard.fetch_add(1, Relaxed) % SHARDS;
        let _ = OWN_SHARD.try_with(|own| own.set(Some(number)));
        number
    }

    /// A thread of low priority has started the watchdog. The first that can do better replaces it.
    #[cold]
    fn replace(&self, demoted: u64) {
        let has_tried = TRIED_TO_REPLACE.try_with(|tried| tried.replace(demoted) == demoted);
        if has_tried.unwrap_or(false) || is_demoted() {
            return;
        }
        let mut control = self.control.lock();
        if control.current == Some(demoted) && self.start(&mut control).is_ok() {
            self.changed.notify_all();
        }
    }

    fn record_priority(&self, number: u64, is_demoted: bool) {
        self.demoted
            .store(if is_demoted { number } else { 0 }, Relaxed);
    }

    #[inline]
    fn request_visit(&self, shard: &mut Shard, by: Time) -> Result<(), Error> {
        if shard.visit_by <= by {
            return Ok(());
        }
        self.bring_visit_forward(shard, by)
    }

    #[cold]
    fn bring_visit_forward(&self, shard: &mut Shard, by: Time) -> Result<(), Error> {
        let mut control = self.control.lock();
        if control.current.is_none() {
            self.start(&mut control)?;
        }
        shard.visit_by = by;
        control.requested = control.requested.min(by);
        if by < control.sleeps_until {
            control.sleeps_until = AT_ONCE;
            drop(control);
            self.changed.notify_all();
        }
        Ok(())
    }

    /// Starts a thread to be the watchdog, in place of any other.
    fn start(&self, control: &mut Control) -> Result<(), Error> {
        let number = control.started + 1;
        let run = move || scheduler::as_watchdog(|| WATCHDOG.get().run(number));
        primitives::spawn("hardstop-watchdog", None, run)
            .map_err(|error| Error::saturated(Resource::Watchdog(error.kind()), 0))?;
        control.started = number;
        control.current = Some(number);
        self.record_priority(number, is_demoted());
        Ok(())
    }

    /// The watchdog's life. `number` tells it whether it has been replaced.
    fn run(&self, number: u64) {
        let is_demoted = is_demoted();
        let (mut due, mut last_used) = (Vec::with_capacity(BATCH), now());
        let mut control = self.control.lock();
        while control.current == Some(number) {
            self.record_priority(number, is_demoted);
            control.requested = Time::NEVER;
            control.sleeps_until = AT_ONCE;
            drop(control);
            let next_visit = self.visit_shards(&mut due, &mut last_used);
            control = self.control.lock();
            if control.current != Some(number) {
                break;
            }
            let mut until = next_visit.min(control.requested);
            if until == Time::NEVER {
                until = last_used.plus(IDLE_CHECK);
                if until <= now() {
                    control.current = None;
                    return;
                }
            }
            if until != AT_ONCE {
                control.sleeps_until = until;
                self.changed.wait_until(&mut control, until);
                control.wakeups += 1;
            }
        }
        // This thread may have visited a shard after its successor did.
        control.requested = AT_ONCE;
        self.changed.notify_all();
    }

    /// Does a batch of work in each shard, and says when there is more.
    fn visit_shards(&self, due: &mut Vec<Target>, last_used: &mut Time) -> Time {
        let now = now();
        let mut next_visit = Time::NEVER;
        for shard in &self.shards {
            let mut shard = shard.lock();
            if shard.was_used {
                *last_used = now;
            }
            next_visit = next_visit.min(shard.visit(now, due));
            drop(shard);
            if !due.is_empty() {
                dispatch::without_wakers(|| due.drain(..).for_each(|target| fire(&target)));
            }
        }
        next_visit
    }
}

impl Shard {
    fn new() -> Shard {
        Shard {
            wheel: Wheel::new(),
            visit_by: Time::NEVER,
            was_used: false,
            has_reported_empty: false,
            counters: Counters::default(),
        }
    }

    /// Takes a batch of the timers that are due or, if there are none, moves a batch down the wheel.
    /// Returns when the next visit must be.
    fn visit(&mut self, now: Time, due: &mut Vec<Target>) -> Time {
        let now_tick = now.nanos_since(Time(0)) / TICK_NANOS;
        while due.len() < BATCH
            && let Some((key, tick)) = self.wheel.due(now_tick)
        {
            let target = self.wheel.remove_if(key, |_| true).expect("it is due");
            prefetch(target.as_ptr().cast());
            due.push(target);
            self.counters.record(now.nanos_since(time_of(tick)));
        }
        let has_more = due.len() == BATCH || (due.is_empty() && self.wheel.prepare(BATCH));
        self.visit_by = if has_more {
            AT_ONCE
        } else {
            self.wheel.next_tick().map_or(Time::NEVER, time_of)
        };
        self.was_used = !self.wheel.is_empty();
        self.has_reported_empty = false;
        self.visit_by
    }
}

impl Counters {
    fn record(&mut self, nanos_late: u64) {
        self.fired += 1;
        self.total_nanos_late += u128::from(nanos_late);
        self.max_nanos_late = self.max_nanos_late.max(nanos_late);
    }
}
