//! TCP streams.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use socket2::SockAddr;

use super::stream::{Stream, stream_api};
use super::{Resolver, ToAddresses, connect};

/// A TCP connection whose every step obeys the current scope.
///
/// A read or write that reports a stop or an idle timeout has reset the connection: it is an error
/// here, never end of file, and on Linux the peer sees a reset. Every later operation, in any scope,
/// gives the same cause. Between calls, a stop leaves the stream alone.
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

stream_api!(TcpStream);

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

    /// Takes over a std stream. It is made blocking, and its own timeouts are cleared.
    ///
    /// # Errors
    ///
    /// If the system refuses those changes.
    pub fn from_std(stream: std::net::TcpStream) -> io::Result<TcpStream> {
        Stream::new(stream.into()).map(TcpStream)
    }

    /// The address of this end.
    ///
    /// # Errors
    ///
    /// The cause, if the connection has been reset, or the system's error.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        internet(self.0.socket()?.local_addr()?)
    }

    /// The address of the other end.
    ///
    /// # Errors
    ///
    /// As for [`local_addr`](TcpStream::local_addr).
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        internet(self.0.socket()?.peer_addr()?)
    }

    /// Sets `TCP_NODELAY`, which sends small writes at once.
    ///
    /// # Errors
    ///
    /// As for [`local_addr`](TcpStream::local_addr).
    pub fn set_nodelay(&self, nodelay: bool) -> io::Result<()> {
        self.0.socket()?.set_tcp_nodelay(nodelay)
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

fn internet(address: SockAddr) -> io::Result<SocketAddr> {
    (address.as_socket()).ok_or_else(|| io::Error::other("the socket is not an IP socket"))
}
