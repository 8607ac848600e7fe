//! Gives a child that has just been spawned the limit that marks its tree.
//!
//! The child may get a processor before this thread does, and fork. So the limit is also passed on to
//! whatever it has forked by then. This early, nobody else has had the chance to join the child's
//! group or to be sent its pipes, so those count as evidence too.

use std::fs;
use std::time::Duration;

use super::{Cursor, MOST_READINGS, Members};
use crate::primitives::Time;
use crate::sys::child::pause_while;
use crate::sys::processes::{self, Process, cpu_time, is_busy, own_pid};

/// Loading a program takes more processor time than this, so a younger child is not forking.
const TOO_YOUNG_TO_FORK: Duration = Duration::from_micros(250);
/// A process that has only just started is small, and forks in less processor time than this.
const LONGEST_FORK: Duration = Duration::from_micros(500);
/// How long to wait for a process that may be forking to be given a processor.
const LONGEST_WAIT: Duration = Duration::from_millis(20);

impl Members {
    /// Marks the child `pid`, whose spawn `began` a moment ago. `pipes` gives the inode numbers of the
    /// pipes that are its stdout and stderr.
    pub(in super::super) fn mark_new_child(
        &mut self,
        pid: i32,
        began: Time,
        pipes: &dyn Fn() -> Vec<u64>,
    ) {
        self.is_marked = self.mark.set_limit_of(pid);
        let since_spawn = Cursor::of_child(pid, began);
        self.since_spawn = Some(since_spawn);
        let mut marked_late = Vec::new();
        // gVisor counts in ticks of 10 ms, so zero tells nothing.
        if cpu_time(pid).is_some_and(|used| used.is_zero() || used > TOO_YOUNG_TO_FORK) {
            marked_late.push(pid);
        }
        for _ in 0..MOST_READINGS {
            marked_late.extend(self.mark_early_forks(pid, since_spawn, pipes));
            if marked_late.is_empty() || !self.is_marked {
                break;
            }
            wait_for_forks(marked_late.drain(..));
        }
        // The limit leads to them from now on, and where start times are unknown, pids would go stale.
        if self.is_marked {
            let root = self.root;
            self.retain(|member| Some(member) == root);
        }
    }

    /// Returns the pids of the descendants that lacked the limit.
    fn mark_early_forks(
        &mut self,
        pid: i32,
        since_spawn: Cursor,
        pipes: &dyn Fn() -> Vec<u64>,
    ) -> Vec<i32> {
        let reading = since_spawn.read_or_guess();
        if reading.processes.is_empty() {
            return Vec::new();
        }
        // Where `SIGCHLD` is ignored, the child may be gone already.
        if self.root.is_none()
            && let Some(child) = processes::find(pid).filter(|it| it.parent == own_pid())
        {
            self.set_root(child);
        }
        let known = self.list.len();
        self.add_from(&reading, |members, process| {
            members.has_member(process.group, process)
                || members.carries_mark(process)
                || writes_to_any(process, &pipes())
        });
        let found = self.list[known..].iter().map(|member| member.identity.pid);
        let lacks_limit = |&pid: &i32| self.mark.is_limit_of(pid) != Some(true);
        let unmarked = found.filter(lacks_limit);
        unmarked
            .filter(|&pid| self.mark.set_limit_of(pid))
            .collect()
    }
}

/// A fork copies the limits long before its child shows in the table. So one that was under way when
/// these processes were marked gives an unmarked child, which a search sees only once it has ended.
fn wait_for_forks(pids: impl Iterator<Item = i32>) {
    let mut busy: Vec<_> = pids.map(|pid| (pid, cpu_time(pid))).collect();
    pause_while(LONGEST_WAIT, || {
        busy.retain(|&(pid, before)| {
            let used = cpu_time(pid).zip(before);
            used.is_some_and(|(now, before)| now < before + LONGEST_FORK) && is_busy(pid)
        });
        !busy.is_empty()
    });
}

/// Whether its stdout or stderr is one of the pipes with these inode numbers.
fn writes_to_any(process: &Process, pipes: &[u64]) -> bool {
    let pid = process.identity.pid;
    let mut outputs = (1..=2).flat_map(|fd| fs::read_link(format!("/proc/{pid}/fd/{fd}")));
    outputs.any(|output| {
        let is_named = |inode: &u64| *output.as_os_str() == *format!("pipe:[{inode}]");
        pipes.iter().any(is_named)
    })
}
