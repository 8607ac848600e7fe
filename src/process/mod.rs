//! Child processes that end, with all that they started, when their scope stops.
//!
//! [`output`] and [`status`] run a program to its end. [`Runner::spawn`] gives a running [`Child`],
//! to read, write or join in a pipeline.
//!
//! # The process tree
//!
//! The child stays in this process's group, as with std. So it can prompt on the terminal, Ctrl-C
//! and Ctrl-Z reach it, and no signal handler is needed. On a stop the child is killed first, and
//! then its descendants. A process that the child did not start is never signalled. When `output` or
//! `status` sees the child end by itself, nothing is killed.
//!
//! | System | Descendants are found by | These survive |
//! |---|---|---|
//! | Linux | their parent, their session, and two marks that they inherit | an orphan that has shed both marks and left its parent's session |
//! | macOS | their parent, session and group, and the variable | an orphan outside those that has cleared or overwritten its environment |
//! | other Unix | their parent and group | an orphan outside those |
//! | Windows | a job object, which they cannot leave | |
//!
//! The marks are the variable `HARDSTOP_TREE_<pid>`, unless the command has cleared its environment,
//! and a huge soft value of `RLIMIT_LOCKS` (or of `RLIMIT_RSS`, if that one is in use), which Linux
//! does not enforce. The limit is what finds daemons such as redis and nginx, which overwrite their
//! environment. It is set just after the spawn, on the child and whatever it has forked by then, so
//! a daemon that has been orphaned and has overwritten its environment even earlier is missed.
//!
//! Two kinds of process survive everywhere: one that this process may not signal, such as one under
//! `sudo`, and one that a service started on the child's behalf, as systemd and Docker do.
//!
//! # The terminal
//!
//! After a kill, the terminal gets back the modes that it had at the spawn, so a password prompt does
//! not leave echo off. That never turns echo or line editing off. For a [`Child`] that does not share
//! this process's stdin, raw mode is taken to be this process's own doing, and is left.
//!
//! # When this process exits
//!
//! A return from `main`, or [`std::process::exit`], first finishes the kills that are due. That takes
//! two seconds at most, and cuts a grace to 250 ms. On Unix, a child whose scope is live runs on, as
//! with std, and so does any child if this process aborts or dies of a signal. On Windows, every tree
//! that is still being waited for, or has a handle, ends with this process.
//!
//! # The command
//!
//! Streams that you have configured are respected. std can neither copy a command nor unset a stream,
//! so the ones that [`output`] fills in stay set: stdin to null, and stdout and stderr to piped. The
//! command can be run again by `output`, here or in std, or by [`status`], whose child then finds
//! stdin empty. Set the streams anew before you pass it to a `spawn`, or to std's `status`.

mod capture;
mod child;
mod error;
pub(crate) mod exit;
pub(crate) mod lifecycle;
mod pipes;
mod runner;
mod wait;

use std::process::{Command, ExitStatus, Output};

pub use child::Child;
pub use error::{Error, ErrorKind};
pub use pipes::{ChildStderr, ChildStdin, ChildStdout};
pub use runner::Runner;

/// Runs `command` to its end and collects its output, like [`Command::output`].
///
/// It ends once the child has exited and both pipes are closed, so a descendant that keeps one open
/// keeps the call waiting. Unless the command says otherwise, the child's stdin is empty.
///
/// # Errors
///
/// If the scope stops, or the output passes 256 MiB: the process tree has then been killed, and the
/// error holds the output so far. If the scope had stopped, or the program cannot be started. An
/// exit status other than zero is no error.
///
/// ```
/// use hardstop::{process, with_timeout};
/// use std::{process::Command, time::Duration};
///
/// let mut command = Command::new("sh");
/// command.args(["-c", "echo started; sleep 3600"]);
/// let error = with_timeout(Duration::from_millis(100), || process::output(&mut command));
/// println!("so far: {}", String::from_utf8_lossy(error.unwrap_err().stdout()));
/// ```
pub fn output(command: &mut Command) -> Result<Output, Error> {
    Runner::new().output(command)
}

/// Runs `command` to its end, like [`Command::status`].
///
/// The child shares this process's stdin, stdout and stderr, unless the command sends them
/// elsewhere. A piped stdout or stderr would have no reader, so it is shared too.
///
/// # Errors
///
/// If the scope stops: the process tree has then been killed. If the scope had stopped, or the
/// program cannot be started.
///
/// ```
/// use hardstop::{process, with_timeout};
/// use std::{process::Command, time::Duration};
///
/// # if cfg!(windows) { return Ok(()); }
/// let run = || process::status(&mut Command::new("true"));
/// assert!(with_timeout(Duration::from_secs(60), run)?.success());
/// # Ok::<(), process::Error>(())
/// ```
pub fn status(command: &mut Command) -> Result<ExitStatus, Error> {
    Runner::new().status(command)
}

/// Kills a process that other code spawned, and its descendants. It never reaps the process.
#[cfg(target_os = "linux")]
pub(crate) fn kill_tree_of(root: crate::sys::processes::Identity) {
    let adopt = || Ok((crate::sys::child::adopt(root), ()));
    // As a lifecycle, the kill is finished even if this process exits in the middle of it.
    if let Ok((tree, ())) = lifecycle::Lifecycle::start(None, Default::default(), false, adopt) {
        tree.finish();
    }
}
