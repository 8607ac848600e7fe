//! What a connection needs of its socket.

use std::io::{self, IoSlice, Write};
use std::net::Shutdown;
use std::time::Duration;

use mio::net::TcpStream;
use rustix::buffer::spare_capacity;
use rustix::net::{RecvFlags, recv};
use socket2::SockRef;

/// A byte stream that never blocks. Dropping it closes it.
pub(crate) trait Wire {
    /// Appends to `buffer`, as far as its capacity.
    fn receive(&mut self, buffer: &mut Vec<u8>) -> io::Result<usize>;

    /// Sends some of `front` followed by `back`.
    fn send(&mut self, front: &[u8], back: &[u8]) -> io::Result<usize>;

    /// Tells the peer that nothing more will be sent.
    fn finish(&mut self);

    /// Closes so that the peer sees an error, and not an end of file.
    fn reset(self);

    /// Whether the peer has reset the stream.
    fn has_failed(&self) -> bool;

    /// Whether some of what was sent has yet to reach the peer.
    fn is_delivering(&self) -> bool {
        false
    }
}

impl Wire for TcpStream {
    fn receive(&mut self, buffer: &mut Vec<u8>) -> io::Result<usize> {
        Ok(recv(self, spare_capacity(buffer), RecvFlags::empty())?.0)
    }

    fn send(&mut self, front: &[u8], back: &[u8]) -> io::Result<usize> {
        if back.is_empty() {
            return self.write(front);
        }
        // `write_vectored` could raise SIGPIPE.
        let parts = [front, back].map(IoSlice::new);
        SockRef::from(&*self).send_vectored_with_flags(&parts, libc::MSG_NOSIGNAL)
    }

    fn finish(&mut self) {
        // It fails only on a stream that has been reset, which the next read reports.
        let _ = self.shutdown(Shutdown::Write);
    }

    fn reset(self) {
        let _ = SockRef::from(&self).set_linger(Some(Duration::ZERO));
    }

    fn has_failed(&self) -> bool {
        !matches!(self.take_error(), Ok(None))
    }

    fn is_delivering(&self) -> bool {
        crate::net::unacknowledged(self) > 0
    }
}
