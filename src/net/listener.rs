//! Accepting TCP connections.
//!
//! `shutdown` would wake a blocked `accept`, but it kills the listener. So this waits for readiness.

use std::collections::BTreeSet;
use std::net::{self, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::{io, iter, thread};

use rustix::event::PollFlags;
use socket2::SockRef;

use super::{Resolver, TcpStream, ToAddresses};
use crate::io::{require_ready, retry};
use crate::primitives::{Global, Mutex};

/// The inodes of the sockets that some thread has a [`Turn`] at.
static TURNS: Global<Mutex<BTreeSet<u64>>> = Global::new(Mutex::default);

/// A TCP listener whose `accept` obeys the current scope, and that goes on listening after a stop.
///
/// ```
/// use hardstop::net::{TcpListener, TcpStream};
/// use std::time::Duration;
///
/// let listener = TcpListener::bind("127.0.0.1:0")?;
/// assert!(hardstop::with_timeout(Duration::from_millis(10), || listener.accept()).is_err());
///
/// let client = TcpStream::connect(listener.local_addr()?)?;
/// let (_stream, from) = listener.accept()?;
/// assert_eq!(from, client.local_addr()?);
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Debug)]
pub struct TcpListener {
    socket: net::TcpListener,
    /// The inode of a socket that blocks. Its clones have the same one.
    blocking: Option<u64>,
}

impl TcpListener {
    /// Listens on the first of `address`'s addresses that can be bound.
    ///
    /// # Errors
    ///
    /// The error of the lookup, or of the last attempt to bind.
    pub fn bind(address: impl ToAddresses) -> io::Result<TcpListener> {
        let socket = net::TcpListener::bind(&address.to_addresses(&Resolver::system())?[..])?;
        socket.set_nonblocking(true)?;
        Ok(TcpListener {
            socket,
            blocking: None,
        })
    }

    /// Takes over a std listener, and leaves its flags as they are.
    ///
    /// Any number of threads may accept from it, or from its clones, through this type. If other code
    /// or other processes accept from it too, make it non-blocking first. Otherwise one of them can
    /// take a connection that `accept` has seen, which then blocks until the next.
    ///
    /// # Errors
    ///
    /// If the system refuses to report its flags.
    pub fn from_std(socket: net::TcpListener) -> io::Result<TcpListener> {
        let inode = rustix::fs::fstat(&socket)?.st_ino as _;
        let blocking = (!SockRef::from(&socket).nonblocking()?).then_some(inode);
        Ok(TcpListener { socket, blocking })
    }

    /// Waits for a connection. Several threads may wait at once.
    ///
    /// # Errors
    ///
    /// The cause, if the scope stops first or had stopped: no connection is then taken. Otherwise
    /// the system's error.
    pub fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        let (stream, address) = retry(self.as_fd(), PollFlags::IN, || {
            let turn = self.blocking.map(Turn::take).transpose()?;
            if turn.is_some() {
                require_ready(self.as_fd(), PollFlags::IN)?;
            }
            self.socket.accept()
        })?;
        Ok((TcpStream::from_std(stream)?, address))
    }

    /// The results of [`accept`](TcpListener::accept). It ends after it has yielded a stop, so a loop
    /// that skips errors does not spin.
    pub fn incoming(&self) -> impl Iterator<Item = io::Result<TcpStream>> {
        let mut stopped = false;
        iter::from_fn(move || {
            let accepted = (!stopped).then(|| self.accept())?;
            stopped = (accepted.as_ref()).is_err_and(|error| crate::Error::find(error).is_some());
            Some(accepted.map(|(stream, _)| stream))
        })
    }

    /// The address that it listens on.
    ///
    /// # Errors
    ///
    /// The system's error.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }
}

/// Held from seeing a connection on a socket that blocks to taking it, so that no other thread takes
/// it in between.
struct Turn(u64);

impl Turn {
    /// Fails with `WouldBlock` where a lock would wait, since no stop could end that wait.
    fn take(inode: u64) -> io::Result<Turn> {
        if TURNS.get().lock().insert(inode) {
            return Ok(Turn(inode));
        }
        thread::yield_now();
        Err(io::ErrorKind::WouldBlock.into())
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        TURNS.get().lock().remove(&self.0);
    }
}

impl AsFd for TcpListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl AsRawFd for TcpListener {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}
