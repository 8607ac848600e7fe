//! A stream that two threads use at once, one in each direction.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{self, Shutdown};
use std::thread;
use std::time::Instant;

use fastrand::Rng;
use hardstop::Error;
use hardstop::net::TcpStream;

use crate::World;
use crate::bound::{bounded, span};

/// An unscoped thread uploads while a bounded one reads the echo. Either everything arrives, or both
/// threads end and the peer is never given an end of file after half an upload.
pub(crate) fn full_duplex(world: &World, rng: &mut Rng) {
    let listener = net::TcpListener::bind("127.0.0.1:0").unwrap();
    let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let (far, _) = listener.accept().unwrap();
    let (pieces, pause) = (rng.usize(1..=8), span(rng) / 8);
    // Up to more than the buffers hold, so that the writer blocks too.
    let piece = vec![rng.u8(..); 1 << rng.u32(..=20)];
    let total = (pieces * piece.len()) as u64;
    let idle = rng.bool().then(|| span(rng));
    let mut uploader = stream.try_clone().unwrap();
    stream.set_idle_timeout(idle).unwrap();

    let echo = thread::spawn(move || echo(far));
    let upload = thread::spawn(move || {
        for _ in 0..pieces {
            thread::sleep(pause);
            uploader.write_all(&piece)?;
        }
        uploader.shutdown(Shutdown::Write)
    });
    let start = Instant::now();
    let download = bounded(world, rng, |bound, _| {
        let result = io::copy(&mut &stream, &mut io::sink());
        match result.as_ref().map_err(|error| (error, Error::find(error))) {
            Ok(&length) => assert_eq!(length, total),
            Err((_, Some(Error::Timeout(it)))) if it.is_idle() => {
                assert_eq!(Some(it.budget()), idle);
                assert!(start.elapsed() >= it.budget(), "early: {it}");
            }
            Err((error, _)) => bound.explains(error),
        }
        result
    });
    if let Err(error) = upload.join().unwrap() {
        let cause = download.expect_err("the upload was cut, but not the download");
        // `shutdown` may meet the reset itself, just after it has looked for a cause.
        let is_same_cause = Error::find(&error) == Error::find(&cause);
        assert!(
            is_same_cause || error.kind() == ErrorKind::NotConnected,
            "{error:?}"
        );
    }
    drop(stream);
    if let Ok(length) = echo.join().unwrap() {
        assert_eq!(
            length, total,
            "the peer took half an upload for a whole one"
        );
    }
}

/// Gives how many bytes came before a clean end of file.
fn echo(mut stream: net::TcpStream) -> io::Result<u64> {
    let (mut buffer, mut total) = (vec![0; 64 << 10], 0);
    loop {
        let length = stream.read(&mut buffer)?;
        if length == 0 {
            return Ok(total);
        }
        total += length as u64;
        stream.write_all(&buffer[..length])?;
    }
}
