//! Stops accepting, drains, and then cancels.

use std::net::Shutdown;
use std::sync::Arc;
use std::time::Duration;

use socket2::SockRef;

use super::Reactor;
use crate::primitives::{Time, now};
use crate::server::connection::ServerConnection;
use crate::server::scheduler::spawn_detached;

/// No system's backlog is longer, and new clients must not keep a shutdown accepting for ever.
const MAX_BACKLOG: usize = 65_535;

impl Reactor {
    pub(in crate::server) fn shutdown(self: &Arc<Self>, grace: Duration) {
        let end = now().plus(grace);
        self.close_listener();
        for entry in self.table.all() {
            self.update(&entry, now(), ServerConnection::drain);
        }
        // A handler that waited here would be waiting for its own request.
        let pools = [&self.scheduler.workers, &self.stream_readers, &self.helpers];
        if !grace.is_zero() && pools.iter().any(|pool| pool.owns_current_thread()) {
            let reactor = self.clone();
            if spawn_detached(&self.helpers, move || reactor.finish_shutdown(end)) {
                return;
            }
        }
        self.finish_shutdown(end);
    }

    /// Holds the lock throughout, so that another shutdown also sees every connection.
    fn close_listener(self: &Arc<Self>) {
        let mut slot = self.listener.lock();
        if let Some(mut listener) = slot.take() {
            // Clients in the backlog may have sent their requests, and closing would reset them.
            self.accept(&mut listener, MAX_BACKLOG);
            // Where it works, this ends the listening even if a forked child has a copy.
            let _ = SockRef::from(&listener.socket).shutdown(Shutdown::Both);
        }
    }

    fn finish_shutdown(self: &Arc<Self>, end: Time) {
        self.table.wait_until_empty(end);
        for entry in self.table.all() {
            let now = now();
            self.update(&entry, now, |connection| connection.abort(now));
        }
        self.scheduler.stop(self);
        self.serving.cancel();
    }
}
