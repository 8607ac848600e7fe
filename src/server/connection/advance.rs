//! What the socket and the clock do to a connection.

use std::io;
use std::time::Duration;

use super::inbox::{Inbox, ParseProgress};
use super::outbox::Outbox;
use super::socket::{ClientSocket, SocketEvents};
use super::stall::Stall;
use super::{Phase, ServerConnection};
use crate::primitives::Time;
use crate::server::error_reply::ErrorReply;

/// The bytes that a connection may move before the others get their turn.
const BYTES_PER_TURN: usize = 1 << 20;
/// A write counts as at least this many, or a turn could take thousands of system calls.
const WRITE_COST: usize = 8 << 10;
/// No event tells that the client has received everything.
const DELIVERY_POLL: Duration = Duration::from_millis(5);

impl<S: ClientSocket> ServerConnection<S> {
    pub(crate) fn note_events(&mut self, events: SocketEvents, now: Time) {
        if events.read_closed && !self.ready.read_closed {
            self.ready.read_closed = true;
            self.note_end_of_file(now);
        }
        self.ready.readable |= events.readable || events.read_closed;
        self.ready.writable |= events.writable;
        // A lingering connection has closed that direction itself.
        if events.write_closed && self.phase != Phase::Lingering {
            self.lose_client();
        }
    }

    /// Does all that can be done without waiting. Call it after every other change.
    pub(crate) fn advance(&mut self, now: Time) {
        let mut allowance = BYTES_PER_TURN;
        self.next_turn = Time::NEVER;
        while self.step(now, &mut allowance) || self.expire(now) {}
        self.count_buffered();
    }

    /// Returns whether there may be more to do.
    fn step(&mut self, now: Time, allowance: &mut usize) -> bool {
        if self.client_left {
            (self.outbox, self.stall) = (Outbox::default(), None);
        }
        let can_write = self.ready.writable && !self.outbox.is_empty();
        let reads = matches!(self.phase, Phase::Idle | Phase::Reading | Phase::Lingering);
        if *allowance == 0 && (can_write || (reads && self.ready.readable)) {
            self.next_turn = now;
            return false;
        }
        if can_write {
            self.write(now, allowance);
            return true;
        }
        match self.phase {
            Phase::Idle | Phase::Reading => return self.read_request(now, allowance),
            Phase::Lingering => return self.discard_input(now, allowance),
            Phase::Writing if self.outbox.is_empty() => {
                self.end_response(now);
                if self.inbox.is_empty() {
                    self.read(allowance);
                }
                self.has_sent_early |= !self.inbox.is_empty();
            }
            Phase::Streaming
                if self.outbox.is_empty()
                    && self.current.reader_due.is_some_and(|at| at <= now) =>
            {
                self.current.reader_due = None;
                self.effects.read_stream = Some(self.request_id);
            }
            Phase::Queued | Phase::Handling | Phase::Overdue | Phase::Streaming => {
                let may_have_left = self.ready.read_closed && !self.client_left;
                return may_have_left && self.outbox.push_probe(self.phase == Phase::Streaming);
            }
            Phase::Writing | Phase::Closed => return false,
        }
        true
    }

    fn write(&mut self, now: Time, allowance: &mut usize) {
        self.current.presumed_gone = None;
        let socket = self.socket.as_mut().expect("closing empties the outbox");
        match self.outbox.send(socket, BYTES_PER_TURN) {
            Ok(count) => {
                *allowance = allowance.saturating_sub(count.max(WRITE_COST));
                self.stall = None;
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.ready.writable = false;
                let timeout = self.context.limits.write_timeout;
                self.stall.get_or_insert(Stall::new(now, timeout));
            }
            Err(_) => self.lose_client(),
        }
    }

    fn read_request(&mut self, now: Time, allowance: &mut usize) -> bool {
        if !self.inbox.is_empty() && self.parse(now) {
            return true;
        }
        match self.read(allowance) {
            Some(0) if self.phase == Phase::Reading => self.refuse_and_close(ErrorReply::CUT_SHORT),
            Some(0) => self.close("the client left"),
            Some(_) => {}
            None if !self.draining || self.phase == Phase::Reading => return false,
            None if self.has_sent_early || self.is_delivering() => self.linger(now),
            None => self.close("it is idle"),
        }
        true
    }

    /// Returns whether that led to anything but a need for more bytes.
    fn parse(&mut self, now: Time) -> bool {
        match self.inbox.parse(&self.context, &mut self.current.mode) {
            Ok(ParseProgress::Request(request)) => self.admit(*request, now),
            Ok(ParseProgress::NeedsContinue) => self.outbox.push_continue(),
            Ok(ParseProgress::NeedsBytes) if self.inbox.is_empty() => return false,
            Ok(ParseProgress::NeedsBytes) if self.is_out_of_memory() => {
                self.refuse_and_close(ErrorReply::BUSY);
            }
            Ok(ParseProgress::NeedsBytes) => {
                if self.phase == Phase::Idle {
                    self.enter(Phase::Reading, now.plus(self.context.limits.read_timeout));
                }
                return false;
            }
            Err(refusal) => self.refuse_and_close(refusal),
        }
        true
    }

    /// Gives `None` if there is nothing to read yet, and zero if there never will be.
    fn read(&mut self, allowance: &mut usize) -> Option<usize> {
        let socket = self.socket.as_mut().filter(|_| self.ready.readable)?;
        match self.inbox.fill(socket) {
            Ok((count, filled)) => {
                // After a short read, more input brings a new event. An end of file may not.
                self.ready.readable = filled || self.ready.read_closed;
                *allowance = allowance.saturating_sub(count);
                Some(count)
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock && !self.client_left => {
                self.ready.readable = false;
                None
            }
            Err(_) => {
                self.lose_client();
                Some(0)
            }
        }
    }

    fn discard_input(&mut self, now: Time, allowance: &mut usize) -> bool {
        let count = self.read(allowance);
        self.has_sent_early |= !self.inbox.is_empty();
        self.inbox = Inbox::default();
        // A shutdown waits only for a client that may send more, or is still owed some bytes.
        let may_end = count.is_none() && self.draining && !self.has_sent_early;
        if may_end && self.is_delivering() {
            self.next_turn = now.plus(DELIVERY_POLL);
        } else if may_end || count == Some(0) {
            self.close("the response has ended");
        }
        count.is_some()
    }

    fn is_delivering(&self) -> bool {
        self.socket
            .as_ref()
            .is_some_and(|it| it.unacknowledged() > 0)
    }

    /// Acts on a time that has come, and returns whether there was one.
    fn expire(&mut self, now: Time) -> bool {
        if let (Some(stall), Some(socket)) = (&mut self.stall, &self.socket)
            && stall.next_sample <= now
        {
            // Where the system shows no queues, only another write can find that there is room.
            self.ready.writable = true;
            if !stall.sample(socket, now, self.context.limits.write_timeout) {
                self.close("the client stopped reading");
            }
        } else if self.current.presumed_gone.is_some_and(|at| at <= now) {
            self.lose_client();
        } else if self.expires <= now {
            self.expire_phase(now);
        } else {
            return false;
        }
        true
    }

    fn expire_phase(&mut self, now: Time) {
        match self.phase {
            Phase::Reading => self.refuse_and_close(ErrorReply::TOO_SLOW),
            Phase::Queued if !self.has_caller_given_up(now) => self.refuse(ErrorReply::BUSY),
            Phase::Queued | Phase::Handling => self.time_out(now),
            Phase::Overdue => self.send_default_timeout_reply(),
            Phase::Streaming => {
                self.count_timeout();
                self.close("the stream ran out of time");
            }
            Phase::Idle | Phase::Writing | Phase::Lingering | Phase::Closed => {
                self.close("it is idle");
            }
        }
    }
}
