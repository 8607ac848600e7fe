//! Takes hold of another thread's sockets, whose numbers may be reused at any moment.
//!
//! `dup` will not do. If the number had just come to name a file, closing that duplicate would drop
//! every POSIX lock that this process has on the file. So the sockets are sent to ourselves over a
//! socket pair, and received only once they are known to be the right ones. While they are on their
//! way they have no number, so discarding them drops no lock and no child can inherit them.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use socket2::Socket;

use super::descriptors::{Stream, borrow};

/// The most descriptors that one message carries (`SCM_MAX_FD`).
pub(crate) const MAX_DUPLICATES: usize = 253;
const CONTROL_SPACE: usize = rustix::cmsg_space!(ScmRights(MAX_DUPLICATES));

/// Whatever some descriptors referred to at one moment.
pub(crate) struct Duplicates {
    receiver: UnixDatagram,
    inodes: Vec<u64>,
}

impl Duplicates {
    /// Needs two free descriptors, and keeps one.
    pub(crate) fn take(streams: &[Stream]) -> io::Result<Duplicates> {
        let fds: Vec<_> = streams.iter().map(|stream| borrow(&stream.fd)).collect();
        let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !control.push(SendAncillaryMessage::ScmRights(&fds)) {
            return Err(io::Error::other("too many sockets for one message"));
        }
        let (sender, receiver) = UnixDatagram::pair()?;
        let data = [IoSlice::new(&[0])];
        sendmsg(sender, &data, &mut control, SendFlags::DONTWAIT)?;
        let inodes = streams.iter().map(|stream| stream.inode).collect();
        Ok(Duplicates { receiver, inodes })
    }

    /// The sockets, in order, or as many of them as there are free descriptors. A number that named
    /// something else by the time it was sent gives `None`.
    pub(crate) fn receive(&self) -> io::Result<Vec<Option<Socket>>> {
        let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let mut byte = [0];
        let mut data = [IoSliceMut::new(&mut byte)];
        recvmsg(&self.receiver, &mut data, &mut control, flags)?;
        let Some(RecvAncillaryMessage::ScmRights(fds)) = control.drain().next() else {
            return Ok(Vec::new());
        };
        let verify = |(fd, &inode): (OwnedFd, &u64)| {
            let is_same = rustix::fs::fstat(&fd).is_ok_and(|stat| stat.st_ino == inode);
            is_same.then(|| Socket::from(fd))
        };
        Ok(fds.zip(&self.inodes).map(verify).collect())
    }
}
