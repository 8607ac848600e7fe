//! Runs a request's handler, or `on_timeout` in its place. No lock is held meanwhile.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::{Request, request, response};
use log::Level;

use super::{Job, Link, Reactor};
use crate::server::body::Content;
use crate::server::connection::{Answer, Begin, REPLY_TIMEOUT, Ticket, Work};
use crate::server::contain::{caught, log_error};
use crate::server::outbox::stated_length;
use crate::server::refusal::Refusal;
use crate::{Error, Token};

impl Reactor {
    /// Returns how long the user's code took.
    pub(super) fn work(self: &Arc<Self>, Job { link, ticket, work }: Job) -> Duration {
        self.claim_thread();
        let (start, mut took) = (Instant::now(), None);
        // What may still panic here is a logger, or the `Drop` of something that the user made.
        let outcome = caught(|| match work {
            Work::Request(request, caller_leaves) => {
                let limits = &self.context.limits;
                let left = caller_leaves.map(|at| at.saturating_duration_since(start));
                let budget = left.unwrap_or(Duration::MAX).min(limits.processing_timeout);
                let scope = Token::root();
                let handle = || took = self.handle(&link, ticket, *request, scope.clone(), start);
                scope.run_isolated(|| crate::with_timeout_from(limits.set_at, budget, handle));
            }
            Work::Stream(stream) => {
                if self.update(&link, |connection, _| connection.take_up(ticket)) {
                    let scope = stream.scope.clone();
                    scope.run_isolated(|| self.pump(&link, ticket, stream));
                }
            }
        });
        if let Err(panic) = outcome {
            let _ = caught(|| log_error(Level::Error, "cleaning up after a request", &panic));
        }
        took.map_or_else(|| start.elapsed(), |end| end - start)
    }

    /// Runs in the request's scope. Returns when the user's code ended, unless it went on streaming.
    fn handle(
        self: &Arc<Self>,
        link: &Arc<Link>,
        ticket: Ticket,
        request: Request<Vec<u8>>,
        scope: Token,
        start: Instant,
    ) -> Option<Instant> {
        let deadline = crate::deadline();
        let begin = Begin { scope, deadline };
        if !self.update_at(link, start, |it| it.begin(ticket, begin, start)) {
            return None;
        }
        let outcome = self.application.handle(request);
        let returned = Instant::now();
        let overran = deadline.is_some_and(|deadline| deadline <= returned);
        let finish = |answer| {
            self.update_at(link, returned, |connection| {
                connection.note_overrun(ticket, overran);
                connection.finish(ticket, answer, returned)
            })
        };
        match outcome {
            Ok(Ok((head, Content::Bytes(body)))) => {
                if !finish(Answer::Response(&head, body)) {
                    log_late(&head);
                }
            }
            // Whatever feeds it has been stopped, and only a length would show that it was cut.
            Ok(Ok((head, Content::Reader(_unread))))
                if overran && stated_length(&head).is_none() =>
            {
                finish(Answer::TimedOut);
                log_late(&head);
            }
            Ok(Ok((head, Content::Reader(reader)))) => {
                self.stream(link, ticket, &head, reader, overran);
                return None;
            }
            Ok(Err(error)) => {
                let is_saturated = || matches!(Error::find(&*error), Some(Error::Saturated(_)));
                let is_saturated = caught(is_saturated).unwrap_or(false);
                let in_time = finish(match (overran, is_saturated) {
                    (true, _) => Answer::TimedOut,
                    (false, true) => Answer::Refused(Refusal::BUSY),
                    (false, false) => Answer::Refused(Refusal::FAILED),
                });
                match (in_time, overran || is_saturated) {
                    (true, false) => log_error(Level::Error, "a handler failed", &error),
                    (true, true) => log_error(Level::Warn, "a handler gave up", &error),
                    (false, _) => log_error(Level::Warn, "dropped a handler's late error", &error),
                }
            }
            Err(panic) => {
                finish(Answer::Refused(Refusal::FAILED));
                log_error(Level::Error, "a handler failed", &panic);
            }
        }
        Some(returned)
    }

    /// Has a helper run `on_timeout`, which may block or panic.
    pub(super) fn make_timeout_reply(
        self: &Arc<Self>,
        link: &Arc<Link>,
        ticket: Ticket,
        request: Box<request::Parts>,
    ) {
        let (reactor, own_link) = (self.clone(), link.clone());
        let make = move || {
            reactor.claim_thread();
            match reactor.application.timeout_reply(&request) {
                Ok((head, body)) => {
                    reactor.update(&own_link, |it, _| it.reply(ticket, Some((&head, body))));
                }
                Err(error) => {
                    reactor.update(&own_link, |it, _| it.reply(ticket, None));
                    log_error(Level::Error, "on_timeout failed", &error);
                }
            }
        };
        let spawn = || self.application.replies.spawn(make);
        // The calling thread may be in the scope that has just stopped.
        match crate::shield(|| crate::with_timeout(REPLY_TIMEOUT, spawn)) {
            Ok(task) => task.detach(),
            Err(_) => self.update(link, |connection, _| connection.reply(ticket, None)),
        }
    }
}

pub(super) fn log_late(head: &response::Parts) {
    let status = head.status;
    log::warn!(target: "hardstop", "dropped a handler's late response ({status})");
}
