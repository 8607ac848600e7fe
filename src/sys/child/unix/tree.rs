//! Starts a child, and signals it and its descendants.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::{Child, Command, ExitStatus};
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use super::mark::Mark;
use super::members::{Members, adopts_orphans};
use super::terminal::Modes;
use super::{ExitEvent, PipeReader, PipeWriter};
use crate::primitives::{self, now};
use crate::sys::child::{ProcessTree, Role, Spawned, pause_while};
use crate::sys::processes::{self, Identity, Process};

/// Bounds the search where something that we may not signal keeps starting things that we may.
const MOST_SEARCHES: usize = 64;
/// How long a process that has no descriptor left waits for one, to read the table of processes.
const WAIT_FOR_DESCRIPTOR: Duration = Duration::from_millis(250);

pub(crate) fn spawn(command: &mut Command, role: Role) -> io::Result<Spawned> {
    let (modes, mark, began) = (Modes::save(role), Mark::new(), now());
    let mut members = Members::new(mark, processes::start_time_now());
    let mut child = mark.spawn(command)?;
    let (id, pid) = (child.id(), Pid::from_child(&child));
    let stdin = child.stdin.take().map(OwnedFd::from);
    let stdout = child.stdout.take().map(OwnedFd::from);
    let stderr = child.stderr.take().map(OwnedFd::from);
    let inodes = || {
        let stats = stdout.iter().chain(&stderr).flat_map(rustix::fs::fstat);
        stats.map(|stat| stat.st_ino as _).collect()
    };
    members.mark_new_child(pid.as_raw_pid(), began, &inodes);
    let mut tree = Tree::new(members, modes);
    let pidfd = processes::pidfd(pid).map(Arc::new);
    let has_pidfd = pidfd.is_some();
    tree.child = Some(OwnChild {
        inner: child,
        pidfd,
    });
    if !has_pidfd {
        tree.identify_child();
    }
    Ok(Spawned {
        id,
        tree: Box::new(tree),
        stdin: stdin.map(PipeWriter::new),
        stdout: stdout.map(PipeReader::new),
        stderr: stderr.map(PipeReader::new),
    })
}

/// The tree of a process that other code has spawned, and will reap.
#[cfg(target_os = "linux")]
pub(crate) fn adopt(root: Identity) -> Box<dyn ProcessTree> {
    let mut members = Members::new(Mark::new(), root.started);
    if let Some(root) = root.look_up() {
        members.set_root(root);
    }
    members.add_descendants(0);
    let modes = Modes::before_prompt_by(members.list());
    Box::new(Tree::new(members, modes))
}

struct Tree {
    /// `None` once it has been reaped, and for an adopted tree.
    child: Option<OwnChild>,
    /// How the child ended. `Some(None)` if something else has reaped it.
    status: Option<Option<ExitStatus>>,
    members: Members,
    /// How many of the members have been sent `SIGKILL`.
    killed: usize,
    /// The members that have been signalled, and were running when last seen.
    dying: Vec<Identity>,
    child_is_dying: bool,
    /// Whether a member may run code of its own on `SIGTERM`.
    has_handler: bool,
    modes: Option<Modes>,
}

/// The child itself, which can be signalled even if the table of processes cannot be read.
struct OwnChild {
    inner: Child,
    /// Until the child has been looked up in the table, this tells it from a later owner of its pid.
    pidfd: Option<Arc<OwnedFd>>,
}

impl OwnChild {
    fn pid(&self) -> Pid {
        Pid::from_child(&self.inner)
    }
}

/// Whether a child of this process has exited, without reaping it. `None` if it is no longer ours:
/// where `SIGCHLD` is ignored, the system reaps it.
fn has_exited(child: Pid) -> Option<bool> {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    Some(waitid(WaitId::Pid(child), options).ok()?.is_some())
}

impl Tree {
    fn new(members: Members, modes: Option<Modes>) -> Tree {
        Tree {
            child: None,
            status: None,
            members,
            killed: 0,
            dying: Vec::new(),
            child_is_dying: false,
            has_handler: false,
            modes,
        }
    }

    /// Looks the child up in the table. Most children end by themselves, so this waits until it is
    /// needed if a pidfd can vouch for the pid then.
    fn identify_child(&mut self) {
        let Some(child) = &mut self.child else {
            return;
        };
        // A process at its limit needs this descriptor for the search, and waits can do without it.
        if child
            .pidfd
            .take()
            .is_some_and(|pidfd| processes::is_reaped(pidfd.as_fd()))
        {
            self.child = None;
            self.status = Some(None);
        } else if self.members.root().is_none()
            && let Some(root) = processes::find(child.pid().as_raw_pid())
            && root.parent == processes::own_pid()
        {
            self.members.set_root(root);
        }
    }

    /// The child's pid, if it is running. This works even if the table cannot be read.
    fn running_child(&self) -> Option<Pid> {
        let (pid, root) = (self.child.as_ref()?.pid(), self.members.root());
        let is_root = |owner: Process| root.is_none_or(|root| root == owner.identity);
        let is_running =
            has_exited(pid) == Some(false) && processes::find(pid.as_raw_pid()).is_none_or(is_root);
        is_running.then_some(pid)
    }

    /// Says whether the child was still running.
    fn signal_child(&mut self, signal: Signal) -> io::Result<bool> {
        self.child_is_dying = false;
        match self.running_child().map(|pid| kill_process(pid, signal)) {
            None | Some(Err(Errno::SRCH)) => {}
            Some(Err(error)) => return Err(error.into()),
            Some(Ok(())) => self.child_is_dying = true,
        }
        Ok(self.child_is_dying)
    }

    /// Kills the members that have yet to be killed, and their descendants.
    fn kill_members(&mut self) -> bool {
        let dying = self.dying.len();
        while let Some(&member) = self.members.list().get(self.killed) {
            self.killed += 1;
            self.members.add_children_of(member.identity);
            if member.identity.signal(Signal::KILL).is_ok() {
                self.dying.push(member.identity);
                // A fork that was under way when it got the mark may have finished since.
                self.members.add_children_of(member.identity);
            }
        }
        self.dying.len() > dying
    }

    /// Notes whether any of the members from `start` on handles `SIGTERM`.
    fn look_for_handlers(&mut self, start: usize) {
        let mut members = self.members.list()[start..].iter();
        self.has_handler |= members.any(|it| processes::may_handle_term(it.identity.pid));
    }

    /// Sends `SIGTERM` to the members from `start` on.
    fn ask_to_exit(&mut self, start: usize) {
        let child = self.child.as_ref().and(self.members.root());
        for member in self.members.list()[start..].iter().map(|it| it.identity) {
            // The child has had its own, and many programs take a second one as "exit now".
            let was_asked = Some(member) == child || member.signal(Signal::TERM).is_ok();
            if was_asked {
                // A stopped process would not run its handler.
                let _ = member.signal(Signal::CONT);
            }
            if was_asked && Some(member) != child {
                self.dying.push(member);
            }
        }
    }
}

impl ProcessTree for Tree {
    fn try_wait(&mut self) -> io::Result<Option<ExitStatus>> {
        if let Some(child) = &mut self.child {
            self.status = match child.inner.try_wait() {
                Ok(None) => return Ok(None),
                Ok(status) => Some(status),
                Err(error) if Errno::from_io_error(&error) == Some(Errno::CHILD) => Some(None),
                Err(error) => return Err(error),
            };
            self.child = None;
        }
        match self.status {
            Some(None) => Err(io::Error::other(
                "it has exited, but its status is lost: SIGCHLD is ignored, or other code reaped it",
            )),
            status => Ok(status.flatten()),
        }
    }

    fn exit_event(&self) -> Option<ExitEvent> {
        let pidfd = self.child.as_ref()?.pidfd.clone()?;
        Some(pidfd as Arc<dyn AsFd + Send + Sync>)
    }

    fn terminate(&mut self) -> bool {
        self.identify_child();
        pause_while(WAIT_FOR_DESCRIPTOR, processes::lacks_descriptors);
        self.members.forget_reaped();
        let has_lists = self.members.add_descendants(0);
        self.look_for_handlers(0);
        // What a handler starts is part of the clean-up, and must not be asked to exit too. It could
        // not be told apart later, so a tree with a handler is searched before it is signalled.
        if self.has_handler || !has_lists {
            self.members.search();
            self.look_for_handlers(0);
            self.members.add_descendants(0);
        }
        let reached_child = self.signal_child(Signal::TERM).unwrap_or(false);
        self.ask_to_exit(0);
        if !self.has_handler {
            self.find_more();
        }
        reached_child || !self.dying.is_empty()
    }

    fn kill_child(&mut self) -> io::Result<bool> {
        self.identify_child();
        if !processes::lacks_descriptors() {
            self.members.forget_reaped();
            self.members.prepare_for_orphans();
        }
        let reached_child = self.signal_child(Signal::KILL);
        self.dying.clear();
        let reached_others = self.kill_members();
        Ok(reached_child? || reached_others)
    }

    fn kill_rest(&mut self) -> bool {
        // The thread that stopped the scope may still hold a descriptor that it is about to close.
        if processes::lacks_descriptors() {
            pause_while(WAIT_FOR_DESCRIPTOR, processes::lacks_descriptors);
            self.killed = 0;
        }
        if self.killed == 0 {
            self.identify_child();
        }
        let mut reached = self.kill_members();
        for _ in 0..MOST_SEARCHES {
            if !self.members.search() {
                break;
            }
            reached |= self.kill_members();
        }
        reached
    }

    fn is_dying(&mut self) -> bool {
        if self.child_is_dying && self.running_child().is_some() {
            return true;
        }
        while self.dying.pop_if(|member| !member.is_running()).is_some() {}
        !self.dying.is_empty()
    }

    fn find_more(&mut self) -> bool {
        let known = self.members.list().len();
        let found = self.members.search();
        if self.has_handler {
            let new = self.members.list()[known..].iter();
            self.dying.extend(new.map(|member| member.identity));
        } else {
            self.look_for_handlers(known);
            self.ask_to_exit(known);
        }
        found
    }

    /// The first process of a container is given every orphan. Our kill made these, and nothing else
    /// in the program knows of them, so each would hold its pid for good.
    fn reap_orphans(&mut self) {
        if !adopts_orphans() {
            return;
        }
        // Whoever spawned the root reaps it, and wants its status.
        let (root, child) = (self.members.root(), self.child.as_ref().map(OwnChild::pid));
        for member in self.members.list().iter().map(|it| it.identity) {
            if Some(member) != root
                && let Some(pid) = Pid::from_raw(member.pid).filter(|&pid| Some(pid) != child)
                && member
                    .look_up()
                    .is_some_and(|it| it.parent == processes::own_pid())
            {
                let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG;
                let _ = waitid(WaitId::Pid(pid), options);
            }
        }
    }

    fn restore_terminal(&mut self) {
        if let Some(modes) = self.modes.take() {
            modes.restore();
        }
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        if matches!(self.try_wait(), Ok(None))
            && let Some(OwnChild { mut inner, .. }) = self.child.take()
        {
            // It is out of our reach, or stuck in the kernel, but it should not become a zombie.
            let _ = primitives::spawn("hardstop-reaper", None, move || drop(inner.wait()));
        }
    }
}
