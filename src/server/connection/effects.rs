//! The work that a connection leaves to its caller, because it takes a thread or runs user code.

use std::io::Read;

use http::request;

use crate::Token;
use crate::primitives::Time;
use crate::server::limits::Reservation;

/// Names one request of a connection, for as long as the connection waits for its result.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct RequestId(pub(super) u64);

/// What the caller must do once it has released the connection's lock.
#[derive(Default)]
pub(crate) struct Effects {
    /// A request's scope to cancel, with the reason if the request ended early.
    pub(crate) cancel: Option<(Token, Option<&'static str>)>,
    /// A request to take out of the workers' queue.
    pub(crate) dequeue: Option<RequestId>,
    /// A request to put into that queue.
    pub(crate) enqueue: Option<Box<QueuedRequest>>,
    /// A request to pass to `on_timeout`.
    pub(crate) on_timeout: Option<(RequestId, Box<request::Parts>)>,
    /// A request whose stream needs a thread to read it.
    pub(crate) read_stream: Option<RequestId>,
    /// A stream to drop.
    pub(crate) drop_stream: Option<Box<ResponseStream>>,
}

pub(crate) struct QueuedRequest {
    pub(crate) id: RequestId,
    pub(crate) head: request::Parts,
    pub(crate) body: Vec<u8>,
    /// The end of the budget that the request's headers gave.
    pub(crate) caller_deadline: Time,
    /// The worker drops this before it answers, so that the client's next request finds room.
    pub(crate) reservation: Reservation,
}

/// The body of a streamed response.
pub(crate) struct ResponseStream {
    pub(crate) reader: Box<dyn Read + Send>,
    pub(crate) scope: Token,
    /// What remains of a stated `Content-Length`.
    pub(crate) left: Option<u64>,
    /// A stream that began in the grace is not cut by the stop that came before it.
    pub(crate) began_in_grace: bool,
    /// Its place under `max_streams`, which it gives up while it waits for its client.
    pub(crate) reservation: Option<Reservation>,
}
