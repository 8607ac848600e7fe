//! What holds on every system. The child is this program, playing a role.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio, exit};
use std::time::Duration;
use std::{env, fs, mem, thread};

use hardstop::process::{self, Child, ErrorKind, Runner};
use hardstop::{Token, with_timeout};

use crate::support::*;

const ROLE: &str = "HARDSTOP_TEST_ROLE";

/// Makes commands that run the calling test again, in a role. The roles speak on stderr, because the
/// test harness writes to stdout.
struct Cast(String);

impl Cast {
    /// In a child, plays the role and exits.
    fn new() -> Cast {
        let cast = Cast(thread::current().name().unwrap().to_owned());
        if let Ok(role) = env::var(ROLE) {
            cast.play(&role);
            exit(0);
        }
        cast
    }

    fn command(&self, role: &str) -> Command {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([&self.0, "--exact", "--nocapture"]);
        command.env(ROLE, role).stdout(Stdio::null());
        command
    }

    fn spawn(&self, role: &str) -> Child {
        let mut command = self.command(role);
        command.stdin(Stdio::piped()).stderr(Stdio::piped());
        Runner::new().spawn(&mut command).unwrap()
    }

    #[allow(clippy::zombie_processes)]
    fn play(&self, role: &str) {
        let hang = || thread::sleep(60 * SECOND);
        match role.split_once(' ').unwrap_or((role, "")) {
            ("say", text) => eprint!("{text}"),
            ("exit", code) => exit(code.parse().unwrap()),
            ("copy", _) => drop(io::copy(&mut io::stdin(), &mut io::stderr())),
            ("hang", text) => {
                eprint!("{text}");
                hang();
            }
            ("connect", address) => {
                let mut stream = TcpStream::connect(address).unwrap();
                let _ = io::copy(&mut stream.try_clone().unwrap(), &mut stream);
            }
            ("start", role) => {
                let mut command = self.command(role);
                command.stdin(Stdio::null()).stderr(Stdio::null());
                command.spawn().unwrap();
            }
            ("start-and-hang", role) => {
                self.play(&format!("start {role}"));
                hang();
            }
            ("stop-and-exit", role) => {
                let token = Token::root();
                mem::forget(token.run(|| self.spawn(role)));
                io::stdin().read_line(&mut String::new()).unwrap();
                token.cancel();
            }
            _ => panic!("no such role: {role}"),
        }
    }
}

/// Tells whether a distant descendant is alive: it connects here, and echoes until it is killed.
struct Witness(TcpListener);

impl Witness {
    fn new() -> Witness {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        Witness(listener)
    }

    fn role(&self) -> String {
        format!("connect {}", self.0.local_addr().unwrap())
    }

    fn accept(&self) -> TcpStream {
        let mut accepted = None;
        eventually(|| {
            accepted = self.0.accept().ok();
            accepted.is_some()
        });
        let (stream, _) = accepted.unwrap();
        stream.set_nonblocking(false).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream
    }
}

fn answers(mut stream: &TcpStream) -> bool {
    stream.write_all(b"?").is_ok() && stream.read_exact(&mut [0]).is_ok()
}

fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251) as u8).collect()
}

#[test]
fn output_and_status_are_what_std_gives() {
    let cast = Cast::new();
    let mut command = cast.command("say hello");
    let output = with_timeout(HOUR, || process::output(&mut command)).unwrap();
    assert_eq!(
        (&output.stdout[..], &output.stderr[..]),
        (&b""[..], &b"hello"[..])
    );
    assert_eq!(output, command.output().unwrap());
    let status = process::status(&mut cast.command("exit 3")).unwrap();
    assert_eq!(status.code(), Some(3));
}

#[test]
fn a_redirection_is_never_replaced() {
    let mut command = Cast::new().command("say to the file");
    let path = env::temp_dir().join(format!("hardstop-redirected-{}", std::process::id()));
    let output = process::output(command.stderr(fs::File::create(&path).unwrap())).unwrap();
    drop(command);
    assert_eq!(output.stderr, b"");
    assert_eq!(fs::read(&path).unwrap(), b"to the file");
    fs::remove_file(path).unwrap();
}

#[test]
fn input_and_output_larger_than_a_pipe_move_at_once() {
    let (cast, input) = (Cast::new(), pattern(3_000_000));
    let runner = Runner::new().stdin(input.clone());
    assert!(runner.output(&mut cast.command("copy")).unwrap().stderr == input);
    assert!(
        runner
            .status(&mut cast.command("exit 0"))
            .unwrap()
            .success()
    );

    let mut child = runner
        .spawn(cast.command("copy").stderr(Stdio::piped()))
        .unwrap();
    let mut copied = Vec::new();
    child
        .stderr
        .take()
        .unwrap()
        .read_to_end(&mut copied)
        .unwrap();
    assert!(child.stdin.is_none() && copied == input);

    let error = runner
        .max_output(100_000)
        .output(&mut cast.command("copy"))
        .unwrap_err();
    assert!(matches!(
        error.kind(),
        ErrorKind::TooLarge { limit: 100_000 }
    ));
    assert!(error.stderr() == &input[..100_000]);
}

#[test]
fn a_deadline_ends_the_call() {
    let cast = Cast::new();
    let run = || with_timeout(200 * MS, || process::output(&mut cast.command("hang")));
    assert_eq!(timeout(ends_after(200 * MS, run)).budget(), 200 * MS);
}

#[test]
fn a_stop_kills_an_orphan_and_spares_another_calls() {
    let (cast, witness, token) = (Cast::new(), Witness::new(), Token::root());
    let role = format!("start {}", witness.role());
    assert!(
        token
            .run(|| process::status(&mut cast.command(&role)))
            .unwrap()
            .success()
    );
    let spared = witness.accept();
    thread::scope(|threads| {
        let mut command = cast.command(&format!("start-and-hang {role}"));
        let _on_panic = token.cancel_on_drop();
        let token = &token;
        let running = threads.spawn(move || token.run(|| process::status(&mut command)));
        let orphan = witness.accept();
        assert!(answers(&orphan));
        token.cancel();
        cancelled(running.join().unwrap());
        assert!(!answers(&orphan));
    });
    assert!(answers(&spared));
}

#[test]
fn a_child_can_be_talked_to_line_by_line() {
    let mut child = Cast::new().spawn("copy");
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
    for line in ["one", "two"] {
        writeln!(child.stdin.as_mut().unwrap(), "{line}").unwrap();
        assert_eq!(lines.next().unwrap().unwrap(), line);
        assert_eq!(child.try_wait().unwrap(), None);
    }
    let status = child.wait().unwrap();
    assert!(status.success() && child.try_wait().unwrap() == Some(status));
    drop(child);
    assert!(lines.next().is_none());
}

#[test]
fn a_narrower_scope_fails_the_call_and_leaves_the_child_running() {
    let mut child = Cast::new().spawn("copy");
    let (mut stdin, mut stderr) = (child.stdin.take().unwrap(), child.stderr.take().unwrap());
    timeout(ends_after(20 * MS, || {
        with_timeout(20 * MS, || stderr.read(&mut [0]))
    }));
    timeout(ends_after(20 * MS, || {
        with_timeout(20 * MS, || child.wait())
    }));
    stdin.write_all(b"ab").unwrap();
    let mut byte = [0];
    stderr.read_exact(&mut byte).unwrap();
    timeout(with_timeout(Duration::ZERO, || stderr.read(&mut byte)));
    stderr.read_exact(&mut byte).unwrap();
    assert_eq!(&byte, b"b");
    timeout(with_timeout(200 * MS, || {
        stdin.write_all(&vec![0; 8 << 20])
    }));
    assert_eq!(child.try_wait().unwrap(), None);
}

#[test]
fn output_that_a_stop_has_cut_ends_in_the_stop_after_the_bytes_that_had_arrived() {
    let cast = Cast::new();
    for reads_inside in [false, true] {
        let token = Token::root();
        let mut child = token.run(|| cast.spawn("hang so far"));
        let (mut stderr, mut text) = (child.stderr.take().unwrap(), String::new());
        stderr.read_exact(&mut [0]).unwrap();
        token.cancel_with("enough");
        let reader = if reads_inside { token } else { Token::root() };
        let end = reader.run(|| stderr.read_to_string(&mut text));
        assert_eq!(
            (text.as_str(), cancelled(end).unwrap().as_str()),
            ("o far", "enough")
        );
        cancelled(stderr.read(&mut [0]));
        cancelled(child.wait());
    }
}

#[test]
fn a_deadline_or_a_drop_kills_the_tree_with_nobody_in_a_call() {
    let (cast, witness) = (Cast::new(), Witness::new());
    let role = format!("start-and-hang {}", witness.role());
    let clock = hardstop::testing::Clock::new();
    let mut child = clock.run(|| with_timeout(HOUR, || cast.spawn(&role)));
    let descendant = witness.accept();
    assert!(answers(&descendant));
    clock.advance(HOUR);
    eventually(|| !answers(&descendant));
    assert_eq!(timeout(child.wait()).budget(), HOUR);

    let mut child = cast.spawn(&role);
    let (descendant, mut stderr) = (witness.accept(), child.stderr.take().unwrap());
    drop(child);
    assert!(!answers(&descendant));
    assert!(
        cancelled(stderr.read(&mut [0]))
            .unwrap()
            .contains("dropped")
    );
}

#[test]
fn kill_is_no_stop() {
    let mut child = Cast::new().spawn("hang");
    child.kill().unwrap();
    assert_eq!(child.stderr.take().unwrap().read(&mut [0]).unwrap(), 0);
    assert!(!child.wait().unwrap().success());
    child.kill().unwrap();
}

#[test]
fn children_join_in_a_pipeline() {
    let (cast, input) = (Cast::new(), pattern(500_000));
    let mut first = cast.command("copy");
    first.stderr(Stdio::piped());
    let mut first = Runner::new()
        .stdin(input.clone())
        .spawn(&mut first)
        .unwrap();
    let mut second = cast.command("copy");
    let output = process::output(second.stdin(first.stderr.take().unwrap())).unwrap();
    assert!(output.stderr == input && first.wait().unwrap().success());
}

#[test]
fn a_tree_whose_scope_has_stopped_does_not_outlive_this_process() {
    let (cast, witness) = (Cast::new(), Witness::new());
    let mut command = cast.command(&format!("stop-and-exit start-and-hang {}", witness.role()));
    let mut program = command.stdin(Stdio::piped()).spawn().unwrap();
    let descendant = witness.accept();
    assert!(answers(&descendant));
    assert!(program.wait().unwrap().success());
    eventually(|| !answers(&descendant));
}

#[test]
fn a_stopped_scope_or_a_missing_program_spawns_nothing() {
    let spawn = || Runner::new().spawn(&mut Command::new("no-such-program"));
    timeout(with_timeout(Duration::ZERO, spawn));
    let error = io::Error::from(spawn().unwrap_err());
    assert_eq!(error.kind(), io::ErrorKind::NotFound);
}
