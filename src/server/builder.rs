//! A server's options.

use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use http::{Request, Response, request};

use super::application::{Application, OnTimeout};
use super::listener::Listener;
use super::reactor::Reactor;
use super::{Body, BoxError, Server};
use crate::net::ToAddresses;

const MIB: usize = 1 << 20;

/// The options that are plain values.
#[derive(Clone, Debug)]
pub(crate) struct Limits {
    pub(super) processing_timeout: Duration,
    /// The line that a timeout's error names.
    pub(super) set_at: &'static Location<'static>,
    pub(super) grace: Duration,
    pub(super) workers: usize,
    pub(super) worker_idle_timeout: Duration,
    pub(super) queue: usize,
    pub(super) queue_timeout: Duration,
    pub(super) max_connections: usize,
    pub(super) read_timeout: Duration,
    pub(super) write_timeout: Duration,
    pub(super) keep_alive_timeout: Duration,
    pub(super) max_head: usize,
    pub(super) max_body: usize,
    max_buffered: Option<usize>,
}

impl Limits {
    #[track_caller]
    pub(crate) fn new() -> Limits {
        Limits {
            processing_timeout: Duration::MAX,
            set_at: Location::caller(),
            grace: Duration::from_millis(25),
            workers: 256,
            worker_idle_timeout: Duration::from_secs(5),
            queue: 4096,
            queue_timeout: Duration::from_secs(30),
            max_connections: 16_384,
            read_timeout: Duration::from_secs(30),
            write_timeout: Duration::from_secs(30),
            keep_alive_timeout: Duration::from_secs(75),
            max_head: 64 << 10,
            max_body: 16 * MIB,
            max_buffered: None,
        }
    }

    pub(super) fn max_buffered(&self) -> usize {
        let default = || self.max_body.saturating_mul(2).max(1024 * MIB);
        self.max_buffered.unwrap_or_else(default)
    }
}

/// Options for a [`Server`]. For every timeout, `Duration::MAX` is never.
#[derive(Clone)]
#[must_use]
pub struct ServerBuilder {
    limits: Limits,
    on_timeout: Option<Arc<OnTimeout>>,
}

impl ServerBuilder {
    #[track_caller]
    pub(super) fn new() -> ServerBuilder {
        ServerBuilder {
            limits: Limits::new(),
            on_timeout: None,
        }
    }

    /// How long a request may take, from when a worker picks it up. The default is no limit.
    ///
    /// The `grpc-timeout` and `x-envoy-expected-rq-timeout-ms` headers can shorten it.
    #[track_caller]
    pub fn processing_timeout(mut self, timeout: Duration) -> ServerBuilder {
        self.limits.processing_timeout = timeout;
        self.limits.set_at = Location::caller();
        self
    }

    /// How long past its deadline a handler may still give a response of its own. After that the
    /// server sends the timeout reply without it. The default is 25 ms.
    pub fn grace(mut self, grace: Duration) -> ServerBuilder {
        self.limits.grace = grace;
        self
    }

    /// Makes the timeout reply. The default is [`timeout_reply::rest`](super::timeout_reply::rest).
    ///
    /// It runs on a helper thread, so it works with every worker stuck. If it panics or takes more
    /// than a second, the default is sent.
    ///
    /// ```
    /// use hardstop::server::{Server, timeout_reply};
    ///
    /// let builder = Server::builder().on_timeout(|request| match request.uri.path() {
    ///     "/graphql" => timeout_reply::graphql(),
    ///     _ => timeout_reply::rest(),
    /// });
    /// ```
    pub fn on_timeout(
        mut self,
        reply: impl Fn(&request::Parts) -> Response<Body> + Send + Sync + 'static,
    ) -> ServerBuilder {
        self.on_timeout = Some(Arc::new(reply));
        self
    }

    /// The most handlers that run at once, stuck ones included. The default is 256.
    pub fn workers(mut self, workers: usize) -> ServerBuilder {
        self.limits.workers = workers;
        self
    }

    /// How long a worker waits for a request before it exits. The default is 5 s.
    pub fn worker_idle_timeout(mut self, timeout: Duration) -> ServerBuilder {
        self.limits.worker_idle_timeout = timeout;
        self
    }

    /// How many requests may wait for a worker. Any more get 503. The default is 4,096.
    pub fn queue(mut self, requests: usize) -> ServerBuilder {
        self.limits.queue = requests;
        self
    }

    /// How long a request may wait for a worker before it gets 503. The default is 30 s.
    ///
    /// Every request waits a moment. To refuse only those that find no worker, use `queue(0)`.
    pub fn queue_timeout(mut self, timeout: Duration) -> ServerBuilder {
        self.limits.queue_timeout = timeout;
        self
    }

    /// The most connections that are served at once. Any more get 503. The default is 16,384.
    pub fn max_connections(mut self, connections: usize) -> ServerBuilder {
        self.limits.max_connections = connections;
        self
    }

    /// The total time for a request to arrive, from its first byte. A slower one gets 408. The
    /// default is 30 s.
    pub fn read_timeout(mut self, timeout: Duration) -> ServerBuilder {
        self.limits.read_timeout = timeout;
        self
    }

    /// How long a response may wait for its client to make room, before the connection is reset.
    /// The default is 30 s.
    pub fn write_timeout(mut self, timeout: Duration) -> ServerBuilder {
        self.limits.write_timeout = timeout;
        self
    }

    /// How long a connection may be idle. Zero turns keep-alive off. The default is 75 s.
    pub fn keep_alive_timeout(mut self, timeout: Duration) -> ServerBuilder {
        self.limits.keep_alive_timeout = timeout;
        self
    }

    /// The most bytes in a request line and its headers. Any more get 431. The default is 64 KiB.
    pub fn max_head(mut self, bytes: usize) -> ServerBuilder {
        self.limits.max_head = bytes;
        self
    }

    /// The most bytes in a request's body. Any more get 413. The default is 16 MiB.
    pub fn max_body(mut self, bytes: usize) -> ServerBuilder {
        self.limits.max_body = bytes;
        self
    }

    /// The most bytes of requests and unsent responses that all connections hold together. Past
    /// it, requests get 503. The default is 1 GiB, or twice `max_body` if that is more.
    pub fn max_buffered(mut self, bytes: usize) -> ServerBuilder {
        self.limits.max_buffered = Some(bytes);
        self
    }

    /// Listens on `address`, and serves in the background until the server is shut down or dropped.
    ///
    /// The request's extensions hold the client's [`SocketAddr`](std::net::SocketAddr). An error
    /// from `handler` gives the timeout reply if the request's deadline has passed, 503 if
    /// [`Saturated`](crate::Error::Saturated) is behind it, and otherwise 500, as does a panic.
    ///
    /// # Errors
    ///
    /// If `address` cannot be resolved or bound, or the system refuses a thread.
    ///
    /// # Panics
    ///
    /// If `workers` or `max_connections` is zero.
    ///
    /// ```
    /// use hardstop::server::{Server, http::Response};
    /// use std::net::SocketAddr;
    ///
    /// let server = Server::builder().serve("127.0.0.1:0", |request| {
    ///     let client = request.extensions().get::<SocketAddr>().ok_or("no address")?;
    ///     Ok(Response::new(format!("hello, {client}").into()))
    /// })?;
    /// assert_ne!(server.local_addr().port(), 0);
    /// # Ok::<(), std::io::Error>(())
    /// ```
    #[track_caller]
    pub fn serve(
        self,
        address: impl ToAddresses,
        handler: impl Fn(Request<Vec<u8>>) -> Result<Response<Body>, BoxError> + Send + Sync + 'static,
    ) -> io::Result<Server> {
        let ServerBuilder { limits, on_timeout } = self;
        assert!(limits.workers > 0, "workers must be at least 1");
        assert!(
            limits.max_connections > 0,
            "max_connections must be at least 1"
        );
        let listener = Listener::bind(address)?;
        let address = listener.local_addr()?;
        let application = Application::new(Box::new(handler), on_timeout, &limits);
        let reactor = Reactor::start(listener, limits, application)?;
        Ok(Server { reactor, address })
    }
}

impl fmt::Debug for ServerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerBuilder")
            .field("limits", &self.limits)
            .finish_non_exhaustive()
    }
}
