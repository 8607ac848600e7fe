//! Resets a socket when a scope stops.
//!
//! Invariants:
//! 1. The cause is recorded before the reset, so a call that the reset wakes always finds it.
//! 2. The handle owns its descriptor, so a reset can never reach a reused number.

use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock};
use std::{fmt, io};

use socket2::Socket;

use crate::error::Error;
use crate::{scope, sys};

/// Puts a deadline on a connected socket that another library owns.
///
/// The handle holds a duplicate of the descriptor, so the connection stays open until the handle
/// and its clones are dropped too.
///
/// ```
/// use hardstop::{net::AbortHandle, with_timeout};
/// use std::{io::Read, net, time::Duration};
///
/// let silent = net::TcpListener::bind("127.0.0.1:0")?;
/// let mut foreign = net::TcpStream::connect(silent.local_addr()?)?;
///
/// let handle = AbortHandle::new(&foreign)?;
/// let read = || handle.guard(|| foreign.read(&mut [0; 64]));
/// assert!(with_timeout(Duration::from_millis(10), read).is_err());
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone)]
pub struct AbortHandle(Arc<Connection>);

struct Connection {
    socket: Socket,
    cause: OnceLock<Error>,
}

impl AbortHandle {
    /// A handle for `socket`.
    ///
    /// # Errors
    ///
    /// If it is not a socket, or the process has no descriptor left.
    pub fn new(socket: &impl AsFd) -> io::Result<AbortHandle> {
        let socket = Socket::from(socket.as_fd().try_clone_to_owned()?);
        socket.r#type()?;
        Ok(AbortHandle::owning(socket))
    }

    /// Runs `work`, and resets the socket if the current scope stops first.
    ///
    /// Once this has returned `Ok`, the scope can no longer touch the socket.
    ///
    /// # Errors
    ///
    /// The cause, if the scope stopped before `work` returned, or the socket was reset for any
    /// other. The socket is then of no further use. If that was so on entry, `work` does not run.
    pub fn guard<T>(&self, work: impl FnOnce() -> T) -> Result<T, Error> {
        self.check()?;
        let handle = self.clone();
        let outcome = scope::guarded(move |cause| drop(handle.cut(cause)), work);
        self.check().and(outcome)
    }

    /// Resets the socket now. Calls that are blocked on it wake, and fail with `Cancelled`.
    ///
    /// # Errors
    ///
    /// If the system refuses to shut the socket down.
    pub fn abort(&self) -> io::Result<()> {
        self.cut(&Error::cancelled(Some("the connection was aborted".into())))
    }

    pub(super) fn owning(socket: Socket) -> AbortHandle {
        let cause = OnceLock::new();
        AbortHandle(Arc::new(Connection { socket, cause }))
    }

    #[inline]
    pub(super) fn socket(&self) -> &Socket {
        &self.0.socket
    }

    /// Fails with the first cause that the socket was reset for.
    #[inline]
    pub(super) fn check(&self) -> Result<(), Error> {
        self.0.cause.get().cloned().map_or(Ok(()), Err)
    }

    pub(super) fn cut(&self, cause: &Error) -> io::Result<()> {
        self.0.cause.get_or_init(|| cause.clone());
        sys::socket::reset(&self.0.socket)
    }
}

impl fmt::Debug for AbortHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AbortHandle")
            .field("socket", &self.0.socket)
            .field("cause", &self.0.cause.get())
            .finish()
    }
}
