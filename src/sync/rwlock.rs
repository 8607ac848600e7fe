//! Many readers or one writer.

use std::fmt;
use std::ops::{Deref, DerefMut};

use super::lock::{LockRequest, WakingGuard};
use super::queue::{Access, WaitQueue};
use crate::error::Error;

/// A reader-writer lock whose waits obey the current scope.
///
/// Neither side starves. Readers and writers wait in one line, which is as fair as a
/// [`Mutex`](super::Mutex)'s, and a writer that is asleep in it holds new readers back. So a thread
/// must not take a second read lock while it holds one: if a writer came in between, both wait until
/// one of their scopes stops.
///
/// ```
/// use hardstop::{sync::RwLock, with_timeout};
/// use std::time::Duration;
///
/// let setting = RwLock::new("old");
/// let reader = setting.read()?;
/// assert!(with_timeout(Duration::from_millis(10), || setting.write()).is_err());
/// drop(reader);
/// *setting.write()? = "new";
/// # Ok::<(), hardstop::Error>(())
/// ```
pub struct RwLock<T: ?Sized> {
    queue: WaitQueue,
    data: parking_lot::RwLock<T>,
}

/// Shared access to the value in a [`RwLock`]. Dropping it unlocks.
#[must_use = "dropping the guard unlocks at once"]
#[clippy::has_significant_drop]
pub struct RwLockReadGuard<'a, T: ?Sized>(WakingGuard<'a, parking_lot::RwLockReadGuard<'a, T>>);

/// Exclusive access to the value in a [`RwLock`]. Dropping it unlocks.
#[must_use = "dropping the guard unlocks at once"]
#[clippy::has_significant_drop]
pub struct RwLockWriteGuard<'a, T: ?Sized>(WakingGuard<'a, parking_lot::RwLockWriteGuard<'a, T>>);

impl<T> RwLock<T> {
    const_unless_loom! {
        /// An unlocked lock that holds `value`.
        pub fn new(value: T) -> RwLock<T> {
            RwLock {
                queue: WaitQueue::new(),
                data: parking_lot::const_rwlock(value),
            }
        }
    }

    /// Takes the value out.
    pub fn into_inner(self) -> T {
        self.data.into_inner()
    }
}

impl<T: ?Sized> RwLock<T> {
    /// Waits for shared access.
    ///
    /// # Errors
    ///
    /// The cause, if the scope stops first, or had stopped.
    #[inline]
    pub fn read(&self) -> Result<RwLockReadGuard<'_, T>, Error> {
        self.read_request().lock().map(RwLockReadGuard)
    }

    /// Waits for exclusive access.
    ///
    /// # Errors
    ///
    /// The cause, if the scope stops first, or had stopped.
    #[inline]
    pub fn write(&self) -> Result<RwLockWriteGuard<'_, T>, Error> {
        self.write_request().lock().map(RwLockWriteGuard)
    }

    /// Takes shared access if [`read`](RwLock::read) would not wait. The scope plays no part.
    #[inline]
    pub fn try_read(&self) -> Option<RwLockReadGuard<'_, T>> {
        self.read_request().try_lock().map(RwLockReadGuard)
    }

    /// Takes exclusive access if [`write`](RwLock::write) would not wait. The scope plays no part.
    #[inline]
    pub fn try_write(&self) -> Option<RwLockWriteGuard<'_, T>> {
        self.write_request().try_lock().map(RwLockWriteGuard)
    }

    /// The value. It needs no locking, since the borrow is exclusive.
    pub fn get_mut(&mut self) -> &mut T {
        self.data.get_mut()
    }

    #[inline]
    fn read_request<'a>(
        &'a self,
    ) -> LockRequest<'a, impl Fn() -> Option<parking_lot::RwLockReadGuard<'a, T>>> {
        LockRequest {
            queue: &self.queue,
            access: Access::Shared,
            try_lock: || self.data.try_read(),
        }
    }

    #[inline]
    fn write_request<'a>(
        &'a self,
    ) -> LockRequest<'a, impl Fn() -> Option<parking_lot::RwLockWriteGuard<'a, T>>> {
        LockRequest {
            queue: &self.queue,
            access: Access::Exclusive,
            try_lock: || self.data.try_write(),
        }
    }
}

impl<T: Default> Default for RwLock<T> {
    fn default() -> RwLock<T> {
        RwLock::new(T::default())
    }
}

impl<T> From<T> for RwLock<T> {
    fn from(value: T) -> RwLock<T> {
        RwLock::new(value)
    }
}

/// Never waits: it prints `<locked>` in place of a value that it cannot read at once.
impl<T: ?Sized + fmt::Debug> fmt::Debug for RwLock<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lock = f.debug_struct("RwLock");
        match self.try_read() {
            Some(guard) => lock.field("data", &guard),
            None => lock.field("data", &format_args!("<locked>")),
        };
        lock.finish()
    }
}

impl<T: ?Sized> Deref for RwLockReadGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0.guard
    }
}

impl<T: ?Sized + fmt::Debug> fmt::Debug for RwLockReadGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}

impl<T: ?Sized + fmt::Display> fmt::Display for RwLockReadGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}

impl<T: ?Sized> Deref for RwLockWriteGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0.guard
    }
}

impl<T: ?Sized> DerefMut for RwLockWriteGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0.guard
    }
}

impl<T: ?Sized + fmt::Debug> fmt::Debug for RwLockWriteGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}

impl<T: ?Sized + fmt::Display> fmt::Display for RwLockWriteGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}
