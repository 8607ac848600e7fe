//! Running children: pipelines, graces and forks.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::time::Duration;
use std::{fs, thread};

use hardstop::process::{self, Child, ChildStdout, Runner};
use hardstop::testing::Clock;
use hardstop::{Token, with_timeout};

use super::{is_running, sh};
use crate::support::*;

/// Starts `script` with its stdin and stdout piped, and reads its first line.
fn start(runner: &Runner, script: &str) -> (Child, BufReader<ChildStdout>, String) {
    let mut command = sh(script);
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = runner.spawn(&mut command).unwrap();
    let (mut stdout, mut line) = (BufReader::new(child.stdout.take().unwrap()), String::new());
    with_timeout(PATIENCE, || stdout.read_line(&mut line)).unwrap();
    (child, stdout, line.trim().to_owned())
}

/// What is left to read, and how it ends.
fn rest(mut reader: impl Read) -> (String, io::Result<usize>) {
    let mut text = String::new();
    let end = with_timeout(PATIENCE, || reader.read_to_string(&mut text));
    (text, end)
}

#[test]
fn a_stop_kills_and_reaps_the_tree_with_nobody_in_a_call() {
    let token = Token::root();
    let (mut child, _, pid) = token.run(|| start(&Runner::new(), "sleep 60 & echo $!; wait"));
    token.cancel_with("enough");
    eventually(|| !is_running(&pid) && !fs::exists(format!("/proc/{}", child.id())).unwrap());
    assert_eq!(cancelled(child.try_wait()).unwrap(), "enough");
    let written = child.stdin.as_mut().unwrap().write(b"late");
    assert_eq!(cancelled(written).unwrap(), "enough");
}

#[test]
fn a_drop_kills_what_a_child_that_has_exited_left_running() {
    let (mut child, stdout, pid) = start(&Runner::new(), "setsid sleep 60 & echo $!");
    assert!(child.wait().unwrap().success() && is_running(&pid));
    drop(child);
    assert!(!is_running(&pid));
    assert!(cancelled(rest(stdout).1).unwrap().contains("dropped"));
}

#[test]
fn output_that_was_complete_before_the_stop_ends_cleanly() {
    let (token, mut command) = (Token::root(), sh("echo whole"));
    command.stdout(Stdio::piped());
    let mut child = token.run(|| Runner::new().spawn(&mut command)).unwrap();
    eventually(|| !is_running(&child.id().to_string()));
    token.cancel();
    let (text, end) = rest(child.stdout.take().unwrap());
    assert_eq!((text.as_str(), end.unwrap()), ("whole\n", 6));
    assert!(child.wait().unwrap().success());
}

#[test]
fn a_stopped_reader_gets_the_backlog_and_is_not_held_by_a_child_that_keeps_writing() {
    let (token, runner) = (Token::root(), Runner::new().grace(HOUR));
    let (mut child, stdout, _) = token.run(|| start(&runner, "trap '' TERM; exec yes"));
    let mut stdout = stdout.into_inner();
    stdout.read_exact(&mut [0; 2]).unwrap();
    token.cancel();
    cancelled(token.run(|| io::copy(&mut stdout, &mut io::sink())));
    child.kill().unwrap();
    cancelled(child.wait());
}

#[test]
fn kill_gives_the_status_of_a_killed_process() {
    let runner = Runner::new().grace(HOUR);
    let (mut child, _, pid) = start(&runner, "trap '' TERM; sleep 60 & echo $!; wait");
    child.kill().unwrap();
    assert!(!is_running(&pid));
    assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGKILL));
}

#[test]
fn a_drop_starts_the_grace_and_does_not_wait_for_it() {
    let (clock, runner) = (Clock::new(), Runner::new().grace(HOUR));
    let script = "trap 'echo asked' TERM; echo $$; while :; do sleep 0.01; done 2>&-";
    let (child, mut stdout, pid) = clock.run(|| start(&runner, script));
    drop(child);
    let mut line = String::new();
    with_timeout(PATIENCE, || stdout.read_line(&mut line)).unwrap();
    assert!(line == "asked\n" && is_running(&pid));
    clock.advance(HOUR);
    let (text, end) = rest(stdout);
    assert_eq!(text, "");
    cancelled(end);
}

#[test]
fn a_pipeline_that_a_stop_has_cut_never_ends_cleanly() {
    for _ in 0..20 {
        let token = Token::root();
        let (_source, mut sink) = token.run(|| {
            let (source, stdout, _) = start(&Runner::new(), "echo; exec sleep 60");
            let mut count = sh("exec wc -l");
            count.stdin(stdout.into_inner()).stdout(Stdio::piped());
            (source, Runner::new().spawn(&mut count).unwrap())
        });
        token.cancel();
        cancelled(rest(sink.stdout.take().unwrap()).1);
        cancelled(sink.wait());
    }
}

#[test]
fn a_child_never_takes_a_stop_for_the_end_of_its_input() {
    for _ in 0..20 {
        let token = Token::root();
        let script = "echo; read line; echo acted";
        let (mut child, stdout, _) = token.run(|| start(&Runner::new(), script));
        token.cancel();
        drop(child.stdin.take());
        assert_eq!(rest(stdout).0, "");
    }
}

#[test]
fn a_later_stage_of_a_pipeline_never_takes_a_stop_for_the_end_of_its_input() {
    for _ in 0..30 {
        let (token, runner) = (Token::root(), Runner::new());
        let mut children: Vec<Child> = Vec::new();
        for script in [
            "echo; exec sleep 60",
            "exec cat",
            "read a; echo; read b; echo acted",
        ] {
            let mut command = sh(script);
            if let Some(earlier) = children.last_mut() {
                command.stdin(earlier.stdout.take().unwrap());
            }
            command.stdout(Stdio::piped());
            children.push(token.run(|| runner.spawn(&mut command)).unwrap());
        }
        let mut stdout = children[2].stdout.take().unwrap();
        with_timeout(PATIENCE, || stdout.read_exact(&mut [0])).unwrap();
        token.cancel();
        cancelled(children[0].wait());
        assert_eq!(rest(stdout).0, "");
    }
}

#[test]
fn a_collection_that_fails_at_once_does_not_end_the_input_before_the_kill() {
    let script = "trap '' TERM; echo; read line; echo acted";
    let (child, stdout, _) = start(&Runner::new().grace(100 * MS), script);
    timeout(with_timeout(Duration::ZERO, || child.wait_with_output()));
    assert_eq!(rest(stdout).0, "");
}

#[test]
fn a_pipe_that_is_given_away_blocks_again() {
    let (_source, stdout, _) = start(&Runner::new(), "echo; sleep 0.1; echo late");
    let output = process::output(sh("exec cat").stdin(stdout.into_inner())).unwrap();
    assert_eq!(output.stdout, b"late\n");

    let (mut sink, stdout, _) = start(&Runner::new(), "echo; sleep 0.1; exec wc -c");
    let mut source = sh("exec head -c 1000000 /dev/zero");
    source.stdout(sink.stdin.take().unwrap());
    assert!(source.status().unwrap().success());
    drop(source);
    assert_eq!(rest(stdout).0, "1000000\n");
}

#[test]
#[allow(unsafe_code)]
fn a_write_to_a_closed_stdin_raises_no_signal() {
    in_own_process(|| {
        // SAFETY: the default action is no function of ours.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let (mut child, _, _) = start(&Runner::new(), "exec <&-; echo; sleep 60");
        let error = child.stdin.as_mut().unwrap().write(b"x").unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::BrokenPipe);
    });
}

#[test]
fn a_child_leaves_no_descriptor_or_thread_behind() {
    in_own_process(|| {
        let before = descriptors();
        let runner = Runner::new().stdin(vec![0; 1 << 20]);
        let (child, stdout, _) = start(&runner, "echo; sleep 60");
        eventually(|| thread_names().contains(&"hardstop-stdin".to_owned()));
        drop((child, stdout));
        eventually(|| !thread_names().contains(&"hardstop-stdin".to_owned()));
        assert_eq!(descriptors(), before);
    });
}

#[test]
#[allow(unsafe_code)]
fn a_forked_copy_leaves_the_children_of_its_parent_alone() {
    in_own_process(|| {
        // A manual clock lets the copy's scope stop while the parent's stays live.
        let clock = Clock::new();
        let spawn = || with_timeout(HOUR, || start(&Runner::new(), "echo $$; exec sleep 60"));
        let (mut child, _stdout, pid) = clock.run(spawn);
        // SAFETY: the other thread of this process only waits for the test's result.
        let copy = unsafe { libc::fork() };
        if copy == 0 {
            clock.advance(HOUR);
            let is_refused = child.kill().is_err();
            drop(child);
            let own_child = process::status(&mut sh("true"));
            std::process::exit(i32::from(!is_refused || own_child.is_err()));
        }
        let mut status = -1;
        // SAFETY: the pointer is to a local.
        unsafe { libc::waitpid(copy, &mut status, 0) };
        thread::sleep(Duration::from_millis(50));
        assert!(status == 0 && is_running(&pid));
    });
}
