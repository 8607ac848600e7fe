//! Unix-domain streams.

use std::io;
use std::os::unix::net as std_net;
use std::path::Path;
use std::time::Duration;

use socket2::{Domain, SockAddr, Socket};

use super::descriptor::{Family, convert_descriptor};
use super::stream::Stream;
use super::stream_api::stream_api;
use crate::backoff::Backoff;
use crate::{scope, sys};

/// The pauses between tries at a listener whose backlog is full.
const BACKLOG_PAUSES: Backoff = Backoff::new(Duration::from_micros(100), Duration::from_millis(20));

/// A Unix-domain connection that obeys the current scope, by the rules of
/// [`TcpStream`](super::TcpStream). These sockets have no reset, so the peer of a cut stream sees end
/// of file.
///
/// ```
/// use hardstop::{net::UnixStream, with_timeout};
/// use std::{io::Read, time::Duration};
///
/// let (mut stream, _silent) = UnixStream::pair()?;
/// assert!(with_timeout(Duration::from_millis(10), || stream.read(&mut [0; 64])).is_err());
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Debug)]
pub struct UnixStream(Stream);

stream_api!(UnixStream, std_net::UnixStream);
convert_descriptor!(UnixStream, Family::Unix);

impl UnixStream {
    /// Connects to the socket at `path`.
    ///
    /// On Linux it waits while the listener's backlog is full. macOS and the BSDs do not tell a full
    /// backlog from a socket that nobody listens on, so there both are `ConnectionRefused`.
    ///
    /// # Errors
    ///
    /// The cause, if the scope stops, or the system's error.
    pub fn connect(path: impl AsRef<Path>) -> io::Result<UnixStream> {
        scope::check()?;
        let address = SockAddr::unix(path)?;
        let socket = sys::socket::nonblocking_stream(Domain::UNIX)?;
        let mut backoff = BACKLOG_PAUSES;
        // Nothing wakes a blocking connect here, and `poll` cannot wait for room in the backlog.
        while let Err(error) = socket.connect(&address) {
            if error.kind() != io::ErrorKind::WouldBlock {
                return Err(error);
            }
            backoff.sleep()?;
        }
        Stream::new(socket).map(UnixStream)
    }

    /// Two streams that are connected to each other.
    ///
    /// # Errors
    ///
    /// If the process has no descriptors left.
    pub fn pair() -> io::Result<(UnixStream, UnixStream)> {
        let (one, other) = std_net::UnixStream::pair()?;
        Ok((UnixStream::from_std(one)?, UnixStream::from_std(other)?))
    }

    /// The address of this end.
    ///
    /// # Errors
    ///
    /// The cause, if the connection has been reset, or the system's error.
    pub fn local_addr(&self) -> io::Result<std_net::SocketAddr> {
        as_std(self.0.socket()?)?.local_addr()
    }

    /// The address of the other end.
    ///
    /// # Errors
    ///
    /// As for [`local_addr`](UnixStream::local_addr).
    pub fn peer_addr(&self) -> io::Result<std_net::SocketAddr> {
        as_std(self.0.socket()?)?.peer_addr()
    }
}

/// Only a std socket can make std's type for an unnamed address.
fn as_std(socket: &Socket) -> io::Result<std_net::UnixStream> {
    socket.try_clone().map(Into::into)
}
