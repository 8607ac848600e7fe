//! Says what each blocking system call waits for.

use std::io;
use std::mem::offset_of;
use std::os::fd::RawFd;

use libc::{c_long, c_ulong};

use super::snapshot::Snapshot;

/// The most descriptors that are read from a poll or select set. It is the kernel's default limit
/// on open files, and bounds the copy if the call has ended and its arguments mean nothing.
const MAX_SET: usize = 1 << 20;

/// What a blocked thread waits for.
pub(crate) enum Wait {
    /// One descriptor, or any of a set.
    Descriptors(Vec<RawFd>),
    /// Room in the backlog of the Unix listener that has this name.
    UnixListener(Vec<u8>),
    Children(Children),
    Lock,
    FileLock,
    Sleep,
    Signal,
    /// A call that opens a file or writes one out, or a page fault.
    File,
    Other(c_long),
}

/// The children that a `wait` call accepts.
#[derive(Clone, Copy)]
pub(crate) enum Children {
    Any,
    One(i32),
    /// Those in a process group, where 0 stands for ours.
    Group(i32),
}

impl Snapshot {
    pub(crate) fn wait(&self) -> io::Result<Wait> {
        let arguments = self.syscall.arguments;
        // The upper half of a register that holds an `int` may be anything.
        let int = |index: usize| arguments[index] as i32;
        let wait = match modern_equivalent(self.syscall.number) {
            libc::SYS_read
            | libc::SYS_readv
            | libc::SYS_pread64
            | libc::SYS_preadv
            | libc::SYS_preadv2
            | libc::SYS_recvfrom
            | libc::SYS_recvmsg
            | libc::SYS_recvmmsg
            | libc::SYS_write
            | libc::SYS_writev
            | libc::SYS_pwrite64
            | libc::SYS_pwritev
            | libc::SYS_pwritev2
            | libc::SYS_sendto
            | libc::SYS_sendmsg
            | libc::SYS_sendmmsg
            | libc::SYS_vmsplice
            | libc::SYS_accept4
            | libc::SYS_epoll_pwait
            | libc::SYS_epoll_pwait2 => Wait::Descriptors(vec![int(0)]),
            libc::SYS_sendfile | libc::SYS_tee => Wait::Descriptors(vec![int(0), int(1)]),
            libc::SYS_splice => Wait::Descriptors(vec![int(0), int(2)]),
            libc::SYS_connect => self.connect(int(0), arguments[1], int(2))?,
            libc::SYS_ppoll => self.poll(arguments[0], int(1))?,
            libc::SYS_pselect6 => self.select(int(0), &arguments[1..4])?,
            libc::SYS_restart_syscall => self.restarted()?,
            libc::SYS_wait4 => Wait::Children(match int(0) {
                -1 => Children::Any,
                pid @ 1.. => Children::One(pid),
                group => Children::Group(group.wrapping_neg()),
            }),
            libc::SYS_waitid => match int(0).cast_unsigned() {
                libc::P_PID => Wait::Children(Children::One(int(1))),
                libc::P_PGID => Wait::Children(Children::Group(int(1))),
                libc::P_PIDFD => Wait::Descriptors(vec![int(1)]),
                _ => Wait::Children(Children::Any),
            },
            libc::SYS_futex => Wait::Lock,
            libc::SYS_flock | libc::SYS_fcntl => Wait::FileLock,
            libc::SYS_nanosleep | libc::SYS_clock_nanosleep => Wait::Sleep,
            libc::SYS_rt_sigsuspend | libc::SYS_rt_sigtimedwait => Wait::Signal,
            libc::SYS_openat | libc::SYS_fsync | libc::SYS_fdatasync | -1 => Wait::File,
            other => Wait::Other(other),
        };
        Ok(wait)
    }

    fn connect(&self, socket: RawFd, address: u64, length: i32) -> io::Result<Wait> {
        let length = usize::try_from(length).unwrap_or(0);
        let address = self.read_memory(address, length.min(size_of::<libc::sockaddr_un>()))?;
        let unix_family = (libc::AF_UNIX as libc::sa_family_t).to_ne_bytes();
        Ok(match address.strip_prefix(&unix_family) {
            Some(name) => Wait::UnixListener(name.to_vec()),
            None => Wait::Descriptors(vec![socket]),
        })
    }

    fn poll(&self, address: u64, count: i32) -> io::Result<Wait> {
        const ENTRY: usize = size_of::<libc::pollfd>();
        const FD_AT: usize = offset_of!(libc::pollfd, fd);

        let entries = self.read_memory(address, set_size(count)? * ENTRY)?;
        let numbers = entries
            .chunks_exact(ENTRY)
            .filter_map(|entry| entry[FD_AT..].first_chunk().copied())
            .map(RawFd::from_ne_bytes);
        // `poll` skips an entry whose number is negative.
        Ok(any_of(numbers.filter(|&fd| fd >= 0).collect()))
    }

    /// The kernel leaves the three sets as they were given until the call returns.
    fn select(&self, count: i32, sets: &[u64]) -> io::Result<Wait> {
        const WORD: usize = size_of::<c_ulong>();
        const BITS: usize = c_ulong::BITS as usize;

        let count = set_size(count)?;
        let mut members = Vec::new();
        for &address in sets.iter().filter(|&&address| address != 0) {
            let set = self.read_memory(address, count.div_ceil(BITS) * WORD)?;
            let is_member = |fd: &usize| {
                let word = set[fd / BITS * WORD..].first_chunk();
                word.is_some_and(|word| c_ulong::from_ne_bytes(*word) >> (fd % BITS) & 1 == 1)
            };
            members.extend((0..count).filter(is_member).map(|fd| fd as RawFd));
        }
        Ok(any_of(members))
    }

    /// Once the process has been stopped and continued, a `poll`, a sleep or a timed wait for a lock
    /// goes on as `restart_syscall`. The registers still hold the first call's arguments, but only
    /// the kernel function that the thread sleeps in tells which call that was.
    fn restarted(&self) -> io::Result<Wait> {
        let function = self.read("wchan").unwrap_or_default();
        let [address, count, ..] = self.syscall.arguments;
        if function.contains("poll") {
            self.poll(address, count as i32)
        } else if function.contains("futex") {
            Ok(Wait::Lock)
        } else if function.contains("nanosleep") {
            Ok(Wait::Sleep)
        } else {
            Ok(Wait::Other(libc::SYS_restart_syscall))
        }
    }
}

fn set_size(count: i32) -> io::Result<usize> {
    let size = usize::try_from(count).ok().filter(|&size| size <= MAX_SET);
    size.ok_or_else(|| io::Error::other("the set of descriptors is too large"))
}

fn any_of(descriptors: Vec<RawFd>) -> Wait {
    if descriptors.is_empty() {
        Wait::Sleep
    } else {
        Wait::Descriptors(descriptors)
    }
}

/// Newer processors have only the later form of some calls. Both forms begin with the same arguments.
fn modern_equivalent(number: c_long) -> c_long {
    match number {
        #[cfg(any(target_arch = "x86_64", target_arch = "x86", target_arch = "arm"))]
        libc::SYS_poll => libc::SYS_ppoll,
        #[cfg(any(target_arch = "x86_64", target_arch = "x86", target_arch = "arm"))]
        libc::SYS_epoll_wait => libc::SYS_epoll_pwait,
        #[cfg(any(target_arch = "x86_64", target_arch = "x86", target_arch = "arm"))]
        libc::SYS_pause => libc::SYS_rt_sigsuspend,
        #[cfg(target_arch = "x86_64")]
        libc::SYS_select => libc::SYS_pselect6,
        #[cfg(not(any(target_arch = "x86", target_arch = "s390x")))]
        libc::SYS_accept => libc::SYS_accept4,
        other => other,
    }
}
