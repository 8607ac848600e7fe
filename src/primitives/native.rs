//! The primitives of a normal build.

use std::ops::Deref;
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{io, thread};

use super::Time;

pub(crate) use parking_lot::{Mutex, MutexGuard};
pub(crate) use std::sync::atomic;
pub(crate) use std::thread_local as per_thread;

/// `false` in users' loom models.
pub(crate) const TIME_PASSES: bool = true;

#[inline]
pub(crate) fn now() -> Time {
    Time::of(Instant::now())
}

/// Marks a wait that only tunes behaviour. Under loom, where no time passes by itself, it is zero.
pub(crate) const fn tuning(duration: Duration) -> Duration {
    duration
}

/// Starts a thread that nothing will join.
pub(crate) fn spawn(
    name: &str,
    stack_size: Option<usize>,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<()> {
    let mut builder = thread::Builder::new().name(name.to_owned());
    if let Some(bytes) = stack_size {
        builder = builder.stack_size(bytes);
    }
    builder.spawn(work).map(drop)
}

/// A value that the process makes on first use.
pub(crate) struct Global<T>(LazyLock<T>);

impl<T> Global<T> {
    pub(crate) const fn new(init: fn() -> T) -> Global<T> {
        Global(LazyLock::new(init))
    }

    pub(crate) fn get(&'static self) -> impl Deref<Target = T> {
        &*self.0
    }
}

#[derive(Default)]
pub(crate) struct Condvar(parking_lot::Condvar);

impl Condvar {
    /// Waits for a notification or for `until`, whichever is first.
    pub(crate) fn wait_until<T>(&self, guard: &mut MutexGuard<'_, T>, until: Time) {
        match until.instant() {
            Some(until) => drop(self.0.wait_until(guard, until)),
            None => self.0.wait(guard),
        }
    }

    pub(crate) fn notify_one(&self) {
        self.0.notify_one();
    }

    pub(crate) fn notify_all(&self) {
        self.0.notify_all();
    }
}
