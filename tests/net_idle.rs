//! The idle timeout of streams.

mod sockets;
mod support;

use std::io::{self, Read, Write};
use std::thread;
use std::time::Duration;

use hardstop::{check, with_timeout};
use sockets::*;
use support::*;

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
        far
    });
    with_timeout(HOUR, || {
        stream.read_exact(&mut [0; 40]).unwrap();
        let timeout = timeout(ends_after(IDLE, || stream.read(&mut [0])));
        assert_eq!((timeout.is_idle(), timeout.budget()), (true, IDLE));
        assert_eq!(timeout.location().line(), line);
        assert!(timeout.to_string().contains("idle"));
        assert_eq!(check(), Ok(()));
    });
    assert_reset(stream, sender.join().unwrap());
}

#[cfg(unix)]
#[test]
fn a_slow_upload_survives_the_idle_timeout_and_a_gap_does_not() {
    const CHUNK: usize = 64 << 10;
    let (mut stream, mut far) = pair();
    stream.set_idle_timeout(Some(IDLE)).unwrap();
    socket2::SockRef::from(&far)
        .set_recv_buffer_size(CHUNK)
        .unwrap();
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
    assert_reset(stream, receiver.join().unwrap());
}

#[cfg(target_os = "linux")]
#[test]
fn a_local_peer_that_reads_too_little_for_tcp_to_tell_is_not_idle() {
    if is_gvisor() {
        return; // It does not report these counts.
    }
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
    assert_reset(stream, receiver.join().unwrap());
}

#[test]
fn the_total_deadline_still_applies_beside_an_idle_timeout() {
    let (mut stream, _far) = pair();
    stream.set_idle_timeout(Some(Duration::MAX)).unwrap();
    assert!(!timeout(with_timeout(10 * MS, || stream.read(&mut [0]))).is_idle());
}

/// Writes a byte at a time for twice the idle timeout.
fn trickle(mut stream: impl Write) {
    for _ in 0..32 {
        thread::sleep(PAUSE);
        stream.write_all(b"x").unwrap();
    }
}

/// Waits on `stream` for the reply to what `upload` trickles, and then for one that never comes.
fn awaits_reply(
    mut stream: &hardstop::net::TcpStream,
    mut far: std::net::TcpStream,
    upload: impl FnOnce() + Send,
) {
    stream.set_idle_timeout(Some(IDLE)).unwrap();
    thread::scope(|threads| {
        threads.spawn(upload);
        threads.spawn(|| {
            far.read_exact(&mut [0; 32]).unwrap();
            far.write_all(b"!").unwrap();
        });
        stream.read_exact(&mut [0]).unwrap();
    });
    assert!(timeout(ends_after(IDLE, || stream.read(&mut [0]))).is_idle());
}

#[test]
fn a_reader_is_not_idle_while_another_thread_writes() {
    let (stream, far) = pair();
    awaits_reply(&stream, far, || trickle(&stream));
}

#[test]
fn a_reader_is_not_idle_while_a_clone_writes() {
    let (stream, far) = pair();
    let clone = stream.try_clone().unwrap();
    awaits_reply(&stream, far, || trickle(clone));
}

#[cfg(target_os = "linux")]
#[test]
fn a_reader_is_not_idle_while_a_duplicate_of_its_descriptor_writes() {
    if is_gvisor() {
        return; // It does not report these counts.
    }
    let (near, far) = connected();
    let stream = hardstop::net::TcpStream::from_std(near.try_clone().unwrap()).unwrap();
    awaits_reply(&stream, far, || trickle(near));
}

#[test]
fn a_blocked_writer_is_not_idle_while_bytes_arrive_whether_or_not_they_are_read() {
    thread::scope(|threads| {
        for is_read in [true, false] {
            threads.spawn(move || {
                let (stream, far) = pair();
                let mut reader = stream.try_clone().unwrap();
                stream.set_idle_timeout(Some(IDLE)).unwrap();
                thread::scope(|threads| {
                    let upload = || io::copy(&mut io::repeat(0), &mut &stream);
                    let stalled = ends_after(32 * PAUSE + IDLE, || {
                        threads.spawn(|| trickle(&far));
                        if is_read {
                            threads.spawn(|| reader.read_exact(&mut [0; 32]).unwrap());
                        }
                        upload()
                    });
                    assert!(timeout(stalled).is_idle());
                });
            });
        }
    });
}

#[cfg(unix)]
#[test]
fn a_unix_reader_is_not_idle_while_another_thread_writes() {
    let (stream, mut far) = hardstop::net::UnixStream::pair().unwrap();
    stream.set_idle_timeout(Some(IDLE)).unwrap();
    thread::scope(|threads| {
        threads.spawn(|| trickle(&stream));
        threads.spawn(|| {
            far.read_exact(&mut [0; 32]).unwrap();
            far.write_all(b"!").unwrap();
        });
        (&stream).read_exact(&mut [0]).unwrap();
    });
}
