//! Children on a terminal.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::{env, thread};

use hardstop::io::Stoppable;
use hardstop::process::{self, Runner};
use hardstop::with_timeout;
use rustix::termios::{LocalModes, tcgetattr};

use super::{cancel_when_ready, is_running, sh};
use crate::support::*;
use crate::terminal;

/// Runs the calling test again as the foreground job of a new terminal, where it calls `program`
/// and this returns `None`. Here, it returns the job and the user's side of the terminal.
fn on_a_terminal(program: impl FnOnce()) -> Option<(Child, File)> {
    const MARK: &str = "HARDSTOP_TEST_ON_A_TERMINAL";
    if env::var_os(MARK).is_some() {
        program();
        return None;
    }
    if is_gvisor() {
        // It has no controlling terminals.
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

/// Runs `program` on a terminal, and fails if it does.
fn passes_on_a_terminal(program: impl FnOnce()) {
    if let Some((mut job, user)) = on_a_terminal(program) {
        let passed = job.wait().unwrap().success();
        let mut screen = Vec::new();
        // It ends in an error, once the other side has been closed.
        let _ = with_timeout(SECOND, || {
            std::io::copy(&mut Stoppable::new(user), &mut screen)
        });
        assert!(passed, "{}", String::from_utf8_lossy(&screen));
    }
}

fn local_modes() -> LocalModes {
    tcgetattr(std::io::stdin()).unwrap().local_modes
}

fn stty(settings: &str) {
    assert!(sh(&format!("stty {settings}")).status().unwrap().success());
}

#[test]
fn a_killed_child_leaves_the_terminal_as_it_found_it() {
    passes_on_a_terminal(|| {
        let before = local_modes();
        for settings in ["-echo", "raw -echo"] {
            for runner in [Runner::new(), Runner::new().grace(HOUR)] {
                let prompt = || sh(&format!("stty {settings} </dev/tty; echo >&2; sleep 60"));
                cancelled(cancel_when_ready(prompt(), |it| runner.output(it)).0);
                assert_eq!(local_modes(), before);
                cancelled(cancel_when_ready(prompt(), |it| runner.spawn(it)?.wait()).0);
                eventually(|| local_modes() == before);
            }
        }
    });
}

#[test]
fn modes_that_were_set_on_purpose_are_kept() {
    passes_on_a_terminal(|| {
        assert!(process::status(&mut sh("stty -echo")).unwrap().success());
        assert!(!local_modes().contains(LocalModes::ECHO));

        let began_without_echo = Runner::new().spawn(&mut sh("sleep 60")).unwrap();
        stty("echo");
        drop(began_without_echo);
        assert!(local_modes().contains(LocalModes::ECHO));

        let mut in_background = sh("sleep 60");
        let in_background = Runner::new().spawn(in_background.stdin(Stdio::null()));
        stty("raw");
        drop(in_background.unwrap());
        assert!(!local_modes().contains(LocalModes::ICANON));
    });
}

#[test]
fn echo_comes_back_after_interrupt_has_killed_a_prompt_that_other_code_started() {
    passes_on_a_terminal(|| {
        let prompt = sh("stty -echo; echo >&2; read password");
        let run = |command: &mut Command| hardstop::interrupt(|| command.status());
        cancelled(cancel_when_ready(prompt, run).0);
        assert!(local_modes().contains(LocalModes::ECHO));
    });
}
