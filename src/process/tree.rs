//! Finds a child's descendants and signals them. The module above states the rules.

use std::collections::{HashMap, HashSet};
use std::process;

use rustix::process::{Pid, Signal};

use crate::sys::processes::{self, Identity, Process};

/// Bounds the search where something that we may not signal keeps starting things that we may.
const MAX_ROUNDS: usize = 64;

pub(super) struct Tree {
    /// Kept once found, since a member loses its place when its parent exits.
    members: HashSet<Identity>,
    /// The members that may still be running, and are in our reach.
    awaited: Vec<Identity>,
    /// No descendant is older than the child.
    since: u64,
    mark: Option<String>,
    pipes: Vec<u64>,
}

impl Tree {
    pub(super) fn new(child: Option<Pid>, mark: Option<String>, pipes: Vec<u64>) -> Tree {
        let child = child.and_then(|pid| processes::find(pid.as_raw_pid()));
        let child = child.map(|process| process.identity);
        Tree {
            members: child.into_iter().collect(),
            awaited: Vec::new(),
            since: child.map_or(0, |child| child.started),
            mark,
            pipes,
        }
    }

    /// `false` if it found nobody to signal.
    pub(super) fn terminate(&mut self) -> bool {
        self.freeze();
        self.signal_all(Signal::TERM);
        let reached = !self.awaited.is_empty();
        self.signal_all(Signal::CONT);
        reached
    }

    pub(super) fn kill(&mut self) {
        self.freeze();
        self.signal_all(Signal::KILL);
        // A thread that had not yet seen its process stop may have started one more.
        self.spread(Signal::KILL);
    }

    pub(super) fn is_running(&mut self) -> bool {
        while self.awaited.pop_if(|member| !member.is_running()).is_some() {}
        !self.awaited.is_empty()
    }

    /// Takes in the members that have appeared, and says whether there were any.
    pub(super) fn grow(&mut self) -> bool {
        let found = self.search();
        self.awaited.extend(&found);
        !found.is_empty()
    }

    /// Stops every member. Killing them as they are found would orphan a child that was started
    /// between the search and the signal.
    fn freeze(&mut self) {
        self.signal_all(Signal::STOP);
        self.spread(Signal::STOP);
    }

    fn signal_all(&mut self, signal: Signal) {
        let members = self.members.iter().copied();
        self.awaited = members.filter(|member| member.signal(signal)).collect();
    }

    /// Signals new members until there are none.
    fn spread(&mut self, signal: Signal) {
        for _ in 0..MAX_ROUNDS {
            let found = self.search();
            if found.is_empty() {
                return;
            }
            (self.awaited).extend(found.into_iter().filter(|member| member.signal(signal)));
        }
    }

    /// Returns the members that were not yet known.
    fn search(&mut self) -> Vec<Identity> {
        let mut table = processes::all();
        let own_pid = process::id().cast_signed();
        table.retain(|it| it.identity.started >= self.since && it.identity.pid != own_pid);
        let roots = table.iter().map(|process| process.identity);
        let roots = roots.filter(|it| self.members.contains(it) || self.bears_trace(it.pid));
        let mut found = with_juniors(roots.collect(), &table);
        found.retain(|member| self.members.insert(*member));
        found
    }

    fn bears_trace(&self, pid: i32) -> bool {
        let is_marked = |mark| processes::has_variable(pid, mark);
        self.mark.as_deref().is_some_and(is_marked) || processes::writes_to(pid, &self.pipes)
    }
}

/// Adds every process whose parent, group leader or session leader is listed. May repeat some.
fn with_juniors(mut found: Vec<Identity>, table: &[Process]) -> Vec<Identity> {
    let mut juniors: HashMap<i32, Vec<Identity>> = HashMap::new();
    for process in table {
        for elder in process.elders {
            juniors.entry(elder).or_default().push(process.identity);
        }
    }
    let mut next = 0;
    while let Some(elder) = found.get(next) {
        found.extend(juniors.remove(&elder.pid).unwrap_or_default());
        next += 1;
    }
    found
}
