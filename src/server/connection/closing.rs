//! How a request and a connection end: with the response, with the client, or with the server.

use std::mem;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::inbox::Inbox;
use super::socket::ClientSocket;
use super::{Phase, ServerConnection};
use crate::primitives::Time;
use crate::server::error_reply::ErrorReply;

/// Closing with unread input sends a reset, which can destroy the last response. So the client
/// gets this long to stop sending.
const LINGER: Duration = Duration::from_secs(5);
/// A client that half-closes does so right behind its request, and within this time.
const HALF_CLOSE_WINDOW: Duration = Duration::from_millis(100);
/// After a later end of file, a stream gets this long to send something.
const QUIET_STREAM_WAIT: Duration = Duration::from_millis(500);

impl<S: ClientSocket> ServerConnection<S> {
    pub(super) fn end_response(&mut self, now: Time) {
        self.cancel_scope(None);
        if mem::take(&mut self.current).mode.keep_alive {
            self.enter(
                Phase::Idle,
                now.plus(self.context.limits.keep_alive_timeout),
            );
        } else if self.client_left {
            self.close("the client left");
        } else {
            self.linger(now);
        }
    }

    pub(super) fn linger(&mut self, now: Time) {
        if let Some(socket) = &mut self.socket {
            socket.shutdown_write();
        }
        self.enter(Phase::Lingering, now.plus(LINGER));
    }

    /// Only a write tells a close from a half-close, and a quiet stream that is not chunked has no
    /// byte to write. There, the time at which the end of file came must decide.
    pub(super) fn note_end_of_file(&mut self, now: Time) {
        let is_late = |arrived: Time| now > arrived.plus(HALF_CLOSE_WINDOW);
        if self.phase == Phase::Streaming
            && self.outbox.is_empty()
            && self.current.arrived.is_some_and(is_late)
        {
            self.current.presumed_gone = Some(now.plus(QUIET_STREAM_WAIT));
        }
    }

    /// The connection stays open until it has read the requests that the client had sent.
    pub(super) fn lose_client(&mut self) {
        self.ready.readable = true;
        self.ready.read_closed = true;
        self.current.presumed_gone = None;
        if !mem::replace(&mut self.client_left, true) && self.has_request() {
            self.orphan_request();
        }
    }

    /// A request that may change something must reach its handler, whether or not its client
    /// waits for the response. So the connection goes on waiting for it, with its scope cancelled.
    /// That keeps the client's next request behind it, and gives it the grace of a shutdown.
    pub(super) fn orphan_request(&mut self) {
        self.context.counters.clients_gone.fetch_add(1, Relaxed);
        match self.phase {
            Phase::Queued if !self.current.has_safe_method => self.expires = Time::NEVER,
            Phase::Handling if !self.current.has_safe_method => {
                self.cancel_scope(Some("the client left"))
            }
            _ => self.cancel_request("the client left"),
        }
    }

    /// Ends the request that is under way, with no further response.
    pub(super) fn cancel_request(&mut self, reason: &'static str) {
        self.abandon_work();
        self.cancel_scope(Some(reason));
        if let Some(stream) = self.current.paused_stream.take() {
            self.effects.drop_stream = Some(stream);
        }
        self.enter(Phase::Writing, Time::NEVER);
    }

    pub(super) fn cancel_scope(&mut self, reason: Option<&'static str>) {
        if let Some(scope) = self.current.scope.take() {
            self.effects.cancel = Some((scope, reason));
        }
    }

    /// Ends the connection after the request that is under way, if there is one.
    pub(crate) fn drain(&mut self) {
        self.draining = true;
        // A request that has reached the kernel is under way.
        self.ready.readable = true;
    }

    /// Ends the connection now, because the server has shut down.
    pub(crate) fn abort(&mut self, now: Time) {
        const REASON: &str = "the server shut down";
        self.cancel_scope(Some(REASON));
        match self.phase {
            Phase::Reading | Phase::Queued | Phase::Handling => {
                self.refuse_and_close(ErrorReply::SHUTTING_DOWN);
            }
            Phase::Overdue => self.send_default_timeout_reply(),
            _ => {}
        }
        self.advance(now);
        self.close(REASON);
    }

    pub(crate) fn refuse_and_close(&mut self, refusal: ErrorReply) {
        self.current.mode.keep_alive = false;
        self.inbox = Inbox::default();
        self.refuse(refusal);
    }

    /// A client that is owed any of a response gets a reset.
    pub(super) fn close(&mut self, reason: &'static str) {
        let is_cut = self.has_request() || self.client_left;
        if let Some(socket) = &mut self.socket {
            if is_cut {
                socket.reset_on_close();
            } else if self.phase != Phase::Lingering {
                // Closing alone sends nothing while a forked child holds a copy of the socket.
                socket.shutdown_write();
            }
        }
        self.cancel_request(reason);
        (self.inbox, self.outbox, self.current, self.stall) = Default::default();
        self.next_turn = Time::NEVER;
        self.enter(Phase::Closed, Time::NEVER);
        // The socket goes last, so that the stats are right by the time the client sees the close.
        self.count_buffered();
        self.socket = None;
    }
}
