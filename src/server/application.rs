//! The user's functions. Each call here turns a panic into an error.

use std::io::Read;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response, request, response};

use super::body::{Body, BoxError, Bytes, Content};
use crate::panics;

pub(super) type Handler =
    dyn Fn(Request<Vec<u8>>) -> Result<Response<Body>, BoxError> + Send + Sync;
type Callback<T> = Arc<dyn Fn(&request::Parts) -> T + Send + Sync>;

/// The options that are functions.
#[derive(Clone, Default)]
pub(super) struct Callbacks {
    pub(super) on_timeout: Option<Callback<Response<Body>>>,
    /// With the line that set it.
    pub(super) choose_timeout: Option<(Callback<Option<Duration>>, &'static Location<'static>)>,
}

impl Callbacks {
    /// A stream is read here and now, up to `max_length`, so that the reply cannot be held up.
    pub(super) fn timeout_reply(
        &self,
        request: &request::Parts,
        max_length: usize,
    ) -> Result<(response::Parts, Bytes), BoxError> {
        let on_timeout = self.on_timeout.as_ref().ok_or("there is none")?;
        catch_panic(|| match into_final_parts(on_timeout(request))? {
            (head, Content::Bytes(body)) => Ok((head, body)),
            (head, Content::Reader(reader)) => {
                let mut reader = reader.take((max_length as u64).saturating_add(1));
                let mut body = Vec::new();
                if reader.read_to_end(&mut body)? > max_length {
                    return Err("its stream is longer than max_body".into());
                }
                Ok((head, body.into()))
            }
        })
    }
}

pub(super) fn call_handler(
    handler: &Handler,
    request: Request<Vec<u8>>,
) -> Result<(response::Parts, Content), BoxError> {
    catch_panic(|| into_final_parts(handler(request)?))
}

fn into_final_parts(response: Response<Body>) -> Result<(response::Parts, Content), BoxError> {
    let (head, Body(content)) = response.into_parts();
    if head.status.is_informational() {
        // A `Drop` that panicked after the return would leak the error.
        drop(content);
        return Err(format!("{} cannot be the final status of a response", head.status).into());
    }
    Ok((head, content))
}

#[derive(Debug, thiserror::Error)]
#[error("panicked: {0}")]
pub(super) struct Panicked(String);

pub(super) fn catch_panic<T>(work: impl FnOnce() -> Result<T, BoxError>) -> Result<T, BoxError> {
    panics::catch(work).map_err(Panicked)?
}

/// An error may quote the request, so it is logged with escapes.
pub(super) fn log_error(level: log::Level, what: &str, error: &BoxError) {
    log::log!(target: "hardstop", level, "{what}: {:?}", error.to_string());
}
