//! Blocking on descriptors that must survive a stop: stdin, pipes, terminals and datagram sockets.
//!
//! A stop here fails the call and nothing else. No byte is lost, the descriptor stays usable, and
//! its flags are never changed, so other processes that share it are not affected.
//! [`Error::find`](crate::Error::find) gives the stop behind an error.

mod stoppable;
pub(crate) mod wait;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use crate::primitives::{Time, now};
use crate::scope;
use wait::Waiter;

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
pub fn wait_readable(source: &impl AsFd) -> io::Result<()> {
    wait_for(source.as_fd(), PollFlags::IN)
}

/// Waits until `sink` has room for a write, or has failed.
///
/// A blocking write of more than there is room for still blocks; a write through [`Stoppable`] does
/// not.
///
/// # Errors
///
/// As for [`wait_readable`].
///
/// ```
/// let (_reader, writer) = std::io::pipe()?;
/// hardstop::io::wait_writable(&writer)?;
/// # Ok::<(), std::io::Error>(())
/// ```
pub fn wait_writable(sink: &impl AsFd) -> io::Result<()> {
    wait_for(sink.as_fd(), PollFlags::OUT)
}

fn wait_for(fd: BorrowedFd<'_>, direction: PollFlags) -> io::Result<()> {
    retry(fd, direction, || require_ready(fd, direction))
}

/// Fails with `WouldBlock` unless `fd` is ready now.
pub(crate) fn require_ready(fd: BorrowedFd<'_>, direction: PollFlags) -> io::Result<()> {
    match wait::poll(&mut [PollFd::new(&fd, direction)], now())? {
        true => Ok(()),
        false => Err(Errno::AGAIN.into()),
    }
}

/// Repeats `attempt`, which must not block, each time `fd` is ready, until it no longer would.
#[inline]
pub(crate) fn retry<T>(
    fd: BorrowedFd<'_>,
    direction: PollFlags,
    mut attempt: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    scope::check()?;
    let mut result = attempt();
    if must_wait(&result) {
        let waiter = Waiter::new()?;
        while must_wait(&result) {
            waiter.wait(&[(fd, direction)], Time::NEVER)?;
            result = attempt();
        }
    }
    result
}

#[inline]
pub(crate) fn must_wait<T>(result: &io::Result<T>) -> bool {
    use io::ErrorKind::{Interrupted, WouldBlock};
    (result.as_ref()).is_err_and(|error| matches!(error.kind(), WouldBlock | Interrupted))
}
