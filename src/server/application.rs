//! The user's functions, and the helpers that keep the user's code off the poller.

use std::io::Read;
use std::sync::Arc;

use http::{Request, Response, request, response};

use super::body::{Bytes, Content};
use super::builder::Limits;
use super::contain::caught;
use super::{Body, BoxError};
use crate::Pool;

/// Each worker's request can time out at once, so there are as many as workers, or else this many.
const MIN_REPLY_HELPERS: usize = 16;
const CHORE_HELPERS: usize = 4;

type Handler = dyn Fn(Request<Vec<u8>>) -> Result<Response<Body>, BoxError> + Send + Sync;
pub(super) type OnTimeout = dyn Fn(&request::Parts) -> Response<Body> + Send + Sync;

pub(super) struct Application {
    handler: Box<Handler>,
    on_timeout: Option<Arc<OnTimeout>>,
    max_reply: usize,
    /// Runs `on_timeout`.
    pub(super) replies: Pool,
    /// Cancels and logs for the poller, since a waker or a logger may block.
    pub(super) chores: Pool,
}

impl Application {
    pub(super) fn new(
        handler: Box<Handler>,
        on_timeout: Option<Arc<OnTimeout>>,
        limits: &Limits,
    ) -> Application {
        let helpers = |name: &str, threads| {
            let pool = Pool::builder().name(name).max_threads(threads);
            let pool = pool.queue(limits.max_connections.max(limits.queue));
            pool.idle_timeout(limits.worker_idle_timeout).build()
        };
        Application {
            handler,
            on_timeout,
            max_reply: limits.max_body,
            replies: helpers("hardstop-reply", limits.workers.max(MIN_REPLY_HELPERS)),
            chores: helpers("hardstop-chore", CHORE_HELPERS),
        }
    }

    pub(super) fn has_own_reply(&self) -> bool {
        self.on_timeout.is_some()
    }

    /// The outer error is a panic.
    pub(super) fn handle(
        &self,
        request: Request<Vec<u8>>,
    ) -> Result<Result<(response::Parts, Content), BoxError>, BoxError> {
        caught(|| into_final_parts((self.handler)(request)?))
    }

    /// A stream is read here and now, since there may be no worker for it.
    pub(super) fn timeout_reply(
        &self,
        request: &request::Parts,
    ) -> Result<(response::Parts, Bytes), BoxError> {
        let on_timeout = self.on_timeout.as_ref().ok_or("there is none")?;
        caught(|| match into_final_parts(on_timeout(request))? {
            (head, Content::Bytes(body)) => Ok((head, body)),
            (head, Content::Reader(reader)) => {
                let (mut body, limit) = (Vec::new(), (self.max_reply as u64).saturating_add(1));
                match reader.take(limit).read_to_end(&mut body)? > self.max_reply {
                    true => Err("its stream is longer than max_body".into()),
                    false => Ok((head, body.into())),
                }
            }
        })?
    }
}

fn into_final_parts(response: Response<Body>) -> Result<(response::Parts, Content), BoxError> {
    let (head, Body(content)) = response.into_parts();
    match head.status.is_informational() {
        true => Err(format!("{} cannot be the final status of a response", head.status).into()),
        false => Ok((head, content)),
    }
}
