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
