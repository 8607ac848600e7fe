//! What the tests of streams share.

#![allow(dead_code, unreachable_pub)]

use std::io::{self, ErrorKind};
use std::net;

use hardstop::net::TcpStream;

use crate::support::{PATIENCE, close_can_reset, connected, is_gvisor, uses_portable_sockets};

/// One of our streams, and its peer.
pub fn pair() -> (TcpStream, net::TcpStream) {
    let (near, far) = connected();
    (TcpStream::from_std(near).unwrap(), far)
}

/// Asserts that what `far` reads ends in a reset, and not in end of file. Under Wine, that it ends.
#[track_caller]
pub fn assert_reads_reset(mut far: net::TcpStream) {
    far.set_read_timeout(Some(PATIENCE)).unwrap();
    let end = io::copy(&mut far, &mut io::sink());
    if close_can_reset() || end.is_err() {
        assert_eq!(end.unwrap_err().kind(), ErrorKind::ConnectionReset);
    }
}

/// Asserts that `far` sees a reset: while `near` is open where the system can do that, and otherwise
/// once it is closed.
#[track_caller]
pub fn assert_reset<T>(near: T, far: net::TcpStream) {
    if uses_portable_sockets() || is_gvisor() {
        drop(near);
    }
    assert_reads_reset(far);
}
