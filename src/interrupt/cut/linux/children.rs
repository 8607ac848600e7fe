//! Finds the child process that a thread waits for, by `wait` or through a pipe.

use std::collections::HashMap;
use std::{fs, iter};

use rustix::process::{Pid, getpgid, getpgrp};

use super::rules::{list, printable};
use crate::process::kill_tree_of;
use crate::sys::processes::{self, Identity, Process};
use crate::sys::threads::ThreadId;
use crate::sys::threads::descriptors::Pipe;
use crate::sys::threads::snapshot::{all_threads, children};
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

/// The running child of this process that has that pid.
pub(super) fn child(pid: i32) -> Option<Identity> {
    let process = processes::find(pid).filter(|it| is_child(it) && !it.has_exited)?;
    Some(process.identity)
}

/// The children that a `wait` call of `thread` can be meant for.
pub(super) fn awaited(thread: ThreadId, accepted: Children) -> Vec<Link> {
    let own_group = getpgrp().as_raw_pid();
    let group = match accepted {
        Children::One(pid) => return vec![Link::Children(child(pid).into_iter().collect())],
        Children::Any => None,
        Children::Group(0) => Some(own_group),
        Children::Group(group) => Some(group),
    };
    let is_accepted = |&pid: &i32| group.is_none() || group_of(pid) == group;
    if group.is_some_and(|group| group != own_group) {
        // A group of its own is one job, whichever thread started it.
        let members = all_children().into_iter().filter(is_accepted);
        return vec![Link::Children(members.filter_map(child).collect())];
    }
    // The call would take another thread's child too, but that child is not this work's.
    let started_here = children(thread).unwrap_or_default().into_iter();
    let candidates = started_here.filter(is_accepted).filter_map(child);
    candidates.map(|it| Link::Children(vec![it])).collect()
}

pub(super) fn behind(links: &[Link]) -> Found {
    let mut search = PipeSearch::default();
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

    /// Kills the trees of the awaited processes, and says whether there were any.
    pub(super) fn kill(self) -> bool {
        let Found::Awaited(processes) = self else {
            return false;
        };
        for process in processes {
            kill_tree_of(process);
        }
        true
    }
}

/// Reads each list of processes at most once, however many pipes a set holds.
#[derive(Default)]
struct PipeSearch {
    children: Option<Vec<i32>>,
    descendants: Option<Vec<Identity>>,
}

impl PipeSearch {
    fn holders(&mut self, pipe: Pipe) -> Vec<Identity> {
        let children = self.children.get_or_insert_with(all_children);
        let holders = children.iter().filter_map(|&pid| {
            // The identity comes first, so that it cannot be that of a later owner of the pid.
            child(pid).filter(|_| pipe.leads_to(pid))
        });
        let holders: Vec<Identity> = holders.collect();
        if !holders.is_empty() || children.is_empty() {
            return holders;
        }
        // The child has exited, or has left the pipe to a process that it started.
        let descendants = self.descendants.get_or_insert_with(possible_descendants);
        let holders = descendants.iter().filter(|it| pipe.leads_to(it.pid));
        holders.copied().collect()
    }
}

/// Our descendants, and every process that one of our exited children could have left behind.
///
/// An orphan has lost the parent that would show whose it is. But if it is no older than a child of
/// ours that has yet to be reaped, and its output is our pipe, it is taken to have come from there.
fn possible_descendants() -> Vec<Identity> {
    let table = processes::all();
    let parents: HashMap<i32, i32> = table
        .iter()
        .map(|it| (it.identity.pid, it.parent))
        .collect();
    let is_descendant = |process: &Process| {
        let ancestors = iter::successors(Some(process.parent), |pid| parents.get(pid).copied());
        // The table was not read at one moment, so a reused pid could make a circle.
        ancestors.take(table.len()).any(|pid| pid == own_pid())
    };
    let exited_children = table.iter().filter(|it| is_child(it) && it.has_exited);
    let earliest_start = exited_children.map(|it| it.identity.started).min();
    let may_be_orphan = |process: &Process| {
        earliest_start.is_some_and(|earliest| process.identity.started >= earliest)
    };
    let running = table
        .iter()
        .filter(|it| !it.has_exited && it.identity.pid != own_pid());
    let candidates = running.filter(|it| may_be_orphan(it) || is_descendant(it));
    candidates.map(|process| process.identity).collect()
}

/// The pids of our children, with those that have exited and have yet to be reaped.
fn all_children() -> Vec<i32> {
    if children(ThreadId::current()).is_err() {
        // The kernel was built without these lists.
        let children = processes::all().into_iter().filter(is_child);
        return children.map(|child| child.identity.pid).collect();
    }
    let threads = all_threads().unwrap_or_default().into_iter();
    let mut pids: Vec<i32> = threads.flat_map(children).flatten().collect();
    // A thread that exits hands its children to another, so one may have been listed twice.
    pids.sort_unstable();
    pids.dedup();
    pids
}

fn name(process: &Identity) -> String {
    let pid = process.pid;
    match fs::read(format!("/proc/{pid}/comm")) {
        Ok(program) => format!("{pid} ({})", printable(program.trim_ascii_end())),
        Err(_) => pid.to_string(),
    }
}

fn group_of(pid: i32) -> Option<i32> {
    Some(getpgid(Some(Pid::from_raw(pid)?)).ok()?.as_raw_pid())
}

fn is_child(process: &Process) -> bool {
    process.parent == own_pid()
}

fn own_pid() -> i32 {
    std::process::id().cast_signed()
}
