//! Feeds a child's stdin and drains its stdout and stderr, all at once and on the calling thread.

use std::io::{self, PipeReader, PipeWriter};
use std::mem;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::Child;

use rustix::buffer::spare_capacity;
use rustix::event::PollFlags;
use rustix::io::{Errno, retry_on_intr};

use crate::io::wait::Waiter;
use crate::primitives::Time;

/// What a pipe holds on Linux by default.
const CHUNK: usize = 64 << 10;
/// Small, since most programs say little and the caller keeps the buffer.
const FIRST_READ: usize = 256;

pub(super) struct Pipes<'a> {
    stdin: Option<Input<'a>>,
    /// stdout and stderr, each until its end.
    outputs: [Option<OwnedFd>; 2],
    captured: [Vec<u8>; 2],
    room: usize,
    overflowed: bool,
}

/// A pipe with the bytes that have yet to go through it.
pub(super) struct Input<'a> {
    writer: PipeWriter,
    /// Kept open, or a child that left its input unread would raise `SIGPIPE` in this process.
    reader: PipeReader,
    unsent: &'a [u8],
}

impl<'a> Input<'a> {
    pub(super) fn new(unsent: &'a [u8]) -> io::Result<Input<'a>> {
        let (reader, writer) = io::pipe()?;
        // Nobody else has this end, so its flags are ours to set.
        rustix::io::ioctl_fionbio(&writer, true)?;
        Ok(Input {
            writer,
            reader,
            unsent,
        })
    }

    pub(super) fn childs_end(&self) -> io::Result<PipeReader> {
        self.reader.try_clone()
    }
}

impl<'a> Pipes<'a> {
    pub(super) fn new(child: &mut Child, stdin: Option<Input<'a>>, max_output: usize) -> Pipes<'a> {
        // If the command itself asked for a pipe, nobody can write to it.
        drop(child.stdin.take());
        let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
        Pipes {
            stdin,
            outputs: [stdout.map(OwnedFd::from), stderr.map(OwnedFd::from)],
            captured: Default::default(),
            room: max_output,
            overflowed: false,
        }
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
            .chain(
                self.stdin
                    .iter()
                    .map(|it| (it.writer.as_fd(), PollFlags::OUT)),
            )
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
        let captured = &mut self.captured[stream];
        let before = captured.len();
        // Past the limit, bytes are read only to keep the child from blocking during its grace.
        let wanted = if self.room == 0 {
            CHUNK
        } else {
            before.clamp(FIRST_READ, CHUNK)
        };
        captured.try_reserve(wanted).map_err(|_| Errno::NOMEM)?;
        let length = retry_on_intr(|| rustix::io::read(pipe, spare_capacity(captured)))?;
        let kept = length.min(self.room);
        captured.truncate(before + kept);
        self.room -= kept;
        self.overflowed |= kept < length;
        if length == 0 {
            self.outputs[stream] = None;
        }
        Ok(length)
    }

    fn write(&mut self) -> io::Result<()> {
        let Some(input) = &mut self.stdin else {
            return Ok(());
        };
        match rustix::io::write(&input.writer, input.unsent) {
            Ok(length) => input.unsent = &input.unsent[length..],
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        if input.unsent.is_empty() {
            self.stdin = None;
        }
        Ok(())
    }
}
