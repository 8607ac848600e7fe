//! What the test files share.

#![allow(dead_code, unreachable_pub)]

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Command, Output};
use std::sync::{Arc, Condvar, Mutex, Once};
use std::time::{Duration, Instant};
use std::{env, thread};

use hardstop::{Error, Timeout};

pub const MS: Duration = Duration::from_millis(1);
pub const SECOND: Duration = Duration::from_secs(1);
pub const HOUR: Duration = Duration::from_secs(3600);
/// How late a stop may be on a busy machine. Speed is for the benchmarks.
pub const LATENESS: Duration = Duration::from_secs(2);
/// How long a test waits for something before it calls it lost.
pub const PATIENCE: Duration = Duration::from_secs(10);

/// Runs `work`, and asserts that it took at least `budget` and not much longer.
#[track_caller]
pub fn ends_after<T>(budget: Duration, work: impl FnOnce() -> T) -> T {
    let (value, took) = unless_hung(budget + PATIENCE, || {
        let start = Instant::now();
        (work(), start.elapsed())
    });
    assert!(took >= budget, "early: {took:?} of {budget:?}");
    assert!(took < budget + LATENESS, "late: {took:?} of {budget:?}");
    value
}

/// Runs `work`, and ends the process with a failure if it has not returned within `limit`.
#[track_caller]
pub fn unless_hung<T>(limit: Duration, work: impl FnOnce() -> T) -> T {
    let (returned, has_returned) = std::sync::mpsc::channel::<()>();
    let location = std::panic::Location::caller();
    let guard = thread::Builder::new().spawn(move || {
        if has_returned.recv_timeout(limit) == Err(std::sync::mpsc::RecvTimeoutError::Timeout) {
            // The harness would lose what `eprintln!` prints.
            let message = format!("the call at {location} hung for {limit:?}\n");
            let _ = io::Write::write_all(&mut io::stderr(), message.as_bytes());
            std::process::abort();
        }
    });
    let value = work();
    drop(returned);
    // Some tests run where the system refuses threads.
    if let Ok(guard) = guard {
        guard.join().unwrap();
    }
    value
}

/// Waits for something that gives no event, such as a gauge.
#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "it never came to hold");
        thread::sleep(MS);
    }
}

/// The stop behind an error of any type.
#[track_caller]
pub fn cause<T, E: std::error::Error + 'static>(result: Result<T, E>) -> Error {
    let Err(error) = result else {
        panic!("expected a stop, got a success")
    };
    let found = Error::find(&error).cloned();
    found.unwrap_or_else(|| panic!("expected a stop, got {error:?}"))
}

#[track_caller]
pub fn timeout<T, E: std::error::Error + 'static>(result: Result<T, E>) -> Timeout {
    match cause(result) {
        Error::Timeout(timeout) => timeout,
        other => panic!("expected a timeout, got {other:?}"),
    }
}

#[track_caller]
pub fn cancelled<T, E: std::error::Error + 'static>(result: Result<T, E>) -> Option<String> {
    match cause(result) {
        Error::Cancelled(cancelled) => cancelled.reason().map(str::to_owned),
        other => panic!("expected a cancel, got {other:?}"),
    }
}

#[track_caller]
pub fn saturated<T, E: std::error::Error + 'static>(result: Result<T, E>) -> usize {
    match cause(result) {
        Error::Saturated(saturated) => saturated.limit(),
        other => panic!("expected a refusal, got {other:?}"),
    }
}

/// Blocks in `call` three times, and stops it by a deadline, by a cancel, and by a manual clock.
pub fn stops_every_way<T, E: std::error::Error + 'static>(call: impl Fn() -> Result<T, E>) {
    use hardstop::{Token, testing::Clock, with_timeout};

    timeout(ends_after(20 * MS, || with_timeout(20 * MS, &call)));
    let (token, clock) = (Token::root(), Clock::new());
    let manual = clock.run(|| Token::root().child_with_timeout(HOUR));
    thread::scope(|threads| {
        threads.spawn(|| {
            thread::sleep(20 * MS);
            token.cancel();
            thread::sleep(20 * MS);
            clock.advance(HOUR);
        });
        cancelled(token.run(|| with_timeout(PATIENCE, &call)));
        assert_eq!(timeout(manual.run(&call)).budget(), HOUR);
    });
}

/// Holds threads, deaf to any scope, until it is opened.
#[derive(Clone, Default)]
pub struct Gate(Arc<(Mutex<(bool, usize)>, Condvar)>);

impl Gate {
    pub fn open(&self) {
        self.0.0.lock().unwrap().0 = true;
        self.0.1.notify_all();
    }

    pub fn pass(&self) {
        let mut state = self.0.0.lock().unwrap();
        state.1 += 1;
        drop(self.0.1.wait_while(state, |state| !state.0).unwrap());
    }

    /// Work that is stuck until the gate opens.
    pub fn work(&self) -> impl FnOnce() + Send + use<> {
        let gate = self.clone();
        move || gate.pass()
    }

    /// How many threads have come to the gate so far.
    pub fn arrivals(&self) -> usize {
        self.0.0.lock().unwrap().1
    }
}

/// Serves one loopback connection on a new thread.
pub fn peer<T: Send + 'static>(
    serve: impl FnOnce(TcpStream) -> T + Send + 'static,
) -> (SocketAddr, thread::JoinHandle<T>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let server = thread::spawn(move || serve(listener.accept().unwrap().0));
    (address, server)
}

/// Both ends of a loopback connection.
pub fn connected() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    (near, listener.accept().unwrap().0)
}

/// Runs the calling test again in a process of its own, where it alone calls `body`. For tests that
/// count threads, descriptors or global stats, or that change limits.
pub fn in_own_process(body: impl FnOnce()) {
    const MARK: &str = "HARDSTOP_TEST_IN_OWN_PROCESS";
    if env::var_os(MARK).is_some() {
        return body();
    }
    let name = thread::current().name().unwrap().to_owned();
    let mut command = Command::new(env::current_exe().unwrap());
    command
        .args([&name, "--exact", "--nocapture"])
        .env(MARK, "1");
    let Output {
        status,
        stdout,
        stderr,
    } = unless_hung(12 * PATIENCE, || command.output()).unwrap();
    let report = String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned();
    assert!(
        status.success() && report.contains(" 1 passed"),
        "{status}\n{report}"
    );
}

/// The names of this process's threads, cut to the kernel's 15 bytes. Linux only.
pub fn thread_names() -> Vec<String> {
    let tasks = std::fs::read_dir("/proc/self/task").unwrap();
    let name = |task: io::Result<std::fs::DirEntry>| {
        std::fs::read_to_string(task.ok()?.path().join("comm")).ok()
    };
    tasks
        .filter_map(name)
        .map(|name| name.trim().to_owned())
        .collect()
}

/// How many descriptors this process has open. Linux only.
pub fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

/// Starts recording the log, and gives the lines so far that contain `text`.
pub fn logged(text: &str) -> Vec<String> {
    struct Recorder(Mutex<Vec<String>>);

    impl log::Log for Recorder {
        fn enabled(&self, metadata: &log::Metadata) -> bool {
            metadata.target().starts_with("hardstop")
        }

        fn log(&self, record: &log::Record) {
            if self.enabled(record.metadata()) {
                self.0.lock().unwrap().push(record.args().to_string());
            }
        }

        fn flush(&self) {}
    }

    static RECORDER: Recorder = Recorder(Mutex::new(Vec::new()));
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        log::set_logger(&RECORDER).unwrap();
        log::set_max_level(log::LevelFilter::Debug);
    });
    let lines = RECORDER.0.lock().unwrap();
    lines
        .iter()
        .filter(|line| line.contains(text))
        .cloned()
        .collect()
}

/// Whether streams work as they do on systems other than Linux, where a cut connection is reset only
/// when it is closed.
pub fn uses_portable_sockets() -> bool {
    let is_chosen = env::var("HARDSTOP_PORTABLE_SOCKETS").is_ok_and(|value| value == "1");
    is_chosen || !cfg!(target_os = "linux")
}

/// gVisor always gives this date for its kernel.
pub fn is_gvisor() -> bool {
    let version = std::fs::read_to_string("/proc/version");
    version.is_ok_and(|version| version.contains("Sun Jan 10 15:06:54 PST 2016"))
}

pub fn is_wine() -> bool {
    // Wine sets this for every process that it starts.
    cfg!(windows) && env::var_os("WINECONFIGDIR").is_some()
}

/// Whether closing with `SO_LINGER` 0 resets a connection, as every system documents. Wine shuts a
/// socket down before it closes it, so there the peer reads end of file first.
pub fn close_can_reset() -> bool {
    if !cfg!(windows) {
        return true;
    }
    let (near, mut far) = connected();
    let socket = socket2::Socket::from(near);
    socket.set_linger(Some(Duration::ZERO)).unwrap();
    drop(socket);
    io::Read::read(&mut far, &mut [0]).is_err()
}
