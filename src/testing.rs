//! A manual clock, to test timeouts without waiting for them.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::error::Error;
use crate::primitives::Time;
use crate::scope::{self, Token};
use crate::watchdog::{self, ManualClock};

/// A clock that moves only when you [`advance`](Clock::advance) it.
///
/// Each clock has its own timers and needs no thread, so tests that run in parallel do not affect
/// each other. Clones are the same clock. It also works inside a loom model.
///
/// ```
/// use hardstop::{check, testing::Clock, with_timeout};
/// use std::time::Duration;
///
/// let clock = Clock::new();
/// clock.run(|| with_timeout(Duration::from_secs(3600), || {
///     clock.advance(Duration::from_secs(3599));
///     assert!(check().is_ok());
///     clock.advance(Duration::from_secs(1));
///     assert!(check().is_err());
/// }));
/// ```
#[derive(Clone)]
pub struct Clock(Arc<ManualClock>);

impl Clock {
    /// A clock that stands at the present instant.
    pub fn new() -> Clock {
        Clock(Arc::new(ManualClock::new()))
    }

    /// The instant that the clock stands at.
    pub fn now(&self) -> Instant {
        self.0
            .now()
            .instant()
            .expect("the clock stops short of never")
    }

    /// Moves the clock, and returns once every scope that is now due has stopped.
    ///
    /// The threads that this wakes may not have run yet. The clock ends about 292 years on.
    pub fn advance(&self, duration: Duration) {
        self.0.advance(duration);
    }

    /// Blocks until at least `count` threads are in [`sleep`](crate::sleep) on this clock.
    ///
    /// A sleep counts from the time at which it begins, so wait for it before you advance. One that
    /// is over, or whose scope has stopped, no longer counts, even if its thread has yet to wake.
    ///
    /// # Errors
    ///
    /// The cause, if the current scope stops. That is the way to bound this wait in real time.
    ///
    /// ```
    /// use hardstop::{sleep, testing::Clock};
    /// use std::{thread, time::Duration};
    ///
    /// let (clock, hour) = (Clock::new(), Duration::from_secs(3600));
    /// thread::scope(|threads| {
    ///     let sleeper = threads.spawn(|| clock.run(|| sleep(hour)));
    ///     clock.wait_for_sleepers(1)?;
    ///     clock.advance(hour);
    ///     sleeper.join().unwrap()
    /// })?;
    /// # Ok::<(), hardstop::Error>(())
    /// ```
    pub fn wait_for_sleepers(&self, count: usize) -> Result<(), Error> {
        let sleepers = &self.0.sleepers;
        scope::block_on(&sleepers.arrived, Time::NEVER, || sleepers.count() >= count)
    }

    /// Runs `work` in a fresh scope on this clock, in place of the current scope.
    ///
    /// The scopes and tokens made inside, the helpers and sub-tasks that run under them, and
    /// [`sleep`](crate::sleep) all use this clock. Idle timeouts of streams and pools do not.
    pub fn run<T>(&self, work: impl FnOnce() -> T) -> T {
        Token::root_on(&watchdog::Clock::Manual(self.0.clone())).run_isolated(work)
    }
}

impl Default for Clock {
    fn default() -> Clock {
        Clock::new()
    }
}

impl fmt::Debug for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Clock").field("now", &self.now()).finish()
    }
}
