//! TCP streams.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use socket2::SockAddr;

use super::descriptor::{Family, convert_descriptor};
use super::stream::Stream;
use super::stream_api::stream_api;
use super::{Resolver, ToAddresses, connect};
use crate::sys::socket as sys;

/// A TCP connection whose every step obeys the current scope.
///
/// A read or write that reports a stop or an idle timeout has reset the connection: it is an error
/// here, never end of file. The peer sees a reset: at once on Linux, and on any system by the time
/// that the stream and its clones are dropped. Every later operation, in any scope, gives the same
/// cause. Between calls, a stop leaves the stream alone.
///
/// ```
/// use hardstop::{net::TcpStream, with_timeout};
/// use std::{io, io::Read, time::Duration};
///
/// let silent = std::net::TcpListener::bind("127.0.0.1:0")?;
/// let reply = with_timeout(Duration::from_millis(20), || {
///     let mut stream = TcpStream::connect(silent.local_addr()?)?;
///     stream.read_to_end(&mut Vec::new())
/// });
/// assert_eq!(reply.unwrap_err().kind(), io::ErrorKind::TimedOut);
/// # Ok::<(), io::Error>(())
/// ```
#[derive(Debug)]
pub struct TcpStream(Stream);

stream_api!(TcpStream, std::net::TcpStream);
convert_descriptor!(TcpStream, Family::Ip);

impl TcpStream {
    /// Looks the name up, if it is one, and connects.
    ///
    /// Where there are several addresses, the next one is tried beside an attempt that has not
    /// answered within 250 ms, or within its share of the time left. The first to connect wins.
    ///
    /// # Errors
    ///
    /// The cause, if the scope stops. Otherwise the lookup's error, or that of the last attempt.
    pub fn connect(target: impl ToAddresses) -> io::Result<TcpStream> {
        let addresses = target.to_addresses(&Resolver::system())?;
        Stream::new(connect::first_to_answer(&addresses)?).map(TcpStream)
    }

    /// The address of this end.
    ///
    /// # Errors
    ///
    /// The cause, if the connection has been reset, or the system's error.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        ip_address(self.0.socket()?.local_addr()?)
    }

    /// The address of the other end.
    ///
    /// # Errors
    ///
    /// As for [`local_addr`](TcpStream::local_addr).
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        ip_address(self.0.socket()?.peer_addr()?)
    }

    /// Sets `TCP_NODELAY`, which sends small writes at once.
    ///
    /// # Errors
    ///
    /// As for [`local_addr`](TcpStream::local_addr).
    pub fn set_nodelay(&self, nodelay: bool) -> io::Result<()> {
        sys::unless_peer_has_gone(self.0.socket()?.set_tcp_nodelay(nodelay))
    }

    /// Whether `TCP_NODELAY` is set.
    ///
    /// # Errors
    ///
    /// As for [`local_addr`](TcpStream::local_addr).
    pub fn nodelay(&self) -> io::Result<bool> {
        self.0.socket()?.tcp_nodelay()
    }
}

#[cfg(feature = "client")]
impl TcpStream {
    /// Whether there is nothing to read: no bytes, no end of file and no error. It ignores the scope.
    pub(crate) fn is_quiet(&self) -> bool {
        let peek = |socket| sys::try_receive(socket, &mut [0], RecvFlags::PEEK);
        crate::io::must_wait(&self.0.socket().and_then(peek))
    }

    /// Like `write`, but gives `None` where that would wait while there is something to read.
    pub(crate) fn write_unless_readable(&self, bytes: &[u8]) -> io::Result<Option<usize>> {
        use rustix::event::PollFlags;

        use crate::io::{must_wait, require_ready};

        let mut is_readable = false;
        let written = self.0.send_with(PollFlags::IN | PollFlags::OUT, |socket| {
            let result = sys::try_send(socket, bytes);
            is_readable = must_wait(&result) && require_ready(self.0.fd(), PollFlags::IN).is_ok();
            if is_readable { Ok(0) } else { result }
        })?;
        Ok((!is_readable).then_some(written))
    }
}

fn ip_address(address: SockAddr) -> io::Result<SocketAddr> {
    let address = address.as_socket();
    address.ok_or_else(|| io::Error::other("the socket is not an IP socket"))
}
