//! Sleeping on the current scope's clock.

use std::sync::Arc;
use std::time::Duration;

use super::{Token, block_on, clock};
use crate::error::Error;
use crate::primitives::{Signal, Time};
use crate::watchdog::{Clock, Fire, Target};

/// Sleeps for `duration`, or until the current scope stops.
///
/// # Errors
///
/// The cause, as soon as the scope stops.
///
/// ```
/// use std::time::Duration;
///
/// let nap = || hardstop::sleep(Duration::from_secs(3600));
/// assert!(hardstop::with_timeout(Duration::from_millis(5), nap).is_err());
/// ```
pub fn sleep(duration: Duration) -> Result<(), Error> {
    sleep_until(&Arc::default(), clock().now().plus(duration), || false)
}

/// Like [`block_on`], with `until` on the current scope's clock.
pub(crate) fn sleep_until(
    signal: &Arc<Signal>,
    until: Time,
    ready: impl Fn() -> bool,
) -> Result<(), Error> {
    let clock = clock();
    let Clock::Manual(manual) = &clock else {
        return block_on(signal, until, ready);
    };
    let (token, time) = (Token::current(), manual.clone());
    let is_asleep = move || time.now() < until && token.as_ref().is_none_or(Token::is_live);
    let _listed = manual.sleepers.list(is_asleep);
    let target: Target = Arc::<Signal>::downgrade(signal);
    let timer = clock.schedule(until, target.clone())?;
    let slept = block_on(signal, Time::NEVER, || ready() || clock.now() >= until);
    clock.unschedule(timer, |scheduled| scheduled.ptr_eq(&target));
    slept
}

impl Fire for Signal {
    fn fire(self: Arc<Self>) {
        self.notify();
    }
}
