//! A request's way to a worker, and the race to answer it.
//!
//! Invariants:
//! 1. Only the current ticket can change a connection. Whenever the server goes on without the
//!    holder, it voids that ticket, so a late result can reach neither this request nor the next.
//! 2. A request is part of `load` while the queue or a worker holds it. A worker that was left
//!    behind is part of `load` and of `stuck` until it returns.
//! 3. A worker leaves `load` before its response is sent, so the client's next request finds room.

use std::io::Read;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use http::{Request, response};

use super::{Connection, Phase};
use crate::Token;
use crate::server::body::Bytes;
use crate::server::budget;
use crate::server::outbox::Framing;
use crate::server::refusal::Refusal;
use crate::server::timers::earliest;
use crate::server::wire::Wire;

/// How long `on_timeout` may take.
pub(in crate::server) const REPLY_TIMEOUT: Duration = Duration::from_secs(1);

/// The right to act on one request.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Ticket(u64);

impl Ticket {
    pub(super) const VOID: Ticket = Ticket(u64::MAX);
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Holder {
    Queue,
    Worker,
}

pub(crate) enum Work {
    /// With the time at which its caller stops waiting.
    Request(Box<Request<Vec<u8>>>, Option<Instant>),
    Stream(Box<Stream>),
}

/// A response body that is being read.
pub(crate) struct Stream {
    pub(in crate::server) reader: Box<dyn Read + Send>,
    pub(in crate::server) scope: Token,
    /// What remains of a stated length.
    pub(in crate::server) left: Option<u64>,
    /// Whether it began in the grace, and so is not cut by the stop that came before it.
    pub(in crate::server) is_partial: bool,
}

/// What a worker brings when it picks a request up.
pub(crate) struct Begin {
    pub(crate) scope: Token,
    pub(crate) deadline: Option<Instant>,
}

/// What became of a handler.
pub(crate) enum Answer<'a> {
    Response(&'a response::Parts, Bytes),
    TimedOut,
    Refused(Refusal),
}

impl<W: Wire> Connection<W> {
    pub(super) fn admit(&mut self, mut request: Box<Request<Vec<u8>>>, size: usize, now: Instant) {
        let (limits, counters) = (&self.context.limits, &self.context.counters);
        counters.requests.fetch_add(1, Relaxed);
        let room = limits.workers.saturating_add(limits.queue);
        let take = |load| (load < room).then_some(load + 1);
        if counters.load.try_update(Relaxed, Relaxed, take).is_err() {
            return self.decline(Refusal::BUSY);
        }
        request.extensions_mut().insert(self.peer);
        let budget = budget::of_caller(request.headers());
        self.caller_leaves = budget.and_then(|budget| now.checked_add(budget));
        let may_time_out = budget.is_some() || limits.processing_timeout != Duration::MAX;
        if may_time_out && self.context.has_own_reply {
            let (head, body) = request.into_parts();
            self.head = Some(Box::new(head.clone()));
            *request = Request::from_parts(head, body);
        }
        self.expires = earliest(now.checked_add(limits.queue_timeout), self.caller_leaves);
        (self.phase, self.request_size, self.counted_timeout) = (Phase::Queued, size, false);
        self.enqueue(Work::Request(request, self.caller_leaves));
    }

    fn enqueue(&mut self, work: Work) {
        self.ticket.0 += 1;
        self.holder = Some(Holder::Queue);
        self.orders.work = Some((self.ticket, work));
    }

    /// Returns whether the handler is to run. If so, the worker must call `finish` or `open_stream`.
    pub(crate) fn begin(&mut self, ticket: Ticket, begin: Begin, now: Instant) -> bool {
        if ticket != self.ticket {
            return false;
        }
        if self.caller_leaves.is_some_and(|at| at <= now) {
            self.time_out(now);
            return false;
        }
        if self.is_over_budget() {
            self.decline(Refusal::BUSY);
            return false;
        }
        let grace = self.context.limits.grace;
        self.expires = begin.deadline.and_then(|it| it.checked_add(grace));
        (self.phase, self.holder) = (Phase::Handling, Some(Holder::Worker));
        self.scope = Some(begin.scope);
        true
    }

    /// Takes a worker's answer. Returns `false` if it is too late.
    pub(crate) fn finish(&mut self, ticket: Ticket, answer: Answer<'_>, now: Instant) -> bool {
        if !self.release(ticket) {
            return false;
        }
        match answer {
            Answer::Response(head, body) => drop(self.start_response(head, Some(body))),
            Answer::TimedOut => self.time_out(now),
            Answer::Refused(refusal) => self.decline(refusal),
        }
        true
    }

    /// Notes whether the holder of `ticket` has seen the deadline pass.
    pub(in crate::server) fn note_overrun(&mut self, ticket: Ticket, overran: bool) {
        if overran && ticket == self.ticket {
            self.count_timeout();
        }
    }

    /// Takes the work of `on_timeout`, or `None` if it failed.
    pub(in crate::server) fn reply(
        &mut self,
        ticket: Ticket,
        reply: Option<(&response::Parts, Bytes)>,
    ) {
        if ticket != self.ticket {
            return;
        }
        match reply {
            Some((head, body)) => drop(self.start_response(head, Some(body))),
            None => self.send_default_reply(),
        }
    }

    /// Sends the head of a streamed response. Unless that gives `NoBody`, the worker must go on
    /// to `end_stream` or `park`. `None` means that it is too late.
    pub(in crate::server) fn open_stream(
        &mut self,
        ticket: Ticket,
        head: &response::Parts,
    ) -> Option<Framing> {
        let framing = (ticket == self.ticket).then(|| self.start_response(head, None));
        if self.phase != Phase::Streaming || framing.is_none() {
            self.release(ticket);
        }
        framing
    }

    /// Queues a piece of a stream, and returns whether the stream is still wanted.
    pub(in crate::server) fn feed(&mut self, ticket: Ticket, piece: &[u8]) -> bool {
        if ticket == self.ticket {
            self.outbox.stream(piece);
        }
        ticket == self.ticket
    }

    /// Keeps the stream, and frees its worker, if the client has yet to take what was fed.
    pub(in crate::server) fn park(
        &mut self,
        ticket: Ticket,
        stream: Box<Stream>,
    ) -> Option<Box<Stream>> {
        if ticket != self.ticket || self.outbox.is_empty() {
            return Some(stream);
        }
        self.release(ticket);
        self.parked = Some(stream);
        None
    }

    pub(super) fn resume(&mut self) {
        if let Some(stream) = self.parked.take() {
            // A response that has begun is never refused.
            self.context.counters.load.fetch_add(1, Relaxed);
            self.enqueue(Work::Stream(stream));
        }
    }

    /// Like `begin`, for a stream that was parked.
    pub(in crate::server) fn take_up(&mut self, ticket: Ticket) -> bool {
        if ticket == self.ticket {
            self.holder = Some(Holder::Worker);
        }
        ticket == self.ticket
    }

    /// Ends a stream with its `last` bytes, or with a reset if there are none.
    pub(in crate::server) fn end_stream(&mut self, ticket: Ticket, last: Option<&[u8]>) {
        if !self.release(ticket) {
            return;
        }
        let Some(last) = last else {
            return self.close("the stream failed");
        };
        self.outbox.stream(last);
        (self.phase, self.expires) = (Phase::Writing, None);
    }

    /// A worker lets go. Returns whether its ticket was still good.
    fn release(&mut self, ticket: Ticket) -> bool {
        let counters = &self.context.counters;
        counters.load.fetch_sub(1, Relaxed);
        if ticket != self.ticket {
            counters.stuck.fetch_sub(1, Relaxed);
            return false;
        }
        self.holder = None;
        true
    }

    /// Goes on without whoever holds the request.
    pub(super) fn evict(&mut self) {
        let counters = &self.context.counters;
        match self.holder.take() {
            Some(Holder::Queue) => {
                counters.load.fetch_sub(1, Relaxed);
                match self.orders.work {
                    // A stream is left there, since dropping it is work for a worker.
                    _ if self.phase != Phase::Queued => {}
                    Some(_) => self.orders.work = None,
                    None => self.orders.withdraw = Some(self.ticket),
                }
            }
            Some(Holder::Worker) => drop(counters.stuck.fetch_add(1, Relaxed)),
            None => {}
        }
        self.ticket.0 += 1;
    }

    pub(super) fn time_out(&mut self, now: Instant) {
        self.count_timeout();
        let Some(head) = self.head.take() else {
            return self.send_default_reply();
        };
        self.evict();
        self.orders.overdue = Some((self.ticket, head));
        self.enter(Phase::Overdue, now, REPLY_TIMEOUT);
    }

    pub(super) fn count_timeout(&mut self) {
        if !std::mem::replace(&mut self.counted_timeout, true) {
            self.context.counters.timeouts.fetch_add(1, Relaxed);
        }
    }

    pub(super) fn start_response(
        &mut self,
        head: &response::Parts,
        body: Option<Bytes>,
    ) -> Framing {
        let is_stream = body.is_none();
        self.terms.keep_alive &=
            !self.draining && !self.context.limits.keep_alive_timeout.is_zero();
        let framing = self.outbox.respond(head, body, &mut self.terms);
        (self.head, self.request_size) = (None, 0);
        match is_stream && framing != Framing::NoBody {
            true => self.phase = Phase::Streaming,
            false => (self.phase, self.expires) = (Phase::Writing, None),
        }
        framing
    }
}
