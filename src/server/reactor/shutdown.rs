//! Stops accepting, drains, and then cancels.

use std::cell::Cell;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use super::Reactor;
use crate::primitives::{self, Time};
use crate::server::connection::Connection;
use crate::server::listener::BACKLOG;

thread_local! {
    /// The server for which this thread runs the user's code.
    static OWNER: Cell<*const Reactor> = const { Cell::new(ptr::null()) };
}

impl Reactor {
    pub(in crate::server) fn wait(&self) {
        self.serving.wait();
    }

    pub(in crate::server) fn shutdown(self: &Arc<Self>, grace: Duration) {
        let end = primitives::now().plus(grace);
        let mut listener = self.listener.lock();
        // Their clients may have sent requests already, and closing the listener would reset them.
        self.accept(&mut listener, BACKLOG as usize);
        *listener = None;
        drop(listener);
        for link in self.all_links() {
            self.update(&link, |connection, _| connection.drain());
        }
        // A handler that waited here would be waiting for its own request.
        if !grace.is_zero() && OWNER.get() == Arc::as_ptr(self) {
            let reactor = self.clone();
            let finish = move || reactor.finish_shutdown(end);
            if primitives::spawn("hardstop-drain", None, finish).is_ok() {
                return;
            }
        }
        self.finish_shutdown(end);
    }

    /// Marks the calling thread as this server's own, for the rest of its life.
    pub(super) fn claim_thread(&self) {
        OWNER.set(self);
    }

    fn finish_shutdown(self: &Arc<Self>, end: Time) {
        (self.emptied).wait_until(end, || self.links.lock().open.is_empty());
        for link in self.all_links() {
            self.update(&link, Connection::abort);
        }
        self.crew.stop(self);
        self.serving.cancel();
    }
}
