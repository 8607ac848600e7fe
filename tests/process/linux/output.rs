//! `output` and `status`: streams, limits and the grace.

use std::io::{self, Write};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use hardstop::process::{self, ErrorKind, Runner};
use hardstop::testing::Clock;
use hardstop::with_timeout;

use super::{cancel_when_ready, is_running, sh};
use crate::support::*;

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
fn a_chain_of_sources_gives_each_cause_once() {
    let missing = process::output(&mut Command::new("no-such-program")).unwrap_err();
    let stopped = with_timeout(MS, || process::output(&mut sh("sleep 60"))).unwrap_err();
    for (error, cause) in [(missing, "No such file"), (stopped, "timed out after 1ms")] {
        assert!(error.to_string().contains(cause));
        let first: &dyn std::error::Error = &error;
        let chain = std::iter::successors(Some(first), |error| error.source());
        let report: String = chain.map(|error| format!("{error}: ")).collect();
        assert_eq!(report.matches(cause).count(), 1, "{report}");
    }
}

#[test]
fn what_a_handler_starts_gets_the_grace_and_no_term() {
    let clean_up = "(sleep 0.2 && echo cleaned)";
    for handler in [format!("{clean_up}; exit"), format!("{clean_up} & exit")] {
        let script = format!("trap '{handler}' TERM; echo >&2; while :; do sleep 0.01; done");
        let run = |command: &mut _| Runner::new().grace(HOUR).output(command);
        let (result, _) = cancel_when_ready(sh(&script), run);
        assert_eq!(result.unwrap_err().stdout(), b"cleaned\n");
    }
}

#[test]
fn a_tree_with_no_handler_does_not_use_its_grace_even_if_it_is_forking() {
    if is_gvisor() {
        // It does not show which signals a process handles.
        return;
    }
    for _ in 0..20 {
        let command = sh("echo >&2; sleep 60 & (setsid sleep 60 &); sleep 60 & wait");
        let run = |command: &mut _| Runner::new().grace(HOUR).status(command);
        cancelled(unless_hung(PATIENCE, || cancel_when_ready(command, run).0));
    }
}
