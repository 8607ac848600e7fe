//! Scopes: the stop tree, each thread's place in it, and the functions that users call.

mod ancestors;
mod cause;
mod current;
mod future;
mod hooks;
mod inherited;
mod lease;
mod local;
mod node;
mod overrun;
mod sleep;
mod slot;
mod stats;
mod stop;
mod tag;
mod token;
mod watch;
mod watchers;

use std::panic::Location;
use std::time::{Duration, Instant};

use crate::error::Error;
use crate::primitives::Time;
use crate::watchdog::Clock;
use cause::When;
use local::with_current;
use node::Node;

pub use future::WaitForStop;
pub(crate) use hooks::{Hook, HookKind, hooked, own_wait};
pub use lease::Lease;
pub use sleep::sleep;
#[cfg(feature = "fetch")]
pub(crate) use sleep::sleep_until;
pub use stats::{Stats, stats};
pub(crate) use stop::is_waking_threads;
pub(crate) use tag::{Tag, tag, with_tag};
pub use token::{CancelGuard, Token};
pub(crate) use watch::{Action, OnStop, Watch, block_on, guarded};

/// Runs `work` in a scope that stops after `timeout`, and returns whatever `work` returns.
///
/// The stop is seen by [`check`] and by every blocking call of this crate. To end a
/// std or foreign call, wrap it in [`interrupt`](crate::interrupt). An enclosing scope still applies, so nesting only tightens. A zero timeout is
/// stopped from the start, and `Duration::MAX` never stops.
///
/// ```
/// use std::time::Duration;
///
/// let result: Result<(), _> = hardstop::with_timeout(Duration::from_millis(10), || loop {
///     hardstop::check()?;
/// });
/// assert!(matches!(result, Err(hardstop::Error::Timeout(_))));
/// ```
#[inline]
#[track_caller]
pub fn with_timeout<T>(timeout: Duration, work: impl FnOnce() -> T) -> T {
    with_timeout_from(Location::caller(), timeout, work)
}

/// Like [`with_timeout`], with an error that names `location` in place of the calling line.
///
/// It is for libraries that take a timeout as an option and apply it later.
///
/// ```
/// use hardstop::{Error, check, with_timeout_from};
/// use std::{panic::Location, time::Duration};
///
/// let configured_at = Location::caller();
/// let result = with_timeout_from(configured_at, Duration::ZERO, check);
/// assert!(matches!(result, Err(Error::Timeout(it)) if it.location() == configured_at));
/// ```
#[inline]
pub fn with_timeout_from<T>(
    location: &'static Location<'static>,
    timeout: Duration,
    work: impl FnOnce() -> T,
) -> T {
    with_current(|current| current.with_limit(When::After(timeout), location, work))
}

/// Like [`with_timeout`], for a scope that stops at `deadline`.
///
/// ```
/// use std::time::{Duration, Instant};
///
/// let deadline = Instant::now() + Duration::from_secs(5);
/// assert_eq!(hardstop::with_deadline(deadline, hardstop::deadline), Some(deadline));
/// ```
#[inline]
#[track_caller]
pub fn with_deadline<T>(deadline: Instant, work: impl FnOnce() -> T) -> T {
    let location = Location::caller();
    with_current(|current| current.with_limit(When::At(deadline), location, work))
}

/// Runs `work` cut off from the current scope, for clean-up that must happen after a stop.
///
/// Nothing bounds shielded work, so give it a budget of its own.
///
/// ```
/// use hardstop::{check, shield, with_timeout};
/// use std::time::Duration;
///
/// with_timeout(Duration::ZERO, || {
///     assert!(shield(|| with_timeout(Duration::from_secs(5), check)).is_ok());
///     assert!(check().is_err());
/// });
/// ```
pub fn shield<T>(work: impl FnOnce() -> T) -> T {
    with_current(|current| {
        let context = current.untagged_context();
        let is_manual = context.clock.is_manual();
        let keeps_clock = is_manual.then(|| Node::without_deadline(None, context));
        let _interrupt = current.switch_interrupt(None);
        let _frame = current.isolate(keeps_clock);
        work()
    })
}

/// Fails once the current scope has stopped. It reads one flag, so call it as often as you like.
///
/// # Errors
///
/// The first cause of the stop, on this and every later call in the scope.
///
/// ```
/// fn sum(numbers: &[u64]) -> Result<u64, hardstop::Error> {
///     numbers.iter().map(|&number| hardstop::check().map(|()| number)).sum()
/// }
///
/// assert_eq!(sum(&[1, 2, 3]), Ok(6)); // outside any scope, nothing stops
/// ```
#[inline]
pub fn check() -> Result<(), Error> {
    local::check()
}

/// The time on the current scope's clock: [`Instant::now`], except under a
/// [`testing::Clock`](crate::testing::Clock).
///
/// ```
/// let clock = hardstop::testing::Clock::new();
/// assert_eq!(clock.run(hardstop::now), clock.now());
/// ```
pub fn now() -> Instant {
    clock()
        .now()
        .instant()
        .expect("a clock stops short of never")
}

/// The tightest deadline in force, if there is one.
///
/// ```
/// assert_eq!(hardstop::deadline(), None);
/// ```
pub fn deadline() -> Option<Instant> {
    with_current(|current| current.deadline()).instant()
}

/// The time left until [`deadline`], to pass to an API that takes its own timeout.
///
/// It is never zero, which many APIs read as "no limit".
///
/// # Errors
///
/// The cause, if the scope has stopped or no time is left.
///
/// ```
/// use std::time::Duration;
///
/// let budget = Duration::from_secs(5);
/// let left = hardstop::with_timeout(budget, hardstop::remaining)?;
/// assert!(left.is_some_and(|left| left <= budget));
/// # Ok::<(), hardstop::Error>(())
/// ```
pub fn remaining() -> Result<Option<Duration>, Error> {
    with_current(|current| {
        let (deadline, now) = (current.deadline(), current.now_if_limited());
        current.check_at(now)?;
        Ok((deadline != Time::NEVER).then(|| deadline.since(now)))
    })
}

/// `false` if there is no scope, so that a blocking call can be made plainly.
#[inline]
pub(crate) fn may_stop() -> bool {
    with_current(|current| current.may_stop())
}

/// The current deadline, or never if it is on a manual clock.
pub(crate) fn system_deadline() -> Time {
    with_current(|current| current.system_deadline())
}

/// `false` if only a deadline on the system's clock can stop this thread.
pub(crate) fn is_under_token() -> bool {
    with_current(|current| current.is_under_token())
}

/// Like [`check`], but it reads the clock and does not wait for the watchdog.
#[inline]
pub(crate) fn check_now() -> Result<(), Error> {
    with_current(|current| current.check_at(current.now_if_limited()))
}

/// The clock of the current scope.
#[inline]
pub(crate) fn clock() -> Clock {
    with_current(|current| current.clock())
}
