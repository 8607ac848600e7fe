//! Finds a child's descendants and signals them. The module above states the rules.

use std::collections::HashSet;
use std::time::Duration;

use rustix::process::{Pid, Signal};

use super::census::{Census, Entry};
use super::pauses::pause_while;
use crate::primitives::now;
use crate::sys::processes::{self, Identity};

/// Bounds the search where something that we may not signal keeps starting things that we may.
const MAX_ROUNDS: usize = 64;
/// How long the members get, in all, to come to a halt once they have been sent `SIGSTOP`.
const HALTING: Duration = Duration::from_millis(500);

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
        let (give_up, mut halted) = (now().plus(HALTING), 0);
        for _ in 0..MAX_ROUNDS {
            if signal == Signal::STOP {
                // One that still runs may be inside `fork`, with a child that no search shows yet.
                for member in &self.awaited[halted..] {
                    pause_while(give_up.since(now()), || member.is_runnable());
                }
                halted = self.awaited.len();
            }
            let found = self.search();
            if found.is_empty() {
                return;
            }
            (self.awaited).extend(found.into_iter().filter(|member| member.signal(signal)));
        }
    }

    /// Returns the members that were not yet known.
    fn search(&mut self) -> Vec<Identity> {
        let census = Census::fresh();
        let is_young = |identity: &Identity| identity.started >= self.since;
        let is_root = |entry: &&Entry| {
            self.members.contains(&entry.identity)
                || is_young(&entry.identity) && self.is_traced(entry)
        };
        let roots = census.entries().iter().filter(is_root);
        let mut unvisited: Vec<Identity> = roots.map(|entry| entry.identity).collect();
        let (mut visited, mut found) = (HashSet::new(), Vec::new());
        while let Some(member) = unvisited.pop() {
            if visited.insert(member) {
                unvisited.extend(census.juniors(member).iter().copied().filter(is_young));
                found.push(member);
            }
        }
        found.retain(|member| self.members.insert(*member));
        found
    }

    fn is_traced(&self, entry: &Entry) -> bool {
        self.mark.as_ref().is_some_and(|mark| entry.has_mark(mark))
            || self.pipes.iter().any(|&pipe| entry.writes_to(pipe))
    }
}
