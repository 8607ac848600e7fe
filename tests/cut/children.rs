//! A thread that waits for a child process.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;
use std::{env, fs, process};

use hardstop::Pool;
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Pid, PidfdFlags, WaitId, WaitIdOptions, WaitOptions};
use rustix::process::{pidfd_open, wait, waitid};
use rustix::thread::gettid;

use crate::support::*;
use crate::*;

const CHILD: &str = "child process";

fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script]);
    command
}

fn sleep() -> Command {
    let mut command = Command::new("sleep");
    command
        .arg("60")
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    command
}

#[track_caller]
fn assert_killed(status: ExitStatus) {
    assert_eq!(status.signal(), Some(libc::SIGKILL), "{status}");
}

/// Asserts that nothing has killed `child`, by ending it with another signal.
#[track_caller]
fn assert_alive(mut child: Child) {
    rustix::process::kill_process(Pid::from_child(&child), rustix::process::Signal::TERM).unwrap();
    assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGTERM));
}

fn is_running(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// Starts a script that prints a pid, and gives that too.
fn spawn_with_pid(script: &str) -> (Child, String) {
    let mut command = shell(script);
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    let (mut child, mut pid) = (command.spawn().unwrap(), String::new());
    let mut stdout = BufReader::new(child.stdout.as_mut().unwrap());
    stdout.read_line(&mut pid).unwrap();
    (child, pid.trim().to_owned())
}

#[test]
fn the_tree_of_an_awaited_child_is_killed_and_no_other_child() {
    let waits: [fn(Child) -> ExitStatus; 6] = [
        |mut child| child.wait().unwrap(),
        |child| child.wait_with_output().unwrap().status,
        |mut child| {
            io::copy(child.stderr.as_mut().unwrap(), &mut io::sink()).unwrap();
            child.wait().unwrap()
        },
        |mut child| {
            let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            waitid(WaitId::Pid(Pid::from_child(&child)), options).unwrap();
            child.try_wait().unwrap().unwrap()
        },
        |mut child| {
            let pidfd = pidfd_open(Pid::from_child(&child), PidfdFlags::empty()).unwrap();
            let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            waitid(WaitId::PidFd(pidfd.as_fd()), options).unwrap();
            child.try_wait().unwrap().unwrap()
        },
        |mut child| {
            let pidfd = pidfd_open(Pid::from_child(&child), PidfdFlags::empty()).unwrap();
            calls::poll(&[&pidfd], -1);
            child.try_wait().unwrap().unwrap()
        },
    ];
    for wait in waits {
        let (child, grandchild) = spawn_with_pid("sleep 60 & echo $!; wait");
        let what = format!("{CHILD} {} (sh)", child.id());
        // The same thread starts the bystander.
        let (bystander, status) = is_cut(what, move || (sleep().spawn().unwrap(), wait(child)));
        assert_killed(status);
        eventually(|| !is_running(&grandchild));
        assert_alive(bystander);
    }
}

#[test]
fn a_pools_child_is_killed_even_if_the_program_exits_at_the_deadline() {
    const MARK: &str = "HARDSTOP_TEST_EXITS_AT_ONCE";
    if env::var_os(MARK).is_some() {
        let (pool, token) = (Pool::builder().interrupt(true).build(), Token::root());
        // It shares our stdout, so the test below sees the end of that only once it has gone.
        let mut child = sleep().stdout(Stdio::inherit()).spawn().unwrap();
        let (report, reports) = mpsc::channel();
        let wait = move || {
            report.send(gettid().as_raw_pid()).unwrap();
            child.wait()
        };
        token.run(|| pool.spawn(wait)).unwrap().detach();
        let path = format!("/proc/self/task/{}/syscall", reports.recv().unwrap());
        let waiting = format!("{} ", libc::SYS_wait4);
        eventually(|| fs::read_to_string(&path).unwrap().starts_with(&waiting));
        token.cancel();
        process::exit(0);
    }
    let mut program = Command::new(env::current_exe().unwrap());
    program.args([thread::current().name().unwrap(), "--exact"]);
    for _ in 0..10 {
        let output = ends_after(Duration::ZERO, || program.env(MARK, "1").output().unwrap());
        assert!(output.status.success(), "{output:?}");
    }
}

#[test]
fn a_child_that_does_not_read_its_input_is_killed() {
    let mut child = sleep().stdin(Stdio::piped()).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    is_cut(CHILD, move || stdin.write_all(&vec![0; 4 << 20])).unwrap_err();
    assert_killed(child.wait().unwrap());
}

#[test]
fn a_child_with_steady_output_is_killed() {
    let mut command = shell("while echo .; do sleep 0.001; done");
    assert_killed(is_cut(CHILD, move || command.output()).unwrap().status);
}

#[test]
fn what_an_exited_child_left_holding_the_pipe_is_killed() {
    let (child, orphan) = spawn_with_pid("sleep 60 & echo $!");
    eventually(|| !is_running(&child.id().to_string()));
    let output = is_cut(format!("{CHILD} {orphan}"), || child.wait_with_output());
    assert!(output.unwrap().status.success());
    eventually(|| !is_running(&orphan));
}

#[test]
fn a_grandchild_that_alone_holds_the_pipe_is_killed_without_its_parent() {
    let (mut child, grandchild) = spawn_with_pid("sleep 60 & echo $!; exec sleep 60 >&-");
    let (pid, mut stdout) = (child.id(), child.stdout.take().unwrap());
    eventually(|| fs::read_link(format!("/proc/{pid}/fd/1")).is_err());
    is_cut(CHILD, move || stdout.read_to_end(&mut Vec::new())).unwrap();
    eventually(|| !is_running(&grandchild));
    assert_alive(child);
}

#[test]
fn every_child_that_was_given_the_pipe_is_killed() {
    let (mut reader, writer) = io::pipe().unwrap();
    let first = sleep().stdout(writer.try_clone().unwrap()).spawn().unwrap();
    let second = sleep().stderr(writer).spawn().unwrap();
    is_cut(CHILD, move || reader.read(&mut [0])).unwrap();
    for mut child in [first, second] {
        assert_killed(child.wait().unwrap());
    }
}

#[test]
fn a_child_that_inherited_the_pipe_by_accident_or_only_reads_it_is_spared() {
    in_own_process(|| {
        let (mut reader, writer) = io::pipe().unwrap();
        let other_reader = sleep().stdin(reader.try_clone().unwrap()).spawn().unwrap();
        fcntl_setfd(&writer, FdFlags::empty()).unwrap();
        let heir = sleep().spawn().unwrap();
        let mut awaited = sleep().stdout(writer).spawn().unwrap();
        let stopped = Stopped::start(move || reader.read(&mut [0]));
        assert_killed(awaited.wait().unwrap());
        stopped.assert_runs_on();
        assert_alive(heir);
        assert_alive(other_reader);
        assert_eq!(stopped.finish().0.unwrap(), 0);
    });
}

#[test]
fn a_set_of_pipes_to_several_children_is_left_alone() {
    let mut children = [(); 2].map(|()| sleep().stdout(Stdio::piped()).spawn().unwrap());
    let [first, second] = children.each_mut().map(|it| it.stdout.take().unwrap());
    let (wake, waker) = io::pipe().unwrap();
    let supervise = move || calls::poll(&[&first, &second, &wake], -1);
    is_spared(supervise, || send_byte(waker));
    children.into_iter().for_each(assert_alive);
}

#[test]
fn a_child_that_shares_a_set_with_a_connection_is_spared() {
    let mut child = sleep().stdout(Stdio::piped()).spawn().unwrap();
    let (stdout, (near, far)) = (child.stdout.take().unwrap(), connected());
    let wait = move || calls::poll(&[&stdout, &near], -1);
    is_cut(far.local_addr().unwrap(), wait);
    assert_alive(child);
}

#[test]
fn a_pager_on_stdout_is_spared() {
    in_own_process(|| {
        let mut pager = sleep().stdin(Stdio::piped()).spawn().unwrap();
        calls::with_replaced(1, pager.stdin.take().unwrap(), || {
            let print = || rustix::io::write(io::stdout(), &vec![0; 4 << 20]);
            is_spared(print, || assert_alive(pager)).unwrap();
        });
    });
}

#[test]
fn a_wait_for_any_child_kills_the_one_that_this_thread_started() {
    in_own_process(|| {
        let bystander = sleep().spawn().unwrap();
        let (started, (reaped, status)) = is_cut(CHILD, || {
            let started = Pid::from_child(&sleep().spawn().unwrap());
            (started, wait(WaitOptions::empty()).unwrap().unwrap())
        });
        assert_eq!(reaped, started);
        assert_eq!(status.terminating_signal(), Some(libc::SIGKILL));
        assert_alive(bystander);
    });
}

#[test]
fn a_wait_for_any_child_is_left_alone_if_it_could_mean_several() {
    in_own_process(|| {
        let (input, feeder) = io::pipe().unwrap();
        let supervise = move || {
            let other = sleep().spawn().unwrap();
            drop(Command::new("cat").stdin(input).spawn().unwrap());
            (other, wait(WaitOptions::empty()).unwrap().unwrap().1)
        };
        let (other, status) = is_spared(supervise, || drop(feeder));
        assert_eq!(status.exit_status(), Some(0));
        assert_alive(other);
    });
}

#[test]
fn a_wait_for_a_process_group_kills_that_group() {
    let bystander = sleep().spawn().unwrap();
    let leader = sleep().process_group(0).spawn().unwrap();
    let group = Pid::from_child(&leader);
    let member = sleep().process_group(group.as_raw_pid()).spawn().unwrap();
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    is_cut(CHILD, move || {
        waitid(WaitId::Pgid(Some(group)), options).map(drop)
    })
    .unwrap();
    for mut child in [leader, member] {
        assert_killed(child.wait().unwrap());
    }
    assert_alive(bystander);
}
