//! Mutual exclusion.

use std::fmt;
use std::ops::{Deref, DerefMut};

use super::lock::{LockRequest, WakingGuard};
use super::queue::{Access, WaitQueue};
use crate::error::Error;

/// A mutual exclusion lock whose wait obeys the current scope.
///
/// A running thread may take the lock ahead of those that are asleep, which keeps a busy lock fast.
/// Nobody starves: once a waiter has been first in line for half a millisecond, the lock is kept
/// for it. The lock is not reentrant, so a thread that locks it twice waits until its scope stops.
///
/// ```
/// use hardstop::{sync::Mutex, with_timeout};
/// use std::time::Duration;
///
/// let names = Mutex::new(Vec::new());
/// with_timeout(Duration::from_secs(5), || names.lock().map(|mut names| names.push("Ada")))?;
/// assert_eq!(names.into_inner(), ["Ada"]);
/// # Ok::<(), hardstop::Error>(())
/// ```
pub struct Mutex<T: ?Sized> {
    queue: WaitQueue,
    data: parking_lot::Mutex<T>,
}

/// Access to the value in a [`Mutex`]. Dropping it unlocks.
#[must_use = "dropping the guard unlocks at once"]
#[clippy::has_significant_drop]
pub struct MutexGuard<'a, T: ?Sized> {
    mutex: &'a Mutex<T>,
    /// `None` only while a condition variable has borrowed the guard.
    locked: Option<WakingGuard<'a, parking_lot::MutexGuard<'a, T>>>,
}

impl<T> Mutex<T> {
    const_unless_loom! {
        /// An unlocked mutex that holds `value`.
        pub fn new(value: T) -> Mutex<T> {
            Mutex {
                queue: WaitQueue::new(),
                data: parking_lot::const_mutex(value),
            }
        }
    }

    /// Takes the value out.
    pub fn into_inner(self) -> T {
        self.data.into_inner()
    }
}

impl<T: ?Sized> Mutex<T> {
    /// Waits for the lock.
    ///
    /// # Errors
    ///
    /// The cause, if the scope stops first, or had stopped.
    #[inline]
    pub fn lock(&self) -> Result<MutexGuard<'_, T>, Error> {
        Ok(MutexGuard {
            mutex: self,
            locked: Some(self.request().lock()?),
        })
    }

    /// Takes the lock, unless it is held or is due to a waiter. The scope plays no part.
    #[inline]
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        Some(MutexGuard {
            mutex: self,
            locked: Some(self.request().try_lock()?),
        })
    }

    /// The value. It needs no locking, since the borrow is exclusive.
    pub fn get_mut(&mut self) -> &mut T {
        self.data.get_mut()
    }

    #[inline]
    fn request<'a>(
        &'a self,
    ) -> LockRequest<'a, impl Fn() -> Option<parking_lot::MutexGuard<'a, T>>> {
        LockRequest {
            queue: &self.queue,
            access: Access::Exclusive,
            try_lock: || self.data.try_lock(),
        }
    }
}

impl<T: Default> Default for Mutex<T> {
    fn default() -> Mutex<T> {
        Mutex::new(T::default())
    }
}

impl<T> From<T> for Mutex<T> {
    fn from(value: T) -> Mutex<T> {
        Mutex::new(value)
    }
}

/// Never waits: it prints `<locked>` in place of a value that is in use.
impl<T: ?Sized + fmt::Debug> fmt::Debug for Mutex<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut mutex = f.debug_struct("Mutex");
        match self.try_lock() {
            Some(guard) => mutex.field("data", &guard),
            None => mutex.field("data", &format_args!("<locked>")),
        };
        mutex.finish()
    }
}

impl<T: ?Sized> MutexGuard<'_, T> {
    /// The guard must not be used until [`relock`](Self::relock).
    pub(super) fn unlock(guard: &mut Self) {
        guard.locked = None;
    }

    pub(super) fn relock(guard: &mut Self) {
        guard.locked = Some(guard.mutex.request().lock_shielded());
    }
}

impl<T: ?Sized> Deref for MutexGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.locked.as_ref().expect("the lock is held").guard
    }
}

impl<T: ?Sized> DerefMut for MutexGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.locked.as_mut().expect("the lock is held").guard
    }
}

impl<T: ?Sized + fmt::Debug> fmt::Debug for MutexGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}

impl<T: ?Sized + fmt::Display> fmt::Display for MutexGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}
