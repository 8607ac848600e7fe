//! How long a blocked call has seen no byte move on its connection, in either direction.
//!
//! Readiness alone would miss a slow upload: the kernel calls a socket writable only once a third of
//! its buffer is free, and the reply cannot come until all of it has drained. It would also miss what
//! other threads move. So the connection's counts are sampled several times per timeout.

use super::connection::Connection;
use crate::error::{Error, Timeout};
use crate::primitives::{Time, now};
use crate::sys::queues::{traffic, unread_by_peer};

/// A move is dated by the sample that finds it, so a timeout is at most one interval late.
const SAMPLES_PER_TIMEOUT: u32 = 8;

pub(super) struct IdleTimer<'a> {
    connection: &'a Connection,
    timeout: Timeout,
    moved_at: Time,
    counts: (u32, u64),
    /// `None` until the first sample, which most waits are too short to pay for.
    unread_by_peer: Option<u32>,
}

impl<'a> IdleTimer<'a> {
    pub(super) fn start(timeout: Timeout, connection: &'a Connection) -> IdleTimer<'a> {
        IdleTimer {
            connection,
            timeout,
            counts: counts(connection),
            moved_at: now(),
            unread_by_peer: None,
        }
    }

    /// When to call [`check`](Self::check) next.
    pub(super) fn next_sample(&self) -> Time {
        let interval = self.timeout.budget() / SAMPLES_PER_TIMEOUT;
        self.expiry().min(now().plus(interval))
    }

    /// Takes a sample, and fails if nothing has moved for the whole timeout.
    pub(super) fn check(&mut self) -> Result<(), Error> {
        // The verdict is dated before the sample and a move after it, so neither is early.
        let has_expired = now() >= self.expiry();
        let counts = counts(self.connection);
        let unread = unread_by_peer(self.connection.socket());
        let peer_has_read = self.unread_by_peer.is_some_and(|before| before != unread);
        self.unread_by_peer = Some(unread);
        if counts != self.counts || peer_has_read {
            (self.counts, self.moved_at) = (counts, now());
        } else if has_expired {
            return Err(Error::Timeout(self.timeout.clone()));
        }
        Ok(())
    }

    fn expiry(&self) -> Time {
        self.moved_at.plus(self.timeout.budget())
    }
}

fn counts(connection: &Connection) -> (u32, u64) {
    (connection.transfers(), traffic(connection.socket()))
}
