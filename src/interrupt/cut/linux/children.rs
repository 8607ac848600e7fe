//! Finds the child process that a thread waits for, by `wait` or through a pipe.

use std::cell::OnceCell;
use std::fs;

use rustix::process::{Pid, getpgrp, test_kill_process};

use super::rules::{list, printable};
use crate::process::kill_tree_of;
use crate::sys::processes::{self, Identity, Process, own_pid};
use crate::sys::threads::ThreadId;
use crate::sys::threads::descriptors::Pipe;
use crate::sys::threads::snapshot::started_by;
use crate::sys::threads::syscalls::Children;

/// One thing that a thread waits on, and that may lead to children.
pub(super) enum Link {
    Children(Vec<Identity>),
    /// Its holders are looked for after the proof. That search is slow, and a thread that reads
    /// steady output would never stay blocked for long enough.
    Pipe(Pipe),
}

pub(super) enum Found {
    None,
    /// The processes that the wait depends on.
    Awaited(Vec<Identity>),
    /// The wait would end for any of these, so it may be a supervisor's that serves others.
    Several(Vec<Identity>),
}

/// The link to one process, which leads nowhere unless that is a running child of ours.
pub(super) fn to_child(pid: i32) -> Link {
    let child = processes::find(pid).filter(is_running_child);
    Link::Children(child.iter().map(|child| child.identity).collect())
}

/// The children that a `wait` call of `thread` can be meant for.
pub(super) fn awaited(thread: ThreadId, accepted: Children) -> Vec<Link> {
    let own_group = getpgrp().as_raw_pid();
    let group = match accepted {
        Children::One(pid) => return vec![to_child(pid)],
        Children::Any => None,
        Children::Group(0) => Some(own_group),
        Children::Group(group) => Some(group),
    };
    let is_accepted =
        |it: &Process| is_running_child(it) && group.is_none_or(|group| it.group == group);
    if group.is_some_and(|group| group != own_group) {
        // A group of its own is one job, whichever thread started it.
        let members = children_of(own_pid()).into_iter().filter(is_accepted);
        return vec![Link::Children(members.map(|it| it.identity).collect())];
    }
    // The call would take another thread's child too, but that child is not this work's.
    let started_here = started_by(thread).unwrap_or_default().into_iter();
    let candidates = started_here.filter_map(processes::find).filter(is_accepted);
    candidates
        .map(|it| Link::Children(vec![it.identity]))
        .collect()
}

fn is_running_child(process: &Process) -> bool {
    process.parent == own_pid() && !process.has_exited
}

pub(super) fn behind(links: &[Link]) -> Found {
    let search = PipeSearch::default();
    let follow = |link: &Link| match link {
        Link::Children(children) => children.clone(),
        Link::Pipe(pipe) => search.holders(*pipe),
    };
    let groups: Vec<Vec<Identity>> = links.iter().map(follow).collect();
    let mut all = groups.concat();
    all.sort_by_key(|process| process.pid);
    all.dedup();
    if all.is_empty() {
        Found::None
    } else if groups.iter().any(|group| group.len() == all.len()) {
        // One link leads to them all, as a pipe does that ends only when its last writer has gone.
        Found::Awaited(all)
    } else {
        Found::Several(all)
    }
}

impl Found {
    pub(super) fn describe(&self, otherwise: String) -> String {
        match self {
            Found::None => otherwise,
            Found::Awaited(processes) => format!("child process {}", list(processes, name)),
            Found::Several(processes) => {
                let (count, names) = (processes.len(), list(processes, name));
                format!("any of {count} child processes: {names}")
            }
        }
    }

    /// Kills the trees of the awaited processes, and says whether any was ours to kill.
    pub(super) fn kill(self) -> bool {
        let Found::Awaited(mut processes) = self else {
            return false;
        };
        // One that has become another user, as under `sudo`, is out of reach.
        let may_signal = |pid| test_kill_process(pid).is_ok();
        processes.retain(|process| Pid::from_raw(process.pid).is_some_and(may_signal));
        for &process in &processes {
            kill_tree_of(process);
        }
        !processes.is_empty()
    }
}

/// Looks for the holders of pipes, from the nearest processes outwards. Each list is read only if it
/// is needed, and only once however many pipes a set has.
#[derive(Default)]
struct PipeSearch {
    children: OnceCell<Vec<Process>>,
    descendants: OnceCell<Vec<Process>>,
    possible_orphans: OnceCell<Vec<Process>>,
}

impl PipeSearch {
    fn holders(&self, pipe: Pipe) -> Vec<Identity> {
        let among = |processes: &[Process]| {
            let identities = processes.iter().map(|process| process.identity);
            let holders: Vec<_> = identities.filter(|it| pipe.leads_to(it.pid)).collect();
            (!holders.is_empty()).then_some(holders)
        };
        let children = self.children.get_or_init(|| children_of(own_pid()));
        let descendants = || self.descendants.get_or_init(|| descendants(children));
        let orphans = || {
            self.possible_orphans
                .get_or_init(|| possible_orphans(children))
        };
        among(children)
            .or_else(|| among(descendants()))
            .or_else(|| among(orphans()))
            .unwrap_or_default()
    }
}

/// With those that have exited and have yet to be reaped.
fn children_of(parent: i32) -> Vec<Process> {
    let mut children = match processes::children(parent) {
        Some(pids) => pids.into_iter().filter_map(processes::find).collect(),
        None => processes::all(),
    };
    children.retain(|process| process.parent == parent);
    // A thread that exits hands its children to another, so one may have been listed twice.
    children.sort_by_key(|process| process.identity.pid);
    children.dedup_by_key(|process| process.identity.pid);
    children
}

fn descendants(children: &[Process]) -> Vec<Process> {
    let (mut unvisited, mut found) = (children.to_vec(), Vec::new());
    while let Some(parent) = unvisited.pop() {
        let children = children_of(parent.identity.pid);
        unvisited.extend(&children);
        found.extend(children);
    }
    found
}

/// Every process that one of our exited children could have left behind.
///
/// An orphan has lost the parent that would show whose it is. But if it is no older than a child of
/// ours that has yet to be reaped, and its output is our pipe, it is taken to have come from there.
fn possible_orphans(children: &[Process]) -> Vec<Process> {
    let exited = children.iter().filter(|child| child.has_exited);
    let Some(earliest) = exited.map(|child| child.identity.started).min() else {
        return Vec::new();
    };
    let mut table = processes::all();
    table.retain(|it| it.identity.started >= earliest && it.identity.pid != own_pid());
    table
}

fn name(process: &Identity) -> String {
    let pid = process.pid;
    match fs::read(format!("/proc/{pid}/comm")) {
        Ok(program) => format!("{pid} ({})", printable(program.trim_ascii_end())),
        Err(_) => pid.to_string(),
    }
}
