//! Reading from a socket into memory that has not been zeroed.

use std::io;

use socket2::Socket;

/// Appends up to `most` bytes to `buffer`, which must have the capacity for them.
pub(crate) fn append(socket: &Socket, buffer: &mut Vec<u8>, most: usize) -> io::Result<usize> {
    let count = socket.recv(&mut buffer.spare_capacity_mut()[..most])?;
    // SAFETY: with no flags, `recv` returns how many bytes it wrote at the start of the slice.
    unsafe { buffer.set_len(buffer.len() + count.min(most)) };
    Ok(count)
}
