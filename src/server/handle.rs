//! The user's handle to a running server.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, mem};

use super::reactor::Reactor;
use super::stats::ServerStats;
use crate::Error;
use crate::primitives::Generation;

/// A running server, from [`ServerBuilder::serve`](super::ServerBuilder::serve).
///
/// Dropping it is a [`shutdown`](Server::shutdown) with no grace.
///
/// Its threads do not follow it through a `fork`. In the child it serves nothing, its stats are
/// zero, waiting for it fails at once, and shutting it down or dropping it leaves the parent's alone.
#[must_use = "dropping a server stops it; call `wait` to keep serving"]
pub struct Server {
    pub(super) reactor: Arc<Reactor>,
    pub(super) address: SocketAddr,
    pub(super) started_in: Generation,
}

impl Server {
    /// The address that it listens on, with the port that the system chose for port 0.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// The gauges and totals. A response is counted before its client can see it.
    pub fn stats(&self) -> ServerStats {
        self.reactor().map(|it| it.stats()).unwrap_or_default()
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
        if let Err(error) = self.wait_for_shutdown()
            && self.reactor().is_err()
        {
            log::error!(target: "hardstop", "cannot wait for the server: {error}");
        }
    }

    /// Like [`wait`](Server::wait), and says why it returned: `Ok` if the server has shut down.
    ///
    /// # Errors
    ///
    /// The cause, if the current scope stops while the server is still serving. `Cancelled` in a
    /// forked child.
    pub fn wait_for_shutdown(&self) -> Result<(), Error> {
        let serving = &self.reactor()?.serving;
        let cause = serving.wait();
        if serving.is_stopped() {
            Ok(())
        } else {
            Err(cause)
        }
    }

    /// Stops accepting, gives the requests under way `grace` to finish, and cancels the rest.
    ///
    /// A cancelled request gets 503, or a reset if its response had begun. This never waits for a
    /// stuck handler. The current scope does not shorten the grace.
    ///
    /// From one of this server's own handlers it returns at once, so that the handler can answer.
    /// The shutdown goes on, and [`wait`](Server::wait) returns when it has ended.
    pub fn shutdown(&self, grace: Duration) {
        if let Ok(reactor) = self.reactor() {
            reactor.shutdown(grace);
        }
    }

    /// A forked child shares the sockets and the poller with its parent, and must not touch them.
    fn reactor(&self) -> Result<&Arc<Reactor>, Error> {
        if self.started_in != Generation::current() {
            let reason = "the server was started before a fork, and runs only in the parent";
            return Err(Error::cancelled(Some(reason.into())));
        }
        Ok(&self.reactor)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.shutdown(Duration::ZERO);
        if self.reactor().is_err() {
            // Dropping the reactor would take locks that a thread of the parent may have held.
            mem::forget(self.reactor.clone());
        }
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
