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
//! Any phase can also go straight to `Closed`. `advance.rs` has what the socket and the clock do to
//! a connection, `exchange.rs` what workers do to it, `streaming.rs` what stream readers do, and
//! `closing.rs` how it ends.
//!
//! Invariants:
//! 1. Each request gets one response, because only `start_response` queues one, and it leaves the
//!    phases that allow one.
//! 2. A late result reaches neither its own request nor the next. A worker must show the current
//!    `request_id`, and whenever the server goes on without the worker it changes that id.
//! 3. Nothing here runs or drops user code. That is left to the caller, as `Effects`.
//! 4. Nothing is read while a request is under way, so pipelined requests wait in the kernel.

mod advance;
mod closing;
pub(crate) mod effects;
pub(crate) mod exchange;
mod fields;
mod head;
mod inbox;
pub(crate) mod outbox;
pub(crate) mod socket;
mod stall;
mod streaming;
mod upload;

use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::request;

use super::limits::ServerContext;
use crate::Token;
use crate::primitives::Time;
use effects::{Effects, RequestId, ResponseStream};
use inbox::Inbox;
use outbox::{Outbox, ResponseMode};
use socket::SocketEvents;
use stall::Stall;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Idle,
    Reading,
    Queued,
    Handling,
    /// The handler is out of time, and `on_timeout` is making the reply.
    Overdue,
    Streaming,
    Writing,
    /// The last response has been sent, and further input is thrown away.
    Lingering,
    Closed,
}

pub(crate) struct ServerConnection<S> {
    /// `None` once closed.
    socket: Option<S>,
    peer: SocketAddr,
    context: Arc<ServerContext>,
    phase: Phase,
    /// When the phase runs out of time.
    expires: Time,
    /// When to go on, if `advance` stopped with more to do.
    next_turn: Time,
    stall: Option<Stall>,
    ready: SocketEvents,
    inbox: Inbox,
    outbox: Outbox,
    /// The share of `ServerCounters::buffered` that stands for `inbox` and `outbox`.
    buffered: usize,
    /// The server is shutting down.
    draining: bool,
    /// The client has sent before it had a response, so it may again, and a close could reset it.
    has_sent_early: bool,
    /// Nothing more can be sent. Requests that had arrived are still read.
    client_left: bool,
    request_id: RequestId,
    current: CurrentRequest,
    effects: Effects,
}

/// The request that is under way, and its response.
#[derive(Default)]
struct CurrentRequest {
    mode: ResponseMode,
    arrived: Option<Time>,
    /// Whether its method is one that changes nothing, such as GET.
    has_safe_method: bool,
    caller_deadline: Option<Time>,
    /// A copy of the request's head, if there is an `on_timeout`.
    head: Option<Box<request::Parts>>,
    scope: Option<Token>,
    /// Whether a thread is running its handler or reading its stream.
    is_running: bool,
    timed_out: bool,
    /// A stream that waits for the client to make room, or for a thread.
    paused_stream: Option<Box<ResponseStream>>,
    /// When to ask for that thread, once the outbox is empty. `None` if it has been asked for.
    reader_due: Option<Time>,
    /// When to take the client for gone, unless a write puts that to the test first.
    presumed_gone: Option<Time>,
}

impl<S> ServerConnection<S> {
    pub(crate) fn new(socket: S, peer: SocketAddr, context: Arc<ServerContext>, now: Time) -> Self {
        let limits = &context.limits;
        let first_byte_timeout = match limits.keep_alive_timeout {
            Duration::ZERO => limits.read_timeout,
            keep_alive => keep_alive.min(limits.read_timeout),
        };
        ServerConnection {
            socket: Some(socket),
            peer,
            context,
            phase: Phase::Idle,
            expires: now.plus(first_byte_timeout),
            next_turn: Time::NEVER,
            stall: None,
            ready: SocketEvents {
                writable: true,
                ..SocketEvents::default()
            },
            inbox: Inbox::default(),
            outbox: Outbox::default(),
            buffered: 0,
            draining: false,
            has_sent_early: false,
            client_left: false,
            request_id: RequestId::default(),
            current: CurrentRequest::default(),
            effects: Effects::default(),
        }
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.phase == Phase::Closed
    }

    /// When `advance` must be called, if nothing happens first.
    pub(crate) fn next_expiration(&self) -> Time {
        let sample = self.stall.as_ref().map(|stall| stall.next_sample);
        let reader = self.current.reader_due.filter(|_| self.outbox.is_empty());
        let times = [sample, self.current.presumed_gone, reader]
            .into_iter()
            .flatten();
        times.fold(self.expires.min(self.next_turn), Time::min)
    }

    pub(crate) fn take_effects(&mut self) -> Effects {
        mem::take(&mut self.effects)
    }

    fn enter(&mut self, phase: Phase, expires: Time) {
        self.phase = phase;
        self.expires = expires;
    }

    fn has_request(&self) -> bool {
        use Phase::{Handling, Overdue, Queued, Streaming, Writing};
        matches!(
            self.phase,
            Queued | Handling | Overdue | Streaming | Writing
        )
    }

    fn count_buffered(&mut self) {
        let allocated = self.inbox.allocated() + self.outbox.allocated();
        if allocated != self.buffered {
            // Adding wraps, so this also subtracts.
            let change = allocated.wrapping_sub(self.buffered);
            self.context.counters.buffered.fetch_add(change, Relaxed);
            self.buffered = allocated;
        }
    }

    fn is_out_of_memory(&mut self) -> bool {
        self.count_buffered();
        self.context.free_memory().is_none()
    }
}
