//! Accepts connections, and keeps the list of those that are open.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::Interest;
use mio::net::TcpStream;
use slab::Slab;

use super::{Filed, LISTENER, Link, Reactor};
use crate::primitives::Mutex;
use crate::server::connection::Connection;
use crate::server::listener::{Accepted, Listener};
use crate::server::refusal::Refusal;

/// How many connections past `max_connections` may be open, to be told 503. Any more wait in the
/// system's backlog.
const TURNED_AWAY: usize = 64;
/// No event says that descriptors or places have become free.
const BACK_OFF: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct Links {
    pub(super) open: Slab<Arc<Link>>,
    turned_away: usize,
}

impl Reactor {
    pub(super) fn all_links(&self) -> Vec<Arc<Link>> {
        let links = self.links.lock();
        links.open.iter().map(|(_, link)| link.clone()).collect()
    }

    pub(super) fn forget(&self, link: &Link) {
        let mut links = self.links.lock();
        links.open.remove(link.key);
        links.turned_away -= usize::from(link.turned_away);
        let is_empty = links.open.is_empty();
        drop(links);
        if is_empty {
            self.emptied.notify();
        }
    }

    pub(super) fn link(&self, key: usize) -> Option<Arc<Link>> {
        self.links.lock().open.get(key).cloned()
    }

    /// Takes up to `most` connections from the backlog. They need an `update` each.
    pub(super) fn accept(
        &self,
        listener: &mut Option<Listener>,
        most: usize,
    ) -> (Vec<Arc<Link>>, Option<io::Error>) {
        let mut accepted = Vec::new();
        let Some(listener) = listener else {
            return (accepted, None);
        };
        let mut failure = None;
        let retry = loop {
            if accepted.len() == most {
                break Some(Instant::now());
            }
            if self.has_no_place() {
                break Some(Instant::now() + BACK_OFF);
            }
            match listener.accept() {
                Accepted::Connection(socket, peer) => match self.adopt(socket, peer) {
                    Ok(link) => accepted.push(link),
                    Err(error) => failure = Some(error),
                },
                Accepted::Nothing => break None,
                Accepted::Failed(error) => {
                    failure = error;
                    break Some(Instant::now() + BACK_OFF);
                }
            }
        };
        let from = std::mem::replace(&mut listener.filed, retry);
        self.timers.lock().refile(LISTENER, from, retry);
        (accepted, failure)
    }

    fn adopt(&self, mut socket: TcpStream, peer: SocketAddr) -> io::Result<Arc<Link>> {
        socket.set_nodelay(true)?;
        let mut links = self.links.lock();
        let key = links.open.vacant_key();
        let interest = Interest::READABLE | Interest::WRITABLE;
        (self.registry).register(&mut socket, mio::Token(key), interest)?;
        let turned_away = self.is_full(&links);
        let mut connection = Connection::new(socket, peer, self.context.clone(), Instant::now());
        if turned_away {
            connection.refuse(Refusal::BUSY);
        }
        let at = None;
        let state = Mutex::new(Filed { connection, at });
        let link = Arc::new(Link {
            key,
            turned_away,
            state,
        });
        links.open.insert(link.clone());
        links.turned_away += usize::from(turned_away);
        Ok(link)
    }

    fn is_full(&self, links: &Links) -> bool {
        links.open.len() - links.turned_away >= self.context.limits.max_connections
    }

    fn has_no_place(&self) -> bool {
        let links = self.links.lock();
        self.is_full(&links) && links.turned_away == TURNED_AWAY
    }
}
