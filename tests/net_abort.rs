//! `AbortHandle`, for sockets that another library owns.

#![cfg(unix)]

mod sockets;
mod support;

use std::io::{self, Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};

use hardstop::net::AbortHandle;
use hardstop::{Token, with_timeout};
use sockets::*;
use support::*;

#[test]
fn a_guard_cuts_a_foreign_socket_and_never_reports_success() {
    let (mut foreign, far) = connected();
    let handle = AbortHandle::new(&foreign).unwrap();
    let swallows_errors = || drop(foreign.read(&mut [0]));
    let first = timeout(with_timeout(10 * MS, || handle.guard(swallows_errors)));
    assert_eq!(timeout(handle.guard(|| unreachable!())), first);
    assert_reset((foreign, handle), far);
}

#[test]
fn a_guard_that_panics_is_disarmed() {
    let ((mut foreign, mut far), token) = (connected(), Token::root());
    let handle = AbortHandle::new(&foreign).unwrap();
    let panics = AssertUnwindSafe(|| token.run(|| handle.guard(|| panic!("planned"))));
    assert!(catch_unwind(panics).is_err());
    token.cancel();
    foreign.write_all(b"x").unwrap();
    assert_eq!(far.read(&mut [0]).unwrap(), 1);
}

#[cfg(target_os = "linux")]
#[test]
fn no_reset_comes_after_a_guard_has_returned() {
    use std::net;
    use std::time::{Duration, Instant};

    if is_gvisor() {
        return; // There a cut does not show in `peer_addr`.
    }
    let listener = net::TcpListener::bind("127.0.0.1:0").unwrap();
    let open = || {
        let near = net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        (
            AbortHandle::new(&near).unwrap(),
            near,
            listener.accept().unwrap(),
        )
    };
    let (mut handle, mut near, mut _far) = open();
    for round in 0..10_000 {
        let token = Token::root().child_with_timeout(Duration::from_micros(60));
        let end =
            token.deadline().unwrap() - Duration::from_nanos(round * 3) + Duration::from_micros(5);
        let result = token.run(|| handle.guard(|| while Instant::now() < end {}));
        token.wait();
        assert_eq!(near.peer_addr().is_ok(), result.is_ok(), "round {round}");
        if result.is_err() {
            (handle, near, _far) = open();
        }
    }
}

#[test]
fn a_handle_needs_a_socket() {
    let (pipe, _) = io::pipe().unwrap();
    assert_eq!(
        AbortHandle::new(&pipe).unwrap_err().raw_os_error(),
        Some(libc::ENOTSOCK)
    );
}

#[test]
fn a_guard_cuts_a_blocked_write() {
    let (mut foreign, far) = connected();
    let handle = AbortHandle::new(&foreign).unwrap();
    let write = || handle.guard(|| io::copy(&mut io::repeat(0), &mut foreign));
    timeout(ends_after(100 * MS, || with_timeout(100 * MS, write)));
    assert_reset((foreign, handle), far);
}
