//! What becomes of children when this process exits.

use std::io::{self, BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{env, mem, thread};

use hardstop::process::{self, Runner};
use hardstop::{Token, with_timeout};
use rustix::process::{Pid, Signal, kill_process};

use super::{is_running, sh};
use crate::support::*;

/// Runs the calling test again, where it calls `program` and exits at once. Here, it returns the
/// words that were written to stderr.
fn after_exit_of(program: impl FnOnce()) -> Vec<String> {
    const MARK: &str = "HARDSTOP_TEST_EXITS";
    if env::var_os(MARK).is_some() {
        program();
        std::process::exit(0);
    }
    let path = env::temp_dir().join(format!(
        "hardstop-exit-{}-{:?}",
        std::process::id(),
        thread::current().id()
    ));
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([thread::current().name().unwrap(), "--exact", "--nocapture"]);
    command.env(MARK, "1").stdout(Stdio::null());
    command.stderr(std::fs::File::create(&path).unwrap());
    let status = unless_hung(2 * PATIENCE, || command.status()).unwrap();
    let text = std::fs::read_to_string(&path).unwrap();
    std::fs::remove_file(path).unwrap();
    assert!(status.success(), "{text}");
    text.split_whitespace().map(str::to_owned).collect()
}

/// Runs `script` on a new thread under `token`, and returns once it has written a line to stdout.
fn run_in_background(token: &Token, runner: Runner, script: &str) {
    let ((reader, writer), mut command, token) = (io::pipe().unwrap(), sh(script), token.clone());
    command.stdout(writer);
    thread::spawn(move || token.run(|| runner.status(&mut command)));
    BufReader::new(reader).lines().next().unwrap().unwrap();
}

const TREE: &str = "(setsid sleep 60 & echo $! >&2); sleep 60 & echo $! $$ >&2; echo; wait";

#[test]
fn an_exit_just_after_a_stop_leaves_nothing_running() {
    for _ in 0..10 {
        let pids = after_exit_of(|| {
            let token = Token::root();
            for _ in 0..4 {
                run_in_background(&token, Runner::new(), TREE);
            }
            token.cancel();
        });
        assert_eq!(pids.len(), 12);
        assert!(!pids.iter().any(|pid| is_running(pid)));
    }
}

#[test]
fn an_exit_just_after_a_helper_was_abandoned_leaves_nothing_running() {
    for _ in 0..10 {
        let pids = after_exit_of(|| {
            timeout(hardstop::call(40 * MS, || process::status(&mut sh(TREE))));
        });
        assert!(!pids.iter().any(|pid| is_running(pid)));
    }
}

#[test]
fn an_exit_cuts_a_grace_short_after_asking() {
    let words = after_exit_of(|| {
        let script = "exec 3>&2 2>&-; trap 'echo asked >&3' TERM; echo $$ >&3; echo
            while :; do sleep 60 & wait $!; done";
        let token = Token::root();
        run_in_background(&token, Runner::new().grace(HOUR), script);
        token.cancel();
    });
    assert!(!is_running(&words[0]));
    assert_eq!(words[1..], ["asked"]);
}

#[test]
fn an_exit_spares_a_child_whose_scope_is_live() {
    let pids = after_exit_of(|| {
        let child = with_timeout(HOUR, || Runner::new().spawn(&mut sh("exec sleep 60"))).unwrap();
        eprintln!("{}", child.id());
        mem::forget(child);
    });
    assert!(is_running(&pids[0]));
    let pid = Pid::from_raw(pids[0].parse().unwrap()).unwrap();
    kill_process(pid, Signal::KILL).unwrap();
}

#[test]
fn an_exit_at_the_deadline_does_not_depend_on_the_watchdog() {
    for _ in 0..10 {
        let pids = after_exit_of(|| {
            let token = Token::root().child_with_timeout(50 * MS);
            if let Ok(child) = token.run(|| Runner::new().spawn(&mut sh("exec sleep 60"))) {
                eprintln!("{}", child.id());
                mem::forget(child);
            }
            let deadline = token.deadline().unwrap();
            thread::sleep(deadline.saturating_duration_since(Instant::now()));
        });
        assert!(!pids.iter().any(|pid| is_running(pid)));
    }
}

#[test]
fn an_exit_waits_for_interrupt_to_kill_a_child_that_other_code_started() {
    exit_with_interrupted_child(|_, token| token.cancel());
}

#[test]
fn an_exit_waits_for_a_stop_that_is_still_on_its_way_to_interrupt() {
    exit_with_interrupted_child(|root, token| {
        // These keep the cancel busy after it has stopped `token`, and before it wakes the call.
        mem::forget(Vec::from_iter((0..20_000).map(|_| root.child().child())));
        thread::spawn(move || root.cancel());
        while !token.is_stopped() {
            thread::yield_now();
        }
    });
}

/// `stop` is given a root and its child, under which a thread waits for a foreign child process.
fn exit_with_interrupted_child(stop: fn(Token, Token)) {
    if is_gvisor() {
        // It does not show what a thread waits on.
        return;
    }
    for _ in 0..10 {
        let pids = after_exit_of(|| {
            let ((reader, writer), root) = (io::pipe().unwrap(), Token::root());
            let token = root.child();
            let (scope, (send_id, id)) = (token.clone(), std::sync::mpsc::channel());
            let mut command = sh("sleep 60 & echo $! $$ >&2; echo; wait");
            command.stdout(writer);
            thread::spawn(move || {
                send_id.send(rustix::thread::gettid()).unwrap();
                scope.run(|| hardstop::interrupt(|| command.status()))
            });
            BufReader::new(reader).lines().next().unwrap().unwrap();
            let call = format!(
                "/proc/self/task/{}/syscall",
                id.recv().unwrap().as_raw_pid()
            );
            let is_waiting = |call: String| call.starts_with(&format!("{} ", libc::SYS_wait4));
            eventually(|| is_waiting(std::fs::read_to_string(&call).unwrap()));
            stop(root, token);
        });
        assert_eq!(pids.len(), 2);
        assert!(!pids.iter().any(|pid| is_running(pid)));
    }
}
