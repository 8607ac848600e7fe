//! Steps that block on sockets, pipes and processes.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::process::Command;
use std::thread;

use fastrand::Rng;
use hardstop::Error;
use hardstop::io::Stoppable;
use hardstop::net::TcpStream;

use crate::World;
use crate::bound::{bounded, span};
use crate::peer::FAULTS;

pub(crate) fn stream(world: &World, rng: &mut Rng) {
    let (fault, id) = (FAULTS[rng.usize(..FAULTS.len())], rng.u64(..));
    let idle = rng.bool().then(|| span(rng));
    let exchange = || -> io::Result<String> {
        let mut stream = TcpStream::connect(world.peer.address)?;
        stream.set_idle_timeout(idle)?;
        stream.write_all(format!("GET /{fault}/{id}\r\n\r\n").as_bytes())?;
        if FAULTS[..2].contains(&fault) {
            stream.shutdown(Shutdown::Write)?;
        }
        io::read_to_string(stream)
    };
    bounded(world, rng, |bound, _| match exchange() {
        Ok(reply) if fault == "half-close" => assert!(reply.ends_with("\r\n\r\n")),
        Ok(reply) => assert!(
            reply.ends_with(&format!("\r\n\r\n{id}")),
            "{fault}: {reply:?}"
        ),
        Err(error) => match Error::find(&error) {
            Some(Error::Timeout(it)) if it.is_idle() => assert_eq!(Some(it.budget()), idle),
            Some(_) => bound.explains(&error),
            None => assert_eq!(
                (fault, error.kind()),
                ("reset", io::ErrorKind::ConnectionReset)
            ),
        },
    });
}

/// However often the reader is stopped, no byte is lost.
pub(crate) fn pipe(world: &World, rng: &mut Rng) {
    const TEXT: &[u8] = b"abcd";
    let ((reader, mut writer), pause) = (io::pipe().unwrap(), span(rng) / 4);
    let writer = thread::spawn(move || {
        for byte in TEXT.chunks(1) {
            thread::sleep(pause);
            writer.write_all(byte).unwrap();
        }
    });
    let (mut reader, mut received) = (Stoppable::new(reader), Vec::new());
    while bounded(world, rng, |bound, _| {
        reader
            .read_to_end(&mut received)
            .inspect_err(|stop| bound.explains(stop))
            .is_err()
    }) {}
    assert_eq!(received, TEXT);
    writer.join().unwrap();
}

pub(crate) fn process(world: &World, rng: &mut Rng) {
    let (id, ends) = (rng.u64(..).to_string(), rng.bool());
    let script = if ends {
        r#"printf "$0""#
    } else {
        r#"printf "$0"; sleep 60 & sleep 60"#
    };
    let mut command = Command::new("sh");
    command.args(["-c", script, &id]);
    bounded(world, rng, |bound, _| {
        match hardstop::process::output(&mut command) {
            Ok(output) => {
                assert!(ends && output.status.success() && output.stdout == id.as_bytes())
            }
            Err(error) => {
                bound.explains(&error);
                assert!(id.as_bytes().starts_with(error.stdout()));
            }
        }
    });
}

/// The fetcher reuses connections, so a late reply that went astray would show here.
pub(crate) fn fetch(world: &World, rng: &mut Rng) {
    let (fault, id) = (FAULTS[rng.usize(..FAULTS.len())], rng.u64(..).to_string());
    let url = format!(
        "http://peer.test:{}/{fault}/{id}",
        world.peer.address.port()
    );
    bounded(world, rng, |bound, _| {
        match world.site.fetcher.fetch(&url) {
            Ok(page) => assert_eq!(page.body, id.as_bytes(), "{fault}"),
            Err(hardstop::fetch::Error::Stopped(cause)) => bound.explains(&cause),
            Err(error) => assert!(matches!(fault, "reset" | "half-close"), "{fault}: {error}"),
        }
    });
}
