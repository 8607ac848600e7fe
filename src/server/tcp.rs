//! The server's real sockets.

use std::io::{self, IoSlice, Write};
use std::net::Shutdown;
use std::time::Duration;

use mio::net::{TcpListener, TcpStream};
use socket2::{SockRef, TcpKeepalive};

use super::connection::socket::ClientSocket;
use crate::net::{self, ToAddresses};
use crate::sys;

/// How long a connection is silent before the system asks whether its client is still there.
const KEEPALIVE: Duration = Duration::from_secs(15);

pub(super) fn listen(address: impl ToAddresses) -> io::Result<TcpListener> {
    let listener = net::TcpListener::bind(address)?.into_std()?;
    listener.set_nonblocking(true)?;
    // Accepted sockets inherit this. Without it, a quiet stream could outlive its client for ever.
    let keepalive = TcpKeepalive::new()
        .with_time(KEEPALIVE)
        .with_interval(KEEPALIVE);
    let _ = SockRef::from(&listener).set_tcp_keepalive(&keepalive);
    Ok(TcpListener::from_std(listener))
}

impl ClientSocket for TcpStream {
    fn receive(&mut self, buffer: &mut Vec<u8>, most: usize) -> io::Result<usize> {
        let count = self.try_io(|| sys::receive::append(&SockRef::from(&*self), buffer, most))?;
        if count < most {
            // A short read has emptied the socket, which saves the read that would block. Where mio
            // only imitates edge triggering, as on Windows, it must be told so.
            let _ = self.try_io(|| Err::<(), _>(io::ErrorKind::WouldBlock.into()));
        }
        Ok(count)
    }

    fn send(&mut self, front: &[u8], back: &[u8]) -> io::Result<usize> {
        if back.is_empty() {
            return self.write(front);
        }
        // `write_vectored` could raise SIGPIPE.
        let (socket, parts) = (SockRef::from(&*self), [front, back].map(IoSlice::new));
        self.try_io(|| socket.send_vectored_with_flags(&parts, sys::socket::SEND_FLAGS))
    }

    fn shutdown_write(&mut self) {
        // It fails only on a stream that has been reset, which the next read reports.
        let _ = self.shutdown(Shutdown::Write);
    }

    fn reset_on_close(&mut self) {
        let _ = SockRef::from(&*self).set_linger(Some(Duration::ZERO));
    }

    fn unacknowledged(&self) -> u32 {
        sys::queues::unsent(&SockRef::from(self))
    }

    fn unread(&self) -> u32 {
        sys::queues::unread_by_peer(&SockRef::from(self))
    }
}
