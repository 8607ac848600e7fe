//! Runs the user's code: handlers, streamed bodies and `on_timeout`. No lock is held meanwhile.

use std::io::{self, Read};
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::{Request, Response, request, response};
use log::Level;

use super::body::{Bytes, Content};
use super::builder::Limits;
use super::connection::{Answer, Begin, REPLY_TIMEOUT, Stream, Ticket, Work};
use super::outbox::{Framing, stated_length};
use super::reactor::{Job, Link, Reactor};
use super::refusal::Refusal;
use super::{Body, BoxError};
use crate::{Error, Pool, Token};

const REPLY_HELPERS: usize = 16;
const PIECE: usize = 64 << 10;

type Handler = dyn Fn(Request<Vec<u8>>) -> Result<Response<Body>, BoxError> + Send + Sync;
pub(super) type OnTimeout = dyn Fn(&request::Parts) -> Response<Body> + Send + Sync;

pub(super) struct Application {
    handler: Box<Handler>,
    on_timeout: Option<(Arc<OnTimeout>, Pool)>,
}

impl Application {
    pub(super) fn new(
        handler: Box<Handler>,
        on_timeout: Option<Arc<OnTimeout>>,
        limits: &Limits,
    ) -> Application {
        let helpers = Pool::builder()
            .name("hardstop-reply")
            .max_threads(REPLY_HELPERS)
            .queue(limits.max_connections)
            .idle_timeout(limits.worker_idle_timeout);
        Application {
            handler,
            on_timeout: on_timeout.map(|reply| (reply, helpers.build())),
        }
    }

    pub(super) fn has_own_reply(&self) -> bool {
        self.on_timeout.is_some()
    }
}

impl Reactor {
    /// Returns how long the user's code took.
    pub(super) fn work(self: &Arc<Self>, Job { link, ticket, work }: Job) -> Duration {
        let (start, mut took) = (Instant::now(), None);
        // What may still panic here is a logger, or the `Drop` of something that the user made.
        let outcome = caught(|| match work {
            Work::Request(request, caller_leaves) => {
                let limits = &self.context.limits;
                let left = caller_leaves.map(|at| at.saturating_duration_since(start));
                let budget = left.unwrap_or(Duration::MAX).min(limits.processing_timeout);
                let scope = Token::root();
                let handle = || took = self.handle(&link, ticket, request, scope.clone(), start);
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
        request: Box<Request<Vec<u8>>>,
        scope: Token,
        start: Instant,
    ) -> Option<Instant> {
        let deadline = crate::deadline();
        let begin = Begin { scope, deadline };
        if !self.update_at(link, start, |it| it.begin(ticket, begin, start)) {
            return None;
        }
        let outcome = caught(|| (self.application.handler)(*request));
        let returned = Instant::now();
        let overran = deadline.is_some_and(|deadline| deadline <= returned);
        let finish = |answer| {
            self.update_at(link, returned, |connection| {
                if overran {
                    connection.overran(ticket);
                }
                connection.finish(ticket, answer, returned)
            })
        };
        match outcome.map(|result| result.and_then(into_final_parts)) {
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

    fn stream(
        self: &Arc<Self>,
        link: &Arc<Link>,
        ticket: Ticket,
        head: &response::Parts,
        reader: Box<dyn Read + Send>,
        overran: bool,
    ) {
        let framing = self.update(link, |connection, _| {
            if overran {
                connection.overran(ticket);
            }
            connection.open_stream(ticket, head)
        });
        let left = match framing {
            None => return log_late(head),
            Some(Framing::NoBody) => return,
            Some(Framing::Length(length)) => Some(length),
            Some(Framing::Chunks | Framing::Close) => None,
        };
        let stream = Stream {
            reader,
            scope: Token::inherit(),
            left,
            is_partial: overran,
        };
        self.pump(link, ticket, Box::new(stream));
    }

    /// Runs in the request's scope, until the stream ends or its client has no room.
    fn pump(self: &Arc<Self>, link: &Arc<Link>, ticket: Ticket, mut stream: Box<Stream>) {
        let mut buffer = vec![0; PIECE];
        let failure = loop {
            let piece = match caught(|| stream.read(&mut buffer)).flatten() {
                Ok(count) => &buffer[..count],
                Err(error) => break Some(error),
            };
            if piece.is_empty() || stream.left == Some(0) {
                return self.update(link, |it, _| it.end_stream(ticket, Some(piece)));
            }
            if !self.update(link, |connection, _| connection.feed(ticket, piece)) {
                break None;
            }
            match self.update(link, |connection, _| connection.park(ticket, stream)) {
                Some(unparked) => stream = unparked,
                None => return,
            }
        };
        let overran = matches!(crate::remaining(), Err(Error::Timeout(_)));
        self.update(link, |connection, _| {
            if overran {
                connection.overran(ticket);
            }
            connection.end_stream(ticket, None);
        });
        if let Some(error) = failure {
            log_error(Level::Warn, "a response's stream failed", &error);
        }
    }

    /// Has a helper run `on_timeout`, which may block or panic.
    pub(super) fn make_timeout_reply(
        self: &Arc<Self>,
        link: &Arc<Link>,
        ticket: Ticket,
        request: Box<request::Parts>,
    ) {
        let Some((on_timeout, helpers)) = &self.application.on_timeout else {
            return;
        };
        let (reactor, own_link, on_timeout) = (self.clone(), link.clone(), on_timeout.clone());
        let make = move || {
            let most = reactor.context.limits.max_body;
            match caught(|| in_memory(on_timeout(&request), most)).flatten() {
                Ok((head, body)) => {
                    reactor.update(&own_link, |it, _| it.reply(ticket, Some((&head, body))));
                }
                Err(error) => {
                    reactor.update(&own_link, |it, _| it.reply(ticket, None));
                    log_error(Level::Error, "on_timeout failed", &error);
                }
            }
        };
        // The calling thread may be in the scope that has just stopped.
        match crate::shield(|| crate::with_timeout(REPLY_TIMEOUT, || helpers.spawn(make))) {
            Ok(task) => task.detach(),
            Err(_) => self.update(link, |connection, _| connection.reply(ticket, None)),
        }
    }
}

impl Stream {
    /// Gives no bytes only at a true end, and the last bytes of a stated length only if none follow.
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, BoxError> {
        let count = self.read_once(buffer)?;
        let Some(left) = self.left else {
            return Ok(count);
        };
        let left = left.checked_sub(count as u64);
        self.left = left;
        match left {
            Some(0) if count == 0 || self.read_once(&mut [0])? == 0 => Ok(count),
            Some(1..) if count > 0 => Ok(count),
            _ => Err("it does not match its Content-Length".into()),
        }
    }

    fn read_once(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let result = self.reader.read(buffer);
            if !self.is_partial {
                // A producer that the stop has ended looks to its reader like an end of file.
                crate::remaining()?;
            }
            match result {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Ok(count) => return Ok(buffer[..count].len()),
                failure => return failure,
            }
        }
    }
}

fn into_final_parts(response: Response<Body>) -> Result<(response::Parts, Content), BoxError> {
    match response.status() {
        status if status.is_informational() => {
            Err(format!("{status} cannot be the final status of a response").into())
        }
        _ => {
            let (head, Body(content)) = response.into_parts();
            Ok((head, content))
        }
    }
}

/// A stream would need a worker, and there may be none.
fn in_memory(response: Response<Body>, most: usize) -> Result<(response::Parts, Bytes), BoxError> {
    match into_final_parts(response)? {
        (head, Content::Bytes(body)) => Ok((head, body)),
        (head, Content::Reader(reader)) => {
            let (mut body, limit) = (Vec::new(), (most as u64).saturating_add(1));
            match reader.take(limit).read_to_end(&mut body)? > most {
                true => Err("its stream is longer than max_body".into()),
                false => Ok((head, body.into())),
            }
        }
    }
}

fn log_late(head: &response::Parts) {
    let status = head.status;
    log::warn!(target: "hardstop", "dropped a handler's late response ({status})");
}

/// An error may quote the request, so it is logged with escapes.
fn log_error(level: Level, what: &str, error: &BoxError) {
    log::log!(target: "hardstop", level, "{what}: {:?}", error.to_string());
}

/// Turns a panic into an error.
fn caught<T>(work: impl FnOnce() -> T) -> Result<T, BoxError> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|payload| {
        let error = match (
            payload.downcast_ref::<&str>(),
            payload.downcast_ref::<String>(),
        ) {
            (Some(message), _) => format!("panicked: {message}"),
            (_, Some(message)) => format!("panicked: {message}"),
            _ => "panicked".to_owned(),
        };
        // The payload's own `Drop` may panic too.
        mem::forget(catch_unwind(AssertUnwindSafe(|| drop(payload))));
        error.into()
    })
}
