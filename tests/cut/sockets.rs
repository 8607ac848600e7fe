//! A thread that waits on one descriptor, or on none.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::{env, fs, process, thread};

use rustix::fs::{CWD, FlockOperation, Mode, flock, mkfifoat};
use rustix::net::{RecvFlags, SendFlags, recvmsg, sendmsg};
use rustix::pipe::{SpliceFlags, splice};
use socket2::SockRef;

use crate::support::*;
use crate::*;

type Call = fn(&TcpStream) -> io::Result<usize>;

fn scratch_path() -> std::path::PathBuf {
    env::temp_dir().join(format!("hardstop-{}-{}", process::id(), fastrand::u64(..)))
}

#[test]
fn every_kind_of_read_is_reset() {
    let reads: [Call; 6] = [
        |mut stream| stream.read(&mut [0]),
        |stream| stream.peek(&mut [0]),
        |mut stream| stream.read_vectored(&mut [IoSliceMut::new(&mut [0])]),
        |stream| Ok(rustix::io::read(stream, &mut [0])?),
        |stream| {
            let (mut byte, control) = ([0], &mut Default::default());
            let buffers = &mut [IoSliceMut::new(&mut byte)];
            Ok(recvmsg(stream, buffers, control, RecvFlags::empty())?.bytes)
        },
        |stream| {
            let (_reader, writer) = io::pipe()?;
            Ok(splice(stream, None, writer, None, 1, SpliceFlags::empty())?)
        },
    ];
    for read in reads {
        let (near, far) = connected();
        is_cut(far.local_addr().unwrap(), move || read(&near)).unwrap_err();
        assert_reset(&far);
    }
}

#[test]
fn every_kind_of_write_is_reset() {
    static CHUNK: [u8; 1 << 16] = [0; 1 << 16];
    let writes: [Call; 5] = [
        |mut stream| stream.write(&CHUNK),
        |mut stream| stream.write_vectored(&[IoSlice::new(&CHUNK)]),
        |stream| Ok(rustix::io::write(stream, &CHUNK)?),
        |stream| {
            let (buffers, control) = (&[IoSlice::new(&CHUNK)], &mut Default::default());
            Ok(sendmsg(stream, buffers, control, SendFlags::empty())?)
        },
        |stream| {
            let file = File::open(env::current_exe()?)?;
            Ok(rustix::fs::sendfile(stream, file, None, CHUNK.len())?)
        },
    ];
    for write in writes {
        let (near, far) = connected();
        is_cut(
            far.local_addr().unwrap(),
            move || {
                while write(&near).is_ok() {}
            },
        );
        assert_reset(&far);
    }
}

#[test]
fn an_attempt_to_connect_is_reset() {
    let listener = FullListener::new();
    let address = listener.address;
    let what = format!("a connection attempt to {address}");
    is_cut(&what, move || TcpStream::connect(address)).unwrap_err();
    is_cut(&what, move || TcpStream::connect_timeout(&address, HOUR)).unwrap_err();
}

#[test]
fn a_client_that_reconnects_is_cut_each_time() {
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = mute.local_addr().unwrap();
    is_cut(address, move || {
        for _ in 0..4 {
            TcpStream::connect(address).and_then(read_byte).unwrap_err();
        }
    });
}

#[test]
fn a_dripping_peer_is_cut() {
    let (address, dripper) = peer(|mut stream| {
        stream.set_nodelay(true).unwrap();
        while stream.write_all(b".").is_ok() {
            thread::sleep(MS / 10);
        }
    });
    let mut stream = TcpStream::connect(address).unwrap();
    is_cut(address, move || stream.read_to_end(&mut Vec::new())).unwrap_err();
    dripper.join().unwrap();
}

#[test]
fn a_unix_stream_whose_peer_has_a_name_is_shut_down() {
    let (path, name) = (scratch_path(), format!("two\nlines {}", process::id()));
    let addresses = [
        (SocketAddr::from_pathname(&path), path.display().to_string()),
        (
            SocketAddr::from_abstract_name(&name),
            format!("@{}", name.escape_default()),
        ),
    ];
    for (address, shown) in addresses {
        let address = address.unwrap();
        let listener = UnixListener::bind_addr(&address).unwrap();
        let near = UnixStream::connect_addr(&address).unwrap();
        let kept_open = near.try_clone().unwrap();
        is_cut(shown, move || read_byte(near)).unwrap_err();
        assert_eq!(listener.accept().unwrap().0.read(&mut [0]).unwrap(), 0);
        drop(kept_open);
    }
    fs::remove_file(path).unwrap();
}

#[test]
fn a_unix_connect_to_a_full_backlog_is_left_alone() {
    let address = SocketAddr::from_abstract_name(format!("full {}", process::id())).unwrap();
    let listener = UnixListener::bind_addr(&address).unwrap();
    SockRef::from(&listener).listen(0).unwrap();
    let _queued = UnixStream::connect_addr(&address).unwrap();
    let connect = move || UnixStream::connect_addr(&address);
    let stream = is_spared(connect, || drop(listener.accept())).unwrap();
    send_byte(stream);
    assert_eq!(read_byte(listener.accept().unwrap().0).unwrap(), 7);
}

#[test]
fn a_neighbours_connection_to_the_same_server_is_not_touched() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let theirs = TcpStream::connect(address).unwrap();
    let (far, _) = listener.accept().unwrap();
    let neighbour = thread::spawn(move || read_byte(theirs));
    let ours = TcpStream::connect(address).unwrap();
    is_cut(address, move || read_byte(ours)).unwrap_err();
    send_byte(far);
    assert_eq!(neighbour.join().unwrap().unwrap(), 7);
}

#[test]
fn a_listener_is_left_alone() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let connect = || drop(TcpStream::connect(address).unwrap());
    is_spared(move || listener.accept(), connect).unwrap();
}

#[test]
fn a_connected_datagram_socket_is_left_alone() {
    let [near, far] = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
    near.connect(far.local_addr().unwrap()).unwrap();
    far.connect(near.local_addr().unwrap()).unwrap();
    let send = || _ = far.send(b"ping").unwrap();
    assert_eq!(is_spared(move || near.recv(&mut [0; 8]), send).unwrap(), 4);
}

#[test]
fn a_socket_pair_or_a_pipe_between_threads_is_left_alone() {
    let (near, far) = UnixStream::pair().unwrap();
    is_spared(move || read_byte(near), || send_byte(far)).unwrap();
    let (reader, writer) = io::pipe().unwrap();
    is_spared(move || read_byte(reader), || send_byte(writer)).unwrap();
}

#[test]
fn standard_streams_are_left_alone_even_if_they_are_connections() {
    in_own_process(|| {
        for number in 0..3 {
            let (near, far) = connected();
            let duplicate = near.try_clone().unwrap();
            calls::with_replaced(number, near, || {
                let read = move || match number {
                    0 => rustix::io::read(io::stdin(), &mut [0]),
                    1 => rustix::io::read(io::stdout(), &mut [0]),
                    _ => rustix::io::read(io::stderr(), &mut [0]),
                };
                assert_eq!(is_spared(read, || send_byte(&far)), Ok(1));
                is_spared(move || read_byte(duplicate), || send_byte(&far)).unwrap();
            });
        }
    });
}

#[test]
fn a_wait_that_cannot_be_cut_runs_on_and_the_read_after_it_is_cut() {
    fn then_a_read(wait: impl FnOnce() + Send + 'static, release: impl FnOnce()) {
        let (near, far) = connected();
        let (report, reports) = mpsc::channel();
        let stopped = Stopped::start(move || {
            wait();
            report.send(near.take_error().unwrap()).unwrap();
            read_byte(near)
        });
        stopped.assert_runs_on();
        release();
        assert!(reports.recv().unwrap().is_none());
        stopped.finish().0.unwrap_err();
        assert_reset(&far);
    }

    let gate = Gate::default();
    then_a_read(gate.work(), || gate.open());

    for pause in [|| thread::sleep(20 * MS), thread::yield_now] {
        let done = Arc::new(AtomicBool::new(false));
        let is_done = done.clone();
        let wait = move || {
            while !is_done.load(SeqCst) {
                pause();
            }
        };
        then_a_read(wait, || done.store(true, SeqCst));
    }

    let path = scratch_path();
    let [held, wanted] = [(); 2].map(|()| File::create(&path).unwrap());
    flock(&held, FlockOperation::LockExclusive).unwrap();
    let lock = move || flock(wanted, FlockOperation::LockExclusive).unwrap();
    then_a_read(lock, || flock(held, FlockOperation::Unlock).unwrap());
    fs::remove_file(&path).unwrap();

    mkfifoat(CWD, &path, Mode::RWXU).unwrap();
    let fifo = File::options().read(true).write(true).open(&path).unwrap();
    let reader = fifo.try_clone().unwrap();
    then_a_read(move || _ = read_byte(reader).unwrap(), || send_byte(fifo));
    fs::remove_file(&path).unwrap();
}
