//! The primitives of a normal build.
//!
//! The locks are std's, without poisoning. parking_lot lists every waiting thread in one table, and
//! in a forked child that table would still point into the stacks of threads that are gone.

use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{self, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use super::{PerProcess, Time};
use crate::sys::fork::StartingThread;
use crate::sys::scheduler;

pub(crate) use scheduler::is_demoted;
pub(crate) use std::sync::atomic;
pub(crate) use std::thread_local as per_thread;

/// `false` in users' loom models. Steps that only a deadline on the system's clock needs are left out
/// there, since each one multiplies the schedules.
pub(crate) const TIME_PASSES: bool = true;

/// Never negative, although the first call reads the clock just before it sets the origin.
#[inline]
pub(crate) fn now() -> Time {
    Time::of(Instant::now()).max(Time(0))
}

/// Marks a wait that only tunes behaviour. Under loom, where no time passes by itself, it is zero.
pub(crate) const fn tuning(duration: Duration) -> Duration {
    duration
}

/// Starts a thread that serves the whole process, and that nothing will join. It does not take its
/// priority or its cores from the calling thread.
pub(crate) fn spawn(
    name: &str,
    stack_size: Option<usize>,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<()> {
    let mut builder = thread::Builder::new().name(name.to_owned());
    if let Some(bytes) = stack_size {
        builder = builder.stack_size(bytes);
    }
    let starting = StartingThread::new();
    scheduler::spawn_shared(builder, move || {
        drop(starting);
        work();
    })
}

/// A value that each process makes on first use. Threads that come at once may each call `init`.
pub(crate) struct Global<T> {
    value: PerProcess<T>,
    init: fn() -> T,
}

impl<T> Global<T> {
    pub(crate) const fn new(init: fn() -> T) -> Global<T> {
        let value = PerProcess::empty();
        Global { value, init }
    }

    #[inline]
    pub(crate) fn get(&'static self) -> impl Deref<Target = T> {
        self.leak()
    }

    /// Like `get`. Under loom it leaks the value of each execution, so use it only where it must be.
    #[inline]
    pub(crate) fn leak(&'static self) -> &'static T {
        self.value.get_or_init(self.init)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(sync::Mutex<T>);

pub(crate) struct MutexGuard<'a, T> {
    mutex: &'a Mutex<T>,
    /// `None` only within `unlocked` and a wait.
    held: Option<sync::MutexGuard<'a, T>>,
}

impl<T> Mutex<T> {
    pub(crate) const fn new(value: T) -> Mutex<T> {
        Mutex(sync::Mutex::new(value))
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        let held = Some(self.0.lock().unwrap_or_else(PoisonError::into_inner));
        MutexGuard { mutex: self, held }
    }

    pub(crate) fn is_locked(&self) -> bool {
        matches!(self.0.try_lock(), Err(sync::TryLockError::WouldBlock))
    }

    #[inline]
    pub(crate) fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> MutexGuard<'_, T> {
    /// Runs `work` with the lock released. If `work` panics, the lock stays released.
    pub(crate) fn unlocked<R>(guard: &mut Self, work: impl FnOnce() -> R) -> R {
        guard.held = None;
        let result = work();
        *guard = guard.mutex.lock();
        result
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.held.as_ref().expect("the lock is held")
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        self.held.as_mut().expect("the lock is held")
    }
}

#[derive(Default)]
pub(crate) struct Condvar {
    inner: sync::Condvar,
    /// Spares a notification its system call when nobody waits. A waiter adds itself under the lock,
    /// so whoever changes the condition afterwards sees it.
    waiters: AtomicU32,
}

impl Condvar {
    /// Waits for a notification or for `until`, whichever is first. It may also return early.
    pub(crate) fn wait_until<T>(&self, guard: &mut MutexGuard<'_, T>, until: Time) {
        let held = guard.held.take().expect("the lock is held");
        self.waiters.fetch_add(1, Relaxed);
        guard.held = Some(if until == Time::NEVER {
            let woken = self.inner.wait(held);
            woken.unwrap_or_else(PoisonError::into_inner)
        } else {
            let woken = self.inner.wait_timeout(held, until.since(now()));
            woken.unwrap_or_else(PoisonError::into_inner).0
        });
        self.waiters.fetch_sub(1, Relaxed);
    }

    #[inline]
    pub(crate) fn notify_one(&self) {
        if self.waiters.load(Relaxed) > 0 {
            self.inner.notify_one();
        }
    }

    #[inline]
    pub(crate) fn notify_all(&self) {
        if self.waiters.load(Relaxed) > 0 {
            self.inner.notify_all();
        }
    }
}
