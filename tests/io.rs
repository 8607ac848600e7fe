//! `io::Stoppable` and the waits, on each kind of descriptor.

#![cfg(target_os = "linux")]

mod support;
mod terminal;

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::net::UdpSocket;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, process, thread};

use hardstop::io::{Stoppable, wait_readable, wait_writable};
use hardstop::testing::Clock;
use hardstop::{Token, with_timeout};
use rustix::fs::{CWD, Mode, OFlags, fcntl_getfl, mkfifoat};
use rustix::termios::{OptionalActions, tcgetattr, tcsetattr};
use support::*;

fn scratch_path() -> PathBuf {
    env::temp_dir().join(format!(
        "hardstop-io-{}-{:?}",
        process::id(),
        thread::current().id()
    ))
}

fn fifo() -> (File, File) {
    let path = scratch_path();
    mkfifoat(CWD, &path, Mode::RUSR | Mode::WUSR).unwrap();
    let both = File::options().read(true).write(true).open(&path).unwrap();
    let ends = (File::open(&path).unwrap(), File::create(&path).unwrap());
    fs::remove_file(path).unwrap();
    drop(both);
    ends
}

fn raw_terminal() -> (File, File) {
    let (user, program) = terminal::open();
    let mut modes = tcgetattr(&program).unwrap();
    modes.make_raw();
    tcsetattr(&program, OptionalActions::Now, &modes).unwrap();
    (user, program)
}

/// The reading and the writing end of each kind.
fn channels() -> [(File, File); 5] {
    fn files((reader, writer): (impl Into<OwnedFd>, impl Into<OwnedFd>)) -> (File, File) {
        (reader.into().into(), writer.into().into())
    }
    let (user, program) = raw_terminal();
    let (pipe, sockets) = (
        files(io::pipe().unwrap()),
        files(UnixStream::pair().unwrap()),
    );
    [pipe, fifo(), sockets, raw_terminal(), (program, user)]
}

#[test]
fn a_stopped_read_loses_nothing_and_changes_no_flag() {
    for (reader, mut writer) in channels() {
        let flags = fcntl_getfl(&reader).unwrap();
        let (mut stoppable, mut buffer) = (Stoppable::new(&reader), [0; 4]);
        timeout(ends_after(20 * MS, || {
            with_timeout(20 * MS, || stoppable.read(&mut buffer))
        }));
        writer.write_all(b"kept").unwrap();
        timeout(with_timeout(Duration::ZERO, || stoppable.read(&mut buffer)));
        stoppable.read_exact(&mut buffer).unwrap();
        assert_eq!(&buffer, b"kept");
        assert_eq!(fcntl_getfl(&reader), Ok(flags));
    }
}

#[test]
fn a_large_write_to_a_full_channel_stops_and_counts_every_byte() {
    /// More than any channel holds, except gVisor's terminals, which take it all.
    const LARGE: usize = 1 << 20;
    let bytes: Vec<u8> = (0..2 * LARGE).map(|index| (index % 251) as u8).collect();
    for (mut reader, writer) in channels() {
        let (mut stoppable, mut written) = (Stoppable::new(&writer), 0);
        let mut fill = || -> io::Result<()> {
            loop {
                written += stoppable.write(&bytes[written..LARGE])?;
            }
        };
        timeout(ends_after(50 * MS, || with_timeout(50 * MS, &mut fill)));
        assert!(!fcntl_getfl(&writer).unwrap().contains(OFlags::NONBLOCK));
        let mut received = vec![0; written + 100_000];
        let rest = &bytes[written..received.len()];
        thread::scope(|threads| {
            threads.spawn(|| stoppable.write_all(rest).unwrap());
            reader.read_exact(&mut received).unwrap();
        });
        assert!(bytes.starts_with(&received));
    }
}

#[test]
fn a_reader_that_loses_the_data_to_another_can_still_be_stopped() {
    let [pipe, fifo, sockets, _, terminal] = channels();
    for (reader, mut writer) in [pipe, fifo, sockets, terminal] {
        let (token, reader) = (Token::root(), Stoppable::new(reader));
        let (taken, bytes) = crossbeam_channel::unbounded();
        let take = || {
            while (&reader).read_exact(&mut [0]).is_ok() {
                taken.send(()).unwrap()
            }
        };
        thread::scope(|threads| {
            (0..4).for_each(|_| _ = threads.spawn(|| token.run(take)));
            for _ in 0..200 {
                writer.write_all(b"x").unwrap();
                bytes.recv_timeout(PATIENCE).unwrap();
            }
            token.cancel();
        });
    }
}

#[test]
fn a_line_typed_after_a_prompt_timed_out_goes_to_the_next_read() {
    let (mut user, program) = terminal::open();
    let (mut input, mut line) = (BufReader::new(Stoppable::new(program)), String::new());
    user.write_all(b"ye").unwrap();
    timeout(with_timeout(20 * MS, || input.read_line(&mut line)));
    user.write_all(b"s\n").unwrap();
    with_timeout(PATIENCE, || input.read_line(&mut line)).unwrap();
    assert_eq!(line, "yes\n");
}

#[test]
fn a_closed_end_is_end_of_file_or_a_broken_pipe() {
    // Alone, since another test's child process would hold the closed end for a moment.
    in_own_process(|| {
        for (reader, writer) in channels().into_iter().take(3) {
            drop(writer);
            assert_eq!(Stoppable::new(reader).read(&mut [0]).unwrap(), 0);
        }
        for (reader, writer) in channels().into_iter().take(3) {
            drop(reader);
            let error = Stoppable::new(writer).write(b"x").unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::BrokenPipe);
        }
    });
}

#[test]
fn a_regular_file_is_read_and_written_at_its_position() {
    let path = scratch_path();
    let mut file = File::create_new(&path).unwrap();
    fs::remove_file(path).unwrap();
    let mut text = String::new();
    with_timeout(HOUR, || {
        file.write_all(b"one ")?;
        Stoppable::new(&file).write_all(b"two")?;
        file.seek(io::SeekFrom::Start(1))?;
        wait_readable(&file)?;
        Stoppable::new(&file).read_to_string(&mut text)
    })
    .unwrap();
    assert_eq!(text, "ne two");
}

#[test]
fn a_stopped_wait_leaves_a_datagram_socket_usable() {
    let (socket, clock) = (UdpSocket::bind("127.0.0.1:0").unwrap(), Clock::new());
    let token = clock.run(|| Token::root().child_with_timeout(HOUR));
    thread::scope(|threads| {
        threads.spawn(|| {
            thread::sleep(20 * MS);
            clock.advance(HOUR);
        });
        timeout(token.run(|| wait_readable(&socket)));
    });
    wait_writable(&socket).unwrap();
    socket
        .send_to(b"ping", socket.local_addr().unwrap())
        .unwrap();
    timeout(token.run(|| wait_readable(&socket)));
    wait_readable(&socket).unwrap();
    assert_eq!(socket.recv(&mut [0; 16]).unwrap(), 4);
}

#[test]
fn a_descriptor_that_is_replaced_is_the_one_that_is_read() {
    let mut stoppable = Stoppable::new(File::open("/dev/null").unwrap());
    for (reader, mut writer) in channels() {
        *stoppable.get_mut() = reader;
        timeout(with_timeout(2 * MS, || stoppable.read(&mut [0])));
        writer.write_all(b"x").unwrap();
        assert_eq!(
            with_timeout(PATIENCE, || stoppable.read(&mut [0])).unwrap(),
            1
        );
    }
}

#[test]
fn a_datagram_is_not_split() {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.connect(socket.local_addr().unwrap()).unwrap();
    assert_eq!(Stoppable::new(&socket).write(&[0; 5000]).unwrap(), 5000);
    assert_eq!(Stoppable::new(&socket).read(&mut [0; 9000]).unwrap(), 5000);
}

#[test]
fn no_descriptor_is_left_behind() {
    in_own_process(|| {
        let before = descriptors();
        for (reader, _writer) in channels() {
            timeout(with_timeout(20 * MS, || {
                Stoppable::new(reader).read(&mut [0])
            }));
        }
        eventually(|| descriptors() == before);
    });
}
