//! The clock that a scope's deadlines are measured on.

use std::sync::Arc;

use super::{Key, ManualClock, Target, thread};
use crate::error::Error;
use crate::primitives::{self, Time};

#[derive(Clone, Default)]
pub(crate) enum Clock {
    /// The system's monotonic clock, whose timers the watchdog thread fires.
    #[default]
    System,
    Manual(Arc<ManualClock>),
}

impl Clock {
    #[inline]
    pub(crate) fn now(&self) -> Time {
        match self {
            Clock::System => primitives::now(),
            Clock::Manual(clock) => clock.now(),
        }
    }

    /// Fires `target` once `at` has passed. Fails if the watchdog cannot be started.
    #[inline]
    pub(crate) fn schedule(&self, at: Time, target: Target) -> Result<Key, Error> {
        match self {
            Clock::System => thread::schedule(at, target),
            Clock::Manual(clock) => Ok(clock.schedule(at, target)),
        }
    }

    /// Withdraws a timer. Its key may have been reused, so `is_mine` must accept the target.
    #[inline]
    pub(crate) fn unschedule(&self, key: Key, is_mine: impl FnOnce(&Target) -> bool) {
        match self {
            _ if key == Key::NONE => {}
            Clock::System => thread::unschedule(key, is_mine),
            Clock::Manual(clock) => clock.unschedule(key, is_mine),
        }
    }

    #[inline]
    pub(crate) fn is_manual(&self) -> bool {
        matches!(self, Clock::Manual(_))
    }
}

impl PartialEq for Clock {
    #[inline]
    fn eq(&self, other: &Clock) -> bool {
        match (self, other) {
            (Clock::System, Clock::System) => true,
            (Clock::Manual(a), Clock::Manual(b)) => Arc::ptr_eq(a, b),
            _ => false,
        }
    }
}
