//! Sleeping on the current scope's clock.

use std::sync::Arc;
use std::time::Duration;

use super::{Token, block_on, current};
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
    let clock = current::with(|current| current.clock());
    let until = clock.now().plus(duration);
    let signal = Arc::new(Signal::default());
    let Clock::Manual(manual) = &clock else {
        return block_on(&signal, until, || false);
    };
    let (token, time) = (Token::current(), manual.clone());
    let is_asleep = move || time.now() < until && token.as_ref().is_none_or(Token::is_live);
    let _listed = manual.sleepers.list(is_asleep);
    let target: Target = Arc::<Signal>::downgrade(&signal);
    let timer = clock.file(until, target.clone())?;
    let slept = block_on(&signal, Time::NEVER, || clock.now() >= until);
    clock.unfile(timer, |filed| filed.ptr_eq(&target));
    slept
}

impl Fire for Signal {
    fn fire(self: Arc<Self>) {
        self.notify();
    }
}
