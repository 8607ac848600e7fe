//! A limit on how many threads do something at once.
//!
//! Invariant: a thread that has not queued leaves one permit for each thread that has, and the
//! queue is served from its front. So nobody waits on account of a thread that came later.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::{fmt, mem};

use super::queue::{WaitQueue, model_is_failing};
use crate::error::Error;
use crate::primitives::atomic::AtomicUsize;
use crate::scope;

/// More is as good as no limit. The other half of the range is room for the permits that are out.
const MAX_FREE: usize = usize::MAX / 2;

/// A counting semaphore whose wait obeys the current scope. It is first come, first served.
///
/// Keeping that order costs a context switch for each permit while threads are waiting. For work of
/// less than some microseconds, a [`Mutex`](super::Mutex) is much quicker.
///
/// ```
/// use hardstop::{sync::Semaphore, with_timeout};
/// use std::time::Duration;
///
/// let connections = Semaphore::new(2);
/// let (first, _second) = (connections.acquire()?, connections.acquire()?);
/// assert!(with_timeout(Duration::from_millis(10), || connections.acquire()).is_err());
/// drop(first);
/// assert_eq!(connections.available_permits(), 1);
/// # Ok::<(), hardstop::Error>(())
/// ```
pub struct Semaphore {
    free: AtomicUsize,
    queue: WaitQueue,
}

// No user code runs under the queue's lock, so a panic cannot leave it half changed.
impl UnwindSafe for Semaphore {}
impl RefUnwindSafe for Semaphore {}

/// One permit of a [`Semaphore`]. Dropping it, on any thread, gives it back.
#[derive(Debug)]
#[must_use = "dropping the permit gives it back at once"]
#[clippy::has_significant_drop]
pub struct Permit<'a>(&'a Semaphore);

/// A [`Permit`] that borrows nothing, to move into a thread or a [`Pool`](crate::Pool)'s job.
#[derive(Debug)]
#[must_use = "dropping the permit gives it back at once"]
#[clippy::has_significant_drop]
pub struct OwnedPermit(Option<Arc<Semaphore>>);

impl Semaphore {
    const_unless_loom! {
        /// A semaphore with `permits` free, or `isize::MAX` if that is fewer.
        pub fn new(permits: usize) -> Semaphore {
            Semaphore {
                free: AtomicUsize::new(if permits < MAX_FREE { permits } else { MAX_FREE }),
                queue: WaitQueue::new(),
            }
        }
    }

    /// Waits for a permit.
    ///
    /// # Errors
    ///
    /// The cause, if the scope stops first, or had stopped.
    #[inline]
    pub fn acquire(&self) -> Result<Permit<'_>, Error> {
        scope::check()?;
        match self.try_acquire() {
            Some(permit) => Ok(permit),
            None => self.wait(),
        }
    }

    /// Takes a permit if one is free that no waiter is due. The scope plays no part.
    #[inline]
    pub fn try_acquire(&self) -> Option<Permit<'_>> {
        self.take_leaving(self.queue.exclusive_waiters())
    }

    /// Like [`acquire`](Semaphore::acquire), for a permit that keeps the semaphore alive.
    ///
    /// # Errors
    ///
    /// The cause, if the scope stops first, or had stopped.
    ///
    /// ```
    /// use hardstop::sync::Semaphore;
    /// use std::{sync::Arc, thread};
    ///
    /// let uploads = Arc::new(Semaphore::new(4));
    /// let permit = uploads.clone().acquire_owned()?;
    /// thread::spawn(move || drop(permit)).join().unwrap();
    /// assert_eq!(uploads.available_permits(), 4);
    /// # Ok::<(), hardstop::Error>(())
    /// ```
    pub fn acquire_owned(self: Arc<Self>) -> Result<OwnedPermit, Error> {
        self.acquire()?.forget();
        Ok(OwnedPermit(Some(self)))
    }

    /// Like [`try_acquire`](Semaphore::try_acquire), for a permit that keeps the semaphore alive.
    pub fn try_acquire_owned(self: Arc<Self>) -> Option<OwnedPermit> {
        self.try_acquire()?.forget();
        Some(OwnedPermit(Some(self)))
    }

    /// How many permits are free and not due to a waiter.
    pub fn available_permits(&self) -> usize {
        let waiters = self.queue.exclusive_waiters();
        self.free.load(Relaxed).saturating_sub(waiters)
    }

    /// Adds `permits`, as far as `isize::MAX` free ones. [`Permit::forget`] takes one away.
    pub fn add_permits(&self, permits: usize) {
        let add = |free: usize| Some(free + permits.min(MAX_FREE.saturating_sub(free)));
        let _always_ok = self.free.fetch_update(Release, Relaxed, add);
        if self.queue.release_must_wake() {
            self.grant_free_permits();
        }
    }

    #[cold]
    fn wait(&self) -> Result<Permit<'_>, Error> {
        // A permit may have been freed too early for its release to see this waiter.
        let result = self
            .queue
            .wait_for_grant(None, || self.grant_free_permits());
        if result.was_granted && result.scope.is_err() {
            self.release();
        }
        result.scope.map(|()| Permit(self))
    }

    fn grant_free_permits(&self) {
        let take_one = || self.take_leaving(0).map(Permit::forget).is_some();
        self.queue.grant_while(take_one);
    }

    /// Takes a permit if more than `reserved` are free.
    #[inline]
    fn take_leaving(&self, reserved: usize) -> Option<Permit<'_>> {
        let take = |free: usize| (free > reserved).then(|| free - 1);
        self.free.fetch_update(Acquire, Relaxed, take).ok()?;
        Some(Permit(self))
    }

    #[inline]
    fn release(&self) {
        if model_is_failing() {
            return;
        }
        self.free.fetch_add(1, Release);
        if self.queue.release_must_wake() {
            self.grant_free_permits();
        }
    }
}

impl fmt::Debug for Semaphore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Semaphore")
            .field("available_permits", &self.available_permits())
            .field("waiters", &self.queue.exclusive_waiters())
            .finish()
    }
}

impl Permit<'_> {
    /// Uses the permit up, so that the semaphore has one fewer from now on.
    pub fn forget(self) {
        mem::forget(self);
    }
}

impl Drop for Permit<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.release();
    }
}

impl OwnedPermit {
    /// Uses the permit up, so that the semaphore has one fewer from now on.
    pub fn forget(mut self) {
        self.0 = None;
    }
}

impl Drop for OwnedPermit {
    fn drop(&mut self) {
        if let Some(semaphore) = &self.0 {
            semaphore.release();
        }
    }
}
