//! Tells a client that reads slowly from one that has stopped.
//!
//! The poller reports room only once a good part of the socket's buffer is free, which can be
//! megabytes. So while a write waits, the bytes on their way to the client are sampled.

use std::time::Duration;

use super::socket::ClientSocket;
use crate::primitives::Time;

const SAMPLES_PER_TIMEOUT: u32 = 8;

/// A write that found no room.
pub(super) struct Stall {
    pub(super) next_sample: Time,
    moved_at: Time,
    /// `None` until the first sample, which most waits are too short to pay for.
    in_flight: Option<(u32, u32)>,
}

impl Stall {
    pub(super) fn new(now: Time, timeout: Duration) -> Stall {
        Stall {
            next_sample: now.plus(timeout / SAMPLES_PER_TIMEOUT),
            moved_at: now,
            in_flight: None,
        }
    }

    /// Takes a sample, and returns `false` if nothing has moved for `timeout`.
    pub(super) fn sample(
        &mut self,
        socket: &impl ClientSocket,
        now: Time,
        timeout: Duration,
    ) -> bool {
        let in_flight = Some((socket.unacknowledged(), socket.unread()));
        if self.in_flight != in_flight {
            (self.in_flight, self.moved_at) = (in_flight, now);
        }
        self.next_sample = now.plus(timeout / SAMPLES_PER_TIMEOUT + Duration::from_nanos(1));
        now < self.moved_at.plus(timeout)
    }
}
