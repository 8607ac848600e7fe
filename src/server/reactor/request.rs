//! Runs a request's handler, or `on_timeout` in its place. No lock is held meanwhile.

use std::sync::Arc;
use std::time::Duration;

use http::{Request, request, response};
use log::Level;

use super::{Entry, Reactor};
use crate::primitives::{Time, now};
use crate::server::application::{Panicked, call_handler, catch_panic, log_error};
use crate::server::body::{BoxError, Content};
use crate::server::connection::effects::{QueuedRequest, RequestId, ResponseStream};
use crate::server::connection::exchange::{HandlerOutcome, ON_TIMEOUT_LIMIT};
use crate::server::connection::outbox::stated_length;
use crate::server::error_reply::ErrorReply;
use crate::{Error, Token, panics};

impl Reactor {
    /// Runs on a worker. Returns how long the user's code took.
    pub(super) fn run_request(self: &Arc<Self>, entry: &Entry, request: QueuedRequest) -> Duration {
        let picked_up = now();
        let mut start = picked_up;
        let limits = &self.context.limits;
        let (mut timeout, mut set_at) = (limits.processing_timeout, limits.set_at);
        let mut chosen = Ok(());
        if let Some((choose, line)) = &self.callbacks.choose_timeout {
            chosen = catch_panic(|| {
                timeout = choose(&request.head).unwrap_or(Duration::MAX);
                Ok(())
            });
            (set_at, start) = (line, now());
        }
        if request.caller_deadline != Time::NEVER {
            timeout = timeout.min(request.caller_deadline.since(start));
        }
        let scope = Token::root();
        let handle = || {
            let (id, scope) = (request.id, scope.clone());
            let deadline = crate::deadline().map_or(Time::NEVER, Time::of);
            if !self.update(entry, start, |it| it.begin(id, scope, deadline, start)) {
                return start;
            }
            let whole = Request::from_parts(request.head, request.body);
            let result = chosen.and_then(|()| call_handler(&self.handler, whole));
            drop(request.reservation);
            let end = now();
            let is_past_deadline = deadline <= end;
            // What may still panic here is a logger, or the `Drop` of something that the user made.
            panics::contain("cleaning up after a request", || {
                report(result, is_past_deadline, |outcome| {
                    self.update(entry, end, |it| {
                        it.finish(id, outcome, is_past_deadline, end)
                    })
                });
            });
            end
        };
        let end = scope.run_isolated(|| crate::with_timeout_from(set_at, timeout, handle));
        end.since(picked_up)
    }

    /// Has a helper run `on_timeout`, which may block or panic.
    pub(super) fn spawn_on_timeout(
        self: &Arc<Self>,
        entry: &Entry,
        id: RequestId,
        request: Box<request::Parts>,
    ) {
        let (reactor, own_entry) = (self.clone(), entry.clone());
        let make_reply = move || {
            let max_length = reactor.context.limits.max_body;
            let send = |reply: Option<(&response::Parts, _)>| {
                reactor.update(&own_entry, now(), |it| it.send_timeout_reply(id, reply));
            };
            match reactor.callbacks.timeout_reply(&request, max_length) {
                Ok((head, body)) => send(Some((&head, body))),
                Err(error) => {
                    send(None);
                    log_error(Level::Error, "on_timeout failed", &error);
                }
            }
        };
        // The calling thread may be in the scope that has just stopped.
        let spawn = || self.helpers.spawn(make_reply);
        match crate::shield(|| crate::with_timeout(ON_TIMEOUT_LIMIT, spawn)) {
            Ok(task) => task.detach(),
            Err(_) => self.update(entry, now(), |it| it.send_timeout_reply(id, None)),
        }
    }
}

/// Passes a handler's result to `finish`, which says whether it came in time, and then logs.
fn report(
    result: Result<(response::Parts, Content), BoxError>,
    is_past_deadline: bool,
    finish: impl FnOnce(HandlerOutcome) -> bool,
) {
    let (head, content) = match result {
        Ok(response) => response,
        Err(error) => return report_error(&error, is_past_deadline, finish),
    };
    let in_time = match content {
        Content::Bytes(body) => finish(HandlerOutcome::Response(&head, body)),
        // Whatever feeds it has been stopped, and only a length would show that it was cut.
        Content::Reader(_unread) if is_past_deadline && stated_length(&head).is_none() => {
            finish(HandlerOutcome::TimedOut);
            false
        }
        Content::Reader(reader) => {
            let stream = Box::new(ResponseStream {
                reader,
                scope: Token::inherit(),
                left: stated_length(&head),
                began_in_grace: is_past_deadline,
                reservation: None,
            });
            finish(HandlerOutcome::Stream(&head, &mut Some(stream)))
        }
    };
    if !in_time {
        log::warn!(target: "hardstop", "dropped a handler's late response ({})", head.status);
    }
}

fn report_error(
    error: &BoxError,
    is_past_deadline: bool,
    finish: impl FnOnce(HandlerOutcome) -> bool,
) {
    // Following an error's sources runs user code.
    let is_saturated = || matches!(Error::find(error.as_ref()), Some(Error::Saturated(_)));
    let (outcome, level) = if is_past_deadline && !error.is::<Panicked>() {
        (HandlerOutcome::TimedOut, Level::Warn)
    } else if panics::catch(is_saturated) == Ok(true) {
        (HandlerOutcome::Refused(ErrorReply::BUSY), Level::Warn)
    } else {
        (HandlerOutcome::Refused(ErrorReply::FAILED), Level::Error)
    };
    if finish(outcome) || error.is::<Panicked>() {
        log_error(level, "a handler failed", error);
    } else {
        log_error(Level::Warn, "dropped a handler's late error", error);
    }
}
