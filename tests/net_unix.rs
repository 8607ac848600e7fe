//! Unix-domain streams and listeners.

#![cfg(unix)]

mod support;

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{env, fs, process, thread};

use hardstop::net::{TcpStream, UnixListener, UnixStream};
use hardstop::{Token, with_timeout};
use support::*;

fn scratch_path() -> PathBuf {
    env::temp_dir().join(format!(
        "hardstop-{}-{:?}.sock",
        process::id(),
        thread::current().id()
    ))
}

#[test]
fn a_cut_unix_read_is_an_error_and_not_end_of_file() {
    let (mut stream, mut far) = UnixStream::pair().unwrap();
    let first = timeout(with_timeout(10 * MS, || stream.read(&mut [0])));
    assert_eq!(timeout(stream.read(&mut [0])), first);
    assert_eq!(far.read(&mut [0]).unwrap(), 0);
}

#[cfg(target_os = "linux")]
#[test]
fn a_unix_connect_waits_for_room_in_the_backlog_until_the_deadline() {
    use socket2::{Domain, SockAddr, Socket, Type};

    let path = scratch_path();
    let listener = Socket::new(Domain::UNIX, Type::STREAM, None).unwrap();
    listener.bind(&SockAddr::unix(&path).unwrap()).unwrap();
    listener.listen(0).unwrap();
    let first = UnixStream::connect(&path).unwrap();
    assert_eq!(
        first.peer_addr().unwrap().as_pathname(),
        Some(path.as_path())
    );
    timeout(ends_after(20 * MS, || {
        with_timeout(20 * MS, || UnixStream::connect(&path))
    }));
    thread::scope(|threads| {
        let waiting = threads.spawn(|| UnixStream::connect(&path));
        listener.accept().unwrap();
        waiting.join().unwrap().unwrap();
    });
    fs::remove_file(path).unwrap();
}

#[test]
fn a_blocked_unix_write_is_cut() {
    let (mut stream, _far) = UnixStream::pair().unwrap();
    let write = || with_timeout(30 * MS, || io::copy(&mut io::repeat(0), &mut stream));
    timeout(ends_after(30 * MS, write));
}

#[test]
fn a_stopped_accept_takes_no_connection_and_leaves_it_listening() {
    for is_adopted in [false, true] {
        let path = scratch_path();
        let listener = if is_adopted {
            UnixListener::from_std(net::UnixListener::bind(&path).unwrap()).unwrap()
        } else {
            UnixListener::bind(&path).unwrap()
        };
        assert_eq!(listener.local_addr().unwrap().as_pathname(), Some(&*path));
        assert_eq!(
            UnixListener::bind(&path).unwrap_err().kind(),
            ErrorKind::AddrInUse
        );
        timeout(ends_after(20 * MS, || {
            with_timeout(20 * MS, || listener.accept())
        }));

        let mut client = UnixStream::connect(&path).unwrap();
        timeout(with_timeout(Duration::ZERO, || listener.accept()));
        let (mut stream, _) = with_timeout(PATIENCE, || listener.accept()).unwrap();
        client.write_all(b"x").unwrap();
        assert_eq!(stream.read(&mut [0]).unwrap(), 1);
        timeout(with_timeout(10 * MS, || stream.read(&mut [0])));

        let token = Token::root();
        token.cancel();
        assert_eq!(token.run(|| listener.incoming().count()), 1);
        fs::remove_file(path).unwrap();
    }
}

#[test]
fn a_stream_can_become_a_childs_input() {
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    let mut command = Command::new("cat");
    command.stdin(OwnedFd::try_from(theirs).unwrap());
    let late_writer = thread::spawn(move || {
        thread::sleep(100 * MS);
        ours.write_all(b"hello").unwrap();
    });
    assert_eq!(command.output().unwrap().stdout, b"hello");
    late_writer.join().unwrap();
}

#[test]
fn a_descriptor_must_be_of_the_right_family() {
    let (unix, _) = net::UnixStream::pair().unwrap();
    let error = TcpStream::try_from(OwnedFd::from(unix)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    let error = UnixStream::try_from(OwnedFd::from(connected().0)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    let error = UnixStream::try_from(OwnedFd::from(io::pipe().unwrap().0)).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::ENOTSOCK));
}
