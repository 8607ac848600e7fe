//! Accepts connections.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use mio::Interest;

use super::{Acceptor, Reactor, WAKER};
use crate::primitives::{Time, now};
use crate::server::connection::ServerConnection;
use crate::server::error_reply::ErrorReply;
use crate::server::scheduler::spawn_detached;

/// How many connections past `max_connections` may be open, to be told 503. Any more wait in the
/// system's backlog.
const MAX_REJECTED: usize = 64;
/// No event says that descriptors or places have become free.
const RETRY: Duration = Duration::from_millis(20);

impl Reactor {
    /// Takes up to `most` connections from the backlog, and returns when to try again.
    pub(super) fn accept(self: &Arc<Self>, listener: &mut Acceptor, most: usize) -> Time {
        for _ in 0..most {
            let (served, rejected) = self.table.counts();
            let is_full = served >= self.context.limits.max_connections;
            if is_full && rejected >= MAX_REJECTED {
                return now().plus(RETRY);
            }
            let Err(error) = self.accept_one(listener, is_full) else {
                listener.is_failing = false;
                continue;
            };
            match error.kind() {
                ErrorKind::WouldBlock => return Time::NEVER,
                ErrorKind::ConnectionAborted | ErrorKind::ConnectionReset => continue,
                _ if listener.is_failing => {}
                _ => {
                    listener.is_failing = spawn_detached(&self.helpers, move || {
                        log::warn!(target: "hardstop", "the server cannot accept a connection: {error}");
                    });
                }
            }
            return now().plus(RETRY);
        }
        now()
    }

    fn accept_one(self: &Arc<Self>, listener: &mut Acceptor, is_full: bool) -> io::Result<()> {
        let (mut socket, peer) = listener.socket.accept()?;
        // Some systems refuse this once the client has gone, and its request must still be read.
        let _ = socket.set_nodelay(true);
        let id = self.next_id(listener);
        let interest = Interest::READABLE | Interest::WRITABLE;
        self.registry
            .register(&mut socket, mio::Token(id), interest)?;
        let now = now();
        let connection = ServerConnection::new(socket, peer, self.context.clone(), now);
        let entry = self.table.insert(id, connection, is_full);
        self.update(&entry, now, |connection| {
            if is_full {
                connection.refuse_and_close(ErrorReply::BUSY);
            }
        });
        Ok(())
    }

    /// Ids come round again only where `usize` has 32 bits, after four billion connections.
    fn next_id(&self, listener: &mut Acceptor) -> usize {
        loop {
            listener.last_id = (listener.last_id + 1) % WAKER.0;
            if self.table.get(listener.last_id).is_none() {
                return listener.last_id;
            }
        }
    }
}
