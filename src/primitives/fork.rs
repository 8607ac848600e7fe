//! Telling a forked child from the process that it was copied from.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

static GENERATION: AtomicU32 = AtomicU32::new(0);

/// Names the running process among those that share its memory's history. A value that was stored
/// before a `fork` differs from the current one in the child, where the other threads are gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Generation(u32);

impl Generation {
    /// One load, and no system call.
    #[inline]
    pub(crate) fn current() -> Generation {
        Generation(GENERATION.load(Relaxed))
    }
}
