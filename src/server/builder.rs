//! A server's options.

use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use http::{Request, Response, request};

use super::application::Callbacks;
use super::body::{Body, BoxError};
use super::handle::Server;
use super::limits::Limits;
use super::reactor::Reactor;
use super::tcp;
use crate::net::ToAddresses;
use crate::primitives::Generation;

/// Options for a [`Server`]. For every timeout, `Duration::MAX` is never.
#[derive(Clone)]
#[must_use]
pub struct ServerBuilder {
    limits: Limits,
    callbacks: Callbacks,
}

impl Server {
    /// The default options.
    #[track_caller]
    pub fn builder() -> ServerBuilder {
        ServerBuilder {
            limits: Limits::new(),
            callbacks: Callbacks::default(),
        }
    }
}

impl ServerBuilder {
    /// How long a request may take, from when a worker picks it up. The default is no limit.
    ///
    /// The `grpc-timeout` and `x-envoy-expected-rq-timeout-ms` headers can shorten it.
    #[track_caller]
    pub fn processing_timeout(mut self, timeout: Duration) -> ServerBuilder {
        self.limits.processing_timeout = timeout;
        self.limits.set_at = Location::caller();
        self
    }

    /// Chooses each request's timeout, in place of [`processing_timeout`](Self::processing_timeout).
    /// `None` is no limit.
    ///
    /// `choose` runs on the request's worker, before the clock starts. If it panics, the client
    /// gets 500.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// let builder = hardstop::server::Server::builder().processing_timeout_for(|request| {
    ///     (request.uri.path() != "/events").then_some(Duration::from_secs(2))
    /// });
    /// ```
    #[track_caller]
    pub fn processing_timeout_for(
        mut self,
        choose: impl Fn(&request::Parts) -> Option<Duration> + Send + Sync + 'static,
    ) -> ServerBuilder {
        self.callbacks.choose_timeout = Some((Arc::new(choose), Location::caller()));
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
        self.callbacks.on_timeout = Some(Arc::new(reply));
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

    /// The most streamed responses that are read at once, each on a thread that is not a worker.
    /// Any more get 503. One that waits for its client does not count. The default is 1,024.
    pub fn max_streams(mut self, streams: usize) -> ServerBuilder {
        self.limits.max_streams = streams;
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

    /// How long a client may take none of its response, before the connection is reset. The
    /// default is 30 s.
    pub fn write_timeout(mut self, timeout: Duration) -> ServerBuilder {
        self.limits.write_timeout = timeout;
        self
    }

    /// How long a connection may be idle. Zero turns keep-alive off. The default is 75 s.
    pub fn keep_alive_timeout(mut self, timeout: Duration) -> ServerBuilder {
        self.limits.keep_alive_timeout = timeout;
        self
    }

    /// The most bytes in a request line and its headers. Any more get 431, or 414 if the line
    /// alone has more. The default is 64 KiB.
    pub fn max_head(mut self, bytes: usize) -> ServerBuilder {
        self.limits.max_head = bytes;
        self
    }

    /// The most bytes in a request's body. Any more get 413. The default is 16 MiB.
    pub fn max_body(mut self, bytes: usize) -> ServerBuilder {
        self.limits.max_body = bytes;
        self
    }

    /// The most memory that is allocated for requests and unsent responses, in all. Past it,
    /// requests get 503. The default is 1 GiB, or twice `max_body` if that is more.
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
        let ServerBuilder { limits, callbacks } = self;
        assert!(limits.workers > 0, "workers must be at least 1");
        assert!(
            limits.max_connections > 0,
            "max_connections must be at least 1"
        );
        let listener = tcp::listen(address)?;
        let address = listener.local_addr()?;
        Ok(Server {
            started_in: Generation::current(),
            reactor: Reactor::start(listener, limits, Box::new(handler), callbacks)?,
            address,
        })
    }
}

impl fmt::Debug for ServerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerBuilder")
            .field("limits", &self.limits)
            .finish_non_exhaustive()
    }
}
