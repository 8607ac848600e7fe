//! Tells a client that reads slowly from one that has stopped.
//!
//! The poller reports room only once a good part of the socket's buffer is free, which can be
//! megabytes. So a write that found no room is also tried again, several times per `write_timeout`.

use std::time::{Duration, Instant};

const TRIES: u32 = 8;
/// The kernel of a client that never reads may still take in a little more, but not this much.
const PROGRESS: usize = 256 << 10;

/// What has happened since the client last made room.
#[derive(Default)]
pub(super) struct Stall {
    next_try: Option<Instant>,
    tries: u32,
    sent: usize,
}

impl Stall {
    pub(super) fn next_try(&self) -> Option<Instant> {
        self.next_try
    }

    /// Notes that a write must wait. Returns `false` if `timeout` has run out.
    pub(super) fn wait(&mut self, now: Instant, timeout: Duration) -> bool {
        if self.next_try.is_none() {
            // Rounded up, so that the last try is never early.
            self.next_try = now.checked_add(timeout / TRIES + Duration::from_nanos(1));
        }
        self.tries < TRIES
    }

    /// Returns whether it is time for another try, and counts it.
    pub(super) fn try_again(&mut self, now: Instant) -> bool {
        let is_due = self.next_try.take_if(|at| *at <= now).is_some();
        self.tries += u32::from(is_due);
        is_due
    }

    pub(super) fn note_sent(&mut self, count: usize) {
        if self.tries > 0 {
            self.sent += count;
            if self.sent >= PROGRESS {
                *self = Stall::default();
            }
        }
    }
}
