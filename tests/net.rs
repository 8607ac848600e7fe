//! TCP streams, and connecting.

mod sockets;
mod support;

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::{self, Shutdown, SocketAddr};
use std::thread;
use std::time::Duration;

use hardstop::net::TcpStream;
use hardstop::{Token, with_timeout};
use rustix::fd::OwnedFd;
use socket2::{Domain, Socket, Type};
use sockets::*;
use support::*;

/// An address that takes no more connections and refuses none: its backlog is full. Windows refuses
/// in that case.
#[cfg(unix)]
fn stalled() -> (SocketAddr, impl Sized) {
    let listener = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    listener
        .bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into())
        .unwrap();
    listener.listen(0).unwrap();
    let address = listener.local_addr().unwrap().as_socket().unwrap();
    let filler = net::TcpStream::connect(address).unwrap();
    hardstop::io::wait_readable(&listener).unwrap();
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
    drop(stream);
    dribbler.join().unwrap();
}

#[test]
fn a_peer_that_never_pauses_is_cut_off_too() {
    let (mut stream, mut far) = pair();
    let flooder = thread::spawn(move || io::copy(&mut io::repeat(0), &mut far));
    timeout(with_timeout(30 * MS, || {
        io::copy(&mut stream, &mut io::sink())
    }));
    drop(stream);
    flooder.join().unwrap().unwrap_err();
}

#[test]
fn a_cut_read_is_an_error_here_and_a_reset_there() {
    let (mut stream, far) = pair();
    let result = with_timeout(10 * MS, || stream.read(&mut [0]));
    assert_eq!(result.as_ref().unwrap_err().kind(), ErrorKind::TimedOut);

    let first = timeout(result);
    assert_eq!(timeout(stream.read(&mut [0])), first);
    assert_eq!(timeout(with_timeout(HOUR, || stream.write(b"x"))), first);
    assert_eq!(timeout(stream.flush()), first);
    assert_eq!(timeout(stream.shutdown(Shutdown::Write)), first);
    assert_reset(stream, far);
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
    let write = || with_timeout(50 * MS, || io::copy(&mut io::repeat(0), &mut stream));
    timeout(ends_after(50 * MS, write));
    assert_reset(stream, far);
}

#[test]
fn a_scope_that_was_stopped_on_entry_resets_even_with_data_waiting() {
    let (mut stream, mut far) = pair();
    far.write_all(b"x").unwrap();
    stream.peek(&mut [0]).unwrap();
    timeout(with_timeout(Duration::ZERO, || stream.read(&mut [0])));
    assert_reset(stream, far);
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
            if aborts {
                stream.abort().unwrap();
            } else {
                token.cancel_with("enough");
            }
            assert_eq!(
                cancelled(unscoped.join().unwrap()),
                cancelled(scoped.join().unwrap())
            );
        });
        assert_reset(stream, far);
    }
}

#[test]
fn an_abort_wakes_a_write_that_is_blocked_outside_any_scope() {
    let (stream, far) = pair();
    thread::scope(|threads| {
        let writer = threads.spawn(|| io::copy(&mut io::repeat(0), &mut &stream));
        thread::sleep(100 * MS);
        stream.abort().unwrap();
        cancelled(writer.join().unwrap());
    });
    assert_reset(stream, far);
}

#[test]
fn a_blocked_write_is_cut_after_the_peers_half_close() {
    let (mut stream, far) = pair();
    far.shutdown(Shutdown::Write).unwrap();
    assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    let write = || with_timeout(100 * MS, || io::copy(&mut io::repeat(0), &mut stream));
    timeout(ends_after(100 * MS, write));
}

#[test]
fn a_stream_whose_peer_has_reset_can_be_taken_over() {
    let (near, far) = connected();
    socket2::SockRef::from(&far)
        .set_linger(Some(Duration::ZERO))
        .unwrap();
    drop(far);
    hardstop::io::wait_readable(&near).unwrap();
    let mut stream = TcpStream::from_std(near).unwrap();
    stream.set_nodelay(true).unwrap();
    if close_can_reset() {
        assert_eq!(
            stream.read(&mut [0]).unwrap_err().kind(),
            ErrorKind::ConnectionReset
        );
    }
}

#[test]
fn a_cut_stream_that_is_not_reset_at_once_is_set_to_be_when_it_closes() {
    let (mut stream, _far) = pair();
    timeout(with_timeout(MS, || stream.read(&mut [0])));
    let socket = socket2::SockRef::from(&stream);
    assert!(socket.peer_addr().is_err() || socket.linger().unwrap() == Some(Duration::ZERO));
}

#[test]
fn a_stream_turns_into_a_blocking_std_stream_with_its_unread_bytes() {
    let (stream, mut far) = pair();
    far.write_all(b"a").unwrap();
    stream.peek(&mut [0]).unwrap();
    let stream = TcpStream::try_from(OwnedFd::try_from(stream).unwrap()).unwrap();
    let stream = stream.into_std().unwrap();
    let late_writer = thread::spawn(move || {
        thread::sleep(20 * MS);
        far.write_all(b"b").unwrap();
    });
    assert_eq!(io::read_to_string(stream).unwrap(), "ab");
    late_writer.join().unwrap();
}

#[test]
fn a_cut_stream_is_not_given_back_to_read_as_end_of_file() {
    let (mut stream, far) = pair();
    let first = timeout(with_timeout(MS, || stream.read(&mut [0])));
    assert_eq!(timeout(stream.into_std()), first);
    assert_reads_reset(far);
}

#[test]
fn a_clone_still_obeys_its_scope_after_the_original_is_given_back() {
    let (stream, _far) = pair();
    let mut clone = stream.try_clone().unwrap();
    let refusal = stream.into_std().err().map(|error| error.kind());
    assert_eq!(
        refusal,
        uses_portable_sockets().then_some(ErrorKind::ResourceBusy)
    );
    timeout(with_timeout(10 * MS, || clone.read(&mut [0])));
}

#[test]
fn a_descriptor_of_another_kind_is_refused() {
    let datagrams = net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let error = TcpStream::try_from(OwnedFd::from(datagrams)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert_eq!(error.to_string(), "not a TCP socket");
}

#[test]
fn a_stopped_wait_for_input_leaves_the_stream_usable() {
    let (mut stream, mut far) = pair();
    let wait = || with_timeout(30 * MS, || hardstop::io::wait_readable(&stream));
    timeout(ends_after(30 * MS, wait));
    let token = Token::root();
    thread::scope(|threads| {
        let waiting = threads.spawn(|| token.run(|| hardstop::io::wait_readable(&stream)));
        thread::sleep(20 * MS);
        token.cancel();
        cancelled(waiting.join().unwrap());
    });
    far.write_all(b"x").unwrap();
    assert_eq!(stream.read(&mut [0]).unwrap(), 1);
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

#[cfg(unix)]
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

#[cfg(unix)]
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
