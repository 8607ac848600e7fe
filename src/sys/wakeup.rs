//! A descriptor that another thread can make readable, to end a `poll`.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::fd::{AsFd, BorrowedFd, OwnedFd};

/// Once woken, it stays readable, so a wake-up that comes before the `poll` is not lost.
pub(crate) struct WakeupFd {
    reader: OwnedFd,
    /// `None` where one descriptor is both ends.
    writer: Option<OwnedFd>,
    is_woken: AtomicBool,
}

impl WakeupFd {
    pub(crate) fn new() -> io::Result<WakeupFd> {
        let (reader, writer) = open()?;
        Ok(WakeupFd {
            reader,
            writer,
            is_woken: AtomicBool::new(false),
        })
    }

    /// Only the first call writes, so there is always room and it never blocks.
    pub(crate) fn wake(&self) {
        if !self.is_woken.swap(true, Relaxed) {
            let writer = self.writer.as_ref().unwrap_or(&self.reader);
            let _ = rustix::io::retry_on_intr(|| write(writer, &1_u64.to_ne_bytes()));
        }
    }

    /// What to poll for reading.
    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        self.reader.as_fd()
    }
}

#[cfg(unix)]
use rustix::io::write;

#[cfg(unix)]
fn open() -> io::Result<(OwnedFd, Option<OwnedFd>)> {
    #[cfg(target_os = "linux")]
    if !super::socket::is_portable() {
        let event = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC)?;
        return Ok((event, None));
    }
    let (reader, writer) = io::pipe()?;
    Ok((reader.into(), Some(writer.into())))
}

#[cfg(windows)]
fn write(socket: &OwnedFd, bytes: &[u8]) -> rustix::io::Result<usize> {
    rustix::net::send(socket, bytes, rustix::net::SendFlags::empty())
}

/// Windows polls only sockets. One that is connected to itself takes datagrams from nobody else.
#[cfg(windows)]
fn open() -> io::Result<(OwnedFd, Option<OwnedFd>)> {
    let socket = std::net::UdpSocket::bind((std::net::Ipv4Addr::LOCALHOST, 0))?;
    socket.connect(socket.local_addr()?)?;
    Ok((socket.into(), None))
}
