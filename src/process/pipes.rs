//! Feeds a child's stdin and drains its stdout and stderr, all at once and on the calling thread.

use std::io;
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::Child;

use rustix::event::PollFlags;
use rustix::io::{Errno, retry_on_intr};

use crate::io::wait::Waiter;
use crate::primitives::Time;

/// What a pipe holds on Linux by default.
const CHUNK: usize = 64 << 10;

pub(super) struct Pipes<'a> {
    stdin: Option<OwnedFd>,
    unsent: &'a [u8],
    /// stdout and stderr, each until its end.
    outputs: [Option<OwnedFd>; 2],
    captured: [Vec<u8>; 2],
    room: usize,
    overflowed: bool,
}

impl<'a> Pipes<'a> {
    pub(super) fn new(child: &mut Child, input: &'a [u8], max_output: usize) -> Pipes<'a> {
        let stdin = child.stdin.take().filter(|_| !input.is_empty());
        let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
        Pipes {
            stdin: stdin.map(OwnedFd::from),
            unsent: input,
            outputs: [stdout.map(OwnedFd::from), stderr.map(OwnedFd::from)],
            captured: Default::default(),
            room: max_output,
            overflowed: false,
        }
    }

    /// Nobody else has our end of stdin, so its flags are ours to set. The outputs need none: they
    /// are read only when ready.
    pub(super) fn prepare(&self) -> io::Result<()> {
        let unblock = |stdin| rustix::io::ioctl_fionbio(stdin, true);
        Ok(self.stdin.iter().try_for_each(unblock)?)
    }

    pub(super) fn has_open_output(&self) -> bool {
        self.outputs.iter().any(Option::is_some)
    }

    pub(super) fn has_overflowed(&self) -> bool {
        self.overflowed
    }

    pub(super) fn output_inodes(&self) -> Vec<u64> {
        let outputs = self.outputs.iter().flatten();
        let stats = outputs.filter_map(|pipe| rustix::fs::fstat(pipe).ok());
        stats.map(|stat| stat.st_ino as _).collect()
    }

    /// Waits until a pipe is ready, `also` is readable or `until` has passed, and moves what it can.
    pub(super) fn pump(
        &mut self,
        waiter: &Waiter,
        also: Option<BorrowedFd<'_>>,
        until: Time,
    ) -> io::Result<()> {
        let outputs = self.outputs.iter().flatten();
        let sources: Vec<_> = (outputs.map(|pipe| (pipe.as_fd(), PollFlags::IN)))
            .chain(self.stdin.iter().map(|pipe| (pipe.as_fd(), PollFlags::OUT)))
            .chain(also.map(|fd| (fd, PollFlags::IN)))
            .collect();
        let mut ready = waiter.wait(&sources, until)?.into_iter();
        for stream in 0..self.outputs.len() {
            if self.outputs[stream].is_some() && ready.next() == Some(true) {
                self.read(stream)?;
            }
        }
        if self.stdin.is_some() && ready.next() == Some(true) {
            self.write()?;
        }
        Ok(())
    }

    /// Takes what the pipes hold now, and no more: a writer may have survived.
    pub(super) fn drain(&mut self) {
        for stream in 0..self.outputs.len() {
            let held = self.outputs[stream]
                .as_ref()
                .map(rustix::io::ioctl_fionread);
            let mut left = held.and_then(Result::ok).unwrap_or(0);
            while left > 0
                && let Ok(length @ 1..) = self.read(stream)
            {
                left = left.saturating_sub(length as u64);
            }
        }
    }

    pub(super) fn take_captured(&mut self) -> [Vec<u8>; 2] {
        mem::take(&mut self.captured)
    }

    fn read(&mut self, stream: usize) -> io::Result<usize> {
        let Some(pipe) = &self.outputs[stream] else {
            return Ok(0);
        };
        let mut chunk = [MaybeUninit::uninit(); CHUNK];
        let length = retry_on_intr(|| {
            let (bytes, _) = rustix::io::read(pipe, &mut chunk)?;
            let kept = bytes.len().min(self.room);
            self.captured[stream].extend_from_slice(&bytes[..kept]);
            self.room -= kept;
            self.overflowed |= kept < bytes.len();
            Ok(bytes.len())
        })?;
        if length == 0 {
            self.outputs[stream] = None;
        }
        Ok(length)
    }

    fn write(&mut self) -> io::Result<()> {
        let Some(pipe) = &self.stdin else {
            return Ok(());
        };
        match rustix::io::write(pipe, self.unsent) {
            Ok(length) => self.unsent = &self.unsent[length..],
            Err(Errno::AGAIN | Errno::INTR) => {}
            // The child wants no more.
            Err(Errno::PIPE) => self.unsent = &[],
            Err(error) => return Err(error.into()),
        }
        if self.unsent.is_empty() {
            self.stdin = None;
        }
        Ok(())
    }
}
