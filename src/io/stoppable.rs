//! Reads and writes that a stop ends, on any descriptor.

use std::fmt;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::OnceLock;

use rustix::event::PollFlags;

use super::{require_ready, retry};
use crate::sys::nonblocking::NonBlocking;

/// Makes reads and writes of a descriptor obey the current scope, and leaves it usable after a stop.
///
/// It works on the descriptor itself, beneath any buffer that `T` has. [`std::io::Stdin`] has one:
/// what an earlier `read_line` has pulled into it is not seen here, so read stdin through one
/// `BufReader<Stoppable<Stdin>>` throughout. Likewise, flush `Stdout` before writing beneath it.
///
/// A stopped `read` or `write` has moved no byte. `read_exact` and `write_all` are several calls, and
/// do not say how far they came.
///
/// | Descriptor | A stop ends |
/// |---|---|
/// | reads of a socket; on Linux, its writes too, and pipes, FIFOs and the terminal of an emulator or SSH session | every wait |
/// | other sockets, pipes, terminals and devices | the wait for readiness; the call itself can still block if another reader or writer gets in between |
/// | regular files | nothing, once the call has begun: use a [`Pool`](crate::Pool) for a disk that may hang |
///
/// ```
/// use hardstop::{io::Stoppable, with_timeout};
/// use std::io::{self, BufRead, BufReader, Write};
/// use std::time::Duration;
///
/// let (keyboard, mut user) = io::pipe()?; // or `io::stdin()`
/// let mut input = BufReader::new(Stoppable::new(keyboard));
/// let mut line = String::new();
/// assert!(with_timeout(Duration::from_millis(10), || input.read_line(&mut line)).is_err());
///
/// user.write_all(b"yes\n")?;
/// input.read_line(&mut line)?;
/// assert_eq!(line, "yes\n");
/// # Ok::<(), io::Error>(())
/// ```
pub struct Stoppable<T> {
    inner: T,
    /// Worked out from the descriptor at first use.
    calls: OnceLock<NonBlocking>,
}

impl<T: AsFd> Stoppable<T> {
    /// Wraps `inner`, which may be a reference.
    pub fn new(inner: T) -> Stoppable<T> {
        let calls = OnceLock::new();
        Stoppable { inner, calls }
    }

    /// What was wrapped.
    pub fn get_ref(&self) -> &T {
        &self.inner
    }

    /// What was wrapped, to change or replace. Reads and writes made on it directly do not obey the
    /// scope.
    pub fn get_mut(&mut self) -> &mut T {
        // It may hold another descriptor by the next call.
        self.calls.take();
        &mut self.inner
    }

    /// Gives back what was wrapped. Nothing is buffered here, so nothing is lost.
    pub fn into_inner(self) -> T {
        self.inner
    }

    #[inline]
    fn calls(&self) -> &NonBlocking {
        self.calls
            .get_or_init(|| NonBlocking::new(self.inner.as_fd()))
    }
}

impl<T: AsFd> Read for &Stoppable<T> {
    #[inline]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let fd = self.inner.as_fd();
        if buffer.is_empty() {
            return Ok(crate::check().map(|()| 0)?);
        }
        let ready = || require_ready(fd, PollFlags::IN);
        retry(fd, PollFlags::IN, || self.calls().read(fd, buffer, ready))
    }
}

impl<T: AsFd> Write for &Stoppable<T> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let fd = self.inner.as_fd();
        let ready = || require_ready(fd, PollFlags::OUT);
        retry(fd, PollFlags::OUT, || self.calls().write(fd, bytes, ready))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl<T: AsFd> Read for Stoppable<T> {
    #[inline]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&*self).read(buffer)
    }
}

impl<T: AsFd> Write for Stoppable<T> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&*self).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        (&*self).flush()
    }
}

impl<T: AsFd> AsFd for Stoppable<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

impl<T: fmt::Debug> fmt::Debug for Stoppable<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stoppable").field(&self.inner).finish()
    }
}
