//! What the Linux tests share.

mod child;
mod exit;
mod output;
mod prompts;
mod trees;

use std::io::{self, BufRead, BufReader};
use std::process::Command;
use std::{fs, thread};

use hardstop::io::Stoppable;
use hardstop::{Token, with_timeout};

use crate::support::*;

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
