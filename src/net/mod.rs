//! Sockets and name lookups that obey the current scope.
//!
//! Operations return [`std::io::Result`]; [`Error::find`](crate::Error::find) gives the stop behind
//! an error. A stop *resets* a stream, because half a message leaves it of no use. To wait for data
//! and keep the connection, use [`crate::io`].
//!
//! Windows has neither the Unix-domain types nor `AbortHandle`.

#[cfg(unix)]
mod abort;
pub(crate) mod acceptor;
mod address;
mod connect;
pub(crate) mod connection;
mod descriptor;
mod idle;
mod listener;
mod resolve;
mod stream;
mod stream_api;
mod tcp;
#[cfg(unix)]
mod unix;

use crate::error::Error;
use crate::sys::socket::AsDescriptor;

#[cfg(unix)]
pub use abort::AbortHandle;
pub use address::ToAddresses;
pub use listener::TcpListener;
pub use resolve::{Resolver, resolve};
pub use tcp::TcpStream;
#[cfg(unix)]
pub use {listener::UnixListener, unix::UnixStream};

/// How many of the bytes written to a TCP socket its peer's system has not yet acknowledged. A reset
/// would lose them. It is 0 on systems other than Linux and macOS.
///
/// ```
/// let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
/// let stream = std::net::TcpStream::connect(listener.local_addr()?)?;
/// assert_eq!(hardstop::net::unacknowledged(&stream), 0);
/// # Ok::<(), std::io::Error>(())
/// ```
pub fn unacknowledged(socket: &impl AsDescriptor) -> usize {
    crate::sys::queues::unsent(&socket2::SockRef::from(socket)) as usize
}

/// The cause that `abort` gives.
fn aborted() -> Error {
    Error::cancelled(Some("the connection was aborted".into()))
}
