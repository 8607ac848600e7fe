//! Ends a connection so that the peer cannot take half a message for a whole one.
//!
//! `close` wakes no blocked call. `shutdown` of the writing side does, but gives the peer a clean end
//! of file. So a TCP connection is reset at once where the system can do that, and otherwise when it
//! is closed. Nothing here blocks.

use std::io;
use std::net::Shutdown;
use std::time::Duration;

use socket2::Socket;

/// Ends the connection now, which wakes every call that is blocked on it. Gives `false`, having done
/// nothing, if it is a TCP connection that cannot be reset while its descriptor is open.
///
/// Only Linux can, and it may refuse: gVisor always does, and some kernels (among them releases of
/// 5.15 and 6.1) give `EBUSY` for as long as a thread is blocked in a read or write of the socket.
pub(crate) fn reset_now(socket: &Socket) -> io::Result<bool> {
    #[cfg(target_os = "linux")]
    match socket.protocol() {
        Ok(Some(socket2::Protocol::TCP)) => return Ok(rustix::net::connect_unspec(socket).is_ok()),
        Ok(Some(socket2::Protocol::MPTCP)) => {
            let is_reset = rustix::net::connect_unspec(socket).is_ok();
            // A kernel that disconnects only the subflows would leave the waiters asleep.
            return Ok(is_reset && shut_down(socket, Shutdown::Both).is_ok());
        }
        _ => {}
    }
    if is_tcp(socket) {
        return Ok(false);
    }
    // Other sockets have no reset.
    shut_down(socket, Shutdown::Both).map(|()| true)
}

/// Makes closing a TCP socket reset it, and drop what is unsent. Any other is shut down now.
pub(crate) fn reset_on_close(socket: &Socket) -> io::Result<()> {
    if is_tcp(socket) {
        super::unless_peer_has_gone(socket.set_linger(Some(Duration::ZERO)))
    } else {
        shut_down(socket, Shutdown::Both)
    }
}

/// Wakes the calls that other code has blocked on `socket`, and ends the connection.
#[cfg(target_os = "linux")]
pub(crate) fn reset(socket: &Socket) -> io::Result<()> {
    if reset_now(socket)? {
        return Ok(());
    }
    stop_reads_first(socket)
}

/// Stands in for [`reset_now`] on a socket that other code blocks on. Readers are woken in a way that
/// sends nothing. Writes are stopped only if the buffer is full, so that one of them may be blocked.
#[cfg(unix)]
pub(crate) fn stop_reads_first(socket: &Socket) -> io::Result<()> {
    use rustix::event::PollFlags;
    use rustix::fd::AsFd;

    reset_on_close(socket)?;
    let room =
        crate::sys::readiness::poll(&[(socket.as_fd(), PollFlags::OUT)], Some(Duration::ZERO));
    if !room.is_ok_and(|ready| ready[0]) {
        stop_writes(socket)?;
    }
    shut_down(socket, Shutdown::Read)
}

/// Wakes and fails every write. The end of file that this queues stays behind any unsent data, so the
/// reset at the close usually overtakes it.
#[cfg(unix)]
pub(crate) fn stop_writes(socket: &Socket) -> io::Result<()> {
    // A socket that drops every packet never hears that the peer has room, so that data stays unsent.
    #[cfg(target_os = "linux")]
    {
        let keep_no_bytes = socket2::SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 0);
        let _ = socket.attach_filter(&[keep_no_bytes]);
    }
    shut_down(socket, Shutdown::Write)
}

/// A connection that has ended already counts as shut down.
fn shut_down(socket: &Socket, how: Shutdown) -> io::Result<()> {
    match super::shutdown(socket, how) {
        Err(error) if error.kind() == io::ErrorKind::NotConnected => Ok(()),
        result => result,
    }
}

fn is_tcp(socket: &Socket) -> bool {
    let is_ip = socket
        .local_addr()
        .is_ok_and(|address| address.as_socket().is_some());
    is_ip
        && socket
            .r#type()
            .is_ok_and(|kind| kind == socket2::Type::STREAM)
}
