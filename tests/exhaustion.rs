//! A process at its limits gives a clear error or a late stop, and then recovers. Each test runs in
//! a process of its own.

#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

mod support;

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::os::unix::thread::JoinHandleExt;
use std::process::{self, Command};
use std::sync::mpsc;
use std::time::Instant;
use std::{iter, mem, ptr, thread};

use hardstop::io::Stoppable;
use hardstop::net::{AbortHandle, Resolver, TcpListener, TcpStream, UnixStream};
use hardstop::process::Runner;
use hardstop::{Pool, Token, check, interrupt_with, sleep, with_timeout};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use support::*;

/// Runs `body` under a lower soft limit.
fn limited<T>(resource: Resource, limit: u64, body: impl FnOnce() -> T) -> T {
    let old = getrlimit(resource);
    let current = Some(limit);
    setrlimit(resource, Rlimit { current, ..old }).unwrap();
    let value = body();
    setrlimit(resource, old).unwrap();
    value
}

fn with_no_more_threads<T>(body: impl FnOnce() -> T) -> T {
    const NOBODY: libc::uid_t = 65534;
    // The limit does not apply to root.
    // SAFETY: neither call takes a pointer.
    assert!(unsafe { libc::getuid() != 0 || libc::setuid(NOBODY) == 0 });
    limited(Resource::Nproc, 1, body)
}

#[test]
fn with_no_thread_for_the_watchdog_a_scope_is_saturated_and_never_unbounded() {
    in_own_process(|| {
        let root = Token::root();
        with_no_more_threads(|| {
            let result = with_timeout(HOUR, || [check(), sleep(HOUR)]);
            assert!(
                result[0]
                    .clone()
                    .unwrap_err()
                    .to_string()
                    .contains("watchdog")
            );
            assert_eq!(result.map(saturated), [0, 0]);
            saturated(root.child_with_timeout(HOUR).check());
            saturated(hardstop::call(HOUR, || ()));
            assert_eq!((check(), root.check()), (Ok(()), Ok(())));
        });
        timeout(with_timeout(MS, || sleep(HOUR)));
    });
}

#[test]
fn with_no_more_threads_helpers_are_refused_and_sub_tasks_run_on_the_caller() {
    in_own_process(|| {
        let _watchdog = Token::root().child_with_timeout(HOUR);
        let (pool, resolver) = (
            Pool::new(4),
            Resolver::new(|_| Ok(vec![[127, 0, 0, 1].into()])),
        );
        with_no_more_threads(|| {
            let refused = pool.call(HOUR, || ());
            assert!(
                refused
                    .clone()
                    .unwrap_err()
                    .to_string()
                    .contains("refused a new thread")
            );
            saturated(refused);
            saturated(resolver.resolve("a.test", 80));
            assert_eq!(
                hardstop::thread::try_map(0..3, 4, |n| check().map(|()| n)),
                Ok(vec![0, 1, 2])
            );
            timeout(with_timeout(MS, || sleep(HOUR)));
        });
        assert_eq!((pool.call(HOUR, || 7), pool.stats().threads), (Ok(7), 1));
        resolver.resolve("a.test", 80).unwrap();
    });
}

#[test]
fn a_hook_that_could_not_get_a_thread_runs_once_there_is_one() {
    in_own_process(|| {
        let _watchdog = Token::root().child_with_timeout(HOUR);
        let (token, (wake, woken)) = (Token::root(), mpsc::channel());
        let work = || {
            with_no_more_threads(|| {
                token.cancel();
                assert!(woken.recv_timeout(50 * MS).is_err());
            });
            woken.recv_timeout(PATIENCE).unwrap();
        };
        cancelled(token.run(|| interrupt_with(move || _ = wake.send(()), work)));
    });
}

#[test]
fn with_no_more_descriptors_calls_fail_clearly_and_deadlines_still_fire() {
    in_own_process(|| {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let mut stream = TcpStream::connect(address).unwrap();
        let (pipe, _writer) = io::pipe().unwrap();
        let before = descriptors();
        limited(Resource::Nofile, 64, || {
            let _hoard: Vec<File> = iter::from_fn(|| File::open("/dev/null").ok()).collect();
            let errors = with_timeout(HOUR, || {
                [
                    TcpStream::connect(address).err(),
                    listener.accept().err(),
                    AbortHandle::new(&stream).err(),
                    Stoppable::new(&pipe).read(&mut [0]).err(),
                    hardstop::process::output(&mut Command::new("true"))
                        .err()
                        .map(Into::into),
                ]
            });
            for error in errors {
                assert!(error.unwrap().to_string().contains("Too many open files"));
            }
            timeout(with_timeout(5 * MS, || stream.read(&mut [0])));
        });
        assert_eq!(descriptors(), before);
        with_timeout(HOUR, || TcpStream::connect(address).and(listener.accept())).unwrap();
    });
}

/// Runs `body` with room for this much more data.
fn with_memory<T>(mebibytes: u64, body: impl FnOnce() -> T) -> T {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let used = status
        .lines()
        .find_map(|line| line.strip_prefix("VmData:"))
        .unwrap();
    let used: u64 = used.trim_end_matches("kB").trim().parse().unwrap();
    limited(Resource::Data, (used << 10) + (mebibytes << 20), body)
}

#[test]
fn under_a_memory_cap_endless_output_is_an_error() {
    in_own_process(|| {
        with_memory(64, || {
            let endless = |runner: Runner| runner.output(&mut Command::new("yes")).unwrap_err();
            assert!(
                endless(Runner::new().max_output(16 << 20))
                    .to_string()
                    .contains("max_output")
            );
            assert_eq!(
                io::Error::from(endless(Runner::new())).kind(),
                ErrorKind::OutOfMemory
            );
            assert!(
                Runner::new()
                    .output(&mut Command::new("true"))
                    .unwrap()
                    .status
                    .success()
            );
        });
    });
}

#[cfg(feature = "fetch")]
#[test]
fn under_a_memory_cap_an_endless_page_is_an_error() {
    use hardstop::fetch::Fetcher;

    in_own_process(|| {
        let endless = |max_body| {
            let (address, _) = peer(|mut stream| {
                stream.read_exact(&mut [0])?;
                stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
                io::copy(&mut io::repeat(0), &mut stream)
            });
            let fetcher = Fetcher::builder()
                .allow_private_addresses(true)
                .robots(false);
            let fetcher = fetcher.max_body(max_body).build().unwrap();
            fetcher
                .fetch(&format!("http://{address}/"))
                .unwrap_err()
                .to_string()
        };
        with_memory(64, || {
            assert!(endless(usize::MAX).contains("memory"));
            assert!(endless(16 << 20).contains("max_body"));
        });
    });
}

#[cfg(feature = "server")]
#[test]
fn under_a_memory_cap_an_oversized_request_is_refused() {
    use hardstop::server::{Server, http::Response};

    in_own_process(|| {
        let server = Server::builder().serve("127.0.0.1:0", |_| Ok(Response::new("ok".into())));
        let server = server.unwrap();
        let status = |head: &str, chunks: usize| {
            let mut stream = TcpStream::connect(server.local_addr()).unwrap();
            write!(stream, "POST / HTTP/1.1\r\nHost: a\r\n{head}\r\n\r\n").unwrap();
            let chunk = format!("10000\r\n{}\r\n", "x".repeat(0x10000));
            let _cut_off = (0..chunks).try_for_each(|_| stream.write_all(chunk.as_bytes()));
            let mut line = [0; 12];
            stream.read_exact(&mut line).unwrap();
            String::from_utf8_lossy(&line[9..]).into_owned()
        };
        with_memory(64, || {
            assert_eq!(status("Content-Length: 99999999999", 0), "413");
            assert_eq!(status("Transfer-Encoding: chunked", 2048), "413");
            assert_eq!(status("Content-Length: 0", 0), "200");
        });
    });
}

#[test]
fn deadlines_that_pass_while_the_process_is_suspended_all_fire_after_it() {
    in_own_process(|| {
        let root = Token::root();
        let tokens: Vec<Token> = (0..10_000)
            .map(|n| root.child_with_timeout(n * MS / 20))
            .collect();
        let (mut stream, _silent) = UnixStream::pair().unwrap();
        let reader = thread::spawn(move || with_timeout(300 * MS, || stream.read(&mut [0])));
        let distant = root.child_with_timeout(HOUR);

        let suspend = r#"kill -STOP "$0"; sleep 0.6; kill -CONT "$0""#;
        let pid = process::id().to_string();
        let mut shell = Command::new("sh");
        assert!(
            ends_after(600 * MS, || shell.args(["-c", suspend, &pid]).status())
                .unwrap()
                .success()
        );

        eventually(|| tokens.iter().all(Token::is_stopped));
        timeout(reader.join().unwrap());
        assert_eq!(
            (distant.check(), hardstop::stats().timeouts),
            (Ok(()), 10_001)
        );
        timeout(ends_after(10 * MS, || {
            with_timeout(10 * MS, || sleep(HOUR))
        }));
    });
}

#[test]
fn signals_that_interrupt_system_calls_change_nothing() {
    extern "C" fn ignore(_: libc::c_int) {}

    fn blocked_calls() {
        let times_out = |call: &dyn Fn() -> io::Result<()>| {
            timeout(ends_after(30 * MS, || with_timeout(30 * MS, call)));
        };
        let stream = || UnixStream::pair().unwrap();
        let (pipe, _writer) = io::pipe().unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        times_out(&|| Ok(sleep(HOUR)?));
        let (reading, writing) = (stream(), stream());
        times_out(&|| (&reading.0).read(&mut [0]).map(drop));
        times_out(&|| (&writing.0).write_all(&vec![0; 8 << 20]));
        times_out(&|| Stoppable::new(&pipe).read(&mut [0]).map(drop));
        times_out(&|| listener.accept().map(drop));
        times_out(&|| Ok(hardstop::call(HOUR, || sleep(HOUR))??));
        times_out(&|| Ok(hardstop::process::output(Command::new("sleep").arg("60")).map(drop)?));

        let (mut idle, _silent) = stream();
        idle.set_idle_timeout(Some(30 * MS)).unwrap();
        assert!(timeout(ends_after(30 * MS, || idle.read(&mut [0]))).is_idle());
        assert_eq!(ends_after(30 * MS, || sleep(30 * MS)), Ok(()));
    }

    in_own_process(|| {
        // SAFETY: all zeroes is an action with no flags, so calls are not restarted, and the handler
        // does nothing.
        unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            action.sa_sigaction = ignore as *const () as usize;
            assert_eq!(libc::sigaction(libc::SIGUSR1, &action, ptr::null_mut()), 0);
        }
        let (caller, start) = (thread::spawn(blocked_calls), Instant::now());
        while !caller.is_finished() {
            // SAFETY: the thread has not been joined, so its id is valid.
            unsafe { libc::pthread_kill(caller.as_pthread_t(), libc::SIGUSR1) };
            assert!(start.elapsed() < 3 * PATIENCE);
            thread::sleep(MS);
        }
        caller.join().unwrap();
    });
}

#[test]
fn a_process_with_the_default_sigpipe_survives_our_writes() {
    in_own_process(|| {
        // SAFETY: the default action is no function of ours.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let (near, _) = connected();
        let mut tcp = TcpStream::from_std(near).unwrap();
        let (mut unix, _) = UnixStream::pair().unwrap();
        let (foreign, _) = std::os::unix::net::UnixStream::pair().unwrap();
        let sinks: [&mut dyn Write; 3] = [&mut tcp, &mut unix, &mut Stoppable::new(foreign)];
        for sink in sinks {
            eventually(|| {
                sink.write(b"x")
                    .is_err_and(|it| it.kind() == ErrorKind::BrokenPipe)
            });
            assert_eq!(
                sink.write_vectored(&[IoSlice::new(b"x")])
                    .unwrap_err()
                    .kind(),
                ErrorKind::BrokenPipe
            );
        }
        let unread = Runner::new()
            .stdin(vec![0; 1 << 20])
            .status(&mut Command::new("true"));
        assert!(unread.unwrap().success());
    });
}
