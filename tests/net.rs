//! Streams, connecting, and sockets that another library owns.

#![cfg(target_os = "linux")]

mod support;

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::{self, Shutdown, SocketAddr};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::{Duration, Instant};

use hardstop::net::{AbortHandle, TcpStream, UnixStream};
use hardstop::{Token, check, with_timeout};
use rustix::event::{PollFd, PollFlags, poll};
use socket2::{Domain, SockAddr, SockRef, Socket, Type};
use support::*;

fn pair() -> (TcpStream, net::TcpStream) {
    let (near, far) = connected();
    (TcpStream::from_std(near).unwrap(), far)
}

#[track_caller]
fn assert_reset(mut far: net::TcpStream) {
    let error = io::copy(&mut far, &mut io::sink()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionReset);
}

/// An address that takes no more connections and refuses none: its backlog is full.
fn stalled() -> (SocketAddr, impl Sized) {
    let listener = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    listener
        .bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into())
        .unwrap();
    listener.listen(0).unwrap();
    let address = listener.local_addr().unwrap().as_socket().unwrap();
    let filler = net::TcpStream::connect(address).unwrap();
    poll(&mut [PollFd::new(&listener, PollFlags::IN)], None).unwrap();
    (address, (listener, filler))
}

/// An address that refuses: the port is held, but nothing listens.
fn refusing() -> (SocketAddr, Socket) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket
        .bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into())
        .unwrap();
    (socket.local_addr().unwrap().as_socket().unwrap(), socket)
}

#[test]
fn a_stream_carries_bytes_and_ends_cleanly() {
    let (address, echo) = peer(|far| io::copy(&mut &far, &mut &far).unwrap());
    with_timeout(HOUR, || {
        let mut stream = TcpStream::connect(address.to_string()).unwrap();
        stream.set_nodelay(true).unwrap();
        assert_eq!(
            (stream.nodelay().unwrap(), stream.peer_addr().unwrap()),
            (true, address)
        );
        let slices = [IoSlice::new(b"he"), IoSlice::new(b"llo")];
        assert_eq!(stream.write_vectored(&slices).unwrap(), 5);
        stream.shutdown(Shutdown::Write).unwrap();
        let mut first = [0];
        assert_eq!((stream.peek(&mut first).unwrap(), &first), (1, b"h"));
        assert_eq!(io::read_to_string(stream).unwrap(), "hello");
    });
    assert_eq!(echo.join().unwrap(), 5);
}

#[test]
fn a_dribbling_peer_is_cut_off_at_the_deadline() {
    let (mut stream, mut far) = pair();
    let dribbler = thread::spawn(move || {
        while far.write_all(b"x").is_ok() {
            thread::sleep(50 * MS);
        }
    });
    let read = || with_timeout(300 * MS, || stream.read_to_end(&mut Vec::new()));
    assert_eq!(timeout(ends_after(300 * MS, read)).budget(), 300 * MS);
    dribbler.join().unwrap();
}

#[test]
fn a_peer_that_never_pauses_is_cut_off_too() {
    let (mut stream, mut far) = pair();
    let flooder = thread::spawn(move || io::copy(&mut io::repeat(0), &mut far));
    timeout(with_timeout(30 * MS, || {
        io::copy(&mut stream, &mut io::sink())
    }));
    flooder.join().unwrap().unwrap_err();
}

#[test]
fn a_cut_read_is_an_error_here_and_a_reset_there() {
    let (mut stream, far) = pair();
    let result = with_timeout(10 * MS, || stream.read(&mut [0]));
    assert_eq!(result.as_ref().unwrap_err().kind(), ErrorKind::TimedOut);
    assert_reset(far);

    let first = timeout(result);
    assert_eq!(timeout(stream.read(&mut [0])), first);
    assert_eq!(timeout(with_timeout(HOUR, || stream.write(b"x"))), first);
    assert_eq!(timeout(stream.flush()), first);
    assert_eq!(timeout(stream.shutdown(Shutdown::Write)), first);
}

#[test]
fn an_empty_read_does_not_wait() {
    let (mut stream, _far) = pair();
    assert_eq!(with_timeout(PATIENCE, || stream.read(&mut [])).unwrap(), 0);
    timeout(with_timeout(Duration::ZERO, || stream.read(&mut [])));
}

#[test]
fn a_blocked_write_is_cut() {
    let (mut stream, far) = pair();
    let write = || with_timeout(50 * MS, || stream.write_all(&vec![0; 64 << 20]));
    timeout(ends_after(50 * MS, write));
    assert_reset(far);
}

#[test]
fn a_scope_that_was_stopped_on_entry_resets_even_with_data_waiting() {
    let (mut stream, mut far) = pair();
    far.write_all(b"x").unwrap();
    stream.peek(&mut [0]).unwrap();
    timeout(with_timeout(Duration::ZERO, || stream.read(&mut [0])));
    assert_reset(far);
}

#[test]
fn a_stop_between_calls_leaves_the_stream_alone() {
    let ((mut stream, mut far), token) = (pair(), Token::root());
    let late_writer = thread::spawn(move || {
        thread::sleep(10 * MS);
        far.write_all(b"ab").unwrap();
    });
    token.run(|| {
        stream.read_exact(&mut [0]).unwrap();
        token.cancel();
    });
    late_writer.join().unwrap();
    assert_eq!(io::read_to_string(stream).unwrap(), "b");
}

#[test]
fn a_cut_on_one_thread_gives_its_cause_to_a_reader_on_another() {
    for aborts in [false, true] {
        let ((stream, far), token) = (pair(), Token::root());
        thread::scope(|threads| {
            let unscoped = threads.spawn(|| stream.try_clone()?.read(&mut [0]));
            let scoped = threads.spawn(|| token.run(|| (&stream).read(&mut [0])));
            thread::sleep(20 * MS);
            match aborts {
                true => stream.abort().unwrap(),
                false => token.cancel_with("enough"),
            }
            assert_eq!(
                cancelled(unscoped.join().unwrap()),
                cancelled(scoped.join().unwrap())
            );
        });
        assert_reset(far);
    }
}

const IDLE: Duration = Duration::from_millis(800);
const PAUSE: Duration = Duration::from_millis(50);

#[test]
fn a_slow_download_survives_the_idle_timeout_and_a_gap_does_not() {
    let (mut stream, mut far) = pair();
    let line = line!() + 1;
    stream.set_idle_timeout(Some(IDLE)).unwrap();
    let sender = thread::spawn(move || {
        for _ in 0..40 {
            thread::sleep(PAUSE);
            far.write_all(b"x").unwrap();
        }
        assert_reset(far);
    });
    with_timeout(HOUR, || {
        stream.read_exact(&mut [0; 40]).unwrap();
        let timeout = timeout(ends_after(IDLE, || stream.read(&mut [0])));
        assert_eq!((timeout.is_idle(), timeout.budget()), (true, IDLE));
        assert_eq!(timeout.location().line(), line);
        assert!(timeout.to_string().contains("idle"));
        assert_eq!(check(), Ok(()));
    });
    sender.join().unwrap();
}

#[test]
fn a_slow_upload_survives_the_idle_timeout_and_a_gap_does_not() {
    const CHUNK: usize = 64 << 10;
    let (mut stream, mut far) = pair();
    stream.set_idle_timeout(Some(IDLE)).unwrap();
    SockRef::from(&far).set_recv_buffer_size(CHUNK).unwrap();
    // Too little is taken for the socket to become writable within the timeout.
    let receiver = thread::spawn(move || {
        for _ in 0..20 {
            thread::sleep(2 * PAUSE);
            far.read_exact(&mut [0; CHUNK]).unwrap();
        }
        far
    });
    let upload = || io::copy(&mut io::repeat(0), &mut stream);
    assert!(timeout(ends_after(40 * PAUSE, upload)).is_idle());
    assert_reset(receiver.join().unwrap());
}

#[test]
fn a_local_peer_that_reads_too_little_for_tcp_to_tell_is_not_idle() {
    let (mut stream, mut far) = pair();
    stream.set_idle_timeout(Some(IDLE)).unwrap();
    let receiver = thread::spawn(move || {
        for _ in 0..40 {
            thread::sleep(PAUSE);
            far.read_exact(&mut [0; 100]).unwrap();
        }
        far.write_all(b"x").unwrap();
        far
    });
    stream.write_all(&[0; 5000]).unwrap();
    stream.read_exact(&mut [0]).unwrap();
    assert!(timeout(ends_after(IDLE, || stream.read(&mut [0]))).is_idle());
    assert_reset(receiver.join().unwrap());
}

#[test]
fn the_total_deadline_still_applies_beside_an_idle_timeout() {
    let (mut stream, _far) = pair();
    stream.set_idle_timeout(Some(Duration::MAX)).unwrap();
    assert!(!timeout(with_timeout(10 * MS, || stream.read(&mut [0]))).is_idle());
}

#[test]
fn from_std_clears_the_sockets_own_modes() {
    let (near, _far) = connected();
    near.set_nonblocking(true).unwrap();
    near.set_read_timeout(Some(MS)).unwrap();
    let mut stream = TcpStream::from_std(near).unwrap();
    timeout(ends_after(30 * MS, || {
        with_timeout(30 * MS, || stream.read(&mut [0]))
    }));
}

#[test]
fn connect_takes_every_kind_of_address() {
    let listener = net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let streams = [
        TcpStream::connect(address),
        TcpStream::connect(address.to_string().as_str()),
        TcpStream::connect(("127.0.0.1", address.port())),
        TcpStream::connect((address.ip(), address.port())),
        TcpStream::connect(&[address][..]),
    ];
    for stream in streams {
        assert_eq!(stream.unwrap().peer_addr().unwrap(), address);
    }
}

#[test]
fn a_bad_address_is_an_error_that_names_the_cause() {
    for (text, problem) in [
        ("nowhere", "no port"),
        ("nowhere:65536", "port is not"),
        (":80", "host name"),
    ] {
        let error = TcpStream::connect(text).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains(problem), "{error}");
    }
    assert_eq!(
        TcpStream::connect(Vec::new()).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
}

#[test]
fn a_refused_port_is_connection_refused() {
    let (address, _held) = refusing();
    let error = with_timeout(HOUR, || TcpStream::connect(address)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
}

#[test]
fn a_stalled_connect_ends_at_the_deadline_or_the_cancel() {
    let (address, _held) = stalled();
    timeout(ends_after(30 * MS, || {
        with_timeout(30 * MS, || TcpStream::connect(address))
    }));

    let token = Token::root();
    thread::scope(|threads| {
        let connecting = threads.spawn(|| token.run(|| TcpStream::connect(address)));
        thread::sleep(20 * MS);
        token.cancel();
        cancelled(connecting.join().unwrap());
    });
}

#[test]
fn dead_addresses_do_not_use_up_the_budget() {
    let ((stalled, _held), (refusing, _port)) = (stalled(), refusing());
    let listener = net::TcpListener::bind("127.0.0.1:0").unwrap();
    let live = listener.local_addr().unwrap();
    let connect = || with_timeout(HOUR, || TcpStream::connect([stalled, refusing, live]));
    assert_eq!(
        ends_after(250 * MS, connect).unwrap().peer_addr().unwrap(),
        live
    );
}

#[test]
fn a_cut_unix_read_is_an_error_and_not_end_of_file() {
    let (mut stream, mut far) = UnixStream::pair().unwrap();
    let first = timeout(with_timeout(10 * MS, || stream.read(&mut [0])));
    assert_eq!(timeout(stream.read(&mut [0])), first);
    assert_eq!(far.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_unix_connect_waits_for_room_in_the_backlog_until_the_deadline() {
    let path = std::env::temp_dir().join(format!("hardstop-{}.sock", std::process::id()));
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
    std::fs::remove_file(path).unwrap();
}

#[test]
fn a_guard_cuts_a_foreign_socket_and_never_reports_success() {
    let (mut foreign, far) = connected();
    let handle = AbortHandle::new(&foreign).unwrap();
    let swallows_errors = || drop(foreign.read(&mut [0]));
    let first = timeout(with_timeout(10 * MS, || handle.guard(swallows_errors)));
    assert_reset(far);
    assert_eq!(timeout(handle.guard(|| unreachable!())), first);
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

#[test]
fn no_reset_comes_after_a_guard_has_returned() {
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
