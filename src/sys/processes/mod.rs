//! The system's table of processes: `/proc` on Linux, libproc on macOS, and `ps` elsewhere.

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(target_os = "macos", path = "macos.rs")]
#[cfg_attr(not(any(target_os = "linux", target_os = "macos")), path = "ps.rs")]
mod os;

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process};

pub(crate) use os::{all, children, find, has_variable, may_handle_term, start_time_now};
#[cfg(target_os = "linux")]
pub(crate) use os::{cpu_time, is_busy, last_pid, open_files, pid_max, pids};

/// Names one process, even after its pid has been reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Identity {
    pub(crate) pid: i32,
    /// When it started, in the system's own unit, or 0 where that is not known.
    pub(crate) started: u64,
}

/// One row of the table.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Process {
    pub(crate) identity: Identity,
    pub(crate) parent: i32,
    pub(crate) group: i32,
    /// 0 where that is not known.
    pub(crate) session: i32,
    pub(crate) has_exited: bool,
}

pub(crate) fn own_pid() -> i32 {
    std::process::id().cast_signed()
}

/// Whether this process could open nothing now. Nothing here needs more than one descriptor at a
/// time.
pub(crate) fn lacks_descriptors() -> bool {
    let refusal = std::fs::File::open("/").err();
    matches!(
        refusal.as_ref().and_then(Errno::from_io_error),
        Some(Errno::MFILE | Errno::NFILE)
    )
}

/// A descriptor that names one process for good, and is readable once that process has exited.
/// Only Linux has them, from 5.3.
#[cfg(target_os = "linux")]
pub(crate) fn pidfd(pid: Pid) -> Option<OwnedFd> {
    rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::empty()).ok()
}

/// Whether the child that `pidfd` names has been reaped, so that its pid is free for reuse.
#[cfg(target_os = "linux")]
pub(crate) fn is_reaped(pidfd: BorrowedFd<'_>) -> bool {
    use rustix::process::{WaitId, WaitIdOptions, waitid};

    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    matches!(waitid(WaitId::PidFd(pidfd), options), Err(Errno::CHILD))
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn pidfd(_: Pid) -> Option<OwnedFd> {
    None
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn is_reaped(_: BorrowedFd<'_>) -> bool {
    false
}

impl Identity {
    /// Its row of the table, unless it has been reaped.
    pub(crate) fn look_up(self) -> Option<Process> {
        find(self.pid).filter(|process| process.identity == self)
    }

    pub(crate) fn is_running(self) -> bool {
        self.look_up().is_some_and(|process| !process.has_exited)
    }

    /// Fails if the process has exited, or is not ours to signal.
    pub(crate) fn signal(self, signal: Signal) -> io::Result<()> {
        let pid = Pid::from_raw(self.pid).ok_or(Errno::SRCH)?;
        // It is opened before the check, so it cannot name a later owner of the pid.
        let mut handle = pidfd(pid);
        if !self.is_running() {
            // The handle may have taken the last descriptor, which the check needs.
            handle = None;
            if !self.is_running() {
                return Err(Errno::SRCH.into());
            }
        }
        match handle {
            #[cfg(target_os = "linux")]
            Some(handle) => Ok(rustix::process::pidfd_send_signal(handle, signal)?),
            _ => Ok(kill_process(pid, signal)?),
        }
    }
}
