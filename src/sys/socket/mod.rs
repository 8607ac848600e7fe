//! What differs between systems in setting up a socket, and in reading and writing one.
//!
//! Streams work in one of two ways:
//! - The *portable* way makes the socket non-blocking, and does all its waiting in `poll`. It needs
//!   neither `MSG_DONTWAIT`, which Windows lacks and macOS ignores on a write, nor a `shutdown` that
//!   wakes a blocked call, which Windows does not promise.
//! - Linux leaves the socket blocking, and passes `MSG_DONTWAIT` where a call must not block. A read
//!   can then wait in `recv` itself, which saves a system call on every round trip.

mod reset;

use std::ffi::c_int;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, IoSlice};
use std::net::Shutdown;

use rustix::fd::BorrowedFd;
use rustix::io::{Errno, ioctl_fionbio};
use rustix::net::RecvFlags;
use socket2::{Domain, SockAddr, SockRef, Socket, Type};

#[cfg(target_os = "linux")]
pub(crate) use reset::reset;
pub(crate) use reset::{reset_now, reset_on_close};
#[cfg(unix)]
pub(crate) use reset::{stop_reads_first, stop_writes};
/// The standard library's trait for types that hold a descriptor, or on Windows a socket.
#[cfg(unix)]
pub(crate) use std::os::fd::AsFd as AsDescriptor;
#[cfg(windows)]
pub(crate) use std::os::windows::io::AsSocket as AsDescriptor;

/// Keeps a write to a closed peer from raising `SIGPIPE`.
#[cfg(unix)]
pub(crate) const SEND_FLAGS: c_int = libc::MSG_NOSIGNAL;
#[cfg(windows)]
pub(crate) const SEND_FLAGS: c_int = 0;

/// Whether streams work in the portable way. On Linux, tests choose it with a variable.
#[inline]
pub(crate) fn is_portable() -> bool {
    static IS_CHOSEN: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
        std::env::var_os("HARDSTOP_PORTABLE_SOCKETS").is_some_and(|value| value == "1")
    });
    !cfg!(target_os = "linux") || *IS_CHOSEN
}

/// The flag that keeps a call on a [prepared](prepare) stream from blocking, if it needs one.
#[inline]
fn dont_wait() -> c_int {
    #[cfg(target_os = "linux")]
    if !is_portable() {
        return libc::MSG_DONTWAIT;
    }
    0
}

/// A new stream socket that does not block.
pub(crate) fn nonblocking_stream(domain: Domain) -> io::Result<Socket> {
    #[cfg(target_os = "linux")]
    if !is_portable() {
        return Socket::new(domain, Type::STREAM.nonblocking(), None);
    }
    let socket = Socket::new(domain, Type::STREAM, None)?;
    ioctl_fionbio(&socket, true)?;
    Ok(socket)
}

/// Begins a TCP connection on a non-blocking socket, which becomes writable when the attempt is over.
pub(crate) fn begin_connect(socket: &Socket, address: &SockAddr) -> io::Result<()> {
    const HAS_BEGUN: Errno = if cfg!(windows) {
        Errno::WOULDBLOCK
    } else {
        Errno::INPROGRESS
    };
    match socket.connect(address) {
        Err(error) if Errno::from_io_error(&error) == Some(HAS_BEGUN) => Ok(()),
        result => result,
    }
}

/// A non-blocking TCP listener with the longest backlog that the system allows.
pub(crate) fn listen(address: std::net::SocketAddr) -> io::Result<Socket> {
    let socket = nonblocking_stream(Domain::for_address(address))?;
    // This lets a restarted server have its port at once. Windows allows that anyway, and there the
    // option would let it take a port that is in use.
    if cfg!(unix) {
        socket.set_reuse_address(true)?;
    }
    socket.bind(&address.into())?;
    socket.listen(c_int::MAX)?;
    Ok(socket)
}

/// Puts a connected socket in the mode that this system's streams work in.
pub(crate) fn prepare(socket: &Socket) -> io::Result<()> {
    Ok(ioctl_fionbio(socket, is_portable())?)
}

/// Clears the timeouts of a socket that was made elsewhere.
pub(crate) fn clear_options(socket: &Socket) -> io::Result<()> {
    // Before macOS 11, `SEND_FLAGS` has no effect.
    #[cfg(target_vendor = "apple")]
    unless_peer_has_gone(socket.set_nosigpipe(true))?;
    unless_peer_has_gone(socket.set_read_timeout(None))?;
    unless_peer_has_gone(socket.set_write_timeout(None))
}

/// The result of setting an option to a valid value. macOS refuses that with `EINVAL` once the
/// connection has ended, when the option no longer matters, and the next read says what happened.
pub(crate) fn unless_peer_has_gone(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::INVAL) => Ok(()),
        result => result,
    }
}

/// Reads from a prepared stream without blocking.
#[inline]
pub(crate) fn try_receive(
    socket: &Socket,
    buffer: &mut [u8],
    flags: RecvFlags,
) -> io::Result<usize> {
    receive(
        socket,
        buffer,
        flags | RecvFlags::from_bits_retain(dont_wait().cast_unsigned()),
    )
}

/// Reads from a prepared stream, and blocks unless it works in the portable way.
#[inline]
pub(crate) fn receive(socket: &Socket, buffer: &mut [u8], flags: RecvFlags) -> io::Result<usize> {
    match rustix::net::recv(socket, buffer, flags) {
        Ok((length, _)) => Ok(length),
        // After our own `shutdown`, where other systems give end of file.
        Err(Errno::SHUTDOWN) if cfg!(windows) => Ok(0),
        Err(error) => Err(error.into()),
    }
}

/// Writes to a prepared stream without blocking.
#[inline]
pub(crate) fn try_send(socket: &Socket, bytes: &[u8]) -> io::Result<usize> {
    socket.send_with_flags(bytes, SEND_FLAGS | dont_wait())
}

/// Like [`try_send`], from several slices.
pub(crate) fn try_send_vectored(socket: &Socket, slices: &[IoSlice<'_>]) -> io::Result<usize> {
    // `sendmsg` refuses more than `IOV_MAX`, where a short write is what callers expect.
    let slices = &slices[..slices.len().min(1024)];
    socket.send_vectored_with_flags(slices, SEND_FLAGS | dont_wait())
}

/// `shutdown`, one direction at a time. Asked for both after the peer's half-close, macOS fails on
/// the direction that has ended and leaves the other open.
pub(crate) fn shutdown(socket: &Socket, how: Shutdown) -> io::Result<()> {
    if how != Shutdown::Both {
        return socket.shutdown(how);
    }
    let reading = socket.shutdown(Shutdown::Read);
    socket.shutdown(Shutdown::Write).or(reading)
}

/// Whether calls on `socket` may block. Windows cannot be asked, so there they always may.
pub(crate) fn may_block(socket: BorrowedFd<'_>) -> io::Result<bool> {
    #[cfg(unix)]
    return Ok(!SockRef::from(&socket).nonblocking()?);
    #[cfg(windows)]
    SockRef::from(&socket).r#type().map(|_| true)
}

/// A number that a listener shares with its duplicates, and seldom with any other.
pub(crate) fn listener_id(socket: BorrowedFd<'_>) -> io::Result<u64> {
    let mut hasher = DefaultHasher::new();
    SockRef::from(&socket).local_addr()?.hash(&mut hasher);
    // Several may listen on one address. Only Linux gives every socket an inode of its own.
    #[cfg(target_os = "linux")]
    rustix::fs::fstat(socket)?.st_ino.hash(&mut hasher);
    Ok(hasher.finish())
}

/// Implements the standard library's traits for lending a socket, on a wrapper of a type with `fd()`.
macro_rules! lend_descriptor {
    ($name:ident) => {
        #[cfg(unix)]
        impl std::os::fd::AsFd for $name {
            fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
                self.0.fd()
            }
        }

        #[cfg(unix)]
        impl std::os::fd::AsRawFd for $name {
            fn as_raw_fd(&self) -> std::os::fd::RawFd {
                std::os::fd::AsRawFd::as_raw_fd(&self.0.fd())
            }
        }

        #[cfg(windows)]
        impl std::os::windows::io::AsSocket for $name {
            fn as_socket(&self) -> std::os::windows::io::BorrowedSocket<'_> {
                self.0.fd()
            }
        }

        #[cfg(windows)]
        impl std::os::windows::io::AsRawSocket for $name {
            fn as_raw_socket(&self) -> std::os::windows::io::RawSocket {
                std::os::windows::io::AsRawSocket::as_raw_socket(&self.0.fd())
            }
        }
    };
}
pub(crate) use lend_descriptor;
