//! Reads and writes that do not block, on a descriptor whose `O_NONBLOCK` is not ours to set.
//!
//! That flag belongs to the open file, which other processes may share. In order of preference:
//! 1. A flag on the call: `MSG_DONTWAIT` for sockets, and `RWF_NOWAIT` for pipes. Older kernels
//!    refuse the latter, and even new ones do for FIFOs and terminals.
//! 2. A *twin*: the same pipe or terminal opened again through `/proc`, with flags of its own.
//! 3. A plain call once the descriptor is ready, writing no more than readiness promises room for.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::OnceLock;

use rustix::fs::FileType;
use rustix::io::{read, write};
use rustix::net::{RecvFlags, recv};
use socket2::SockRef;

use super::socket::SEND_FLAGS;

/// Terminals promise no amount of room. This is well under what their drivers buffer.
const TERMINAL_CHUNK: usize = 128;

pub(crate) struct NoWait {
    kind: Kind,
    /// Set once the flag has been refused.
    twin: OnceLock<Option<OwnedFd>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Socket,
    Pipe,
    Terminal,
    Device,
    /// Always "ready". `RWF_NOWAIT` would refuse what is not cached, with nothing to wait for.
    File,
}

impl NoWait {
    pub(crate) fn new(fd: BorrowedFd<'_>) -> NoWait {
        let kind = match rustix::fs::fstat(fd).map(|it| FileType::from_raw_mode(it.st_mode)) {
            Ok(FileType::Socket) => Kind::Socket,
            Ok(FileType::Fifo) => Kind::Pipe,
            Ok(FileType::RegularFile | FileType::BlockDevice) => Kind::File,
            _ if rustix::termios::isatty(fd) => Kind::Terminal,
            _ => Kind::Device,
        };
        let twin = OnceLock::new();
        NoWait { kind, twin }
    }

    /// `ready` must fail with `WouldBlock` unless `fd` is readable.
    #[inline]
    pub(crate) fn read(
        &self,
        fd: BorrowedFd<'_>,
        buffer: &mut [u8],
        ready: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<usize> {
        match self.kind {
            Kind::Socket => return Ok(recv(fd, buffer, RecvFlags::DONTWAIT)?.0),
            Kind::File => return Ok(read(fd, buffer)?),
            _ => {}
        }
        if self.may_take_flag()
            && let Some(result) = os::read_flagged(fd, buffer)
        {
            return result;
        }
        match self.twin(fd) {
            Some(twin) => Ok(read(twin, buffer)?),
            None => ready().and_then(|()| Ok(read(fd, buffer)?)),
        }
    }

    /// `ready` must fail with `WouldBlock` unless `fd` is writable.
    #[inline]
    pub(crate) fn write(
        &self,
        fd: BorrowedFd<'_>,
        bytes: &[u8],
        ready: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<usize> {
        let room = match self.kind {
            Kind::Socket => {
                return SockRef::from(&fd).send_with_flags(bytes, SEND_FLAGS | libc::MSG_DONTWAIT);
            }
            Kind::File => return Ok(write(fd, bytes)?),
            Kind::Pipe => rustix::pipe::PIPE_BUF,
            Kind::Terminal => TERMINAL_CHUNK,
            // A device may take each write as one packet, so it is not split.
            Kind::Device => usize::MAX,
        };
        if self.may_take_flag()
            && let Some(result) = os::write_flagged(fd, bytes)
        {
            return result;
        }
        match self.twin(fd) {
            Some(twin) => Ok(write(twin, bytes)?),
            None => ready().and_then(|()| Ok(write(fd, &bytes[..bytes.len().min(room)])?)),
        }
    }

    #[inline]
    fn may_take_flag(&self) -> bool {
        self.kind == Kind::Pipe && self.twin.get().is_none()
    }

    fn twin(&self, fd: BorrowedFd<'_>) -> Option<&OwnedFd> {
        self.twin
            .get_or_init(|| os::open_twin(fd, self.kind))
            .as_ref()
    }
}

#[cfg(target_os = "linux")]
mod os {
    use std::io::{self, IoSlice, IoSliceMut};
    use std::ops::RangeInclusive;
    use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

    use rustix::fs::{Mode, OFlags, fcntl_getfl, fstat, major, open};
    use rustix::io::{Errno, ReadWriteFlags, preadv2, pwritev2};

    use super::Kind;

    /// The offset that means "wherever the descriptor is".
    const HERE: u64 = u64::MAX;
    /// The major numbers of `/dev/pts/*`. Opening any other device again may have effects: the
    /// master side, for one, would make a new terminal.
    const PSEUDO_TERMINALS: RangeInclusive<u32> = 136..=143;

    #[inline]
    pub(super) fn read_flagged(fd: BorrowedFd<'_>, buffer: &mut [u8]) -> Option<io::Result<usize>> {
        let buffers = &mut [IoSliceMut::new(buffer)];
        unless_refused(preadv2(fd, buffers, HERE, ReadWriteFlags::NOWAIT))
    }

    #[inline]
    pub(super) fn write_flagged(fd: BorrowedFd<'_>, bytes: &[u8]) -> Option<io::Result<usize>> {
        let buffers = &[IoSlice::new(bytes)];
        unless_refused(pwritev2(fd, buffers, HERE, ReadWriteFlags::NOWAIT))
    }

    #[inline]
    fn unless_refused(result: Result<usize, Errno>) -> Option<io::Result<usize>> {
        match result {
            // `EPERM` is how some sandboxes refuse a call that they do not know.
            Err(Errno::OPNOTSUPP | Errno::NOSYS | Errno::PERM) => None,
            result => Some(result.map_err(io::Error::from)),
        }
    }

    pub(super) fn open_twin(fd: BorrowedFd<'_>, kind: Kind) -> Option<OwnedFd> {
        let original = fstat(fd).ok()?;
        let is_pseudo_terminal =
            kind == Kind::Terminal && PSEUDO_TERMINALS.contains(&major(original.st_rdev));
        if kind != Kind::Pipe && !is_pseudo_terminal {
            return None;
        }
        let kept = fcntl_getfl(fd).ok()? & (OFlags::RWMODE | OFlags::DIRECT);
        let flags = kept | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let path = format!("/proc/thread-self/fd/{}", fd.as_raw_fd());
        open(path, flags, Mode::empty()).ok()
    }
}

#[cfg(not(target_os = "linux"))]
mod os {
    use std::io;
    use std::os::fd::{BorrowedFd, OwnedFd};

    pub(super) fn read_flagged(_: BorrowedFd<'_>, _: &mut [u8]) -> Option<io::Result<usize>> {
        None
    }

    pub(super) fn write_flagged(_: BorrowedFd<'_>, _: &[u8]) -> Option<io::Result<usize>> {
        None
    }

    pub(super) fn open_twin(_: BorrowedFd<'_>, _: super::Kind) -> Option<OwnedFd> {
        None
    }
}
