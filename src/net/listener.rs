//! TCP and Unix-domain listeners.

use std::{io, net};
#[cfg(unix)]
use std::{os::unix::net as unix, path::Path};

#[cfg(unix)]
use super::UnixStream;
use super::acceptor::{Acceptor, until_stopped};
use super::descriptor::{Family, convert_descriptor};
use super::{Resolver, TcpStream, ToAddresses};
use crate::sys;

/// The methods and traits of `$name`, which wraps an [`Acceptor`] of the standard library's `$std`.
macro_rules! listener_api {
    ($name:ident, $std:ty, $stream:ident, $address:ty) => {
        impl $name {
            /// Takes over a std listener, and leaves its flags as they are. Other threads and
            /// processes may go on accepting from it.
            ///
            /// If it is blocking, a caller that can be stopped hands each `accept` call to a helper
            /// thread. Make it non-blocking first to spare that.
            ///
            /// # Errors
            ///
            /// If the system refuses to report its flags.
            pub fn from_std(listener: $std) -> io::Result<$name> {
                Acceptor::adopt(listener, <$std>::accept).map($name)
            }

            /// Gives the socket back as a std listener, which no scope bounds. It is blocking, unless
            /// it came non-blocking from [`from_std`](Self::from_std).
            ///
            /// # Errors
            ///
            /// If the system refuses to change its mode.
            pub fn into_std(self) -> io::Result<$std> {
                self.0.into_listener()
            }

            /// Waits for a connection. Several threads may wait at once.
            ///
            /// # Errors
            ///
            /// The cause, if the scope stops first or had stopped: any connection is then left for
            /// the next call. Otherwise the system's error.
            pub fn accept(&self) -> io::Result<($stream, $address)> {
                let (stream, address) = self.0.accept()?;
                Ok(($stream::from_std(stream)?, address))
            }

            /// The results of [`accept`](Self::accept). It ends after it has yielded a stop, so a
            /// loop that skips errors does not spin.
            pub fn incoming(&self) -> impl Iterator<Item = io::Result<$stream>> {
                until_stopped(|| self.accept().map(|(stream, _)| stream))
            }

            /// The address that it listens on.
            ///
            /// # Errors
            ///
            /// The system's error.
            pub fn local_addr(&self) -> io::Result<$address> {
                self.0.listener().local_addr()
            }
        }

        sys::socket::lend_descriptor!($name);
    };
}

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
pub struct TcpListener(Acceptor<net::TcpListener, (net::TcpStream, net::SocketAddr)>);

impl TcpListener {
    /// Listens on the first of `address`'s addresses that can be bound, with the longest backlog that
    /// the system allows.
    ///
    /// # Errors
    ///
    /// The error of the lookup, or of the last attempt to bind.
    pub fn bind(address: impl ToAddresses) -> io::Result<TcpListener> {
        let mut last_error = io::Error::new(io::ErrorKind::InvalidInput, "no address to listen on");
        for address in address.to_addresses(&Resolver::system())? {
            match sys::socket::listen(address) {
                Ok(socket) => {
                    return Ok(TcpListener(Acceptor::new(
                        socket.into(),
                        net::TcpListener::accept,
                    )));
                }
                Err(error) => last_error = error,
            }
        }
        Err(last_error)
    }
}

listener_api!(TcpListener, net::TcpListener, TcpStream, net::SocketAddr);
convert_descriptor!(TcpListener, Family::Ip);

/// A Unix-domain listener whose `accept` obeys the current scope, and that goes on listening after a
/// stop.
///
/// ```
/// use hardstop::net::{UnixListener, UnixStream};
/// use std::time::Duration;
///
/// let path = std::env::temp_dir().join(format!("example-{}.sock", std::process::id()));
/// let listener = UnixListener::bind(&path)?;
/// assert!(hardstop::with_timeout(Duration::from_millis(10), || listener.accept()).is_err());
///
/// let _client = UnixStream::connect(&path)?;
/// let (_stream, _from) = listener.accept()?;
/// std::fs::remove_file(path)?;
/// # Ok::<(), std::io::Error>(())
/// ```
#[cfg(unix)]
#[derive(Debug)]
pub struct UnixListener(Acceptor<unix::UnixListener, (unix::UnixStream, unix::SocketAddr)>);

#[cfg(unix)]
impl UnixListener {
    /// Makes a socket file at `path`, and listens on it. As with std's listener, the file stays when
    /// this is dropped.
    ///
    /// # Errors
    ///
    /// `AddrInUse` if the file exists, or another error of the system's.
    pub fn bind(path: impl AsRef<Path>) -> io::Result<UnixListener> {
        let listener = unix::UnixListener::bind(path)?;
        listener.set_nonblocking(true)?;
        Ok(UnixListener(Acceptor::new(
            listener,
            unix::UnixListener::accept,
        )))
    }
}

#[cfg(unix)]
listener_api!(
    UnixListener,
    unix::UnixListener,
    UnixStream,
    unix::SocketAddr
);
#[cfg(unix)]
convert_descriptor!(UnixListener, Family::Unix);
