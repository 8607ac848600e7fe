//! A timer that its owner sets again and again.

use super::{Clock, Key, Target};
use crate::error::Error;
use crate::primitives::Time;

/// At most one entry in the system clock's wheel. Keep it behind a lock that its target takes when it fires.
pub(crate) struct Timer {
    key: Key,
    /// When the target will be fired, or `NEVER`.
    at: Time,
}

impl Timer {
    pub(crate) const UNSET: Timer = Timer {
        key: Key::NONE,
        at: Time::NEVER,
    };

    /// Makes sure that `target` is fired by `at`.
    pub(crate) fn set_by(&mut self, at: Time, target: Target) -> Result<(), Error> {
        if self.at <= at {
            return Ok(());
        }
        // The new entry goes in first, so the watchdog is not told of an empty wheel in between.
        let key = Clock::System.schedule(at, target.clone())?;
        // If the keys are equal, the old entry has fired, and the new one has taken its key.
        if key != self.key {
            self.clear(&target);
        }
        *self = Timer { key, at };
        Ok(())
    }

    /// Call this when the target is fired. The call may come from an entry that has been replaced,
    /// and then the newer one stays.
    pub(crate) fn fired(&mut self, now: Time) {
        if self.at <= now {
            *self = Timer::UNSET;
        }
    }

    pub(crate) fn clear(&mut self, target: &Target) {
        Clock::System.unschedule(self.key, |scheduled| scheduled.ptr_eq(target));
        *self = Timer::UNSET;
    }
}
