//! A blocking HTTP/1.1 server whose processing timeout always answers.
//!
//! Each handler runs on a worker thread, in a scope that stops at the request's deadline or when
//! the client leaves. If the handler ignores the stop, the server answers without it.
//!
//! ```
//! use hardstop::server::{Server, http::Response};
//! use std::io::{Read, Write};
//! use std::{net::TcpStream, time::Duration};
//!
//! let server = Server::builder()
//!     .processing_timeout(Duration::from_millis(20))
//!     .serve("127.0.0.1:0", |_request| {
//!         hardstop::sleep(Duration::from_secs(3600))?;
//!         Ok(Response::new("done".into()))
//!     })?;
//!
//! let mut client = TcpStream::connect(server.local_addr())?;
//! client.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
//! let mut reply = String::new();
//! client.read_to_string(&mut reply)?;
//! assert!(reply.starts_with("HTTP/1.1 422") && reply.contains("PROCESSING_TIMEOUT"));
//! # Ok::<(), std::io::Error>(())
//! ```

mod application;
mod body;
mod budget;
pub(crate) mod builder;
pub(crate) mod connection;
mod contain;
pub(crate) mod crew;
#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzzing;
mod inbox;
mod listener;
mod outbox;
mod reactor;
mod refusal;
pub(crate) mod stats;
pub mod timeout_reply;
mod timers;
mod upload;
pub(crate) mod wire;

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

pub use body::Body;
pub use builder::ServerBuilder;
pub use http;
pub use stats::ServerStats;

use reactor::Reactor;

/// What a handler may fail with.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// A running server, from [`ServerBuilder::serve`].
///
/// Dropping it is a [`shutdown`](Server::shutdown) with no grace.
#[must_use = "dropping a server stops it; call `wait` to keep serving"]
pub struct Server {
    reactor: Arc<Reactor>,
    address: SocketAddr,
}

impl Server {
    /// The default options.
    #[track_caller]
    pub fn builder() -> ServerBuilder {
        ServerBuilder::new()
    }

    /// The address that it listens on, with the port that the system chose for port 0.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// The gauges and totals. A response is counted before its client can see it.
    pub fn stats(&self) -> ServerStats {
        self.reactor.stats()
    }

    /// Blocks until the server has shut down or the current scope stops.
    ///
    /// ```
    /// use hardstop::server::{Server, http::Response};
    /// use std::time::Duration;
    ///
    /// let server = Server::builder().serve("127.0.0.1:0", |_| Ok(Response::new("hi".into())))?;
    /// hardstop::with_timeout(Duration::from_millis(10), || server.wait());
    /// server.shutdown(Duration::from_secs(5));
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn wait(&self) {
        self.reactor.wait();
    }

    /// Stops accepting, gives the requests under way `grace` to finish, and cancels the rest.
    ///
    /// A cancelled request gets 503, or a reset if its response had begun. This never waits for a
    /// stuck handler. The current scope does not shorten the grace.
    ///
    /// From one of this server's own handlers it returns at once, so that the handler can answer.
    /// The shutdown goes on, and [`wait`](Server::wait) returns when it has ended.
    pub fn shutdown(&self, grace: Duration) {
        self.reactor.shutdown(grace);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.shutdown(Duration::ZERO);
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server")
            .field("address", &self.address)
            .field("stats", &self.stats())
            .finish()
    }
}
