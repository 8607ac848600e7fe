//! Reading and writing a connected socket under a scope: all that TCP and Unix streams share.
//!
//! A transfer is first tried without blocking, so one that is ready costs a flag check and no more.
//! Otherwise it blocks under [`AbortHandle::guard`], and a stop wakes it by resetting the socket.
//! Reads that keep having to wait mostly skip the try: see [`Readiness`].

use std::io::{self, IoSlice};
use std::panic::Location;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::net::RecvFlags;
use socket2::Socket;

use super::AbortHandle;
use super::idle::Idleness;
use crate::error::{Error, Timeout};
use crate::io::{must_wait, wait::poll};
use crate::primitives::{Mutex, Time};
use crate::scope;
use crate::sys::socket::{SEND_FLAGS, prepare};

#[derive(Debug)]
pub(super) struct Stream {
    pub(super) handle: AbortHandle,
    idle: Mutex<Option<Timeout>>,
    reads: Readiness,
}

impl Stream {
    pub(super) fn new(socket: Socket) -> io::Result<Stream> {
        prepare(&socket)?;
        Ok(Stream {
            handle: AbortHandle::owning(socket),
            idle: Mutex::new(None),
            reads: Readiness::default(),
        })
    }

    /// The socket, unless it has been reset.
    pub(super) fn socket(&self) -> io::Result<&Socket> {
        self.handle.check()?;
        Ok(self.handle.socket())
    }

    pub(super) fn try_clone(&self) -> io::Result<Stream> {
        self.handle.check()?;
        Ok(Stream {
            handle: self.handle.clone(),
            idle: Mutex::new(self.idle.lock().clone()),
            reads: Readiness::default(),
        })
    }

    pub(super) fn set_idle_timeout(
        &self,
        location: &'static Location<'static>,
        timeout: Option<Duration>,
    ) -> io::Result<()> {
        self.handle.check()?;
        *self.idle.lock() = timeout.map(|budget| Timeout::idle(budget, location));
        Ok(())
    }

    pub(super) fn receive(&self, buffer: &mut [u8], flags: RecvFlags) -> io::Result<usize> {
        if buffer.is_empty() {
            // Linux would wait for a byte that it has no room for.
            return self.enter().map(|_| 0);
        }
        self.transfer(PollFlags::IN, |socket, may_block| {
            let flags = if may_block {
                flags
            } else {
                flags | RecvFlags::DONTWAIT
            };
            Ok(rustix::net::recv(socket, &mut *buffer, flags)?.0)
        })
    }

    pub(super) fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        self.transfer(PollFlags::OUT, |socket, may_block| {
            socket.send_with_flags(bytes, send_flags(may_block))
        })
    }

    pub(super) fn send_vectored(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        // `sendmsg` refuses more than `IOV_MAX`, where a short write is what callers expect.
        let slices = &slices[..slices.len().min(1024)];
        self.transfer(PollFlags::OUT, |socket, may_block| {
            socket.send_vectored_with_flags(slices, send_flags(may_block))
        })
    }

    /// The socket, for a transfer. A scope that has stopped resets it.
    #[inline]
    fn enter(&self) -> io::Result<&Socket> {
        let socket = self.socket()?;
        scope::check().map_err(|cause| self.cut(cause))?;
        Ok(socket)
    }

    #[inline]
    fn transfer(
        &self,
        direction: PollFlags,
        mut call: impl FnMut(&Socket, bool) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let socket = self.enter()?;
        let is_unbounded = !scope::may_stop() && self.idle.lock().is_none();
        let mut result = match is_unbounded || direction == PollFlags::OUT {
            true => call(socket, is_unbounded),
            false => self.reads.attempt(|| call(socket, false)),
        };
        if must_wait(&result) {
            result = self.handle.guard(|| self.block(direction, call))?;
        }
        if !matches!(result, Ok(1..)) {
            // A reset by another thread looks like end of file, or like the peer's doing.
            self.handle.check()?;
        }
        result
    }

    fn block(
        &self,
        direction: PollFlags,
        mut call: impl FnMut(&Socket, bool) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let socket = self.handle.socket();
        let idle = self.idle.lock().clone();
        let mut idleness = idle.map(|timeout| Idleness::new(timeout, socket));
        let mut may_block = idleness.is_none();
        loop {
            if !may_block {
                let until = idleness.as_ref().map_or(Time::NEVER, Idleness::next_look);
                poll(&mut [PollFd::new(socket, direction)], until)?;
            }
            let result = call(socket, may_block);
            if !must_wait(&result) {
                return result;
            }
            // A signal came, or somebody has made the descriptor non-blocking.
            may_block = false;
            if let Some(idleness) = &mut idleness {
                // A deadline that has passed as well is the cause to report.
                let verdict = scope::check_now().and_then(|()| idleness.check(socket));
                verdict.map_err(|cause| self.cut(cause))?;
            }
        }
    }

    #[cold]
    fn cut(&self, cause: Error) -> Error {
        let _ = self.handle.cut(&cause);
        self.handle.check().err().unwrap_or(cause)
    }
}

fn send_flags(may_block: bool) -> libc::c_int {
    SEND_FLAGS | if may_block { 0 } else { libc::MSG_DONTWAIT }
}

/// How many reads in a row were not ready. A client that awaits each reply never finds one ready,
/// and is spared the system call that would say so. It is only a hint.
#[derive(Debug, Default)]
struct Readiness(AtomicU32);

impl Readiness {
    const TRUSTED_AFTER: u32 = 3;
    const TESTED_EVERY: u32 = 16;

    #[inline]
    fn attempt(&self, read: impl FnOnce() -> io::Result<usize>) -> io::Result<usize> {
        let misses = self.0.load(Relaxed);
        let result = match misses < Self::TRUSTED_AFTER || misses.is_multiple_of(Self::TESTED_EVERY)
        {
            true => read(),
            false => Err(io::ErrorKind::WouldBlock.into()),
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

/// The methods and traits of a stream type that wraps a [`Stream`].
macro_rules! stream_api {
    ($name:ident) => {
        use std::io::{IoSlice, Read, Write};
        use std::net::Shutdown;
        use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

        use rustix::net::RecvFlags;

        impl $name {
            /// Fails a read or write that waits this long with no byte moving, and resets the
            /// connection. The scope stays live, and its deadline still applies. `None`, the
            /// default, turns it off.
            ///
            /// On Linux, the peer taking bytes that were written earlier counts as moving, so a slow
            /// upload survives. A TCP peer on loopback is seen to take each byte. Any other shows only
            /// when it has freed a good part of its buffer, often tens of kilobytes, so allow it the
            /// time for that.
            ///
            /// # Errors
            ///
            /// The cause, if the connection has been reset.
            #[track_caller]
            pub fn set_idle_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
                self.set_idle_timeout_from(std::panic::Location::caller(), timeout)
            }

            /// Like [`set_idle_timeout`](Self::set_idle_timeout), for a library whose user chose
            /// the timeout earlier. The error names `location`.
            ///
            /// # Errors
            ///
            /// The cause, if the connection has been reset.
            pub fn set_idle_timeout_from(
                &self,
                location: &'static std::panic::Location<'static>,
                timeout: Option<Duration>,
            ) -> io::Result<()> {
                self.0.set_idle_timeout(location, timeout)
            }

            /// Reads without consuming.
            ///
            /// # Errors
            ///
            /// As for a read.
            pub fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
                self.0.receive(buffer, RecvFlags::PEEK)
            }

            /// Ends one direction, or both, cleanly.
            ///
            /// # Errors
            ///
            /// The cause, if the connection has been reset, or the system's error.
            pub fn shutdown(&self, how: Shutdown) -> io::Result<()> {
                self.0.socket()?.shutdown(how)
            }

            /// Resets the connection. Calls that are blocked on it wake, and fail with `Cancelled`.
            ///
            /// # Errors
            ///
            /// If the system refuses to shut the socket down.
            pub fn abort(&self) -> io::Result<()> {
                self.0.handle.abort()
            }

            /// Another handle to this connection, with a copy of its idle timeout.
            ///
            /// # Errors
            ///
            /// The cause, if the connection has been reset.
            pub fn try_clone(&self) -> io::Result<$name> {
                self.0.try_clone().map($name)
            }
        }

        impl AsFd for $name {
            fn as_fd(&self) -> BorrowedFd<'_> {
                self.0.handle.socket().as_fd()
            }
        }

        impl AsRawFd for $name {
            fn as_raw_fd(&self) -> RawFd {
                self.as_fd().as_raw_fd()
            }
        }

        stream_api!(@io $name);
        stream_api!(@io &$name);
    };
    (@io $type:ty) => {
        impl Read for $type {
            fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
                self.0.receive(buffer, RecvFlags::empty())
            }
        }

        impl Write for $type {
            fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
                self.0.send(bytes)
            }

            fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
                self.0.send_vectored(slices)
            }

            fn flush(&mut self) -> io::Result<()> {
                self.0.socket().map(drop)
            }
        }
    };
}
pub(super) use stream_api;
