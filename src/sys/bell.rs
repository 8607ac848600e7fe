//! A descriptor that another thread can make readable, to end a `poll`.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// Once rung, it stays readable.
pub(crate) struct Bell {
    listen: OwnedFd,
    /// `None` for an eventfd, which is both ends.
    ring: Option<OwnedFd>,
}

impl Bell {
    #[cfg(target_os = "linux")]
    pub(crate) fn new() -> io::Result<Bell> {
        let listen = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC)?;
        Ok(Bell { listen, ring: None })
    }

    #[cfg(not(target_os = "linux"))]
    pub(crate) fn new() -> io::Result<Bell> {
        let (listen, ring) = io::pipe()?;
        let (listen, ring) = (listen.into(), Some(ring.into()));
        Ok(Bell { listen, ring })
    }

    /// Call this once: then the write can neither block nor fail.
    pub(crate) fn ring(&self) {
        let ring = self.ring.as_ref().unwrap_or(&self.listen);
        let _ = rustix::io::retry_on_intr(|| rustix::io::write(ring, &1_u64.to_ne_bytes()));
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listen.as_fd()
    }
}
