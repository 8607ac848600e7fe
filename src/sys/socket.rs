//! What differs between systems in cutting a socket and in writing to one.

use std::io;
use std::net::Shutdown;
use std::time::Duration;

use socket2::Socket;

/// Keeps a write to a closed peer from raising `SIGPIPE`. Apple's systems use [`prepare`] instead.
#[cfg(not(target_vendor = "apple"))]
pub(crate) const SEND_FLAGS: libc::c_int = libc::MSG_NOSIGNAL;
#[cfg(target_vendor = "apple")]
pub(crate) const SEND_FLAGS: libc::c_int = 0;

/// Makes a stream block in plain calls, with no timeout of the kernel's.
pub(crate) fn prepare(socket: &Socket) -> io::Result<()> {
    #[cfg(target_vendor = "apple")]
    socket.set_nosigpipe(true)?;
    socket.set_nonblocking(false)?;
    socket.set_read_timeout(None)?;
    socket.set_write_timeout(None)
}

/// Wakes every call that is blocked on `socket`, and ends the connection. It never blocks.
///
/// `close` would wake nothing. `shutdown` wakes them, but the peer sees a clean end of file and may
/// take half a message for a whole one. On Linux, dissolving a TCP association sends a reset.
pub(crate) fn reset(socket: &Socket) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    if socket
        .protocol()
        .is_ok_and(|protocol| protocol == Some(socket2::Protocol::TCP))
        && rustix::net::connect_unspec(socket).is_ok()
    {
        return Ok(());
    }
    // So that the eventual close drops what is still unsent.
    let _ = socket.set_linger(Some(Duration::ZERO));
    match socket.shutdown(Shutdown::Both) {
        Err(error) if error.kind() == io::ErrorKind::NotConnected => Ok(()),
        result => result,
    }
}
