//! Reads and writes that do not block, on a descriptor whose `O_NONBLOCK` is not ours to set.
//!
//! That flag belongs to the open file, which other processes may share. In order of preference:
//! 1. A flag on the call: `MSG_DONTWAIT` for sockets, and `RWF_NOWAIT` for pipes. Older kernels
//!    refuse the latter, and even new ones do for FIFOs and terminals. gVisor ignores it, and macOS
//!    ignores the former on a write.
//! 2. The same pipe or terminal, *reopened* through `/proc` with flags of its own.
//! 3. A plain call once the descriptor is ready, writing no more than readiness promises room for.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::OnceLock;

use rustix::fs::FileType;
use rustix::io::{read, write};
use rustix::net::{RecvFlags, recv};
use socket2::{SockRef, Type};

use super::socket::{SEND_FLAGS, is_portable};

/// Terminals promise no amount of room. This is well under what their drivers buffer.
const TERMINAL_CHUNK: usize = 128;
/// A writable socket has room for `SO_SNDLOWAT` bytes, which is 1024 or more on macOS and the BSDs.
const SOCKET_CHUNK: usize = 1024;

pub(crate) struct NonBlocking {
    kind: Kind,
    /// Set once the flag has proved of no use.
    reopened: OnceLock<Option<OwnedFd>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    StreamSocket,
    /// Each write is one message, so it cannot be split.
    MessageSocket,
    Pipe,
    Terminal,
    Device,
    /// Always "ready". `RWF_NOWAIT` would refuse what is not cached, with nothing to wait for.
    File,
}

impl NonBlocking {
    pub(crate) fn new(fd: BorrowedFd<'_>) -> NonBlocking {
        let kind = match rustix::fs::fstat(fd).map(|it| FileType::from_raw_mode(it.st_mode)) {
            Ok(FileType::Socket) => match SockRef::from(&fd).r#type() {
                Ok(Type::STREAM) => Kind::StreamSocket,
                _ => Kind::MessageSocket,
            },
            Ok(FileType::Fifo) => Kind::Pipe,
            Ok(FileType::RegularFile | FileType::BlockDevice) => Kind::File,
            _ if rustix::termios::isatty(fd) => Kind::Terminal,
            _ => Kind::Device,
        };
        let reopened = OnceLock::new();
        NonBlocking { kind, reopened }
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
            Kind::StreamSocket | Kind::MessageSocket => {
                return Ok(recv(fd, buffer, RecvFlags::DONTWAIT)?.0);
            }
            Kind::File => return Ok(read(fd, buffer)?),
            _ => {}
        }
        if self.may_pass_flag()
            && let Some(result) = os::read_flagged(fd, buffer)
        {
            return result;
        }
        match self.reopened(fd) {
            Some(reopened) => Ok(read(reopened, buffer)?),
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
            Kind::StreamSocket => return send(fd, bytes, SOCKET_CHUNK, ready),
            Kind::MessageSocket => return send(fd, bytes, usize::MAX, ready),
            Kind::File => return Ok(write(fd, bytes)?),
            Kind::Pipe => rustix::pipe::PIPE_BUF,
            Kind::Terminal => TERMINAL_CHUNK,
            // A device may take each write as one packet, so it is not split.
            Kind::Device => usize::MAX,
        };
        if self.may_pass_flag()
            && let Some(result) = os::write_flagged(fd, bytes)
        {
            return result;
        }
        match self.reopened(fd) {
            Some(reopened) => Ok(write(reopened, bytes)?),
            None => ready().and_then(|()| Ok(write(fd, &bytes[..bytes.len().min(room)])?)),
        }
    }

    #[inline]
    fn may_pass_flag(&self) -> bool {
        self.kind == Kind::Pipe && self.reopened.get().is_none() && os::heeds_flags()
    }

    fn reopened(&self, fd: BorrowedFd<'_>) -> Option<&OwnedFd> {
        self.reopened
            .get_or_init(|| os::reopen(fd, self.kind))
            .as_ref()
    }
}

/// Where the flag may be ignored, this waits for readiness and sends no more than `room`.
fn send(
    fd: BorrowedFd<'_>,
    mut bytes: &[u8],
    room: usize,
    ready: impl FnOnce() -> io::Result<()>,
) -> io::Result<usize> {
    if is_portable() {
        ready()?;
        bytes = &bytes[..bytes.len().min(room)];
    }
    SockRef::from(&fd).send_with_flags(bytes, SEND_FLAGS | libc::MSG_DONTWAIT)
}

#[cfg(target_os = "linux")]
mod os {
    use std::io::{self, IoSlice, IoSliceMut};
    use std::ops::RangeInclusive;
    use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
    use std::sync::OnceLock;

    use rustix::fs::{Mode, OFlags, fcntl_getfl, fstat, major, open};
    use rustix::io::{Errno, ReadWriteFlags, preadv2, pwritev2};

    use super::Kind;

    /// The offset that means "wherever the descriptor is".
    const HERE: u64 = u64::MAX;
    /// The major numbers of `/dev/pts/*`. Opening any other device again may have effects: the
    /// master side, for one, would make a new terminal.
    const PSEUDO_TERMINALS: RangeInclusive<u32> = 136..=143;

    /// Whether the kernel looks at the flags of a call on a pipe. One that does refuses a flag that
    /// does not exist. Trying the real flag would block on one that does not.
    #[inline]
    pub(super) fn heeds_flags() -> bool {
        static ANSWER: OnceLock<bool> = OnceLock::new();
        if let Some(&answer) = ANSWER.get() {
            return answer;
        }
        let Ok((_reader, writer)) = io::pipe() else {
            return false;
        };
        let no_such_flag = ReadWriteFlags::from_bits_retain(1 << 30);
        let written = pwritev2(&writer, &[IoSlice::new(b"?")], HERE, no_such_flag);
        *ANSWER.get_or_init(|| written == Err(Errno::OPNOTSUPP))
    }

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

    pub(super) fn reopen(fd: BorrowedFd<'_>, kind: Kind) -> Option<OwnedFd> {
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

    pub(super) fn heeds_flags() -> bool {
        false
    }

    pub(super) fn read_flagged(_: BorrowedFd<'_>, _: &mut [u8]) -> Option<io::Result<usize>> {
        None
    }

    pub(super) fn write_flagged(_: BorrowedFd<'_>, _: &[u8]) -> Option<io::Result<usize>> {
        None
    }

    pub(super) fn reopen(_: BorrowedFd<'_>, _: super::Kind) -> Option<OwnedFd> {
        None
    }
}
