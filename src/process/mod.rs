//! Child processes that end, with all that they started, when the current scope stops.
//!
//! # The process tree
//!
//! The child stays in this process's group, as with std. So it can prompt on the terminal, Ctrl-C
//! and Ctrl-Z reach it, and no signal handler is needed. On a stop, the tree is looked up, frozen so
//! that it cannot grow, and killed. On Linux a process belongs to it if:
//!
//! - its parent, its group's leader or its session's leader does;
//! - it has inherited `HARDSTOP_TREE_<pid>`, a variable that is set for the child unless the command
//!   has cleared its environment; or
//! - its stdout or stderr is one of the pipes being captured.
//!
//! That finds daemons that have left the group and lost their parent. Other systems have only the
//! first rule. A process that this one may not signal, such as one under `sudo`, survives, and is
//! not waited for. When the child ends by itself, nothing is killed.
//!
//! # The command
//!
//! Streams that you have configured are respected. std cannot unset a stream, so the ones that
//! [`output`] fills in stay set: stdin to null, and stdout and stderr to piped. The command can be
//! run again by `output`, here or in std, or by [`status`], whose child then finds stdin empty.
//! Set the streams anew before you pass it to std's `spawn` or `status`.

pub(crate) mod census;
mod command;
mod error;
mod pauses;
mod pipes;
mod running;
mod tree;

use std::fmt;
use std::process::{Command, ExitStatus, Output};
use std::time::Duration;

use command::Mode;
use running::Running;

pub use error::{Error, ErrorKind};
#[allow(unused_imports)]
pub(crate) use running::{kill_tree, kill_tree_of};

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
/// let run = || process::status(&mut Command::new("true"));
/// assert!(with_timeout(Duration::from_secs(60), run)?.success());
/// # Ok::<(), process::Error>(())
/// ```
pub fn status(command: &mut Command) -> Result<ExitStatus, Error> {
    Runner::new().status(command)
}

/// [`output`] and [`status`], with options.
///
/// ```
/// use hardstop::process::{self, Runner};
/// use std::{process::Command, time::Duration};
///
/// let runner = Runner::new().stdin("b\na\n").grace(Duration::from_secs(2));
/// assert_eq!(runner.output(&mut Command::new("sort"))?.stdout, b"a\nb\n");
/// # Ok::<(), process::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Runner {
    grace: Duration,
    stdin: Option<Vec<u8>>,
    max_output: usize,
}

impl Runner {
    /// The defaults: no grace, no input, and 256 MiB of output.
    pub fn new() -> Runner {
        Runner {
            grace: Duration::ZERO,
            stdin: None,
            max_output: 256 << 20,
        }
    }

    /// On a stop, sends the tree `SIGTERM`, and gives it this long to exit before `SIGKILL`.
    ///
    /// The grace comes after the deadline, and output is still collected during it. The result is an
    /// error even if the child then exits cleanly.
    pub fn grace(mut self, grace: Duration) -> Runner {
        self.grace = grace;
        self
    }

    /// Feeds the child these bytes and then end of file, in place of the command's own stdin. The
    /// child need not read them all.
    pub fn stdin(mut self, bytes: impl Into<Vec<u8>>) -> Runner {
        self.stdin = Some(bytes.into());
        self
    }

    /// The most bytes to collect, of stdout and stderr together. One more ends the tree as a stop
    /// would, with [`ErrorKind::TooLarge`].
    pub fn max_output(mut self, bytes: usize) -> Runner {
        self.max_output = bytes;
        self
    }

    /// Like [`output`].
    ///
    /// # Errors
    ///
    /// As for [`output`].
    pub fn output(&self, command: &mut Command) -> Result<Output, Error> {
        self.run(command, Mode::Capture)
    }

    /// Like [`status`].
    ///
    /// # Errors
    ///
    /// As for [`status`].
    pub fn status(&self, command: &mut Command) -> Result<ExitStatus, Error> {
        self.run(command, Mode::Share).map(|output| output.status)
    }

    fn run(&self, command: &mut Command, mode: Mode) -> Result<Output, Error> {
        let (outcome, [stdout, stderr]) = match Running::start(self, command, mode) {
            Ok(running) => running.finish(self.grace),
            Err(error) => (Err(error.into()), Default::default()),
        };
        match outcome {
            Ok(status) => Ok(Output {
                status,
                stdout,
                stderr,
            }),
            Err(kind) => Err(Error::new(command, kind, stdout, stderr)),
        }
    }
}

impl Default for Runner {
    fn default() -> Runner {
        Runner::new()
    }
}

impl fmt::Debug for Runner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runner")
            .field("grace", &self.grace)
            .field("stdin_bytes", &self.stdin.as_ref().map(Vec::len))
            .field("max_output", &self.max_output)
            .finish()
    }
}
