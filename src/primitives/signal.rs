//! Waiting for a condition that is kept elsewhere.

use super::{Condvar, Mutex, Time, now};

/// Wakes the threads that wait for a condition. Make the condition true, then call `notify`.
#[derive(Default)]
pub(crate) struct Signal {
    lock: Mutex<()>,
    changed: Condvar,
}

impl Signal {
    pub(crate) fn notify(&self) {
        // Without the lock, this could fall between a waiter's test and its sleep.
        drop(self.lock.lock());
        self.changed.notify_all();
    }

    /// Waits until `ready` holds or `until` has passed. `ready` runs under the signal's lock.
    pub(crate) fn wait_until(&self, until: Time, ready: impl Fn() -> bool) {
        let mut guard = self.lock.lock();
        while !ready() && (until == Time::NEVER || now() < until) {
            self.changed.wait_until(&mut guard, until);
        }
    }
}
