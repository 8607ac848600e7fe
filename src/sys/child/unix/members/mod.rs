//! Which processes belong to a child's tree.
//!
//! A process is a member only on evidence that nothing but a descendant can have:
//!
//! 1. Its parent is a member.
//! 2. It carries the tree's [`Mark`].
//! 3. Its session's leader is a member. A session can only be inherited.
//! 4. Its group's leader is a member, and no other child of this process is in that group. We could
//!    have put one there ourselves, so this rule is used only where the limit could not be set.
//!
//! No process is ever stopped to hold the tree still, since it would stay stopped if we died. In its
//! place, a member gets the mark before its children are listed: what it has forked by then is in
//! the list, and what it forks afterwards inherits the mark.

#[cfg(target_os = "linux")]
mod new_child;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::mark::Mark;
use super::table::{self, Cursor, Reading};
use crate::sys::processes::{self, Identity, Process, own_pid};

/// Bounds the attempts to catch up with a machine that never stops starting processes.
const MOST_READINGS: usize = 4;

pub(super) struct Members {
    /// In the order in which they were found, so a parent comes before its children.
    list: Vec<Process>,
    root: Option<Identity>,
    by_pid: HashMap<i32, Identity>,
    mark: Mark,
    /// Whether the child was given the limit when it started, so that its descendants have it.
    is_marked: bool,
    /// No descendant is older than the child.
    oldest: u64,
    /// Every descendant has come after this.
    since_spawn: Option<Cursor>,
}

impl Members {
    /// A tree that has no process older than `oldest`, and whose root is yet to be set.
    pub(super) fn new(mark: Mark, oldest: u64) -> Members {
        Members {
            list: Vec::new(),
            root: None,
            by_pid: HashMap::new(),
            mark,
            is_marked: false,
            oldest,
            since_spawn: None,
        }
    }

    pub(super) fn set_root(&mut self, root: Process) {
        self.root = Some(root.identity);
        self.oldest = root.identity.started;
        self.insert(root);
    }

    /// Only Linux has a mark that is set after the spawn.
    #[cfg(not(target_os = "linux"))]
    pub(super) fn mark_new_child(
        &mut self,
        _: i32,
        _: crate::primitives::Time,
        _: &dyn Fn() -> Vec<u64>,
    ) {
    }

    /// The child itself, if the table showed it.
    pub(super) fn root(&self) -> Option<Identity> {
        self.root
    }

    pub(super) fn list(&self) -> &[Process] {
        &self.list
    }

    /// Forgets the members that have been reaped, whose pids may name strangers by now.
    pub(super) fn forget_reaped(&mut self) {
        self.retain(|member| member.look_up().is_some());
    }

    fn retain(&mut self, keep: impl Fn(Identity) -> bool) {
        self.list.retain(|member| keep(member.identity));
        let identities = self.list.iter().map(|member| member.identity);
        self.by_pid = identities.map(|it| (it.pid, it)).collect();
    }

    /// Finds the members that the child's death would put out of reach.
    pub(super) fn prepare_for_orphans(&mut self) {
        if self.is_marked {
            if let Some(root) = self.root {
                self.add_children_of(root);
            }
        } else if !self.add_descendants(0) {
            self.search();
        }
    }

    /// Adds the descendants of the members from `start` on. `false` if the system has no lists of
    /// children.
    pub(super) fn add_descendants(&mut self, start: usize) -> bool {
        let (mut next, mut has_lists) = (start, false);
        while let Some(&member) = self.list.get(next) {
            has_lists |= self.add_children_of(member.identity);
            next += 1;
        }
        has_lists
    }

    /// Marks `parent` and adds its children. `false` if they could not be listed.
    pub(super) fn add_children_of(&mut self, parent: Identity) -> bool {
        if parent.look_up().is_none() {
            return false;
        }
        self.mark.set_limit_of(parent.pid);
        let Some(pids) = processes::children(parent.pid) else {
            return false;
        };
        for pid in pids {
            // It may have been orphaned since it was listed, so its parent is not checked again.
            if !self.by_pid.contains_key(&pid)
                && let Some(child) = processes::find(pid)
                && child.identity.started >= parent.started
            {
                self.insert(child);
            }
        }
        true
    }

    /// Looks through the table of processes, and says whether it found new members.
    pub(super) fn search(&mut self) -> bool {
        let (known, mut cursor) = (self.list.len(), self.since_spawn);
        // A process can fork and exit while the table is read, and then neither is in the reading.
        for round in 0..MOST_READINGS {
            let recent = cursor.and_then(Cursor::read);
            let is_up_to_date = recent.as_ref().is_some_and(|it| it.processes.is_empty());
            let reading = recent.map_or_else(table::whole, Arc::new);
            let foreign_groups = self.foreign_groups(&reading);
            self.add_from(&reading, |members, process| {
                let by_group = !members.is_marked
                    && !foreign_groups.contains(&process.group)
                    && members.has_member(process.group, process);
                by_group || members.carries_mark(process)
            });
            cursor = reading.newer;
            // With no cursor, each reading is of the whole table, so two must do.
            if is_up_to_date || (cursor.is_none() && round > 0) {
                break;
            }
        }
        self.list.len() > known
    }

    /// Adds the processes that rule 1 or 3, or `other_evidence`, shows to be members.
    fn add_from(&mut self, reading: &Reading, other_evidence: impl Fn(&Members, &Process) -> bool) {
        let may_belong = |process: &&Process| {
            process.identity.started >= self.oldest && process.identity.pid != own_pid()
        };
        let mut candidates: Vec<&Process> = reading.processes.iter().filter(may_belong).collect();
        // Parents come first in this order, except where the pids wrapped within one clock tick.
        candidates.sort_by_key(|process| (process.identity.started, process.identity.pid));
        let adopts_orphans = adopts_orphans();
        for process in candidates {
            let is_other_child = process.parent == own_pid() && !adopts_orphans;
            if is_other_child || self.by_pid.get(&process.identity.pid) == Some(&process.identity) {
                continue;
            }
            if self.has_member(process.parent, process)
                || self.has_member(process.session, process)
                || other_evidence(self, process)
            {
                self.insert(*process);
            }
        }
    }

    /// Whether `pid`, which `process` names as its parent or a leader, is a member's.
    fn has_member(&self, pid: i32, process: &Process) -> bool {
        self.by_pid.get(&pid).is_some_and(|&member| {
            member.started <= process.identity.started
                && processes::find(pid).is_none_or(|owner| owner.identity == member)
        })
    }

    fn carries_mark(&self, process: &Process) -> bool {
        let pid = process.identity.pid;
        let has_mark = !process.has_exited && self.mark.is_on(pid);
        // The reading may be old enough for the mark to be that of a later owner of the pid.
        has_mark && process.identity.look_up().is_some()
    }

    /// The groups that hold a child of this process which is not a member.
    fn foreign_groups(&self, reading: &Reading) -> HashSet<i32> {
        let is_other_child = |process: &&Process| {
            process.parent == own_pid() && !self.by_pid.contains_key(&process.identity.pid)
        };
        let others = reading.processes.iter().filter(is_other_child);
        others.map(|child| child.group).collect()
    }

    fn insert(&mut self, process: Process) {
        self.by_pid.insert(process.identity.pid, process.identity);
        self.list.push(process);
    }
}

/// Whether an orphaned descendant becomes a child of this process.
#[cfg(target_os = "linux")]
pub(super) fn adopts_orphans() -> bool {
    own_pid() == 1 || rustix::process::child_subreaper().is_ok_and(|reaper| reaper.is_some())
}

#[cfg(not(target_os = "linux"))]
pub(super) fn adopts_orphans() -> bool {
    own_pid() == 1
}
