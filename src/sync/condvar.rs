//! Waiting for a change to the value in a mutex.

use std::{fmt, mem};

use super::MutexGuard;
use super::queue::WaitQueue;
use crate::error::Error;
use crate::scope::{self, Token};

/// A condition variable whose wait obeys the current scope.
///
/// A wait ends only with a notification or a stop, never spuriously. A notification goes to the
/// thread that has waited longest among those whose scopes have not stopped.
///
/// ```
/// use hardstop::sync::{Condvar, Mutex};
/// use hardstop::{Error, thread, with_timeout};
/// use std::time::Duration;
///
/// let (jobs, added) = (Mutex::new(Vec::new()), Condvar::new());
/// let job = with_timeout(Duration::from_secs(60), || thread::scope(|threads| {
///     threads.spawn(|| {
///         jobs.lock()?.push("resize");
///         Ok::<_, Error>(added.notify_one())
///     });
///     let mut jobs = jobs.lock()?;
///     added.wait_while(&mut jobs, |jobs| jobs.is_empty())?;
///     Ok::<_, Error>(jobs.pop())
/// }))?;
/// assert_eq!(job, Some("resize"));
/// # Ok::<(), Error>(())
/// ```
pub struct Condvar {
    queue: WaitQueue,
}

impl Condvar {
    const_unless_loom! {
        /// A condition variable that nobody waits on.
        pub fn new() -> Condvar {
            Condvar {
                queue: WaitQueue::new(),
            }
        }
    }

    /// Unlocks the guard's mutex, waits for a notification, and locks the mutex again.
    ///
    /// The guard is valid on return, whatever the result. So even after a stop, the call returns
    /// only once the mutex is free.
    ///
    /// # Errors
    ///
    /// The cause, if the scope stops before a notification comes, or had stopped. The wait has then
    /// used up no notification.
    pub fn wait<T: ?Sized>(&self, guard: &mut MutexGuard<'_, T>) -> Result<(), Error> {
        scope::check()?;
        let unlock = || MutexGuard::unlock(guard);
        let result = self.queue.wait_for_grant(Token::current(), unlock);
        MutexGuard::relock(guard);
        if result.was_granted {
            // The notification came before any stop, and nobody else has been given it.
            return Ok(());
        }
        result.scope
    }

    /// Calls [`wait`](Condvar::wait) for as long as `condition` holds.
    ///
    /// # Errors
    ///
    /// The cause, if the scope stops during a wait, or had stopped.
    pub fn wait_while<T: ?Sized>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        mut condition: impl FnMut(&mut T) -> bool,
    ) -> Result<(), Error> {
        scope::check()?;
        while condition(guard) {
            self.wait(guard)?;
        }
        Ok(())
    }

    /// Wakes one waiting thread, and returns whether there was one.
    #[inline]
    pub fn notify_one(&self) -> bool {
        let mut is_unused = true;
        self.has_waiters() && self.queue.grant_while(|| mem::take(&mut is_unused)) == 1
    }

    /// Wakes every waiting thread, and returns how many there were.
    #[inline]
    pub fn notify_all(&self) -> usize {
        if !self.has_waiters() {
            return 0;
        }
        self.queue.grant_while(|| true)
    }

    /// A waiter queues before it unlocks its mutex. Whoever has since changed the condition has
    /// locked that mutex, and so sees the waiter here.
    #[inline]
    fn has_waiters(&self) -> bool {
        self.queue.exclusive_waiters() > 0
    }
}

impl Default for Condvar {
    fn default() -> Condvar {
        Condvar::new()
    }
}

impl fmt::Debug for Condvar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Condvar").finish_non_exhaustive()
    }
}
