//! One child, from its start until it is reaped.
//!
//! Reaping is the last thing done, so whenever the child's pid is signalled, it is still the child's.

use std::io;
use std::os::fd::AsFd;
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use super::command::{self, Mode};
use super::pauses::{Pauses, pause_while};
use super::pipes::{Input, Pipes};
use super::tree::Tree;
use super::{ErrorKind, Runner};
use crate::io::wait::Waiter;
use crate::primitives::{self, Time, now};
use crate::scope::{check_now, shield, with_timeout};
use crate::sys::processes::{exit_handle, lacks_descriptors};

/// How long killed processes get to be gone. One that is stuck in the kernel can take for ever.
const DYING: Duration = Duration::from_secs(1);
/// How long a process that has no descriptor left waits for one, to read the table of processes.
const STARVING: Duration = Duration::from_millis(250);

pub(super) struct Running<'a> {
    child: Child,
    mark: Option<String>,
    pipes: Pipes<'a>,
    /// Given up before the tree is looked for, which needs a descriptor.
    waiter: Option<Waiter>,
    max_output: usize,
}

impl<'a> Running<'a> {
    pub(super) fn start(runner: &'a Runner, command: &mut Command, mode: Mode) -> io::Result<Self> {
        check_now()?;
        let waiter = Some(Waiter::new()?);
        let input = runner.stdin.as_deref().map(Input::new).transpose()?;
        let childs_end = input.as_ref().map(Input::childs_end).transpose()?;
        let (mut child, mark) = command::spawn(command, mode, childs_end)?;
        let max_output = runner.max_output;
        let pipes = Pipes::new(&mut child, input, max_output);
        Ok(Running {
            child,
            mark,
            pipes,
            waiter,
            max_output,
        })
    }

    /// Returns how it ended, with its stdout and stderr.
    pub(super) fn finish(
        mut self,
        grace: Duration,
    ) -> (Result<ExitStatus, ErrorKind>, [Vec<u8>; 2]) {
        let outcome = self.wait();
        if outcome.is_err() {
            self.end_tree(grace);
        }
        let captured = self.pipes.take_captured();
        if outcome.is_err() && matches!(self.child.try_wait(), Ok(None)) {
            // It may be out of our reach, but it should not become a zombie.
            let mut child = self.child;
            let _ = primitives::spawn("hardstop-reaper", None, move || drop(child.wait()));
        }
        (outcome, captured)
    }

    fn wait(&mut self) -> Result<ExitStatus, ErrorKind> {
        let waiter = self.waiter.take().expect("a child is waited for once");
        while self.pipes.has_open_output() {
            self.pipes.pump(&waiter, None, Time::NEVER)?;
            if self.pipes.has_overflowed() {
                let limit = self.max_output;
                return Err(ErrorKind::TooLarge { limit });
            }
        }
        let (mut handle, mut pauses) = (None, Pauses::default());
        loop {
            if let Some(status) = self.child.try_wait()? {
                return Ok(status);
            }
            let handle = handle.get_or_insert_with(|| exit_handle(Pid::from_child(&self.child)));
            let handle = handle.as_ref().map(AsFd::as_fd);
            let until = handle.map_or_else(|| pauses.next_end(), |_| Time::NEVER);
            self.pipes.pump(&waiter, handle, until)?;
        }
    }

    fn end_tree(&mut self, grace: Duration) {
        // The thread that stopped the scope may still hold the waiter's descriptor.
        pause_while(STARVING, lacks_descriptors);
        let pid = Pid::from_child(&self.child);
        let own_pid = peek(pid).map(|_| pid);
        let mut tree = Tree::new(own_pid, self.mark.take(), self.pipes.output_inodes());
        if !grace.is_zero() {
            if !tree.terminate() {
                signal_child(pid, Signal::TERM);
            }
            // A failure only cuts the grace short.
            let _ = shield(|| with_timeout(grace, || self.pump_until_gone(&mut tree)));
        }
        tree.kill();
        let killed = signal_child(pid, Signal::KILL);
        pause_while(DYING, || {
            tree.is_running() || killed && peek(pid) == Some(false)
        });
        self.pipes.drain();
    }

    fn pump_until_gone(&mut self, tree: &mut Tree) -> io::Result<()> {
        let (waiter, mut pauses) = (Waiter::new()?, Pauses::default());
        // What a handler of `SIGTERM` starts gets the rest of the grace too.
        while peek(Pid::from_child(&self.child)) == Some(false) || tree.is_running() || tree.grow()
        {
            let until = pauses.next_end();
            while now() < until {
                self.pipes.pump(&waiter, None, until)?;
            }
        }
        Ok(())
    }
}

/// Kills a child of this process that other code spawned, and its descendants. It never reaps the
/// child, and does nothing if `pid` is not a child of this process.
#[allow(dead_code)]
pub(crate) fn kill_tree(pid: i32) {
    let Some(pid) = Pid::from_raw(pid.max(0)).filter(|&pid| peek(pid).is_some()) else {
        return;
    };
    Tree::new(Some(pid), None, Vec::new()).kill();
    signal_child(pid, Signal::KILL);
}

/// Kills a process that other code spawned, and its descendants. It never reaps the process.
#[allow(dead_code)]
pub(crate) fn kill_tree_of(root: crate::sys::processes::Identity) {
    if root.is_running() {
        Tree::new(Pid::from_raw(root.pid), None, Vec::new()).kill();
    }
}

/// Reaches the child even if the table of processes cannot be read.
fn signal_child(pid: Pid, signal: Signal) -> bool {
    peek(pid).is_some() && kill_process(pid, signal).is_ok()
}

/// Whether the child has exited, without reaping it. `None` if it is no longer ours: where `SIGCHLD`
/// is ignored, the system reaps it.
fn peek(pid: Pid) -> Option<bool> {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    Some(waitid(WaitId::Pid(pid), options).ok()?.is_some())
}
