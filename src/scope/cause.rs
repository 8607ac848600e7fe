//! What a scope is limited by, and what stopped it.

use std::panic::Location;
use std::time::{Duration, Instant};

use crate::error::{Error, Timeout};
use crate::primitives::Time;

/// A deadline, with what its error will say.
#[derive(Clone, Copy)]
pub(super) struct Limit {
    pub(super) at: Time,
    /// Zero if the deadline had already passed when it was set.
    budget_nanos: u64,
    location: &'static Location<'static>,
}

/// A deadline as the user gives it.
#[derive(Clone, Copy)]
pub(super) enum When {
    After(Duration),
    At(Instant),
}

impl Limit {
    pub(super) const NONE: Limit = Limit {
        at: Time::NEVER,
        budget_nanos: u64::MAX,
        location: Location::caller(),
    };

    #[inline]
    pub(super) fn new(when: When, now: Time, location: &'static Location<'static>) -> Limit {
        let at = match when {
            When::After(timeout) => now.plus(timeout),
            When::At(deadline) => Time::of(deadline),
        };
        Limit {
            at,
            budget_nanos: at.nanos_since(now),
            location,
        }
    }

    #[inline]
    pub(super) fn began_expired(&self) -> bool {
        self.budget_nanos == 0
    }

    #[inline]
    pub(super) fn expiry(&self) -> Stop {
        let budget = Duration::from_nanos(self.budget_nanos);
        let cause = Error::Timeout(Timeout::after(budget, self.location));
        Stop { cause, at: self.at }
    }
}

/// A cause and its time. A scope may hear of two causes in either order; the earlier one wins.
#[derive(Clone)]
pub(super) struct Stop {
    pub(super) cause: Error,
    pub(super) at: Time,
}
