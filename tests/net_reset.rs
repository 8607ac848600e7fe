//! The peer of a cut connection sees a reset, even where Linux cannot disconnect it in the usual way.

#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

mod sockets;
mod support;

use std::io::{self, ErrorKind, Read};
use std::{net, thread};

use hardstop::net::{AbortHandle, TcpStream};
use hardstop::{Token, with_timeout};
use socket2::{Domain, Protocol, Socket, Type};
use sockets::*;
use support::*;

/// Makes `connect` fail with `EBUSY` on this thread, and on those that it starts.
fn refuse_disconnects() {
    let step = |code: u32, skip_if_false, k| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf: skip_if_false,
        k,
    };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, libc::SYS_connect as u32),
        step(
            libc::BPF_RET,
            0,
            libc::SECCOMP_RET_ERRNO | libc::EBUSY as u32,
        ),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog {
        len: steps.len() as u16,
        filter: steps.as_mut_ptr(),
    };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: `program` points at `len` steps, which the kernel copies.
    let result = unsafe {
        libc::prctl(
            libc::PR_SET_SECCOMP,
            libc::SECCOMP_MODE_FILTER,
            &raw const program,
        )
    };
    assert_eq!(result, 0);
}

fn read(mut stream: impl Read) -> io::Result<()> {
    stream.read(&mut [0]).map(drop)
}

fn flood(mut stream: impl io::Write) -> io::Result<()> {
    io::copy(&mut io::repeat(0), &mut stream).map(drop)
}

/// Asserts that `far` is given no end of file while the cut socket is open, and a reset after that.
#[track_caller]
fn assert_reset_by_close<T>(near: T, mut far: net::TcpStream) {
    far.set_read_timeout(Some(50 * MS)).unwrap();
    let error = io::copy(&mut far, &mut io::sink()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::WouldBlock);
    drop(near);
    assert_reads_reset(far);
}

#[test]
fn a_stream_that_is_never_allowed_to_disconnect_resets_when_it_is_dropped() {
    in_own_process(|| {
        let [reading, writing, idle, both] = [pair(), pair(), pair(), pair()];
        refuse_disconnects();

        timeout(with_timeout(20 * MS, || read(&reading.0)));
        timeout(with_timeout(200 * MS, || flood(&writing.0)));
        idle.0.set_idle_timeout(Some(20 * MS)).unwrap();
        timeout(read(&idle.0));
        thread::scope(|threads| {
            let unscoped = [
                threads.spawn(|| read(&both.0)),
                threads.spawn(|| flood(&both.0)),
            ];
            thread::sleep(200 * MS);
            both.0.abort().unwrap();
            for thread in unscoped {
                cancelled(thread.join().unwrap());
            }
        });
        for (stream, far) in [reading, writing, idle, both] {
            assert_reset_by_close(stream, far);
        }
    });
}

#[test]
fn a_disconnect_that_is_refused_while_a_read_is_blocked_is_made_once_it_has_left() {
    in_own_process(|| {
        let ((stream, far), (foreign, foreign_far)) = (pair(), connected());
        let (handle, token) = (AbortHandle::new(&foreign).unwrap(), Token::root());
        thread::scope(|threads| {
            let ours = threads.spawn(|| token.run(|| read(&stream)));
            let theirs = threads.spawn(|| token.run(|| handle.guard(|| read(&foreign))));
            thread::sleep(100 * MS);
            refuse_disconnects();
            token.cancel();
            cancelled(ours.join().unwrap());
            cancelled(theirs.join().unwrap());
        });
        assert_reset(stream, far);
        assert_reset((foreign, handle), foreign_far);
    });
}

#[test]
fn foreign_calls_are_cut_though_they_are_never_allowed_to_disconnect() {
    in_own_process(|| {
        type Work = fn(&net::TcpStream) -> io::Result<()>;
        let works: [Work; 3] = [
            |it| read(it),
            |it| flood(it),
            // This one blocks only after the cut.
            |it| read(it).and_then(|()| flood(it)),
        ];
        let pairs = works.map(|_| connected());
        refuse_disconnects();
        for (work, (foreign, far)) in works.into_iter().zip(pairs) {
            let handle = AbortHandle::new(&foreign).unwrap();
            timeout(with_timeout(200 * MS, || handle.guard(|| work(&foreign))));
            assert_reset_by_close((foreign, handle), far);
        }
    });
}

/// Both ends of a connection, or `None` if the kernel has no MPTCP.
fn multipath(far_protocol: Protocol) -> Option<(net::TcpStream, net::TcpStream)> {
    let near = Socket::new(Domain::IPV4, Type::STREAM, Some(Protocol::MPTCP)).ok()?;
    let listener = Socket::new(Domain::IPV4, Type::STREAM, Some(far_protocol)).unwrap();
    listener
        .bind(&net::SocketAddr::from(([127, 0, 0, 1], 0)).into())
        .unwrap();
    listener.listen(1).unwrap();
    near.connect(&listener.local_addr().unwrap()).unwrap();
    Some((near.into(), listener.accept().unwrap().0.into()))
}

#[test]
fn a_multipath_connection_is_reset() {
    // The portable way resets by `SO_LINGER`, which MPTCP heeds only in recent kernels. The systems
    // that it stands in for have no such sockets.
    if uses_portable_sockets() {
        return;
    }
    for far_protocol in [Protocol::MPTCP, Protocol::TCP] {
        for writes in [false, true] {
            let Some((near, far)) = multipath(far_protocol) else {
                return eprintln!("skipped: this kernel has no MPTCP");
            };
            let stream = TcpStream::from_std(near).unwrap();
            let work = || {
                if writes {
                    flood(&stream)
                } else {
                    read(&stream)
                }
            };
            timeout(with_timeout(50 * MS, work));
            assert_reset(stream, far);

            let (foreign, far) = multipath(far_protocol).unwrap();
            let handle = AbortHandle::new(&foreign).unwrap();
            let work = || {
                if writes {
                    flood(&foreign)
                } else {
                    read(&foreign)
                }
            };
            timeout(with_timeout(50 * MS, || handle.guard(work)));
            assert_reset((foreign, handle), far);
        }
    }
}
