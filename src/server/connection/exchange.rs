//! A request's way to a worker, and the race between the worker and the clock to answer it.

use std::mem;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::{Response, response};

use super::effects::{QueuedRequest, RequestId, ResponseStream};
use super::inbox::Incoming;
use super::socket::ClientSocket;
use super::{Phase, ServerConnection, fields};
use crate::Token;
use crate::primitives::Time;
use crate::server::body::{Body, Bytes};
use crate::server::error_reply::ErrorReply;
use crate::server::limits::Reservation;
use crate::server::timeout_reply;

/// How long `on_timeout` may take.
pub(crate) const ON_TIMEOUT_LIMIT: Duration = Duration::from_secs(1);

/// What became of a handler.
pub(crate) enum HandlerOutcome<'a> {
    Response(&'a response::Parts, Bytes),
    /// The connection takes the stream only if it is to be sent.
    Stream(&'a response::Parts, &'a mut Option<Box<ResponseStream>>),
    TimedOut,
    Refused(ErrorReply),
}

impl<S: ClientSocket> ServerConnection<S> {
    /// Queues a request that has arrived whole, or refuses it.
    pub(super) fn admit(&mut self, request: Incoming, now: Time) {
        let (mut head, body) = (request.head, request.upload.body);
        let (context, limits) = (&self.context, &self.context.limits);
        context.counters.requests.fetch_add(1, Relaxed);
        head.extensions.insert(self.peer);
        let mut size = request.head_size + body.capacity();
        if context.has_on_timeout {
            self.current.head = Some(Box::new(head.clone()));
            size += request.head_size;
        }
        let places = limits.workers.saturating_add(limits.queue);
        let queue_deadline = now.plus(limits.queue_timeout);
        let reservation = Reservation::take(context, |it| &it.admitted, places, size);
        let Some(reservation) = reservation.filter(|_| !self.is_out_of_memory()) else {
            return self.refuse(ErrorReply::BUSY);
        };
        let budget = fields::caller_budget(&head.headers);
        let caller_deadline = budget.map_or(Time::NEVER, |budget| now.plus(budget));
        self.current.caller_deadline = Some(caller_deadline);
        self.current.arrived = Some(now);
        self.current.has_safe_method = head.method.is_safe();
        self.enter(Phase::Queued, queue_deadline.min(caller_deadline));
        self.request_id.0 += 1;
        self.effects.enqueue = Some(Box::new(QueuedRequest {
            id: self.request_id,
            head,
            body,
            caller_deadline,
            reservation,
        }));
        if self.client_left {
            self.orphan_request();
        }
    }

    pub(super) fn has_caller_given_up(&self, now: Time) -> bool {
        self.current.caller_deadline.is_some_and(|at| at <= now)
    }

    /// A worker has picked the request up. If this returns `true`, it must run the handler in
    /// `scope` and then call `finish`.
    pub(crate) fn begin(&mut self, id: RequestId, scope: Token, deadline: Time, now: Time) -> bool {
        if id != self.request_id {
            return false;
        }
        if !self.client_left && self.has_caller_given_up(now) {
            self.time_out(now);
            return false;
        }
        if !self.client_left && self.is_out_of_memory() {
            self.refuse(ErrorReply::BUSY);
            return false;
        }
        self.enter(Phase::Handling, deadline.plus(self.context.limits.grace));
        self.current.scope = Some(scope);
        self.current.is_running = true;
        if self.client_left {
            self.cancel_scope(Some("the client left"));
        }
        true
    }

    /// Takes a handler's outcome, and returns `false` if nobody is left to take it.
    pub(crate) fn finish(
        &mut self,
        id: RequestId,
        outcome: HandlerOutcome,
        is_past_deadline: bool,
        now: Time,
    ) -> bool {
        if !self.note_work_returned(id, is_past_deadline) {
            return false;
        }
        if self.client_left {
            self.cancel_request("the client left");
            return false;
        }
        match outcome {
            HandlerOutcome::Response(head, body) => self.start_response(head, Some(body)),
            HandlerOutcome::Stream(head, stream) => self.start_stream(head, stream, now),
            HandlerOutcome::TimedOut => self.time_out(now),
            HandlerOutcome::Refused(refusal) => self.refuse(refusal),
        }
        true
    }

    /// A thread is done with request `id`. Returns whether the connection was still waiting for it.
    pub(super) fn note_work_returned(&mut self, id: RequestId, is_past_deadline: bool) -> bool {
        if id != self.request_id {
            self.context.counters.stuck.fetch_sub(1, Relaxed);
            return false;
        }
        if is_past_deadline {
            self.count_timeout();
        }
        self.current.is_running = false;
        true
    }

    /// Goes on without the queue or the thread that has the request.
    pub(super) fn abandon_work(&mut self) {
        if self.phase == Phase::Queued && self.effects.enqueue.take().is_none() {
            self.effects.dequeue = Some(self.request_id);
        }
        if mem::take(&mut self.current.is_running) {
            self.context.counters.stuck.fetch_add(1, Relaxed);
        }
        self.request_id.0 += 1;
    }

    pub(super) fn time_out(&mut self, now: Time) {
        self.count_timeout();
        let Some(head) = self.current.head.take() else {
            return self.send_default_timeout_reply();
        };
        self.abandon_work();
        self.effects.on_timeout = Some((self.request_id, head));
        self.enter(Phase::Overdue, now.plus(ON_TIMEOUT_LIMIT));
    }

    pub(super) fn count_timeout(&mut self) {
        if !mem::replace(&mut self.current.timed_out, true) {
            self.context.counters.timeouts.fetch_add(1, Relaxed);
        }
    }

    /// Takes the response that `on_timeout` made, or `None` if it failed. The head is borrowed,
    /// because dropping its extensions runs user code.
    pub(crate) fn send_timeout_reply(
        &mut self,
        id: RequestId,
        reply: Option<(&response::Parts, Bytes)>,
    ) {
        match reply {
            _ if id != self.request_id => {}
            Some((head, body)) => self.start_response(head, Some(body)),
            None => self.send_default_timeout_reply(),
        }
    }

    pub(super) fn send_default_timeout_reply(&mut self) {
        self.respond_without_handler(timeout_reply::rest());
    }

    /// Answers with an error, and leaves the connection usable.
    pub(super) fn refuse(&mut self, refusal: ErrorReply) {
        if refusal.invites_retry() {
            self.context.counters.refusals.fetch_add(1, Relaxed);
        }
        self.respond_without_handler(refusal.response());
    }

    fn respond_without_handler(&mut self, response: Response<Body>) {
        self.abandon_work();
        let (head, body) = response.into_parts();
        self.start_response(&head, body.as_bytes().map(|it| it.to_vec().into()));
    }

    /// With no `body`, it is a stream's.
    pub(super) fn start_response(&mut self, head: &response::Parts, body: Option<Bytes>) {
        let mode = &mut self.current.mode;
        mode.keep_alive &= !self.draining && !self.context.limits.keep_alive_timeout.is_zero();
        if body.is_none() && mode.allows_body(head.status) {
            // The request's deadline covers the stream, so `expires` stays.
            self.phase = Phase::Streaming;
        } else {
            (self.phase, self.expires) = (Phase::Writing, Time::NEVER);
        }
        self.outbox.push_response(head, body, mode);
        self.current.head = None;
    }
}
