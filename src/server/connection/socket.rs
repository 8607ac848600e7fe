//! What a connection needs of its socket. The loom models and the fuzzer supply their own.

use std::io;

/// A byte stream that never blocks. Dropping it closes it.
pub(crate) trait ClientSocket {
    /// Appends up to `most` bytes to `buffer`, which has the capacity for them.
    fn receive(&mut self, buffer: &mut Vec<u8>, most: usize) -> io::Result<usize>;

    /// Sends some of `front` followed by `back`.
    fn send(&mut self, front: &[u8], back: &[u8]) -> io::Result<usize>;

    /// Sends an end of file.
    fn shutdown_write(&mut self) {}

    /// Makes the close look to the client like an error, and not like an end of file.
    fn reset_on_close(&mut self) {}

    /// The bytes sent that the client's system has yet to take. Zero where that is not known.
    fn unacknowledged(&self) -> u32 {
        0
    }

    /// The bytes that the client's system holds unread. Zero where that is not known.
    fn unread(&self) -> u32 {
        0
    }
}

/// What the poller has reported about a socket.
#[derive(Clone, Copy, Default)]
pub(crate) struct SocketEvents {
    pub(crate) readable: bool,
    pub(crate) writable: bool,
    /// The client has sent an end of file.
    pub(crate) read_closed: bool,
    /// Nothing more can be sent.
    pub(crate) write_closed: bool,
}
