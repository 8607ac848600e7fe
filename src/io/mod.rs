//! Blocking on descriptors that must survive a stop: stdin, pipes, terminals and datagram sockets.
//!
//! A stop here fails the call and nothing else. No byte is lost, the descriptor stays usable, and
//! its flags are never changed, so other processes that share it are not affected.
//! [`Error::find`](crate::Error::find) gives the stop behind an error.
//!
//! Windows can tell readiness only of sockets, so there the two waits take a socket, and there is no
//! `Stoppable`.

#[cfg(unix)]
mod stoppable;
pub(crate) mod wait;

use std::io;

use rustix::event::PollFlags;
use rustix::fd::{AsFd, BorrowedFd};

use crate::primitives::{Time, now};
use crate::scope;
use crate::sys::socket::AsDescriptor;

#[cfg(unix)]
pub use stoppable::Stoppable;

/// Waits until `source` has something to read, has reached its end, or has failed.
///
/// This asks the descriptor, so it does not see what a buffer above it already holds, such as the
/// one in [`std::io::Stdin`]. If something else reads the descriptor too, it may take the data first.
///
/// # Errors
///
/// The cause, if the scope stops first or had stopped, or the system's error.
///
/// ```
/// use hardstop::{io::wait_readable, with_timeout};
/// use std::{io, net::UdpSocket, time::Duration};
///
/// let socket = UdpSocket::bind("127.0.0.1:0")?;
/// let waited = with_timeout(Duration::from_millis(10), || wait_readable(&socket));
/// assert_eq!(waited.unwrap_err().kind(), io::ErrorKind::TimedOut);
///
/// socket.send_to(b"ping", socket.local_addr()?)?;
/// wait_readable(&socket)?;
/// assert_eq!(socket.recv(&mut [0; 16])?, 4);
/// # Ok::<(), io::Error>(())
/// ```
pub fn wait_readable(source: &impl AsDescriptor) -> io::Result<()> {
    wait_for(AsFd::as_fd(source), PollFlags::IN)
}

/// Waits until `sink` has room for a write, or has failed.
///
/// A blocking write of more than there is room for still blocks; a write through `Stoppable` does
/// not.
///
/// # Errors
///
/// As for [`wait_readable`].
///
/// ```
/// let socket = std::net::UdpSocket::bind("127.0.0.1:0")?;
/// hardstop::io::wait_writable(&socket)?;
/// # Ok::<(), std::io::Error>(())
/// ```
pub fn wait_writable(sink: &impl AsDescriptor) -> io::Result<()> {
    wait_for(AsFd::as_fd(sink), PollFlags::OUT)
}

fn wait_for(fd: BorrowedFd<'_>, interest: PollFlags) -> io::Result<()> {
    scope::check()?;
    wait::for_any(&[(fd, interest)], Time::NEVER).map(drop)
}

/// Fails with `WouldBlock` unless `fd` is ready now.
pub(crate) fn require_ready(fd: BorrowedFd<'_>, interest: PollFlags) -> io::Result<()> {
    if wait::poll(&[(fd, interest)], now())?[0] {
        Ok(())
    } else {
        Err(io::ErrorKind::WouldBlock.into())
    }
}

/// Repeats `attempt`, which must not block, each time `fd` is ready, until it no longer would.
#[inline]
pub(crate) fn retry<T>(
    fd: BorrowedFd<'_>,
    interest: PollFlags,
    mut attempt: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    scope::check()?;
    loop {
        let result = attempt();
        if !must_wait(&result) {
            return result;
        }
        wait::for_any(&[(fd, interest)], Time::NEVER)?;
    }
}

/// Whether the call did nothing, and is to be made again when its descriptor is ready.
#[inline]
pub(crate) fn must_wait<T>(result: &io::Result<T>) -> bool {
    use io::ErrorKind::{Interrupted, WouldBlock};
    matches!(result, Err(error) if matches!(error.kind(), WouldBlock | Interrupted))
}
