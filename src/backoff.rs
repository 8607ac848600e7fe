//! Pauses that grow, for waiting on something that gives no event.

use std::sync::Arc;
use std::time::Duration;

use crate::error::Error;
use crate::primitives::{Time, now};
use crate::scope;

/// Exponential back-off on the system's clock: each pause is twice the last, up to a limit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backoff {
    next: Duration,
    longest: Duration,
}

impl Backoff {
    pub(crate) const fn new(first: Duration, longest: Duration) -> Backoff {
        Backoff {
            next: first,
            longest,
        }
    }

    /// The length of the next pause.
    pub(crate) fn next_pause(&mut self) -> Duration {
        let pause = self.next;
        self.next = pause.saturating_mul(2).min(self.longest);
        pause
    }

    /// When the next pause ends, if it begins now.
    pub(crate) fn next_end(&mut self) -> Time {
        now().plus(self.next_pause())
    }

    /// Sleeps for the next pause. Fails as soon as the current scope stops.
    pub(crate) fn sleep(&mut self) -> Result<(), Error> {
        scope::block_on(&Arc::default(), self.next_end(), || false)
    }
}
