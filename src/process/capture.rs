//! Collects a child's stdout and stderr, both at once and on the calling thread.

use std::io;

use smallvec::SmallVec;

use super::wait::{ScopedPoller, would_block};
use crate::primitives::Time;
use crate::scope;
use crate::sys::child::PipeReader;

/// What a pipe holds on Linux by default.
const CHUNK: usize = 64 << 10;
/// Small, since most programs say little and the caller keeps the buffer.
const FIRST_READ: usize = 256;
/// A stream that has given this much gets a larger pipe.
const LARGE_OUTPUT: usize = 1 << 20;
/// After this many reads of one stream, the other gets its turn.
const READS_PER_TURN: usize = 64;

pub(super) struct Capture {
    /// stdout and stderr, each until its end.
    pipes: [Option<PipeReader>; 2],
    bytes: [Vec<u8>; 2],
    /// How many more bytes may be kept.
    room: usize,
    has_overflowed: bool,
}

impl Capture {
    pub(super) fn new(pipes: [Option<PipeReader>; 2], max_output: usize) -> Capture {
        Capture {
            pipes,
            bytes: Default::default(),
            room: max_output,
            has_overflowed: false,
        }
    }

    pub(super) fn has_open_pipe(&self) -> bool {
        self.pipes.iter().any(Option::is_some)
    }

    pub(super) fn has_overflowed(&self) -> bool {
        self.has_overflowed
    }

    /// Waits until a pipe is ready or `until` has passed, and reads what has arrived.
    pub(super) fn advance(&mut self, poller: &ScopedPoller, until: Time) -> io::Result<()> {
        let open: SmallVec<[_; 2]> = self.pipes.iter().flatten().collect();
        poller.wait(&open, None, until)?;
        drop(open);
        for stream in 0..self.pipes.len() {
            self.read_until_empty(stream)?;
        }
        Ok(())
    }

    /// Saves a wait for each read while the child keeps up.
    fn read_until_empty(&mut self, stream: usize) -> io::Result<()> {
        let mut was_full = false;
        for _ in 0..READS_PER_TURN {
            let result = self.read(stream, was_full);
            if would_block(&result) {
                break;
            }
            let length = result?;
            if length == 0 || scope::check().is_err() {
                break;
            }
            was_full = length >= CHUNK;
        }
        Ok(())
    }

    /// Takes what the pipes hold now, and no more: a writer may have survived.
    pub(super) fn drain(&mut self) {
        for stream in 0..self.pipes.len() {
            let mut left = self.pipes[stream].as_ref().map_or(0, PipeReader::available);
            while left > 0
                && let Ok(length @ 1..) = self.read(stream, false)
            {
                left = left.saturating_sub(length);
            }
        }
    }

    pub(super) fn into_bytes(self) -> [Vec<u8>; 2] {
        self.bytes
    }

    fn read(&mut self, stream: usize, expects_full_pipe: bool) -> io::Result<usize> {
        let Some(pipe) = &self.pipes[stream] else {
            return Ok(0);
        };
        let bytes = &mut self.bytes[stream];
        let before = bytes.len();
        // Past the limit, bytes are read only to keep the child from blocking during its grace.
        let wanted = if self.room == 0 {
            CHUNK
        } else {
            before.clamp(FIRST_READ, CHUNK)
        };
        bytes.try_reserve(wanted)?;
        if expects_full_pipe {
            // The pipe is locked during a read, so page faults there would hold the child up too.
            bytes.resize(before + wanted, 0);
            bytes.truncate(before);
        }
        let length = pipe.try_append(bytes)?;
        if before < LARGE_OUTPUT && LARGE_OUTPUT <= before + length {
            pipe.enlarge();
        }
        let kept = length.min(self.room);
        bytes.truncate(before + kept);
        self.room -= kept;
        self.has_overflowed |= kept < length;
        if length == 0 {
            self.pipes[stream] = None;
        }
        Ok(length)
    }
}
