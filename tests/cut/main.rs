//! `interrupt`: what it cuts, what it spares, and what it says.

#![cfg(target_os = "linux")]

mod calls;
mod children;
mod messages;
mod scopes;
mod sets;
mod sockets;
#[path = "../support/mod.rs"]
mod support;
mod system;

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;

use hardstop::{Error, Token, interrupt};
use socket2::{Domain, Socket, Type};
use support::*;

/// Work that runs on a thread of its own under `interrupt`, in a scope that stopped as it began.
struct Stopped<T>(Receiver<(T, Error)>);

impl<T: Send + 'static> Stopped<T> {
    fn start(work: impl FnOnce() -> T + Send + 'static) -> Stopped<T> {
        let (report, reports) = mpsc::channel();
        let (started, has_started) = mpsc::channel();
        thread::spawn(move || {
            let (token, mut value) = (Token::root(), None);
            let stop_and_work = || {
                token.cancel();
                started.send(()).unwrap();
                value = Some(work());
            };
            let error = token.run(|| interrupt(stop_and_work)).unwrap_err();
            let _ = report.send((value.unwrap(), error));
        });
        has_started.recv().unwrap();
        Stopped(reports)
    }

    /// What the work gave, and the text of the error.
    #[track_caller]
    fn finish(self) -> (T, String) {
        let (value, error) = self.0.recv_timeout(PATIENCE).expect("the work must end");
        (value, error.to_string())
    }

    /// Leaves time for several looks.
    #[track_caller]
    fn assert_runs_on(&self) {
        let outcome = self.0.recv_timeout(150 * MS).map(|(_, error)| error);
        assert_eq!(outcome, Err(RecvTimeoutError::Timeout));
    }
}

/// Asserts that a cut ends `work`, and that the error names `what`.
#[track_caller]
fn is_cut<T: Send + 'static>(what: impl ToString, work: impl FnOnce() -> T + Send + 'static) -> T {
    let (value, message) = Stopped::start(work).finish();
    let expected = format!("while waiting on {}", what.to_string());
    assert!(
        message.contains(&expected),
        "{message:?} lacks {expected:?}"
    );
    value
}

/// Asserts that `work` runs on until `release` lets it end, and that nothing is said to be cut.
#[track_caller]
fn is_spared<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
    release: impl FnOnce(),
) -> T {
    let stopped = Stopped::start(work);
    stopped.assert_runs_on();
    release();
    let (value, message) = stopped.finish();
    assert!(!message.contains("waiting on"), "{message}");
    value
}

fn read_byte(mut source: impl Read) -> io::Result<u8> {
    let mut byte = [0];
    source.read_exact(&mut byte)?;
    Ok(byte[0])
}

fn send_byte(mut sink: impl Write) {
    sink.write_all(&[7]).unwrap();
}

#[track_caller]
fn assert_works((near, far): &(TcpStream, TcpStream)) {
    send_byte(near);
    assert_eq!(read_byte(far).unwrap(), 7);
}

/// Reads what was sent, and asserts that a reset follows it.
#[track_caller]
fn assert_reset(mut far: &TcpStream) {
    far.set_read_timeout(Some(PATIENCE)).unwrap();
    let error = io::copy(&mut far, &mut io::sink()).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
}

/// A listener whose backlog is full, so that an attempt to connect gets no answer.
struct FullListener {
    address: SocketAddr,
    _sockets: (Socket, TcpStream),
}

impl FullListener {
    fn new() -> FullListener {
        let listener = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        let any_port = SocketAddr::from(([127, 0, 0, 1], 0));
        listener.bind(&any_port.into()).unwrap();
        listener.listen(0).unwrap();
        let address = listener.local_addr().unwrap().as_socket().unwrap();
        let queued = TcpStream::connect(address).unwrap();
        // The handshake may end on our side first.
        calls::poll(&[&listener], -1);
        FullListener {
            address,
            _sockets: (listener, queued),
        }
    }

    fn attempt(&self) -> Socket {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.set_nonblocking(true).unwrap();
        let error = socket.connect(&self.address.into()).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::EINPROGRESS));
        socket
    }
}
