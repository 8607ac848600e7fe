//! One thread's flag, which only means "look again", and the timer that raises it.
//!
//! The watchdog never reads a thread's deadline. It raises the flag at the filed time and forgets
//! the timer; the owner, at its next check, finds out whether a deadline has passed and files anew.
//! So arming shares nothing with the watchdog, and disarming leaves the timer where it is.
//!
//! Invariant: if `filed` is not `NEVER`, the flag is raised with `TIMER` no later than the watchdog
//! reaches that time, and it stays so until `lower` sets `filed` to `NEVER`.

use std::cell::Cell;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::error::Error;
use crate::primitives::Time;
use crate::primitives::atomic::AtomicU8;
use crate::watchdog::{Clock, Fire, Key};

const LOOK: u8 = 1;
const TIMER: u8 = 2;

/// Aligned so that `check` reads a cache line that nothing else writes.
#[repr(align(64))]
pub(super) struct Flag(AtomicU8);

impl Flag {
    pub(super) fn raise(&self) {
        // Release: whoever lowers the flag must see the stop that raised it.
        self.0.fetch_or(LOOK, Release);
    }
}

impl Fire for Flag {
    fn fire(self: Arc<Self>) {
        self.0.fetch_or(TIMER, Release);
    }
}

/// The owning thread's side of a flag.
pub(super) struct Slot {
    pub(super) flag: Arc<Flag>,
    filed: Cell<Time>,
    timer: Cell<Key>,
}

impl Slot {
    pub(super) fn new() -> Slot {
        Slot {
            flag: Arc::new(Flag(AtomicU8::new(0))),
            filed: Cell::new(Time::NEVER),
            timer: Cell::new(Key::NONE),
        }
    }

    #[inline]
    pub(super) fn is_raised(&self) -> bool {
        self.flag.0.load(Relaxed) != 0
    }

    #[inline]
    pub(super) fn timer_has_fired(&self) -> bool {
        self.flag.0.load(Relaxed) & TIMER != 0
    }

    pub(super) fn raise(&self) {
        // Only the owner lowers it, so a flag that reads as raised stays so.
        if !self.is_raised() {
            self.flag.raise();
        }
    }

    /// Call this before looking: a stop that comes after it raises the flag again.
    pub(super) fn lower(&self) {
        if self.is_raised() && self.flag.0.swap(0, Acquire) & TIMER != 0 {
            self.filed.set(Time::NEVER);
        }
    }

    /// Whether the flag is sure to be raised by `deadline`.
    #[inline]
    pub(super) fn covers(&self, deadline: Time) -> bool {
        self.filed.get() <= deadline
    }

    pub(super) fn file(&self, at: Time) -> Result<(), Error> {
        // The new timer goes in first, so the watchdog is not told of an empty wheel in between.
        let timer = Clock::System.file(at, Arc::<Flag>::downgrade(&self.flag))?;
        let old = self.timer.replace(timer);
        if old != timer {
            self.unfile(old);
        }
        self.filed.set(at);
        Ok(())
    }

    fn unfile(&self, timer: Key) {
        let flag = Arc::as_ptr(&self.flag);
        Clock::System.unfile(timer, |target| ptr::addr_eq(target.as_ptr(), flag));
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.unfile(self.timer.get());
    }
}
