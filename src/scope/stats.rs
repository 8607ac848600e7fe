//! Process-wide counters.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::error::Error;
use crate::watchdog;

static TIMEOUTS: AtomicU64 = AtomicU64::new(0);
static CANCELS: AtomicU64 = AtomicU64::new(0);

/// Totals for the whole process, from [`stats`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Deadlines that stopped a scope. The scopes below it are not counted again.
    pub timeouts: u64,
    /// Cancels that stopped a scope, counted in the same way.
    pub cancels: u64,
    /// How often the watchdog thread has woken.
    pub wakeups: u64,
    /// How long after its tick the watchdog reached a timer, on average.
    pub mean_lateness: Duration,
    /// The longest such delay.
    pub max_lateness: Duration,
}

/// Counts the stops so far, and says how punctual the watchdog has been.
///
/// ```
/// let before = hardstop::stats().cancels;
/// hardstop::Token::root().cancel();
/// assert!(hardstop::stats().cancels > before);
/// ```
pub fn stats() -> Stats {
    let counters = watchdog::counters();
    let mean = counters.total_nanos_late / u128::from(counters.fired.max(1));
    Stats {
        timeouts: TIMEOUTS.load(Relaxed),
        cancels: CANCELS.load(Relaxed),
        wakeups: counters.wakeups,
        mean_lateness: Duration::from_nanos(u64::try_from(mean).unwrap_or(u64::MAX)),
        max_lateness: Duration::from_nanos(counters.max_nanos_late),
    }
}

pub(super) fn count(cause: &Error) {
    let counter = match cause {
        Error::Timeout(_) => &TIMEOUTS,
        Error::Cancelled(_) => &CANCELS,
        Error::Saturated(_) => return,
    };
    counter.fetch_add(1, Relaxed);
}
