//! A child that is running.

use std::ffi::OsString;
use std::process::{Command, ExitStatus, Output};
use std::sync::Arc;
use std::{fmt, io, mem};

use super::capture::Capture;
use super::lifecycle::Lifecycle;
use super::pipes::{self, ChildStderr, ChildStdin, ChildStdout};
use super::wait::ScopedPoller;
use super::{Error, ErrorKind, Runner};
use crate::primitives::{Time, now};
use crate::scope::{self, Token, Watch};
use crate::sys::child::{self as sys, PAUSES, Role};

/// A running program, from [`Runner::spawn`].
///
/// It belongs to the scope that spawned it. When that scope stops, or this handle is dropped, its
/// [process tree](super#the-process-tree) is killed, even if nobody is in a call. That includes what
/// a child that has already exited left running. To start a daemon, use [`status`](super::status).
///
/// Its pipes and [`wait`](Child::wait) obey the current scope. A narrower scope that stops only fails
/// the call, and the child runs on.
///
/// ```
/// use hardstop::{process::Runner, with_timeout};
/// use std::io::{self, BufRead, BufReader};
/// use std::process::{Command, Stdio};
/// use std::time::Duration;
///
/// # if cfg!(windows) { return Ok(()); }
/// let mut command = Command::new("sh");
/// command.args(["-c", "echo one; echo two"]).stdout(Stdio::piped());
/// with_timeout(Duration::from_secs(60), || {
///     let mut child = Runner::new().spawn(&mut command)?;
///     for line in BufReader::new(child.stdout.take().unwrap()).lines() {
///         println!("{}", line?);
///     }
///     child.wait()
/// })?;
/// # Ok::<(), io::Error>(())
/// ```
#[must_use = "dropping the handle kills the child"]
pub struct Child {
    /// It is dropped first. If stdin were closed before the kill, the child could act on half of its
    /// input.
    handle: KillOnDrop,
    /// The child's stdin, if the command made it a pipe.
    pub stdin: Option<ChildStdin>,
    /// The child's stdout, if the command made it a pipe.
    pub stdout: Option<ChildStdout>,
    /// The child's stderr, if the command made it a pipe.
    pub stderr: Option<ChildStderr>,
}

/// Ends the tree when it is dropped. It is apart from [`Child`] so that the pipes can be moved out.
struct KillOnDrop {
    id: u32,
    program: OsString,
    max_output: usize,
    lifecycle: Arc<Lifecycle>,
    watch: Option<Watch>,
}

impl Child {
    /// Starts `command` with its streams as they are.
    pub(super) fn start(
        runner: &Runner,
        command: &mut Command,
        role: Role,
        input_may_be_cut: bool,
    ) -> io::Result<Child> {
        let spawn = || {
            let spawned = scope::own_wait(|| sys::spawn(command, role))?;
            let rest = (spawned.id, spawned.stdin, spawned.stdout, spawned.stderr);
            Ok((spawned.tree, rest))
        };
        let (lifecycle, (id, stdin, stdout, stderr)) =
            Lifecycle::start(Token::current(), runner.grace, input_may_be_cut, spawn)?;
        let output = |pipe| pipes::OutputPipe::new(pipe, &lifecycle);
        let mut child = Child {
            stdin: stdin.map(|pipe| ChildStdin::new(pipe, &lifecycle)),
            stdout: stdout.map(output).map(ChildStdout),
            stderr: stderr.map(output).map(ChildStderr),
            handle: KillOnDrop {
                id,
                program: command.get_program().to_owned(),
                max_output: runner.max_output,
                lifecycle,
                watch: None,
            },
        };
        if let Some(input) = &runner.stdin
            && let Some(stdin) = child.stdin.take()
        {
            stdin.feed(input)?;
        }
        Ok(child)
    }

    /// Has a stop of the current scope end the tree, for a child that nobody may be waiting for.
    pub(super) fn watch_scope(&mut self) -> io::Result<()> {
        let action = self.handle.lifecycle.on_stop();
        let watch = Token::current().map(|token| token.watch(action));
        self.handle.watch = watch.transpose()?;
        Ok(())
    }

    /// The child's process id.
    pub fn id(&self) -> u32 {
        self.handle.id
    }

    /// Closes the child's stdin, if it is still here, and waits for the child to exit.
    ///
    /// # Errors
    ///
    /// If the current scope stops, or the child was killed because its own scope did.
    /// [`Error::find`](crate::Error::find) gives the stop. An exit status other than zero is no error.
    pub fn wait(&mut self) -> io::Result<ExitStatus> {
        self.handle.check_owner()?;
        let waited = ScopedPoller::new().and_then(|poller| {
            // Only now, so that a wait which fails at once has had no effect.
            self.stdin = None;
            self.handle.wait(poller)
        });
        let lifecycle = &self.handle.lifecycle;
        if let Err(cause) = lifecycle.check_scope()
            && !lifecycle.has_grace()
        {
            // Another thread is doing this too, but the caller may take the error to mean it is done.
            lifecycle.end(cause);
        }
        waited.map_err(|error| self.handle.error(error))
    }

    /// The child's exit status, or `None` if it is still running. It does not wait.
    ///
    /// # Errors
    ///
    /// If the child was killed because its scope stopped.
    pub fn try_wait(&mut self) -> io::Result<Option<ExitStatus>> {
        self.handle.check_owner()?;
        let status = self.handle.lifecycle.try_wait();
        status.map_err(|error| self.handle.error(error))
    }

    /// Kills the process tree now, with no grace.
    ///
    /// This is no stop: as with std, the output then ends in end of file, and [`wait`](Child::wait)
    /// gives the status of a killed process. If the tree has already gone, nothing happens.
    ///
    /// # Errors
    ///
    /// If this process may not signal the child.
    pub fn kill(&mut self) -> io::Result<()> {
        self.handle.check_owner()?;
        let lifecycle = &self.handle.lifecycle;
        lifecycle.signal_if_stopped();
        let killed = lifecycle.kill_child();
        lifecycle.finish();
        killed
    }

    /// Closes the child's stdin, collects the pipes that are still here, and waits for the child to
    /// exit. From there on it is [`output`](super::output): if it succeeds, nothing is killed.
    ///
    /// ```
    /// use hardstop::process::Runner;
    /// use std::process::{Command, Stdio};
    ///
    /// # if cfg!(windows) { return Ok(()); }
    /// let runner = Runner::new();
    /// let mut numbers = runner.spawn(Command::new("seq").arg("3").stdout(Stdio::piped()))?;
    /// let mut sort = Command::new("sort");
    /// sort.arg("-r").stdin(numbers.stdout.take().unwrap()).stdout(Stdio::piped());
    /// assert_eq!(runner.spawn(&mut sort)?.wait_with_output()?.stdout, b"3\n2\n1\n");
    /// assert!(numbers.wait()?.success());
    /// # Ok::<(), std::io::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`output`](super::output).
    pub fn wait_with_output(self) -> Result<Output, Error> {
        let poller = self.handle.check_owner().and_then(|()| ScopedPoller::new());
        self.collect(poller)
    }

    pub(super) fn collect(self, poller: io::Result<ScopedPoller>) -> Result<Output, Error> {
        let Child {
            stdin,
            stdout,
            stderr,
            handle,
        } = self;
        // If the wait has failed already, the child must be killed before it sees end of file.
        let _open_until_killed = stdin.filter(|_| poller.is_err());
        let pipes = [stdout.map(|it| it.0.pipe), stderr.map(|it| it.0.pipe)];
        let mut capture = Capture::new(pipes, handle.max_output);
        let poller = poller.map_err(ErrorKind::from);
        let outcome = poller.and_then(|poller| handle.run_to_end(&mut capture, poller));
        if let Err(kind) = &outcome {
            handle.give_up(kind, &mut capture);
        }
        let [stdout, stderr] = capture.into_bytes();
        match outcome {
            Ok(status) => Ok(Output {
                status,
                stdout,
                stderr,
            }),
            Err(kind) => Err(Error::new(&handle.program, kind).with_output(stdout, stderr)),
        }
    }
}

impl KillOnDrop {
    fn check_owner(&self) -> io::Result<()> {
        if self.lifecycle.is_ours() {
            return Ok(());
        }
        Err(io::Error::other(
            "the child belongs to the process that this one was forked from",
        ))
    }

    fn error(&self, error: io::Error) -> io::Error {
        Error::new(&self.program, error.into()).into()
    }

    fn wait(&self, poller: ScopedPoller) -> io::Result<ExitStatus> {
        // If the tree is over already, `try_wait` says so.
        let _ = self.lifecycle.wake_when_over(poller.inner());
        let mut pauses = PAUSES;
        loop {
            if let Some(status) = self.lifecycle.try_wait()? {
                return Ok(status);
            }
            if self.lifecycle.is_over() {
                // The child has outlived a `kill`, and the poller would return at once from now on.
                pauses.sleep()?;
            } else if let Some(exit) = self.lifecycle.exit_event() {
                poller.wait(&[], Some(&exit), Time::NEVER)?;
            } else {
                poller.wait(&[], None, pauses.next_end())?;
            }
        }
    }

    fn run_to_end(
        &self,
        capture: &mut Capture,
        poller: ScopedPoller,
    ) -> Result<ExitStatus, ErrorKind> {
        let _ = self.lifecycle.wake_when_over(poller.inner());
        while capture.has_open_pipe() && !self.lifecycle.is_over() {
            capture.advance(&poller, Time::NEVER)?;
            if capture.has_overflowed() {
                let limit = self.max_output;
                return Err(ErrorKind::TooLarge { limit });
            }
        }
        capture.drain();
        let status = self.wait(poller);
        // A child whose status is lost has ended by itself all the same.
        let was_stopped = matches!(&status, Err(error) if crate::Error::find(error).is_some());
        if !was_stopped && !matches!(self.lifecycle.try_wait(), Ok(None)) {
            self.lifecycle.release();
        }
        Ok(status?)
    }

    /// Ends the tree on this thread, and collects output through the grace.
    fn give_up(&self, why: &ErrorKind, capture: &mut Capture) {
        if !self.lifecycle.is_ours() {
            return;
        }
        self.lifecycle.signal(match why {
            ErrorKind::Stopped(cause) => cause.clone(),
            _ => crate::Error::cancelled(Some("the child's output was given up".into())),
        });
        // A failure only cuts the grace short.
        let _ = scope::shield(|| self.collect_during_grace(capture));
        self.lifecycle.finish();
        capture.drain();
    }

    fn collect_during_grace(&self, capture: &mut Capture) -> io::Result<()> {
        let mut pauses = PAUSES;
        while self.lifecycle.is_in_grace() {
            // It is made for each pause, since the look at the tree may need its descriptor.
            let (poller, until) = (ScopedPoller::new()?, pauses.next_end());
            while now() < until {
                capture.advance(&poller, until)?;
            }
        }
        Ok(())
    }
}

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        if !self.lifecycle.is_ours() {
            // Another thread may have held its locks at the fork.
            mem::forget((self.lifecycle.clone(), self.watch.take()));
        } else if !self.lifecycle.is_over() {
            let dropped = || crate::Error::cancelled(Some("the child's handle was dropped".into()));
            let cause = self.lifecycle.check_scope().err().unwrap_or_else(dropped);
            self.lifecycle.end_without_waiting_for_grace(cause);
        }
    }
}

impl fmt::Debug for Child {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Child")
            .field("id", &self.handle.id)
            .field("program", &self.handle.program)
            .finish_non_exhaustive()
    }
}
