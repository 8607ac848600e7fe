//! How long a blocked call has seen nothing move.
//!
//! Readiness alone would miss a slow upload: the kernel calls a socket writable only once a third of
//! its buffer is free, and the reply cannot come until all of it has drained. So the queues between
//! the two ends are sampled, for as long as they hold anything.

use socket2::Socket;

use crate::error::{Error, Timeout};
use crate::primitives::{Time, now};
use crate::sys::queues::{unread_by_peer, unsent};

const SAMPLES_PER_TIMEOUT: u32 = 8;

pub(super) struct Idleness {
    timeout: Timeout,
    moved_at: Time,
    unsent: u32,
    /// `None` until the first sample, which most waits are too short to pay for.
    unread: Option<u32>,
}

impl Idleness {
    pub(super) fn new(timeout: Timeout, socket: &Socket) -> Idleness {
        Idleness {
            timeout,
            moved_at: now(),
            unsent: unsent(socket),
            unread: None,
        }
    }

    pub(super) fn next_look(&self) -> Time {
        let expiry = self.moved_at.plus(self.timeout.budget);
        match (self.unsent, self.unread) {
            (0, Some(0)) => expiry,
            _ => expiry.min(now().plus(self.timeout.budget / SAMPLES_PER_TIMEOUT)),
        }
    }

    pub(super) fn check(&mut self, socket: &Socket) -> Result<(), Error> {
        let (now, unsent, unread) = (now(), unsent(socket), unread_by_peer(socket));
        if unsent != self.unsent || self.unread.is_some_and(|before| before != unread) {
            self.moved_at = now;
        }
        (self.unsent, self.unread) = (unsent, Some(unread));
        match now < self.moved_at.plus(self.timeout.budget) {
            true => Ok(()),
            false => Err(Error::Timeout(self.timeout.clone())),
        }
    }
}
