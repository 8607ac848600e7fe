//! Child processes: starting one, ending it with all that it started, and its pipes.
//!
//! Unix and Windows each provide these, with the same methods:
//!
//! | Item | Is |
//! |---|---|
//! | `spawn` | starts a command, and gives a [`ProcessTree`] with the child's pipes |
//! | `stream_settings` | how a command's streams are configured |
//! | `PipeReader`, `PipeWriter` | this process's ends of those pipes, with calls that never block |
//! | `Poller` | waits for pipes and for an `ExitEvent`, until another thread wakes it |
//! | `at_exit` | runs a function when this process exits normally |

#[cfg_attr(unix, path = "unix/mod.rs")]
#[cfg_attr(windows, path = "windows/mod.rs")]
mod os;

use std::process::ExitStatus;
use std::time::Duration;
use std::{io, thread};

use crate::backoff::Backoff;
use crate::primitives::now;

#[cfg(target_os = "linux")]
pub(crate) use os::adopt;
pub(crate) use os::{ExitEvent, PipeReader, PipeWriter, Poller, at_exit, spawn, stream_settings};

/// The pauses between looks at a process, where the system gives no event.
pub(crate) const PAUSES: Backoff =
    Backoff::new(Duration::from_micros(100), Duration::from_millis(10));

/// A child and everything that it has started. It is a trait so that loom can model the rest.
///
/// The methods that signal say whether they found any process that was still running.
pub(crate) trait ProcessTree: Send {
    /// Reaps the child if it has exited.
    fn try_wait(&mut self) -> io::Result<Option<ExitStatus>>;

    /// What a [`Poller`] can wait on for the child's exit. Without one, the caller must poll.
    fn exit_event(&self) -> Option<ExitEvent>;

    /// Asks every process to exit.
    fn terminate(&mut self) -> bool;

    /// Kills the child, and then the descendants that can be found without reading the whole table
    /// of processes. Fails if the child runs on because it is not ours to kill.
    fn kill_child(&mut self) -> io::Result<bool>;

    /// Kills whatever [`kill_child`](ProcessTree::kill_child) has left.
    fn kill_rest(&mut self) -> bool;

    /// Whether a process that was signalled has yet to exit.
    fn is_dying(&mut self) -> bool;

    /// Looks for processes that have been started since the last signal, and counts them as dying.
    fn find_more(&mut self) -> bool;

    /// Undoes what the killed processes did to the terminal's modes.
    fn restore_terminal(&mut self);

    /// Lets the processes run on, even after this process has exited.
    fn release(&mut self) {}
}

/// A child that has just been started.
pub(crate) struct Spawned {
    pub(crate) id: u32,
    pub(crate) tree: Box<dyn ProcessTree>,
    pub(crate) stdin: Option<PipeWriter>,
    pub(crate) stdout: Option<PipeReader>,
    pub(crate) stderr: Option<PipeReader>,
}

/// Whether the child is expected to use the terminal.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    /// The caller waits for it, or it shares our stdin.
    Foreground,
    /// It runs beside this process, which may well change the terminal's modes itself meanwhile.
    Background,
}

/// How one of a command's streams is configured.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Setting {
    Unset,
    Inherit,
    Null,
    Piped,
    /// A file, or another program's pipe.
    Redirected,
}

/// The error for a version of std whose `Command` cannot be read.
fn unreadable_command() -> io::Error {
    let message = "hardstop cannot tell how a `Command` is configured in this version of Rust";
    io::Error::new(io::ErrorKind::Unsupported, message)
}

/// Sleeps while `holds`, but no longer than `longest`. No scope cuts it short.
pub(crate) fn pause_while(longest: Duration, mut holds: impl FnMut() -> bool) {
    let (give_up, mut pauses) = (now().plus(longest), PAUSES);
    while holds() && now() < give_up {
        thread::sleep(pauses.next_pause());
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::Setting::{Inherit, Null, Piped, Redirected, Unset};
    use super::*;

    #[test]
    fn streams_are_read_from_the_command_and_not_from_its_text() {
        let forged = "\n    stdin: Some(\n        MakePipe";
        let mut command = Command::new(forged);
        command.arg(forged).env(forged, forged).current_dir(forged);
        assert_eq!(stream_settings(&command).unwrap(), [Unset; 3]);
        command.stdout(Stdio::piped()).stderr(Stdio::null());
        assert_eq!(stream_settings(&command).unwrap(), [Unset, Piped, Null]);
        let (reader, _writer) = io::pipe().unwrap();
        command.stdin(reader).stdout(Stdio::inherit());
        command.stderr(io::stdout());
        let settings = stream_settings(&command).unwrap();
        assert_eq!(settings, [Redirected, Inherit, Redirected]);
    }
}
