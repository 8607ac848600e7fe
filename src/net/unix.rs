//! Unix-domain streams.

use std::io;
use std::os::unix::net as std_net;
use std::path::Path;
use std::time::Duration;

use socket2::{Domain, SockAddr, Socket, Type};

use super::stream::{Stream, stream_api};
use crate::primitives::now;
use crate::scope;

const FIRST_RETRY: Duration = Duration::from_micros(100);
const LONGEST_RETRY: Duration = Duration::from_millis(20);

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

stream_api!(UnixStream);

impl UnixStream {
    /// Connects to the socket at `path`, and waits while its backlog is full.
    ///
    /// # Errors
    ///
    /// The cause, if the scope stops, or the system's error.
    pub fn connect(path: impl AsRef<Path>) -> io::Result<UnixStream> {
        scope::check()?;
        let address = SockAddr::unix(path)?;
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        socket.set_nonblocking(true)?;
        let mut pause = FIRST_RETRY;
        // Nothing wakes a blocking connect here, and `poll` cannot wait for room in the backlog.
        while let Err(error) = socket.connect(&address) {
            if error.kind() != io::ErrorKind::WouldBlock {
                return Err(error);
            }
            scope::block_on(&Default::default(), now().plus(pause), || false)?;
            pause = (pause * 2).min(LONGEST_RETRY);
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

    /// Takes over a std stream. It is made blocking, and its own timeouts are cleared.
    ///
    /// # Errors
    ///
    /// If the system refuses those changes.
    pub fn from_std(stream: std_net::UnixStream) -> io::Result<UnixStream> {
        Stream::new(stream.into()).map(UnixStream)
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
