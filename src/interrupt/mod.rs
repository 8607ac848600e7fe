//! Stopping a foreign call in place: by cutting what it waits on, or through its own kill switch.

pub(crate) mod cut;
mod hook;
pub(crate) mod in_place;

use std::sync::Arc;
use std::time::Duration;

use crate::primitives::{Time, now};
use crate::watchdog::dispatch;

pub use hook::interrupt_with;
pub use in_place::interrupt;

/// How long the thread that stopped the scope stands in, if no other thread is to be had.
const STAND_IN: Duration = Duration::from_millis(100);

/// Has a hook thread call `repeat`, which goes on until the work returns or the given time comes.
fn repeat_elsewhere<T: Send + Sync + 'static>(call: Arc<T>, repeat: fn(&T, Time)) {
    let queued = call.clone();
    if !dispatch::run(move || repeat(&queued, Time::NEVER)) {
        // Nothing is left to retry, so the work would run unbounded. This is not the watchdog, and
        // the job stays queued to take over if a thread turns up.
        repeat(&call, now().plus(STAND_IN));
    }
}
