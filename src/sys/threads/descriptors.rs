//! Finds out what is behind the descriptors that a blocked thread waits on.
//!
//! They belong to other code, which may close any of them meanwhile. So everything here only asks
//! questions that are harmless whatever the number has come to name, and the answers count only if
//! the snapshot is still current afterwards.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::{fs, io};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{OFlags, fcntl_getfl};
use socket2::{Domain, SockAddr, SockRef, Type};

use super::snapshot::Snapshot;

/// The kernel refuses to nest epoll sets deeper than this.
const MAX_NESTING: usize = 5;
const STANDARD_STREAMS: [&str; 3] = ["stdin", "stdout", "stderr"];

/// What an open descriptor refers to.
pub(crate) enum Descriptor {
    /// A TCP connection, or a Unix stream whose peer has a name.
    Connection(Stream),
    /// A TCP connection that is being set up.
    Attempt(Stream),
    /// A stream that has been reset or shut down, or was never connected.
    Disconnected,
    Listener,
    Datagram,
    /// A Unix stream whose peer has no name: half of a pair, or one that a listener accepted.
    SocketPair,
    OtherSocket,
    /// Stdin, stdout or stderr, or a duplicate of one.
    Standard(&'static str),
    Pipe(Pipe),
    /// A pidfd, with the process that it names.
    Process(i32),
    /// A file or a device, or the kernel's name for something that has no path.
    Other(PathBuf),
}

pub(crate) struct Stream {
    pub(super) fd: RawFd,
    pub(crate) inode: u64,
    pub(crate) peer: Peer,
}

pub(crate) enum Peer {
    Tcp(SocketAddr),
    /// A path, or an abstract name that begins with a zero byte.
    Unix(Vec<u8>),
}

/// Our end of a pipe.
#[derive(Clone, Copy)]
pub(crate) struct Pipe {
    inode: u64,
    is_read_end: bool,
}

impl Pipe {
    /// Whether the other end is the stdin, stdout or stderr of that process.
    ///
    /// Its other descriptors prove nothing. It may have inherited the pipe by accident, and every
    /// child holds all of ours until it has called `exec`.
    pub(crate) fn leads_to(self, pid: i32) -> bool {
        let streams: &[RawFd] = if self.is_read_end { &[1, 2] } else { &[0] };
        streams.iter().any(|fd| {
            let link = fs::read_link(format!("/proc/{pid}/fd/{fd}"));
            link.is_ok_and(|link| inode(&link.into_os_string(), "pipe") == Some(self.inode))
        })
    }
}

impl Snapshot {
    /// Describes each descriptor, with the members of an epoll set in place of the set.
    pub(crate) fn describe(&self, fds: Vec<RawFd>) -> io::Result<Vec<Descriptor>> {
        let mut members = fds
            .into_iter()
            .map(|fd| (fd, None))
            .collect::<BTreeSet<_>>();
        let mut descriptors = Vec::new();
        for _ in 0..=MAX_NESTING {
            for (fd, registered_inode) in std::mem::take(&mut members) {
                let link = self.link(fd)?;
                let inode = inode(&link, "socket").or_else(|| inode(&link, "pipe"));
                // An epoll set keeps the number that a member had when it was added. If that was
                // closed while a duplicate stayed open, the number may now be somebody else's.
                if registered_inode.is_some() && inode.is_some() && registered_inode != inode {
                    return Err(io::Error::other("a member of its epoll set has moved"));
                }
                if link == "anon_inode:[eventpoll]" {
                    members.extend(self.epoll_members(fd)?);
                } else if let Some(name) = self.standard_stream(fd, &link) {
                    descriptors.push(Descriptor::Standard(name));
                } else {
                    descriptors.push(self.describe_one(fd, link)?);
                }
            }
        }
        Ok(descriptors)
    }

    /// The name of the standard stream that `fd` is, or is a duplicate of.
    fn standard_stream(&self, fd: RawFd, link: &OsString) -> Option<&'static str> {
        let is_socket = inode(link, "socket").is_some();
        let is_same = |standard: &RawFd| {
            // They are seldom sockets, and asking the kernel that is much quicker than `/proc`.
            (!is_socket || SockRef::from(&borrow(standard)).r#type().is_ok())
                && self.link(*standard).is_ok_and(|it| it == *link)
        };
        let number = if fd < 3 { fd } else { (0..3).find(is_same)? };
        STANDARD_STREAMS.get(number as usize).copied()
    }

    fn describe_one(&self, fd: RawFd, link: OsString) -> io::Result<Descriptor> {
        if let Some(inode) = inode(&link, "socket") {
            describe_socket(fd, inode)
        } else if let Some(inode) = inode(&link, "pipe") {
            let is_read_end = fcntl_getfl(borrow(&fd))? & OFlags::RWMODE == OFlags::RDONLY;
            Ok(Descriptor::Pipe(Pipe { inode, is_read_end }))
        } else if link == "anon_inode:[pidfd]" {
            let info = self.read(&format!("fdinfo/{fd}"))?;
            let pid = field(&info, "Pid:").and_then(|pid| pid.parse().ok());
            Ok(pid.map_or_else(|| Descriptor::Other(link.into()), Descriptor::Process))
        } else {
            Ok(Descriptor::Other(link.into()))
        }
    }

    /// Unlike `fstat`, this never asks a file system, which may be the very thing that hangs.
    fn link(&self, fd: RawFd) -> io::Result<OsString> {
        fs::read_link(self.path(&format!("fd/{fd}"))).map(PathBuf::into_os_string)
    }

    /// Each member's number and inode, from lines that proc_pid_fdinfo(5) describes.
    fn epoll_members(&self, epoll: RawFd) -> io::Result<Vec<(RawFd, Option<u64>)>> {
        let member = |line: &str| {
            let fd = field(line, "tfd:")?.parse().ok()?;
            let inode = u64::from_str_radix(field(line, "ino:")?, 16).ok()?;
            Some((fd, Some(inode)))
        };
        let info = self.read(&format!("fdinfo/{epoll}"))?;
        Ok(info.lines().filter_map(member).collect())
    }
}

/// For system calls that change nothing, and for taking a duplicate.
pub(super) fn borrow(fd: &RawFd) -> BorrowedFd<'_> {
    // SAFETY: the number is a standard stream's or has an entry in `/proc`, so it is not -1. Its
    // owner may have closed it since. No memory is at stake then: the call fails, or reads the state
    // of another file, and what it gave is thrown away because the snapshot is no longer current.
    unsafe { BorrowedFd::borrow_raw(*fd) }
}

/// The word that follows `label`.
fn field<'a>(text: &'a str, label: &str) -> Option<&'a str> {
    text.split_once(label)?.1.split_whitespace().next()
}

/// The number in a link such as `socket:[4711]`.
fn inode(link: &OsString, kind: &str) -> Option<u64> {
    let number = link.to_str()?.strip_prefix(kind)?.strip_prefix(":[")?;
    number.strip_suffix(']')?.parse().ok()
}

fn describe_socket(fd: RawFd, inode: u64) -> io::Result<Descriptor> {
    let borrowed = borrow(&fd);
    let socket = SockRef::from(&borrowed);
    let kind = socket.r#type()?;
    if kind == Type::DGRAM {
        return Ok(Descriptor::Datagram);
    }
    if socket.is_listener()? {
        return Ok(Descriptor::Listener);
    }
    let domain = socket.domain()?;
    let is_tcp = matches!(domain, Domain::IPV4 | Domain::IPV6)
        && matches!(
            socket.protocol()?.map(i32::from),
            Some(libc::IPPROTO_TCP | libc::IPPROTO_MPTCP)
        );
    if kind != Type::STREAM || !(is_tcp || domain == Domain::UNIX) {
        return Ok(Descriptor::OtherSocket);
    }
    if has_hung_up(borrowed)? {
        return Ok(Descriptor::Disconnected);
    }
    let stream = |peer| Stream { fd, inode, peer };
    Ok(match socket.peer_addr() {
        Ok(address) => peer(&address).map_or(Descriptor::SocketPair, |peer| {
            Descriptor::Connection(stream(peer))
        }),
        Err(_) if is_tcp => peer(&intended_peer(borrowed, domain)?)
            .map_or(Descriptor::Disconnected, |peer| {
                Descriptor::Attempt(stream(peer))
            }),
        Err(_) => Descriptor::Disconnected,
    })
}

/// Whether both directions have ended. Unlike `SO_ERROR`, asking takes nothing from the owner.
fn has_hung_up(socket: BorrowedFd<'_>) -> io::Result<bool> {
    let mut entry = [PollFd::new(&socket, PollFlags::empty())];
    rustix::io::retry_on_intr(|| poll(&mut entry, Some(&Timespec::default())))?;
    Ok(entry[0].revents().contains(PollFlags::HUP))
}

fn peer(address: &SockAddr) -> Option<Peer> {
    if let Some(path) = address.as_pathname() {
        Some(Peer::Unix(path.as_os_str().as_bytes().to_vec()))
    } else if let Some(name) = address.as_abstract_namespace() {
        Some(Peer::Unix([&[0], name].concat()))
    } else {
        address.as_socket().map(Peer::Tcp)
    }
}

/// `getpeername` fails until the handshake is over, but `SO_PEERNAME` does not.
fn intended_peer(socket: BorrowedFd<'_>, domain: Domain) -> io::Result<SockAddr> {
    // The option refuses a length that is greater than the address's.
    let size = if domain == Domain::IPV4 {
        size_of::<libc::sockaddr_in>()
    } else {
        size_of::<libc::sockaddr_in6>()
    };
    let (fd, level, option) = (socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERNAME);
    // SAFETY: `try_init` gives zeroed room for any address. The kernel writes at most `length`
    // bytes of one there, and leaves in `length` how many it wrote.
    let ((), address) = unsafe {
        SockAddr::try_init(|storage, length| {
            *length = size as libc::socklen_t;
            match libc::getsockopt(fd, level, option, storage.cast(), length) {
                0 => Ok(()),
                _ => Err(io::Error::last_os_error()),
            }
        })
    }?;
    Ok(address)
}
