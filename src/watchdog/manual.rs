//! A clock that moves only when it is told to. Whoever moves it fires its timers.

use std::time::Duration;

use super::sleepers::Sleepers;
use super::wheel::Wheel;
use super::{Key, Target, fire};
use crate::primitives::{self, Mutex, MutexGuard, Time};

pub(crate) struct ManualClock {
    start: Time,
    state: Mutex<State>,
    pub(crate) sleepers: Sleepers,
}

struct State {
    now: Time,
    /// One tick is a nanosecond from `start`, so that tests can be exact.
    wheel: Wheel<(Time, Target)>,
}

impl ManualClock {
    pub(crate) fn new() -> ManualClock {
        let start = primitives::now();
        let state = Mutex::new(State {
            now: start,
            wheel: Wheel::new(),
        });
        ManualClock {
            start,
            state,
            sleepers: Sleepers::default(),
        }
    }

    pub(crate) fn now(&self) -> Time {
        self.state.lock().now
    }

    /// Returns once every timer that is due has fired, in order of expiry.
    pub(crate) fn advance(&self, duration: Duration) {
        let mut state = self.state.lock();
        state.now = state.now.plus(duration).min(Time(Time::NEVER.0 - 1));
        let now = state.now.nanos_since(self.start);
        // A timer leaves the wheel only after it has fired. Otherwise a second `advance` could
        // find nothing due and return while this one still held a timer that it had not fired.
        while let Some((key, _)) = state.wheel.due(now) {
            let (at, target) = state.wheel.get(key).expect("a due entry exists").clone();
            MutexGuard::unlocked(&mut state, || fire(&target));
            // Meanwhile the key may have gone to a new timer, even of the same target. That one is
            // for a later time, since `schedule` takes none that has passed.
            state.wheel.remove_if(key, |entry| entry.0 == at);
        }
    }

    pub(super) fn schedule(&self, at: Time, target: Target) -> Key {
        let mut state = self.state.lock();
        if at > state.now {
            let (key, _) = state.wheel.insert(at.nanos_since(self.start), (at, target));
            return key;
        }
        // The clock moved after the caller read it, and may never move again.
        drop(state);
        fire(&target);
        Key::NONE
    }

    pub(super) fn unschedule(&self, key: Key, is_mine: impl FnOnce(&Target) -> bool) {
        let mut state = self.state.lock();
        state.wheel.remove_if(key, |(_, target)| is_mine(target));
    }
}
