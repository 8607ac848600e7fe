//! Child processes: their output, their trees and their terminal.

#![cfg(target_os = "linux")]

mod support;
mod terminal;

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use hardstop::io::Stoppable;
use hardstop::process::{self, ErrorKind, Runner};
use hardstop::testing::Clock;
use hardstop::{Token, with_timeout};
use support::*;

fn sh(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script]);
    command
}

fn is_running(pid: &str) -> bool {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"));
    stat.is_ok_and(|stat| !stat.contains(") Z ") && !stat.contains(") X "))
}

/// Cancels `run` once `command` has written a line to stderr, and returns that line too.
fn cancel_when_ready<T: Send>(
    mut command: Command,
    run: impl FnOnce(&mut Command) -> T + Send,
) -> (T, String) {
    let ((reader, writer), token) = (io::pipe().unwrap(), Token::root());
    let (mut reader, mut line) = (BufReader::new(Stoppable::new(reader)), String::new());
    command.stderr(writer);
    thread::scope(|threads| {
        let running = threads.spawn(|| token.run(|| run(&mut command)));
        let ready = with_timeout(PATIENCE, || reader.read_line(&mut line));
        token.cancel();
        ready.unwrap();
        (running.join().unwrap(), line.trim().to_owned())
    })
}

#[test]
fn output_is_what_std_gives_and_the_command_can_be_run_again() {
    let mut command = sh("cat; echo out; echo err >&2; exit 3");
    let first = with_timeout(HOUR, || process::output(&mut command)).unwrap();
    assert_eq!(
        (first.status.code(), &first.stdout[..]),
        (Some(3), &b"out\n"[..])
    );
    assert_eq!(first, process::output(&mut command).unwrap());
    assert_eq!(process::status(&mut command).unwrap(), first.status);
    assert_eq!(first, command.output().unwrap());
    assert!(command.get_envs().all(|(_, value)| value.is_none()));
}

#[test]
fn what_the_command_has_configured_is_kept() {
    let (reader, mut writer) = io::pipe().unwrap();
    writer.write_all(b"line\n").unwrap();
    let mut command = sh("head -n 1; echo err >&2");
    let output = process::output(command.stdin(reader).stderr(Stdio::null())).unwrap();
    assert_eq!(
        (&output.stdout[..], &output.stderr[..]),
        (&b"line\n"[..], &b""[..])
    );
    let bare = process::output(Command::new("/usr/bin/env").env_clear()).unwrap();
    assert_eq!(bare.stdout, b"");
}

#[test]
fn all_three_pipes_move_at_once() {
    let input: Vec<u8> = (0..3_000_000).map(|index| (index % 251) as u8).collect();
    let runner = Runner::new().stdin(input.clone());
    let output = runner
        .output(&mut sh("head -c 1000000 /dev/zero >&2; cat"))
        .unwrap();
    assert!(output.stdout == input && output.stderr.len() == 1_000_000);
    assert!(runner.output(&mut sh("true")).unwrap().status.success());
    assert!(
        runner
            .status(&mut sh("test $(wc -c) = 3000000"))
            .unwrap()
            .success()
    );
}

#[test]
fn input_may_be_empty_or_left_unread() {
    let runner = Runner::new().stdin(vec![0; 1 << 20]);
    assert!(
        runner
            .status(&mut sh("exec <&-; sleep 0.05"))
            .unwrap()
            .success()
    );
    assert_eq!(runner.stdin("").output(&mut sh("cat")).unwrap().stdout, b"");
    assert!(
        process::status(sh("cat").stdin(Stdio::piped()))
            .unwrap()
            .success()
    );
}

#[test]
fn a_program_that_is_missing_is_named() {
    let error = process::output(&mut Command::new("no-such-program")).unwrap_err();
    assert!(
        error
            .to_string()
            .starts_with("could not run \"no-such-program\"")
    );
    assert_eq!(io::Error::from(error).kind(), io::ErrorKind::NotFound);
}

#[test]
fn a_stopped_scope_starts_nothing() {
    timeout(with_timeout(Duration::ZERO, || {
        process::status(&mut Command::new("no-such-program"))
    }));
}

#[test]
fn a_deadline_ends_a_child_with_or_without_pipes() {
    for script in ["sleep 60", "exec sleep 60 >&- 2>&-"] {
        let run = || with_timeout(50 * MS, || process::output(&mut sh(script)));
        assert_eq!(timeout(ends_after(50 * MS, run)).budget(), 50 * MS);
    }
}

#[test]
fn a_stop_reaps_the_child_and_gives_the_output_so_far() {
    let command = sh("echo so far; echo $$ >&2; sleep 60");
    let (result, pid) = cancel_when_ready(command, process::output);
    assert_eq!(result.as_ref().unwrap_err().stdout(), b"so far\n");
    cancelled(result);
    assert!(!fs::exists(format!("/proc/{pid}")).unwrap());
}

/// A descendant that reports its pid once the shell whose pid is `$1` has exited. It does so from
/// a subshell, since a redirection of its own would take its stdout off the captured pipe meanwhile.
const ORPHAN: &str = r#"sh -c 'until [ $(cut -d" " -f4 /proc/$$/stat) != $1 ]; do sleep 0.01; done
    (echo $$ >&2); exec sleep 60' orphan"#;

#[test]
fn a_stop_kills_descendants_in_or_out_of_the_group_whether_or_not_the_child_has_exited() {
    for wrapper in ["", "setsid", "env -i setsid"] {
        for script in [
            format!("echo so far; {wrapper} {ORPHAN} 0 & wait"),
            format!("echo so far; {wrapper} {ORPHAN} $$ &"),
        ] {
            let (result, pid) = cancel_when_ready(sh(&script), process::output);
            assert_eq!(result.unwrap_err().stdout(), b"so far\n", "{script}");
            assert!(!is_running(&pid), "{script}");
        }
    }
}

#[test]
fn a_stop_kills_a_daemon_that_holds_no_pipe() {
    let script = r#"sh -c "$0" >/dev/null; sleep 60"#;
    let mut marked = sh(script);
    marked.arg(format!("setsid {ORPHAN} $$ &"));
    let mut grouped = sh(script);
    grouped
        .arg(format!("{ORPHAN} $$ &"))
        .env_clear()
        .process_group(0);
    for command in [marked, grouped] {
        let (result, pid) = cancel_when_ready(command, process::status);
        cancelled(result);
        assert!(!is_running(&pid));
    }
}

#[test]
fn a_stop_kills_a_daemon_that_is_in_the_middle_of_an_exec() {
    let again = r#"[ $1 = 20 ] && echo $$ >&2; [ $1 = 2000 ] || exec sh -c "$0" "$0" $(($1 + 1))"#;
    for _ in 0..20 {
        let mut command = sh(r#"(sh -c "$0" "$0" 0 >/dev/null &); exec sleep 60"#);
        command.arg(again);
        let (result, pid) = cancel_when_ready(command, process::status);
        cancelled(result);
        assert!(!is_running(&pid));
    }
}

#[test]
fn a_tree_that_is_still_growing_is_killed_whole() {
    // With no mark and no captured pipe, only their parent leads to these.
    let (reader, writer) = io::pipe().unwrap();
    let mut command = sh("echo >&2; i=0; while [ $((i += 1)) -lt 300 ]; do sleep 60 & done; wait");
    command.env_clear().stdout(writer);
    cancelled(cancel_when_ready(command, process::status).0);
    let end = with_timeout(PATIENCE, || Stoppable::new(reader).read(&mut [0]));
    assert_eq!(end.unwrap(), 0);
}

#[test]
fn a_stop_leaves_other_children_alone() {
    let (mut bystander, runner) = (None, Runner::new().stdin("done"));
    thread::scope(|threads| {
        let other = threads.spawn(|| runner.output(&mut sh("sleep 0.3; cat")));
        bystander = sh("exec sleep 60").spawn().ok();
        cancelled(cancel_when_ready(sh("echo >&2; sleep 60"), process::output).0);
        assert_eq!(other.join().unwrap().unwrap().stdout, b"done");
    });
    let mut bystander = bystander.unwrap();
    assert_eq!(bystander.try_wait().unwrap(), None);
    bystander.kill().and_then(|()| bystander.wait()).unwrap();
}

#[test]
fn trees_that_are_ended_at_once_each_lose_their_own_daemon_and_no_other() {
    let daemon = || sh(&format!("(setsid {ORPHAN} 0 >/dev/null &); sleep 60"));
    let end_one = |_| {
        let (result, pid) = cancel_when_ready(daemon(), process::output);
        cancelled(result);
        Ok::<_, hardstop::Error>(is_running(&pid))
    };
    let (spared, (reader, writer)) = (Token::root(), io::pipe().unwrap());
    let _on_panic = spared.cancel_on_drop();
    let token = spared.clone();
    let other = thread::spawn(move || token.run(|| process::output(daemon().stderr(writer))));
    let pid = BufReader::new(reader).lines().next().unwrap().unwrap();
    let survivors = hardstop::thread::try_map(0..16, 16, end_one);
    assert_eq!(survivors.unwrap(), [false; 16]);
    assert!(is_running(&pid));
    spared.cancel();
    cancelled(other.join().unwrap());
    assert!(!is_running(&pid));
}

#[test]
fn a_grace_lets_the_child_clean_up_and_ends_when_it_has() {
    let script = "trap 'head -c 200000 /dev/zero; exit 0' TERM; echo >&2; while :; do :; done";
    let run = |command: &mut _| Runner::new().grace(HOUR).output(command);
    let (result, _) = cancel_when_ready(sh(script), run);
    assert_eq!(result.as_ref().unwrap_err().stdout().len(), 200_000);
    cancelled(result);
}

#[test]
fn a_child_that_ignores_term_is_killed_after_the_grace() {
    let command = sh("trap '' TERM; sleep 60 & echo $! >&2; wait");
    let run = |command: &mut _| Runner::new().grace(200 * MS).status(command);
    let (result, pid) = ends_after(200 * MS, || cancel_when_ready(command, run));
    cancelled(result);
    assert!(!is_running(&pid));
}

#[test]
fn the_deadline_and_the_grace_follow_a_manual_clock() {
    let (clock, runner) = (Clock::new(), Runner::new().grace(HOUR));
    let run = || with_timeout(HOUR, || runner.status(&mut sh("trap '' TERM; sleep 60")));
    thread::scope(|threads| {
        let running = threads.spawn(|| clock.run(run));
        eventually(|| {
            clock.advance(HOUR / 20);
            running.is_finished()
        });
        assert_eq!(timeout(running.join().unwrap()).budget(), HOUR);
    });
}

#[test]
fn output_past_the_limit_is_a_clear_error() {
    let runner = Runner::new().max_output(100_000);
    let error = runner.output(&mut Command::new("yes")).unwrap_err();
    assert!(matches!(
        error.kind(),
        ErrorKind::TooLarge { limit: 100_000 }
    ));
    assert!(error.to_string().contains("max_output is 100000 bytes"));
    assert_eq!(error.stdout().len(), 100_000);
    let both = |stderr| {
        sh(&format!(
            "head -c 60000 /dev/zero; head -c {stderr} /dev/zero >&2"
        ))
    };
    assert!(runner.output(&mut both(40_000)).is_ok());
    assert!(runner.output(&mut both(40_001)).is_err());
}

#[test]
fn no_descriptor_thread_or_signal_handler_is_left_behind() {
    in_own_process(|| {
        let stop_one = || cancelled(cancel_when_ready(sh("echo >&2; sleep 60"), process::output).0);
        let handlers = || {
            let status = fs::read_to_string("/proc/self/status").unwrap();
            status
                .lines()
                .find(|line| line.starts_with("SigCgt"))
                .map(str::to_owned)
        };
        let before = (descriptors(), handlers());
        stop_one();
        process::output(&mut sh("true")).unwrap();
        assert_eq!((descriptors(), handlers()), before);
        assert!(!thread_names().contains(&"hardstop-reaper".to_owned()));
    });
}

#[test]
fn a_tree_is_killed_even_when_descriptors_have_run_out() {
    use rustix::process::{Resource, getrlimit, setrlimit};

    in_own_process(|| {
        let mut limit = getrlimit(Resource::Nofile);
        limit.current = Some(64);
        setrlimit(Resource::Nofile, limit).unwrap();
        let ((reader, writer), token) = (io::pipe().unwrap(), Token::root());
        let mut command = sh("sleep 60 & sleep 0.2; echo $! >&2; wait");
        command.stderr(writer);
        thread::scope(|threads| {
            let running = threads.spawn(|| token.run(|| process::output(&mut command)));
            let pid = BufReader::new(&reader).lines().next().unwrap().unwrap();
            let hoard: Vec<_> = std::iter::from_fn(|| reader.try_clone().ok()).collect();
            token.cancel();
            cancelled(running.join().unwrap());
            drop(hoard);
            assert!(!is_running(&pid));
        });
    });
}

/// Runs the calling test again as the foreground job of a new terminal, where it calls `program`
/// and this returns `None`. Here, it returns the job and the user's side of the terminal.
fn on_a_terminal(program: impl FnOnce()) -> Option<(Child, File)> {
    const MARK: &str = "HARDSTOP_TEST_ON_A_TERMINAL";
    if env::var_os(MARK).is_some() {
        program();
        return None;
    }
    let (user, side) = terminal::open();
    // A job in the background of a shell inherits an ignored `SIGINT`.
    let mut command = Command::new("env");
    command
        .args(["--default-signal=INT", "setsid", "--ctty"])
        .arg(env::current_exe().unwrap());
    command
        .args([thread::current().name().unwrap(), "--exact", "--nocapture"])
        .env(MARK, "1");
    command
        .stdin(side.try_clone().unwrap())
        .stdout(side.try_clone().unwrap())
        .stderr(side);
    Some((command.spawn().unwrap(), user))
}

/// Reads the screen up to a `<text>`, and returns that text.
fn shown(user: &File) -> String {
    let (mut screen, mut seen) = (
        BufReader::with_capacity(1, Stoppable::new(user)),
        Vec::new(),
    );
    with_timeout(PATIENCE, || {
        screen.skip_until(b'<')?;
        screen.read_until(b'>', &mut seen)
    })
    .unwrap();
    String::from_utf8(seen).unwrap().replace('>', "")
}

#[test]
fn a_child_can_prompt_on_the_terminal() {
    let Some((mut job, mut user)) = on_a_terminal(|| {
        let mut asks = sh("echo '<name?>'; read name; echo \"<hello $name>\"");
        assert!(
            with_timeout(HOUR, || process::status(&mut asks))
                .unwrap()
                .success()
        );
        let mut asks = sh("cat; echo '<secret?>' >/dev/tty; head -n 1 /dev/tty");
        let output = with_timeout(HOUR, || process::output(&mut asks)).unwrap();
        assert_eq!(output.stdout, b"hush\n");
    }) else {
        return;
    };
    assert_eq!(shown(&user), "name?");
    user.write_all(b"world\n").unwrap();
    assert_eq!([shown(&user), shown(&user)], ["hello world", "secret?"]);
    user.write_all(b"hush\n").unwrap();
    assert!(job.wait().unwrap().success());
}

fn ctrl_c_ends_the_child<T>(run: impl FnOnce(&mut Command) -> T) {
    // The job leads its session, so its end also hangs up. That must not be what kills the child.
    let mut command = sh("trap '' HUP; echo \"<$$>\" >/dev/tty; exec sleep 60");
    let Some((mut job, mut user)) = on_a_terminal(|| _ = with_timeout(HOUR, || run(&mut command)))
    else {
        return;
    };
    let pid = shown(&user);
    assert!(is_running(&pid));
    user.write_all(b"\x03").unwrap();
    assert_eq!(job.wait().unwrap().signal(), Some(libc::SIGINT));
    eventually(|| !is_running(&pid));
}

#[test]
fn ctrl_c_ends_the_child_of_status() {
    ctrl_c_ends_the_child(process::status);
}

#[test]
fn ctrl_c_ends_the_child_of_output() {
    ctrl_c_ends_the_child(process::output);
}
