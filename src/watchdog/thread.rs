//! The watchdog thread, which fires the system clock's timers.
//!
//! Invariants:
//! 1. While the wheel has an entry, the thread exists. It is started and it exits under the lock.
//! 2. It looks at the wheel again no later than `wakes_at`. Whoever files something earlier lowers
//!    `wakes_at` and notifies it.
//! 3. Deadlines round up to a tick and the time rounds down, so nothing fires early.
//!
//! Locks: `Watchdog::state` is a leaf. Targets fire with it released.

use std::time::Duration;

use super::wheel::Wheel;
use super::{Key, Target, dispatch, fire};
use crate::error::{Error, Resource};
use crate::primitives::{self, Condvar, Global, Mutex, MutexGuard, Time, now};
use crate::sys;

const TICK_NANOS: u64 = 1 << 14;
const IDLE_EXIT: Duration = Duration::from_secs(60);
/// Timers fired or moved per hold of the lock, so that a burst does not shut out threads that are filing.
const BATCH: usize = 64;
/// `wakes_at` while the thread is not asleep: earlier than any deadline, so nobody notifies it.
const AWAKE: Time = Time(i64::MIN);

static WATCHDOG: Global<Watchdog> = Global::new(Watchdog::new);

struct Watchdog {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    wheel: Wheel<Target>,
    /// `None` while there is no thread.
    wakes_at: Option<Time>,
    emptied_at: Time,
    activity: Activity,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Activity {
    pub(crate) wakeups: u64,
    pub(crate) fired: u64,
    pub(crate) total_lateness: Duration,
    pub(crate) max_lateness: Duration,
}

impl Watchdog {
    fn new() -> Watchdog {
        Watchdog {
            state: Mutex::new(State {
                wheel: Wheel::new(),
                wakes_at: None,
                emptied_at: Time(0),
                activity: Activity::default(),
            }),
            changed: Condvar::default(),
        }
    }

    fn wake_by(&self, mut state: MutexGuard<'_, State>, time: Time) {
        if state.wakes_at.is_some_and(|wakes_at| time < wakes_at) {
            state.wakes_at = Some(AWAKE);
            drop(state);
            self.changed.notify_one();
        }
    }
}

pub(super) fn file(at: Time, target: Target) -> Result<Key, Error> {
    if !primitives::TIME_PASSES {
        return Ok(Key::NONE);
    }
    let watchdog = WATCHDOG.get();
    let mut state = watchdog.state.lock();
    if state.wakes_at.is_none() {
        primitives::spawn("hardstop-watchdog", None, run)
            .map_err(|error| Error::saturated(Resource::Watchdog(error.kind()), 0))?;
        state.wakes_at = Some(AWAKE);
    }
    let tick = at.nanos_since(Time(0)).div_ceil(TICK_NANOS);
    let key = state.wheel.insert(tick, target);
    let first_work = time_of(state.wheel.next_tick_for(tick));
    watchdog.wake_by(state, first_work);
    Ok(key)
}

pub(super) fn unfile(key: Key, is_mine: impl FnOnce(&Target) -> bool) {
    let watchdog = WATCHDOG.get();
    let mut state = watchdog.state.lock();
    if state.wheel.remove_if(key, is_mine).is_some() && state.wheel.is_empty() {
        state.emptied_at = now();
        let exit = state.emptied_at.plus(IDLE_EXIT);
        watchdog.wake_by(state, exit);
    }
}

pub(crate) fn activity() -> Activity {
    WATCHDOG.get().state.lock().activity
}

fn time_of(tick: u64) -> Time {
    Time(i64::try_from(tick * TICK_NANOS).unwrap_or(i64::MAX))
}

fn run() {
    sys::scheduler::wake_punctually();
    let watchdog = WATCHDOG.get();
    let mut due = Vec::with_capacity(BATCH);
    let mut state = watchdog.state.lock();
    loop {
        let now = now();
        state.take_due(now, &mut due);
        if !due.is_empty() {
            let fire_all = || due.drain(..).for_each(|due| fire(&due));
            MutexGuard::unlocked(&mut state, || dispatch::without_wakers(fire_all));
            continue;
        }
        if state.wheel.prepare(BATCH) {
            MutexGuard::bump(&mut state);
            continue;
        }
        let exit = state.emptied_at.plus(IDLE_EXIT);
        let wakes_at = match state.wheel.next_tick() {
            Some(tick) => time_of(tick),
            None if now < exit => exit,
            None => break,
        };
        state.wakes_at = Some(wakes_at);
        watchdog.changed.wait_until(&mut state, wakes_at);
        state.wakes_at = Some(AWAKE);
        state.activity.wakeups += 1;
    }
    state.wakes_at = None;
}

impl State {
    fn take_due(&mut self, now: Time, due: &mut Vec<Target>) {
        let now_tick = now.nanos_since(Time(0)) / TICK_NANOS;
        while due.len() < BATCH
            && let Some((key, tick)) = self.wheel.due(now_tick)
        {
            due.extend(self.wheel.remove_if(key, |_| true));
            self.activity.record(now.since(time_of(tick)));
            if self.wheel.is_empty() {
                self.emptied_at = now;
            }
        }
    }
}

impl Activity {
    fn record(&mut self, lateness: Duration) {
        self.fired += 1;
        self.total_lateness = self.total_lateness.saturating_add(lateness);
        self.max_lateness = self.max_lateness.max(lateness);
    }
}
