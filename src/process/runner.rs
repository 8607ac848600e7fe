//! The options for running a program, and how its streams are set up.

use std::process::{Command, ExitStatus, Output, Stdio};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use super::wait::ScopedPoller;
use super::{Child, Error};
use crate::sys::child::{Role, Setting, stream_settings};

/// Runs programs with options, and spawns those that you want to talk to.
///
/// ```
/// use hardstop::process::{self, Runner};
/// use std::process::Command;
///
/// # if cfg!(windows) { return Ok(()); }
/// let runner = Runner::new().stdin("b\na\n").max_output(1 << 20);
/// assert_eq!(runner.output(&mut Command::new("sort"))?.stdout, b"a\nb\n");
/// # Ok::<(), process::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Runner {
    pub(super) grace: Duration,
    pub(super) stdin: Option<Arc<Vec<u8>>>,
    pub(super) max_output: usize,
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
    /// error even if the child then exits cleanly. Dropping a [`Child`] starts its grace, and does
    /// not wait for it. Windows has no such signal, and so does not have this method.
    #[cfg(unix)]
    pub fn grace(mut self, grace: Duration) -> Runner {
        self.grace = grace;
        self
    }

    /// Feeds the child these bytes and then end of file, in place of the command's own stdin. The
    /// child need not read them all.
    pub fn stdin(mut self, bytes: impl Into<Vec<u8>>) -> Runner {
        self.stdin = Some(Arc::new(bytes.into()));
        self
    }

    /// The most bytes to collect, of stdout and stderr together. One more ends the tree as a stop
    /// would, with [`TooLarge`](super::ErrorKind::TooLarge).
    pub fn max_output(mut self, bytes: usize) -> Runner {
        self.max_output = bytes;
        self
    }

    /// Like [`output`](super::output).
    ///
    /// # Errors
    ///
    /// As for [`output`](super::output).
    pub fn output(&self, command: &mut Command) -> Result<Output, Error> {
        self.run(command, Method::Output)
    }

    /// Like [`status`](super::status).
    ///
    /// # Errors
    ///
    /// As for [`status`](super::status).
    pub fn status(&self, command: &mut Command) -> Result<ExitStatus, Error> {
        self.run(command, Method::Status)
            .map(|output| output.status)
    }

    /// Starts `command`, and returns while it runs. Its streams are as with [`Command::spawn`]: shared
    /// with this process, unless the command makes them pipes or sends them elsewhere. [`Child`] has
    /// an example.
    ///
    /// # Errors
    ///
    /// If the scope has stopped, or the program cannot be started.
    pub fn spawn(&self, command: &mut Command) -> Result<Child, Error> {
        let started = self.start(command, Method::Spawn).and_then(|mut child| {
            child.watch_scope()?;
            Ok(child)
        });
        started.map_err(|error| Error::new(command.get_program(), error.into()))
    }

    fn run(&self, command: &mut Command, method: Method) -> Result<Output, Error> {
        // The poller comes first, so that nothing is started which could not be waited for.
        let started =
            ScopedPoller::new().and_then(|poller| Ok((self.start(command, method)?, poller)));
        match started {
            Ok((child, poller)) => child.collect(Ok(poller)),
            Err(error) => Err(Error::new(command.get_program(), error.into())),
        }
    }

    /// Starts `command` with the streams that `method` needs, and changes it as little as std allows.
    fn start(&self, command: &mut Command, method: Method) -> io::Result<Child> {
        let [stdin, stdout, stderr] = stream_settings(command)?;
        let has_input = self.stdin.is_some();
        if has_input {
            command.stdin(Stdio::piped());
        } else if method == Method::Output && stdin == Setting::Unset {
            command.stdin(Stdio::null());
        }
        let set_outputs = |command: &mut Command, from: Setting, to: fn() -> Stdio| {
            if stdout == from {
                command.stdout(to());
            }
            if stderr == from {
                command.stderr(to());
            }
        };
        match method {
            Method::Output => set_outputs(command, Setting::Unset, Stdio::piped),
            Method::Status => set_outputs(command, Setting::Piped, Stdio::inherit),
            Method::Spawn => {}
        }

        let shares_stdin = !has_input && matches!(stdin, Setting::Unset | Setting::Inherit);
        let role = if method != Method::Spawn || shares_stdin {
            Role::Foreground
        } else {
            Role::Background
        };
        let input_may_be_cut = !has_input && matches!(stdin, Setting::Piped | Setting::Redirected);
        let child = Child::start(self, command, role, input_may_be_cut);

        set_outputs(command, Setting::Piped, Stdio::piped);
        if has_input {
            let earlier = match stdin {
                Setting::Inherit => Stdio::inherit(),
                Setting::Piped => Stdio::piped(),
                _ => Stdio::null(),
            };
            command.stdin(earlier);
        }
        child
    }
}

/// Which of [`Runner`]'s methods was called.
#[derive(Clone, Copy, PartialEq)]
enum Method {
    Output,
    Status,
    Spawn,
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
            .field("stdin_bytes", &self.stdin.as_ref().map(|bytes| bytes.len()))
            .field("max_output", &self.max_output)
            .finish()
    }
}
