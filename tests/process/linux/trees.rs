//! Which processes a stop kills, and which it spares.

use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::{env, fs, thread};

use hardstop::io::Stoppable;
use hardstop::process::{self, Runner};
use hardstop::{Token, with_timeout};
use rustix::process::{Pid, Signal, kill_process};

use super::{cancel_when_ready, is_running, sh};
use crate::support::*;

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

fn kill(pid: &str) {
    kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), Signal::KILL).unwrap();
}

#[test]
fn a_stop_kills_a_daemon_that_has_no_environment_and_no_pipe() {
    // The input is sent only once the spawning thread has marked the child.
    let mut command = sh(r#"read go; sh -c "$0" >/dev/null; exec sleep 60"#);
    command.arg(format!("env -i setsid {ORPHAN} $$ &"));
    let run = |command: &mut _| Runner::new().stdin("go\n").status(command);
    let (result, pid) = cancel_when_ready(command, run);
    cancelled(result);
    assert!(!is_running(&pid));
}

#[test]
fn a_stop_kills_a_daemon_that_has_overwritten_its_environment() {
    let directory = env::temp_dir().join(format!("hardstop-title-{}", std::process::id()));
    fs::create_dir_all(&directory).unwrap();
    // Perl changes its title as redis and nginx do, by writing over its arguments and environment.
    let daemon = r#"fork and exit; POSIX::setsid(); $0 = "daemon " x 9999; close STDOUT;
        open F, ">pid.new"; print F $$; close F; rename "pid.new", "pid"; sleep 60"#;
    let script = r#"read go; perl -MPOSIX -e "$0"; until [ -e pid ]; do sleep 0.01; done
        grep -q HARDSTOP /proc/$(cat pid)/environ && echo kept >&2; echo $(cat pid) >&2; sleep 60"#;
    let mut command = sh(script);
    command.arg(daemon).current_dir(&directory);
    let run = |command: &mut _| Runner::new().stdin("go\n").status(command);
    let (result, pid) = cancel_when_ready(command, run);
    fs::remove_dir_all(&directory).unwrap();
    cancelled(result);
    assert!(pid.parse::<u32>().is_ok() && !is_running(&pid), "{pid}");
}

#[test]
fn a_stop_kills_a_descendant_that_has_shed_both_marks_but_has_its_parent() {
    let shed = "env -i setsid bash -c 'ulimit -Sm unlimited; ulimit -Sx unlimited 2>&-;
         echo $$ >&2; sleep 60'";
    let command = sh(&format!("({shed}; true); true"));
    let (result, pid) = cancel_when_ready(command, process::status);
    cancelled(result);
    assert!(pid.parse::<u32>().is_ok() && !is_running(&pid), "{pid}");
}

#[test]
fn a_stranger_is_spared_though_it_has_joined_the_group_and_writes_to_the_pipe() {
    let mut command = sh("exec sleep 60");
    command.process_group(0).stdout(Stdio::piped());
    let child = Runner::new().spawn(&mut command).unwrap();
    let pipe = fs::File::create(format!("/proc/{}/fd/1", child.id())).unwrap();
    let mut command = sh("sleep 60 2>&- & echo $! >&2");
    command.process_group(child.id().cast_signed()).stdout(pipe);
    let stranger = String::from_utf8(command.output().unwrap().stderr).unwrap();
    drop(child);
    assert!(is_running(stranger.trim()));
    kill(stranger.trim());
}

fn start_daemon() -> Command {
    sh("setsid sleep 60 >&- 2>&- & echo $!")
}

#[test]
fn a_child_that_ends_by_itself_keeps_its_daemon_even_after_the_scope_stops() {
    let token = Token::root();
    let output = token.run(|| process::output(&mut start_daemon())).unwrap();
    token.cancel();
    let pid = String::from_utf8(output.stdout).unwrap();
    thread::sleep(50 * MS);
    assert!(is_running(pid.trim()));
    kill(pid.trim());
}

#[test]
#[allow(unsafe_code)]
fn where_sigchld_is_ignored_only_a_stop_kills() {
    in_own_process(|| {
        // SAFETY: the action is no function of ours.
        unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
        let error = with_timeout(HOUR, || process::output(&mut start_daemon())).unwrap_err();
        assert!(error.to_string().contains("SIGCHLD is ignored"), "{error}");
        let pid = str::from_utf8(error.stdout()).unwrap().trim();
        assert!(is_running(pid));
        kill(pid);

        let command = sh("sleep 60 & echo $! >&2; wait");
        let (result, pid) = cancel_when_ready(command, process::output);
        cancelled(result);
        assert!(!is_running(&pid));
    });
}

#[test]
fn a_daemon_that_is_forked_before_the_child_is_marked_is_killed_all_the_same() {
    in_own_process(|| {
        // On one processor, the child often runs before the thread that spawned it.
        let mut one = rustix::thread::CpuSet::new();
        one.set(rustix::thread::sched_getcpu());
        rustix::thread::sched_setaffinity(None, &one).unwrap();
        for _ in 0..50 {
            let command = sh(&format!("env -i setsid {ORPHAN} $$ &"));
            let (result, pid) = cancel_when_ready(command, process::output);
            cancelled(result);
            assert!(!is_running(&pid));
        }
    });
}

/// The first process of a container is given orphans in the same way.
#[test]
fn a_process_that_is_given_orphans_is_left_no_zombie_by_a_stop() {
    in_own_process(|| {
        if rustix::process::set_child_subreaper(Some(rustix::process::getpid())).is_err() {
            return assert!(is_gvisor());
        }
        let mut other = Command::new("true").spawn().unwrap();
        for runner in [Runner::new(), Runner::new().grace(PATIENCE)] {
            let command = sh("sh -c 'sleep 60 & echo $$ $! >&2; wait' & wait");
            let (result, pids) = cancel_when_ready(command, |command| runner.output(command));
            cancelled(result);
            for pid in pids.split(' ') {
                assert!(
                    !fs::exists(format!("/proc/{pid}")).unwrap(),
                    "{pid} is left"
                );
            }
        }
        assert!(other.wait().unwrap().success());
    });
}
