//! Fires timers. It knows nothing of scopes: only [`Fire`].

mod clock;
pub(crate) mod dispatch;
mod manual;
mod sleepers;
mod thread;
mod timer;
pub(crate) mod wheel;

use std::sync::{Arc, Weak};

pub(crate) use clock::Clock;
pub(crate) use manual::ManualClock;
pub(crate) use thread::counters;
pub(crate) use timer::Timer;
pub(crate) use wheel::Key;

/// What a timer does when it is due.
pub(crate) trait Fire: Send + Sync {
    /// Runs on the watchdog with no lock held. It must be quick, run no user code, and bear being
    /// called twice.
    fn fire(self: Arc<Self>);
}

/// Weak, so that a pending timer keeps nothing alive.
pub(crate) type Target = Weak<dyn Fire>;

fn fire(target: &Target) {
    if let Some(target) = target.upgrade() {
        target.fire();
    }
}
