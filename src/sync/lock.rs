//! What `Mutex` and `RwLock` share: taking a parking_lot lock through a [`WaitQueue`].
//!
//! The parking_lot lock holds the data and provides the exclusion. It is only ever *tried*, because
//! a stop could not wake a thread that had parked in it. So parking_lot's process-wide table of
//! parked threads, which a `fork` can leave locked, is never used.

use std::sync::atomic::Ordering::{Acquire, Release};

use super::queue::{Access, WaitQueue};
use crate::error::Error;
use crate::scope;

/// Most locks are held for less time than it takes to fall asleep, so a thread tries this many more
/// times before it queues. It never yields, which on a busy core could take it far past its deadline.
const SPIN_ATTEMPTS: u32 = if cfg!(hardstop_loom) { 0 } else { 8 };

/// A parking_lot guard that wakes the queue once it has unlocked.
pub(super) struct WakingGuard<'a, G> {
    pub(super) guard: G,
    /// Fields are dropped in order, so this comes after the unlock.
    wake: WakeOnDrop<'a>,
}

struct WakeOnDrop<'a>(&'a WaitQueue);

impl<G> Drop for WakingGuard<'_, G> {
    #[inline]
    fn drop(&mut self) {
        self.wake.0.show_to_loom(Release);
    }
}

impl Drop for WakeOnDrop<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.0.release_must_wake() {
            self.0.wake_after_release();
        }
    }
}

/// One way to take one lock.
pub(super) struct LockRequest<'a, F> {
    pub(super) queue: &'a WaitQueue,
    pub(super) access: Access,
    /// parking_lot's `try_lock`, `try_read` or `try_write`.
    pub(super) try_lock: F,
}

impl<'a, G, F: Fn() -> Option<G>> LockRequest<'a, F> {
    /// Takes the lock if that needs no wait.
    #[inline]
    pub(super) fn try_lock(&self) -> Option<WakingGuard<'a, G>> {
        if self.queue.may_overtake(self.access) {
            self.attempt()
        } else {
            None
        }
    }

    /// Takes the lock under the current scope.
    #[inline]
    pub(super) fn lock(self) -> Result<WakingGuard<'a, G>, Error> {
        scope::check()?;
        match self.try_lock() {
            Some(locked) => Ok(locked),
            None => self.wait(),
        }
    }

    /// Takes the lock, whatever happens to the current scope.
    pub(super) fn lock_shielded(self) -> WakingGuard<'a, G> {
        match self.try_lock() {
            Some(locked) => locked,
            None => scope::shield(|| self.wait()).expect("nothing stops a shield"),
        }
    }

    #[cold]
    fn wait(self) -> Result<WakingGuard<'a, G>, Error> {
        // Each spin is longer than the last, so as not to keep taking the holder's cache line.
        let spinner = crossbeam_utils::Backoff::new();
        for _ in 0..SPIN_ATTEMPTS {
            spinner.spin();
            if let Some(locked) = self.try_lock() {
                return Ok(locked);
            }
        }
        self.queue.acquire(self.access, || self.attempt())
    }

    #[inline]
    fn attempt(&self) -> Option<WakingGuard<'a, G>> {
        self.queue.show_to_loom(Acquire);
        let guard = (self.try_lock)()?;
        let wake = WakeOnDrop(self.queue);
        Some(WakingGuard { guard, wake })
    }
}
