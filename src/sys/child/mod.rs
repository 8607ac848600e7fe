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

use std::process::{Command, ExitStatus, Stdio};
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

    /// Reaps the dead descendants that the system has made children of this process.
    fn reap_orphans(&mut self) {}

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

/// The two modes of a terminal that decide whether a person can use it.
#[derive(Clone, Copy)]
struct LineModes {
    echoes: bool,
    edits_lines: bool,
}

impl Role {
    /// Whether to go back to the modes that were `saved` at the spawn, now that the child has been
    /// killed. The system does not record who changed a mode, so this errs towards a usable terminal.
    fn should_restore(self, saved: LineModes, current: LineModes) -> bool {
        // The child began during somebody else's prompt or full-screen session, which has ended.
        let would_take_away =
            (current.echoes && !saved.echoes) || (current.edits_lines && !saved.edits_lines);
        // A full-screen program with a child in the background has most likely done this itself.
        let is_own_raw_mode = self == Role::Background && !current.edits_lines;
        !would_take_away && !is_own_raw_mode
    }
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

/// One way to get each setting but `Unset`.
const KNOWN_SETTINGS: [(fn() -> Stdio, Setting); 4] = [
    (Stdio::inherit, Setting::Inherit),
    (Stdio::null, Setting::Null),
    (Stdio::piped, Setting::Piped),
    (|| io::stdout().into(), Setting::Redirected),
];

/// Tries a way to read the settings of streams on commands whose settings are known.
fn reads_correctly(read: impl Fn(&Command) -> [Setting; 3]) -> bool {
    let mut command = Command::new("probe");
    read(&command) == [Setting::Unset; 3]
        && KNOWN_SETTINGS.into_iter().all(|(stdio, setting)| {
            read(command.stdin(stdio()).stdout(stdio()).stderr(stdio())) == [setting; 3]
        })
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
