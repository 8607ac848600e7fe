//! Reading and writing a connected socket under a scope: all that TCP and Unix streams share.
//!
//! A transfer is first tried without blocking, so one that is ready costs a flag check and no more.
//! Otherwise it waits under [`Connection::guard`], and a stop wakes it by cutting the connection. It
//! waits in `poll`, except that a read on Linux with no idle timeout waits in `recv` itself.

use std::io::{self, IoSlice};
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::fd::{AsFd, BorrowedFd};
use rustix::net::RecvFlags;
use socket2::Socket;

use super::connection::Connection;
use super::idle::IdleTimer;
use crate::error::{Error, Timeout};
use crate::io::must_wait;
use crate::primitives::{Mutex, Time};
use crate::scope;
use crate::sys::socket as sys;

#[derive(Debug)]
pub(super) struct Stream {
    connection: Arc<Connection>,
    idle_timeout: Mutex<Option<Timeout>>,
    reads: ReadPredictor,
}

impl Stream {
    /// For a socket that was made here, and so has no options set.
    pub(super) fn new(socket: Socket) -> io::Result<Stream> {
        sys::prepare(&socket)?;
        Ok(Stream {
            connection: Arc::new(Connection::new(socket)),
            idle_timeout: Mutex::new(None),
            reads: ReadPredictor::default(),
        })
    }

    /// For a socket that was made elsewhere.
    pub(super) fn adopt(socket: Socket) -> io::Result<Stream> {
        sys::clear_options(&socket)?;
        Stream::new(socket)
    }

    /// The socket, in blocking mode. If the stream has clones, it is a duplicate.
    pub(super) fn into_socket(self) -> io::Result<Socket> {
        self.connection.check()?;
        let socket = match Arc::try_unwrap(self.connection) {
            Ok(connection) => connection.into_socket(),
            Err(_) if sys::is_portable() => {
                let message = "the stream has clones, which need its socket to stay non-blocking";
                return Err(io::Error::new(io::ErrorKind::ResourceBusy, message));
            }
            Err(shared) => shared.socket().try_clone()?,
        };
        socket.set_nonblocking(false)?;
        Ok(socket)
    }

    pub(super) fn fd(&self) -> BorrowedFd<'_> {
        self.connection.socket().as_fd()
    }

    /// The socket, unless the connection has been cut.
    #[inline]
    pub(super) fn socket(&self) -> io::Result<&Socket> {
        self.connection.check()?;
        Ok(self.connection.socket())
    }

    pub(super) fn abort(&self) -> io::Result<()> {
        self.connection.cut(&super::aborted())
    }

    pub(super) fn try_clone(&self) -> io::Result<Stream> {
        self.connection.check()?;
        Ok(Stream {
            connection: self.connection.clone(),
            idle_timeout: Mutex::new(self.idle_timeout.lock().clone()),
            reads: ReadPredictor::default(),
        })
    }

    pub(super) fn set_idle_timeout(
        &self,
        location: &'static Location<'static>,
        timeout: Option<Duration>,
    ) -> io::Result<()> {
        self.connection.check()?;
        *self.idle_timeout.lock() = timeout.map(|budget| Timeout::idle(budget, location));
        Ok(())
    }

    pub(super) fn receive(&self, buffer: &mut [u8], flags: RecvFlags) -> io::Result<usize> {
        let socket = self.enter()?;
        if buffer.is_empty() {
            // Linux would wait for a byte that it has no room for.
            return Ok(0);
        }
        let mut result = if !scope::may_stop() && self.reads_may_block() {
            sys::receive(socket, buffer, flags)
        } else {
            self.reads
                .attempt(|| sys::try_receive(socket, buffer, flags))
        };
        if must_wait(&result) {
            result = self
                .connection
                .guard(|| self.receive_blocking(buffer, flags))?;
        }
        if matches!(result, Ok(1..)) && flags.contains(RecvFlags::PEEK) {
            return result;
        }
        self.leave(result)
    }

    pub(super) fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        self.send_with(PollFlags::OUT, |socket| sys::try_send(socket, bytes))
    }

    pub(super) fn send_vectored(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.send_with(PollFlags::OUT, |socket| {
            sys::try_send_vectored(socket, slices)
        })
    }

    /// Repeats `call`, which must not block, whenever the socket is ready for `interest`.
    #[inline]
    pub(super) fn send_with(
        &self,
        interest: PollFlags,
        mut call: impl FnMut(&Socket) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let mut result = call(self.enter()?);
        if must_wait(&result) {
            result = self
                .connection
                .guard(|| self.poll_and_retry(interest, call))?;
        }
        self.leave(result)
    }

    /// The socket, for a transfer. A scope that has stopped cuts the connection.
    #[inline]
    fn enter(&self) -> io::Result<&Socket> {
        let socket = self.socket()?;
        scope::check().map_err(|cause| self.cut(cause))?;
        Ok(socket)
    }

    #[inline]
    fn leave(&self, result: io::Result<usize>) -> io::Result<usize> {
        if matches!(result, Ok(1..)) {
            self.connection.count_transfer();
        } else {
            // A cut by another thread looks like end of file, or like the peer's doing.
            self.connection.check_after_wait()?;
        }
        result
    }

    fn reads_may_block(&self) -> bool {
        !sys::is_portable() && self.idle_timeout.lock().is_none()
    }

    fn receive_blocking(&self, buffer: &mut [u8], flags: RecvFlags) -> io::Result<usize> {
        if self.reads_may_block() {
            let socket = self.connection.socket();
            let result = scope::own_wait(|| sys::receive(socket, buffer, flags));
            // It goes on if a signal came, or somebody has made the descriptor non-blocking.
            if !must_wait(&result) {
                return result;
            }
        }
        self.poll_and_retry(PollFlags::IN, |socket| {
            sys::try_receive(socket, buffer, flags)
        })
    }

    fn poll_and_retry(
        &self,
        interest: PollFlags,
        mut call: impl FnMut(&Socket) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let idle_timeout = self.idle_timeout.lock().clone();
        let mut timer = idle_timeout.map(|timeout| IdleTimer::start(timeout, &self.connection));
        loop {
            let until = timer.as_ref().map_or(Time::NEVER, IdleTimer::next_sample);
            self.connection.wait(interest, until)?;
            let result = call(self.connection.socket());
            if !must_wait(&result) {
                return result;
            }
            if let Some(timer) = &mut timer {
                // A deadline that has passed as well is the cause to report.
                let verdict = scope::check_now().and_then(|()| timer.check());
                verdict.map_err(|cause| self.cut(cause))?;
            }
        }
    }

    /// Gives the first cause, which may be another thread's.
    #[cold]
    fn cut(&self, cause: Error) -> Error {
        let _ = self.connection.cut(&cause);
        self.connection.check().err().unwrap_or(cause)
    }
}

/// Counts how many reads in a row were not ready. A client that awaits each reply never finds one
/// ready, and is spared the system call that would say so. A wrong guess only costs time.
#[derive(Debug, Default)]
struct ReadPredictor(AtomicU32);

impl ReadPredictor {
    /// After this many misses, reads are assumed not to be ready...
    const MISSES_TO_ASSUME: u32 = 3;
    /// ...and only one in this many is tried, to notice when they are again.
    const TRY_EVERY: u32 = 16;

    /// Calls `read`, or fails with `WouldBlock` if that is what it would probably do.
    #[inline]
    fn attempt(&self, read: impl FnOnce() -> io::Result<usize>) -> io::Result<usize> {
        let misses = self.0.load(Relaxed);
        let result = if misses < Self::MISSES_TO_ASSUME || misses.is_multiple_of(Self::TRY_EVERY) {
            read()
        } else {
            Err(io::ErrorKind::WouldBlock.into())
        };
        let misses = if must_wait(&result) {
            misses.wrapping_add(1)
        } else {
            0
        };
        self.0.store(misses, Relaxed);
        result
    }
}
