//! One connection, as a state machine with no thread, lock or clock of its own.
//!
//! ```text
//!            +-----------------------------------------------+
//!            v                                               |
//! Idle -> Reading -> Queued -> Handling -> Streaming ---> Writing -> Lingering -> Closed
//!            |         |        |    |                     ^ ^ ^
//!            |         +--------|----+-> Overdue ----------+ | |
//!            |         |        +----------------------------+ |
//!            +---------+---------------------------------------+
//! ```
//!
//! Any phase can also go straight to `Closed`. This file has what the socket and the clock do to a
//! connection, and `exchange.rs` has what workers do to it.
//!
//! Invariants:
//! 1. Only `start_response` queues a response, and it leaves the phases that allow one. So each
//!    request gets exactly one.
//! 2. Nothing here runs or drops user code. That is left to the caller, as [`Orders`].
//! 3. Nothing is read while a request is under way, so pipelined requests wait in the kernel.

mod exchange;
mod stall;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use http::{Response, request};

use super::builder::Limits;
use super::inbox::{Inbox, Parsed};
use super::outbox::{Outbox, Terms};
use super::refusal::Refusal;
use super::stats::Counters;
use super::timers::earliest;
use super::wire::Wire;
use super::{Body, timeout_reply};
use crate::Token;
use exchange::Holder;
pub(super) use exchange::REPLY_TIMEOUT;
pub(crate) use exchange::{Answer, Begin, Stream, Ticket, Work};
use stall::Stall;

/// The bytes that a connection may move before the others get their turn.
const TURN: usize = 1 << 20;
/// A write counts as at least this many, or a turn could take thousands of system calls.
const WRITE_COST: usize = 8 << 10;
/// Closing with unread input sends a reset, which can destroy the last response. So the client
/// gets this long to stop sending.
const LINGER: Duration = Duration::from_secs(5);
/// No event tells that the client has received everything.
const DELIVERY_POLL: Duration = Duration::from_millis(5);

/// What the connections of a server share.
pub(crate) struct Context {
    pub(crate) limits: Limits,
    pub(crate) counters: Counters,
    /// Whether there is an `on_timeout` to make the timeout reply.
    pub(crate) has_own_reply: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Idle,
    Reading,
    Queued,
    Handling,
    /// The handler is out of time, and `on_timeout` is making the reply.
    Overdue,
    Streaming,
    Writing,
    Lingering,
    Closed,
}

/// What the poller has reported. It may be stale.
#[derive(Clone, Copy, Default)]
pub(crate) struct Readiness {
    pub(crate) readable: bool,
    pub(crate) writable: bool,
    pub(crate) read_closed: bool,
    pub(crate) failed: bool,
}

/// What the caller must do once it has released the connection's lock.
#[derive(Default)]
pub(crate) struct Orders {
    /// To queue for a worker.
    pub(crate) work: Option<(Ticket, Work)>,
    /// A request to take out of that queue.
    pub(crate) withdraw: Option<Ticket>,
    /// To cancel, with the reason if it is an early end.
    pub(crate) cancel: Option<(Token, Option<&'static str>)>,
    /// To pass to `on_timeout`.
    pub(crate) overdue: Option<(Ticket, Box<request::Parts>)>,
}

pub(crate) struct Connection<W> {
    /// `None` once closed.
    wire: Option<W>,
    peer: SocketAddr,
    context: Arc<Context>,
    phase: Phase,
    /// When the phase runs out of time.
    expires: Option<Instant>,
    stall: Stall,
    /// When to go on, if it stopped with more to do.
    yielded: Option<Instant>,
    ready: Readiness,
    inbox: Inbox,
    outbox: Outbox,
    terms: Terms,
    /// The server is shutting down.
    draining: bool,
    /// The client has sent more than the last response answers.
    sends_ahead: bool,
    /// This connection's share of `Counters::buffered`.
    charged: usize,

    ticket: Ticket,
    holder: Option<Holder>,
    request_size: usize,
    /// A copy of the request's head, if `on_timeout` may need it.
    head: Option<Box<request::Parts>>,
    /// The end of the budget that the request's headers gave.
    caller_leaves: Option<Instant>,
    counted_timeout: bool,
    scope: Option<Token>,
    /// A stream that waits for the client to make room.
    parked: Option<Box<Stream>>,
    orders: Orders,
}

impl<W: Wire> Connection<W> {
    pub(crate) fn new(wire: W, peer: SocketAddr, context: Arc<Context>, now: Instant) -> Self {
        let limits = &context.limits;
        let patience = match limits.keep_alive_timeout {
            Duration::ZERO => limits.read_timeout,
            keep_alive => keep_alive.min(limits.read_timeout),
        };
        Connection {
            wire: Some(wire),
            peer,
            phase: Phase::Idle,
            expires: now.checked_add(patience),
            stall: Stall::default(),
            yielded: None,
            ready: Readiness {
                writable: true,
                ..Readiness::default()
            },
            inbox: Inbox::default(),
            outbox: Outbox::default(),
            terms: Terms::default(),
            draining: false,
            sends_ahead: false,
            charged: 0,
            ticket: Ticket::default(),
            holder: None,
            request_size: 0,
            head: None,
            caller_leaves: None,
            counted_timeout: false,
            scope: None,
            parked: None,
            orders: Orders::default(),
            context,
        }
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.phase == Phase::Closed
    }

    /// When [`advance`](Self::advance) must be called, if nothing happens first.
    pub(crate) fn due(&self) -> Option<Instant> {
        earliest(self.yielded, earliest(self.expires, self.stall.next_try()))
    }

    pub(crate) fn take_orders(&mut self) -> Orders {
        std::mem::take(&mut self.orders)
    }

    pub(crate) fn notice(&mut self, event: Readiness) {
        self.ready.readable |= event.readable || event.read_closed || event.failed;
        if event.writable {
            (self.ready.writable, self.stall) = (true, Stall::default());
        }
        self.ready.read_closed |= event.read_closed;
        if event.failed && self.wire.as_ref().is_some_and(Wire::has_failed) {
            self.lose_client();
        }
    }

    /// Ends the connection after the request that is under way, if there is one.
    pub(super) fn drain(&mut self) {
        self.draining = true;
        // A request that has reached the kernel is under way.
        self.ready.readable = true;
    }

    /// Ends the connection now.
    pub(super) fn abort(&mut self, now: Instant) {
        const REASON: &str = "the server shut down";
        self.end_scope(Some(REASON));
        match self.phase {
            Phase::Reading | Phase::Queued | Phase::Handling => self.refuse(Refusal::SHUTTING_DOWN),
            Phase::Overdue => self.send_default_reply(),
            _ => {}
        }
        self.advance(now);
        self.close(REASON);
    }

    /// Answers, and then ends the connection.
    pub(super) fn refuse(&mut self, refusal: Refusal) {
        self.terms.keep_alive = false;
        self.inbox = Inbox::default();
        self.decline(refusal);
    }

    /// Answers, and leaves the connection usable.
    fn decline(&mut self, refusal: Refusal) {
        if refusal.invites_retry() {
            self.context.counters.refusals.fetch_add(1, Relaxed);
        }
        self.respond_by_itself(refusal.response());
    }

    fn send_default_reply(&mut self) {
        self.respond_by_itself(timeout_reply::rest());
    }

    fn respond_by_itself(&mut self, response: Response<Body>) {
        self.evict();
        let (head, body) = response.into_parts();
        self.start_response(&head, body.as_bytes().map(|it| it.to_vec().into()));
    }

    /// Does all that can be done without waiting. Call it after every other change.
    pub(crate) fn advance(&mut self, now: Instant) {
        let mut allowance = TURN;
        self.yielded = None;
        loop {
            match self.step(now, &mut allowance) {
                Ok(true) => {}
                Ok(false) if self.expire(now) => {}
                Ok(false) => break,
                Err(_) => self.lose_client(),
            }
        }
        self.inbox.trim();
        self.recharge();
    }

    /// Returns whether there may be more to do.
    fn step(&mut self, now: Instant, allowance: &mut usize) -> io::Result<bool> {
        let can_write = self.ready.writable && !self.outbox.is_empty();
        let reads = matches!(self.phase, Phase::Idle | Phase::Reading | Phase::Lingering);
        if *allowance == 0 && (can_write || (reads && self.ready.readable)) {
            self.yielded = Some(now);
            return Ok(false);
        }
        if can_write {
            return self.write(allowance);
        }
        if !self.outbox.is_empty() && !self.stall.wait(now, self.context.limits.write_timeout) {
            self.close("the client stopped reading");
        }
        match self.phase {
            Phase::Idle | Phase::Reading => return self.read_request(now, allowance),
            Phase::Lingering => return self.discard_input(now, allowance),
            Phase::Writing if self.outbox.is_empty() => self.end_response(now),
            Phase::Streaming if self.outbox.is_empty() && self.parked.is_some() => self.resume(),
            Phase::Queued | Phase::Handling | Phase::Overdue | Phase::Streaming => {
                return Ok(self.ready.read_closed && self.outbox.probe(self.has_responded()));
            }
            Phase::Writing | Phase::Closed => return Ok(false),
        }
        Ok(true)
    }

    fn write(&mut self, allowance: &mut usize) -> io::Result<bool> {
        let wire = self.wire.as_mut().expect("closing empties the outbox");
        match self.outbox.send(wire, TURN) {
            Ok(count) => {
                *allowance = allowance.saturating_sub(count.max(WRITE_COST));
                self.stall.note_sent(count);
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.ready.writable = false,
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    fn read_request(&mut self, now: Instant, allowance: &mut usize) -> io::Result<bool> {
        if !self.inbox.is_empty() && self.parse(now) {
            return Ok(true);
        }
        match self.read(allowance)? {
            Some(0) if self.phase == Phase::Reading => self.refuse(Refusal::CUT_SHORT),
            Some(0) => self.close("the client left"),
            Some(_) => {}
            None if self.draining && self.phase == Phase::Idle => match self.is_delivering() {
                true => self.linger(now),
                false => self.close("it is idle"),
            },
            None => return Ok(false),
        }
        Ok(true)
    }

    /// Returns whether that led to anything but a need for more bytes.
    fn parse(&mut self, now: Instant) -> bool {
        match self.inbox.parse(&self.context.limits, &mut self.terms) {
            Ok(Parsed::Request(request, size)) => self.admit(request, size, now),
            Ok(Parsed::NeedsGoAhead) => self.outbox.go_ahead(),
            Ok(Parsed::NeedsBytes) if self.inbox.is_empty() => return false,
            Ok(Parsed::NeedsBytes) if self.is_over_budget() => self.refuse(Refusal::BUSY),
            Ok(Parsed::NeedsBytes) => {
                if self.phase == Phase::Idle {
                    self.enter(Phase::Reading, now, self.context.limits.read_timeout);
                }
                return false;
            }
            Err(refusal) => self.refuse(refusal),
        }
        true
    }

    /// `None` if there is nothing to read yet.
    fn read(&mut self, allowance: &mut usize) -> io::Result<Option<usize>> {
        let Some(wire) = self.wire.as_mut().filter(|_| self.ready.readable) else {
            return Ok(None);
        };
        match self.inbox.fill(wire) {
            Ok((count, filled)) => {
                // After a short read, more input brings a new event. An end of file may not.
                self.ready.readable = filled || self.ready.read_closed;
                *allowance = allowance.saturating_sub(count);
                Ok(Some(count))
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.ready.readable = false;
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    fn discard_input(&mut self, now: Instant, allowance: &mut usize) -> io::Result<bool> {
        let count = self.read(allowance)?;
        self.sends_ahead |= !std::mem::take(&mut self.inbox).is_empty();
        // A shutdown waits only for a client that may send more, or is still owed some bytes.
        let may_end = count.is_none() && self.draining && !self.sends_ahead;
        if may_end && self.is_delivering() {
            self.yielded = now.checked_add(DELIVERY_POLL);
        } else if may_end || count == Some(0) {
            self.close("the response has ended");
        }
        Ok(count.is_some())
    }

    fn is_delivering(&self) -> bool {
        self.wire.as_ref().is_some_and(Wire::is_delivering)
    }

    fn linger(&mut self, now: Instant) {
        self.wire.iter_mut().for_each(Wire::finish);
        self.enter(Phase::Lingering, now, LINGER);
    }

    fn end_response(&mut self, now: Instant) {
        self.end_scope(None);
        if std::mem::take(&mut self.terms).keep_alive {
            self.enter(Phase::Idle, now, self.context.limits.keep_alive_timeout);
        } else {
            self.linger(now);
        }
    }

    fn enter(&mut self, phase: Phase, now: Instant, lasts: Duration) {
        (self.phase, self.expires) = (phase, now.checked_add(lasts));
    }

    /// Acts on a time that has come, and returns whether there was one.
    fn expire(&mut self, now: Instant) -> bool {
        if self.stall.try_again(now) {
            self.ready.writable = true;
            return true;
        }
        if self.expires.take_if(|at| *at <= now).is_none() {
            return false;
        }
        match self.phase {
            Phase::Reading => self.refuse(Refusal::TOO_SLOW),
            Phase::Queued if self.caller_leaves.is_none_or(|at| now < at) => {
                self.decline(Refusal::BUSY);
            }
            Phase::Queued | Phase::Handling => self.time_out(now),
            Phase::Overdue => self.send_default_reply(),
            Phase::Streaming => {
                self.count_timeout();
                self.close("the stream ran out of time");
            }
            Phase::Idle | Phase::Writing | Phase::Lingering | Phase::Closed => {
                self.close("it is idle");
            }
        }
        true
    }

    fn has_responded(&self) -> bool {
        matches!(self.phase, Phase::Streaming | Phase::Writing)
    }

    fn has_request(&self) -> bool {
        let awaited = matches!(self.phase, Phase::Queued | Phase::Handling | Phase::Overdue);
        awaited || self.has_responded()
    }

    fn lose_client(&mut self) {
        if self.has_request() {
            self.context.counters.clients_gone.fetch_add(1, Relaxed);
        }
        self.close("the client left");
    }

    /// A client that is owed any of a response gets a reset.
    fn close(&mut self, reason: &'static str) {
        self.evict();
        self.end_scope(Some(reason));
        if let Some(wire) = self.wire.take()
            && self.has_request()
        {
            wire.reset();
        }
        if let Some(stream) = self.parked.take() {
            // The worker that picks it up finds its ticket void, and drops it.
            self.orders.work = Some((Ticket::VOID, Work::Stream(stream)));
        }
        (self.inbox, self.outbox) = Default::default();
        (self.phase, self.head, self.request_size) = (Phase::Closed, None, 0);
        (self.expires, self.stall, self.yielded) = Default::default();
        self.recharge();
    }

    fn end_scope(&mut self, reason: Option<&'static str>) {
        if let Some(scope) = self.scope.take() {
            self.orders.cancel = Some((scope, reason));
        }
    }

    fn recharge(&mut self) {
        let held = self.inbox.held() + self.request_size + self.outbox.held();
        if held != self.charged {
            // Adding wraps, so this also subtracts.
            let change = held.wrapping_sub(self.charged);
            self.context.counters.buffered.fetch_add(change, Relaxed);
            self.charged = held;
        }
    }

    fn is_over_budget(&mut self) -> bool {
        self.recharge();
        self.context.counters.buffered.load(Relaxed) > self.context.limits.max_buffered()
    }
}
