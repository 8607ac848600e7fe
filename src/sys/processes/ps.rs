//! Processes as `ps` shows them, for the systems that have no file of their own here.

use std::process::Command;

use super::{Identity, Process};

pub(crate) fn all() -> Vec<Process> {
    list(&["-A"])
}

pub(crate) fn find(pid: i32) -> Option<Process> {
    list(&["-p", &pid.to_string()]).pop()
}

/// This system does not show handlers.
pub(crate) fn may_handle_term(_: i32) -> bool {
    true
}

pub(crate) fn start_time_now() -> u64 {
    0
}

pub(crate) fn children(_: i32) -> Option<Vec<i32>> {
    None
}

pub(crate) fn has_variable(_: i32, _: &str) -> bool {
    false
}

fn list(selection: &[&str]) -> Vec<Process> {
    let columns = ["-o", "pid=", "-o", "ppid=", "-o", "pgid=", "-o", "stat="];
    let output = Command::new("/bin/ps")
        .args(selection)
        .args(columns)
        .output();
    let table = output.map(|output| output.stdout).unwrap_or_default();
    let table = String::from_utf8_lossy(&table);
    table.lines().filter_map(parse).collect()
}

fn parse(line: &str) -> Option<Process> {
    let mut fields = line.split_whitespace();
    let mut number = || fields.next()?.parse::<i32>().ok();
    let (pid, parent, group) = (number()?, number()?, number()?);
    Some(Process {
        identity: Identity { pid, started: 0 },
        parent,
        group,
        session: 0,
        has_exited: fields.next()?.starts_with('Z'),
    })
}
