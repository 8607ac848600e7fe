//! The listening socket.

use std::io;
use std::net::SocketAddr;
use std::time::Instant;

use mio::net::{TcpListener, TcpStream};
use mio::{Interest, Registry};
use socket2::SockRef;

use crate::net::{Resolver, ToAddresses};

/// The system cuts this to its own limit. The usual 128 makes a burst of clients wait a second.
pub(super) const BACKLOG: i32 = 65_535;

pub(super) struct Listener {
    socket: TcpListener,
    /// Whether the last accept failed, so that a lasting failure is logged once.
    failing: bool,
    /// When it is filed for another try.
    pub(super) filed: Option<Instant>,
}

pub(super) enum Accepted {
    Connection(TcpStream, SocketAddr),
    Nothing,
    /// With the error, unless it is a repeat.
    Failed(Option<io::Error>),
}

impl Listener {
    /// Binds to the first address that works.
    pub(super) fn bind(address: impl ToAddresses) -> io::Result<Listener> {
        let addresses = address.to_addresses(&Resolver::system())?;
        let socket = std::net::TcpListener::bind(&addresses[..])?;
        SockRef::from(&socket).listen(BACKLOG)?;
        socket.set_nonblocking(true)?;
        Ok(Listener {
            socket: TcpListener::from_std(socket),
            failing: false,
            filed: None,
        })
    }

    pub(super) fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    pub(super) fn register(&mut self, registry: &Registry, key: usize) -> io::Result<()> {
        registry.register(&mut self.socket, mio::Token(key), Interest::READABLE)
    }

    pub(super) fn accept(&mut self) -> Accepted {
        let accepted = loop {
            match self.socket.accept() {
                Ok((socket, peer)) => break Accepted::Connection(socket, peer),
                Err(error) => match error.kind() {
                    io::ErrorKind::WouldBlock => break Accepted::Nothing,
                    io::ErrorKind::ConnectionAborted | io::ErrorKind::Interrupted => {}
                    _ => break Accepted::Failed((!self.failing).then_some(error)),
                },
            }
        };
        self.failing = matches!(accepted, Accepted::Failed(_));
        accepted
    }
}
