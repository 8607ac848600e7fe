//! Sockets and name lookups that obey the current scope.
//!
//! Operations return [`std::io::Result`]; [`Error::find`](crate::Error::find) gives the stop behind
//! an error. A stop *resets* a stream, because half a message leaves it of no use. To wait for data
//! and keep the connection, use [`crate::io`].

mod abort;
mod address;
mod connect;
mod idle;
mod listener;
mod resolve;
mod stream;
mod tcp;
mod unix;

pub use abort::AbortHandle;
pub use address::ToAddresses;
pub use listener::TcpListener;
pub use resolve::{Resolver, resolve};
pub use tcp::TcpStream;
pub use unix::UnixStream;

/// How many of the bytes written to a TCP socket its peer's system has not yet acknowledged. A reset
/// would lose them. It is 0 on systems other than Linux.
///
/// ```
/// let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
/// let stream = std::net::TcpStream::connect(listener.local_addr()?)?;
/// assert_eq!(hardstop::net::unacknowledged(&stream), 0);
/// # Ok::<(), std::io::Error>(())
/// ```
pub fn unacknowledged(socket: &impl std::os::fd::AsFd) -> usize {
    crate::sys::queues::unsent(&socket2::SockRef::from(socket)) as usize
}
