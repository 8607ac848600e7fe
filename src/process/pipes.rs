//! The pipes of a running child.

use std::fmt;
use std::io::{self, Read, Write};
use std::process::Stdio;
use std::sync::Arc;

use super::lifecycle::Lifecycle;
use super::wait::{ScopedPoller, would_block};
use crate::error::Error;
use crate::primitives::{self, Time};
use crate::scope::check;
use crate::sys::child::{PipeReader, PipeWriter, Poller};

/// Writes to a [`Child`](super::Child)'s stdin. Dropping it gives the child end of file.
///
/// A write obeys the current scope. If the child has been killed by a stop, it fails with that stop,
/// and if the child has closed its stdin, with `BrokenPipe`. It never raises `SIGPIPE`.
pub struct ChildStdin {
    /// It is dropped before the pipe.
    lifecycle: SignalIfStopped,
    pipe: PipeWriter,
}

/// A writer that a stop has cut short drops its pipe. The child must get its signal before that end
/// of file, or it could act on half of its input.
struct SignalIfStopped(Arc<Lifecycle>);

impl Drop for SignalIfStopped {
    fn drop(&mut self) {
        if self.0.is_ours() {
            self.0.signal_if_stopped();
        }
    }
}

/// Reads a [`Child`](super::Child)'s stdout.
///
/// A read obeys the current scope, and one that is stopped has taken no byte. If the child is killed
/// because its own scope stopped or its handle was dropped, reads give the bytes that had arrived,
/// and then that stop as an error in place of end of file.
pub struct ChildStdout(pub(super) OutputPipe);

/// Reads a [`Child`](super::Child)'s stderr, as [`ChildStdout`] reads its stdout.
pub struct ChildStderr(pub(super) OutputPipe);

pub(super) struct OutputPipe {
    pub(super) pipe: PipeReader,
    lifecycle: Arc<Lifecycle>,
    /// Whether the child has closed it in good order.
    is_complete: bool,
    /// How much is left of what the pipe held when a read first found both scopes stopped.
    backlog: Option<usize>,
}

impl OutputPipe {
    pub(super) fn new(pipe: PipeReader, lifecycle: &Arc<Lifecycle>) -> OutputPipe {
        OutputPipe {
            pipe,
            lifecycle: lifecycle.clone(),
            is_complete: false,
            backlog: None,
        }
    }

    fn into_stdio(self) -> Stdio {
        self.lifecycle.expect_later_stage();
        self.pipe.into_stdio()
    }

    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if buffer.is_empty() || self.is_complete {
            check()?;
            return Ok(0);
        }
        match self.read_or_wait(buffer) {
            Ok(0) => {
                self.lifecycle.check_not_cut()?;
                self.is_complete = true;
                Ok(0)
            }
            Err(stop) if check().is_err() && self.lifecycle.check_scope().is_err() => {
                self.read_backlog(buffer).ok_or(stop)
            }
            result => result,
        }
    }

    fn read_or_wait(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut ending = Ok(());
        loop {
            check()?;
            let result = self.pipe.try_read(buffer);
            if !would_block(&result) {
                return result;
            }
            // The tree was over before that read, so what still holds the pipe is out of our reach.
            ending?;
            let poller = ScopedPoller::new()?;
            ending = self.lifecycle.wake_when_over(poller.inner());
            if ending.is_ok() {
                poller.wait(&[&self.pipe], None, Time::NEVER)?;
            }
        }
    }

    /// The child is going, so there may be no later chance to read what it had written. Later bytes
    /// are left, or a child that keeps writing would keep the caller in a scope that has stopped.
    fn read_backlog(&mut self, buffer: &mut [u8]) -> Option<usize> {
        let backlog = self.backlog.get_or_insert_with(|| self.pipe.available());
        let wanted = buffer.len().min(*backlog);
        let length = self.pipe.try_read(&mut buffer[..wanted]).ok()?;
        *backlog -= length;
        (length > 0).then_some(length)
    }
}

impl ChildStdin {
    pub(super) fn new(pipe: PipeWriter, lifecycle: &Arc<Lifecycle>) -> ChildStdin {
        let lifecycle = SignalIfStopped(lifecycle.clone());
        ChildStdin { pipe, lifecycle }
    }

    /// Sends `input` and then end of file. What the pipe has no room for is left to a thread.
    pub(super) fn feed(self, input: &Arc<Vec<u8>>) -> io::Result<()> {
        let sent = self.pipe.try_write(input).unwrap_or(0);
        if sent == input.len() {
            return Ok(());
        }
        let (input, poller) = (input.clone(), Arc::new(Poller::new()?));
        let feed_rest = move || self.feed_rest(&input[sent..], &poller);
        primitives::spawn("hardstop-stdin", None, feed_rest)
    }

    /// A stop does not end this, but the kill that follows does. If the pipe were closed first, the
    /// child could act on half of its input.
    fn feed_rest(&self, mut unsent: &[u8], poller: &Arc<Poller>) {
        let _ = self.lifecycle.0.wake_when_over(poller);
        while !unsent.is_empty() && !self.lifecycle.0.is_over() {
            match poller.write(&self.pipe, unsent, None) {
                Ok(length) => unsent = &unsent[length..],
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return,
                Err(error) => {
                    let reason = format!("the child's input could not be written: {error}");
                    return self.lifecycle.0.end(Error::cancelled(Some(reason.into())));
                }
            }
        }
    }
}

impl Write for ChildStdin {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        check()?;
        let mut result = self.pipe.try_write(bytes);
        while would_block(&result) {
            let poller = ScopedPoller::new()?;
            self.lifecycle.0.wake_when_over(poller.inner())?;
            result = poller.write(&self.pipe, bytes);
        }
        if matches!(&result, Err(error) if error.kind() == io::ErrorKind::BrokenPipe) {
            self.lifecycle.0.check_not_cut()?;
        }
        result
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for ChildStdout {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Read for ChildStderr {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

/// Makes the child's stdin another command's output.
impl From<ChildStdin> for Stdio {
    fn from(stdin: ChildStdin) -> Stdio {
        stdin.pipe.into_stdio()
    }
}

/// Makes the child's stdout another command's input.
///
/// A stop of both signals that command first, so that it does not act on half of its input. If this
/// child alone is killed, it sees end of file, as in a shell. So keep the [`Child`](super::Child),
/// whose drop kills it, and check its [`wait`](super::Child::wait) too.
impl From<ChildStdout> for Stdio {
    fn from(stdout: ChildStdout) -> Stdio {
        stdout.0.into_stdio()
    }
}

/// Makes the child's stderr another command's input.
impl From<ChildStderr> for Stdio {
    fn from(stderr: ChildStderr) -> Stdio {
        stderr.0.into_stdio()
    }
}

impl fmt::Debug for ChildStdin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChildStdin").finish_non_exhaustive()
    }
}

impl fmt::Debug for ChildStdout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChildStdout").finish_non_exhaustive()
    }
}

impl fmt::Debug for ChildStderr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChildStderr").finish_non_exhaustive()
    }
}
