//! This process's ends of a child's pipes.
//!
//! Nobody else has these ends, so `O_NONBLOCK` is ours to set. It is cleared when one is given away.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::PollFlags;
use rustix::io::{Errno, ioctl_fionbio, ioctl_fionread};
use smallvec::SmallVec;

use crate::sys::readiness::{self, Source};
use crate::sys::wakeup::WakeupFd;

/// Readable once the child has exited.
pub(crate) type ExitEvent = Arc<dyn AsFd + Send + Sync>;

#[derive(Debug)]
pub(crate) struct PipeReader(OwnedFd);

#[derive(Debug)]
pub(crate) struct PipeWriter(OwnedFd);

fn set_nonblocking(pipe: OwnedFd, nonblocking: bool) -> OwnedFd {
    // On an open pipe, this cannot fail.
    let _ = ioctl_fionbio(&pipe, nonblocking);
    pipe
}

impl PipeReader {
    pub(super) fn new(pipe: OwnedFd) -> PipeReader {
        PipeReader(set_nonblocking(pipe, true))
    }

    /// Fails with `WouldBlock` if the pipe is empty and still has a writer.
    pub(crate) fn try_read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(rustix::io::read(&self.0, buffer)?)
    }

    /// Like `try_read`, into the spare capacity of `bytes`.
    pub(crate) fn try_append(&self, bytes: &mut Vec<u8>) -> io::Result<usize> {
        Ok(rustix::io::read(&self.0, spare_capacity(bytes))?)
    }

    /// Gives a pipe of the usual size four times the room, so that its writer waits less often. One
    /// that the child has sized is left alone. Past the user's quota for pipes, the system refuses.
    pub(crate) fn enlarge(&self) {
        #[cfg(target_os = "linux")]
        {
            const USUAL: usize = 64 << 10;
            if rustix::pipe::fcntl_getpipe_size(&self.0) == Ok(USUAL) {
                let _ = rustix::pipe::fcntl_setpipe_size(&self.0, 4 * USUAL);
            }
        }
    }

    /// How many bytes the pipe holds.
    pub(crate) fn available(&self) -> usize {
        ioctl_fionread(&self.0).map_or(0, |bytes| bytes as usize)
    }

    pub(crate) fn into_stdio(self) -> Stdio {
        set_nonblocking(self.0, false).into()
    }
}

impl PipeWriter {
    pub(super) fn new(pipe: OwnedFd) -> PipeWriter {
        PipeWriter(set_nonblocking(pipe, true))
    }

    /// Fails with `WouldBlock` if the pipe is full. It never raises `SIGPIPE`.
    pub(crate) fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
        Ok(without_sigpipe(self.0.as_fd(), || {
            rustix::io::write(&self.0, bytes)
        })?)
    }

    pub(crate) fn into_stdio(self) -> Stdio {
        #[cfg(target_vendor = "apple")]
        set_no_sigpipe(self.0.as_fd(), false);
        set_nonblocking(self.0, false).into()
    }
}

/// Blocks the signal on this thread for the write, and takes it away if the write raised it.
#[cfg(not(target_vendor = "apple"))]
fn without_sigpipe(
    _: BorrowedFd<'_>,
    write: impl FnOnce() -> Result<usize, Errno>,
) -> Result<usize, Errno> {
    use std::{mem, ptr};

    // SAFETY: all zeroes is a value of these types, and each pointer is null or to a local.
    unsafe {
        let (mut sigpipe, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigemptyset(&mut sigpipe);
        libc::sigaddset(&mut sigpipe, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &sigpipe, &mut before);
        let result = write();
        if result == Err(Errno::PIPE) {
            libc::sigtimedwait(&sigpipe, ptr::null_mut(), &mem::zeroed());
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        result
    }
}

/// macOS sends the signal to the whole process, so blocking it on one thread would not help.
#[cfg(target_vendor = "apple")]
fn without_sigpipe(
    pipe: BorrowedFd<'_>,
    write: impl FnOnce() -> Result<usize, Errno>,
) -> Result<usize, Errno> {
    set_no_sigpipe(pipe, true);
    write()
}

#[cfg(target_vendor = "apple")]
fn set_no_sigpipe(pipe: BorrowedFd<'_>, on: bool) {
    use std::os::fd::AsRawFd;

    /// From `<sys/fcntl.h>`.
    const F_SETNOSIGPIPE: libc::c_int = 73;
    // SAFETY: the command takes an integer.
    unsafe { libc::fcntl(pipe.as_raw_fd(), F_SETNOSIGPIPE, libc::c_int::from(on)) };
}

/// Each wait ends when what it waits for is ready, at its timeout, or once `wake` has been called.
/// It may also end for no reason.
pub(crate) struct Poller(WakeupFd);

impl Poller {
    pub(crate) fn new() -> io::Result<Poller> {
        WakeupFd::new().map(Poller)
    }

    /// Ends the current wait and every later one.
    pub(crate) fn wake(&self) {
        self.0.wake();
    }

    /// Waits until one of `readers` has bytes or has ended, or until `exit` has happened.
    pub(crate) fn wait(
        &self,
        readers: &[&PipeReader],
        exit: Option<&ExitEvent>,
        timeout: Option<Duration>,
    ) -> io::Result<()> {
        let readers = readers.iter().map(|reader| reader.0.as_fd());
        let sources = readers.chain(exit.map(|exit| exit.as_fd()));
        let sources = sources.map(|fd| (fd, PollFlags::IN));
        self.poll(sources, timeout)
    }

    /// Waits for room and writes. Fails with `WouldBlock` if the wait ended without any.
    pub(crate) fn write(
        &self,
        writer: &PipeWriter,
        bytes: &[u8],
        timeout: Option<Duration>,
    ) -> io::Result<usize> {
        self.poll([(writer.0.as_fd(), PollFlags::OUT)], timeout)?;
        writer.try_write(bytes)
    }

    fn poll<'a>(
        &'a self,
        sources: impl IntoIterator<Item = Source<'a>>,
        timeout: Option<Duration>,
    ) -> io::Result<()> {
        let wakeup = (self.0.fd(), PollFlags::IN);
        let sources: SmallVec<[_; 4]> = sources.into_iter().chain([wakeup]).collect();
        match readiness::poll(&sources, timeout) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}
