//! Waits for descriptors to be ready, and leaves them untouched when the scope stops.
//!
//! This is `poll`, where a reactor would use epoll: it takes any descriptor, regular files included,
//! registers nothing, and on Linux keeps time to the nanosecond.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::io::Errno;
use smallvec::SmallVec;

use crate::error::Error;
use crate::primitives::{Time, now};
use crate::scope::{self, Action, OnStop};
use crate::sys::readiness::{self, Ready, Source};
use crate::sys::wakeup::WakeupFd;

/// How long a wait relies on the timeout of `poll` alone. A longer one needs the watchdog as well:
/// Linux lets `poll` overrun by a thousandth of its timeout, and does not count the time for which
/// the process is suspended.
const SHORT_WAIT: Duration = Duration::from_millis(10);

/// Blocks until a source is ready or `until` has passed, and says which sources are ready. Fails if
/// the current scope stops. A wait that ends soon registers nothing and opens no descriptor.
pub(crate) fn for_any(sources: &[Source<'_>], until: Time) -> io::Result<Ready> {
    if !scope::may_stop() {
        return poll(sources, until);
    }
    // A cancel may come at any moment, but a deadline is known in advance.
    let safe_until = if scope::is_under_token() {
        now()
    } else {
        now().plus(SHORT_WAIT).min(scope::system_deadline())
    };
    let ready = poll(sources, until.min(safe_until))?;
    scope::check_now()?;
    if ready.contains(&true) || until <= safe_until {
        return Ok(ready);
    }
    poll_with_wakeup(sources, until)
}

/// Polls the sources together with a descriptor that a stop makes readable.
fn poll_with_wakeup(sources: &[Source<'_>], until: Time) -> io::Result<Ready> {
    let wakeup = Arc::new(WakeupFd::new()?);
    let _on_stop = OnStop::notify(wakeup.clone())?;
    let mut all: SmallVec<[Source<'_>; 8]> = SmallVec::from_slice(sources);
    all.push((wakeup.fd(), PollFlags::IN));
    // Waking itself at the deadline is quicker than being woken by the watchdog.
    let mut ready = poll(&all, until.min(scope::system_deadline()))?;
    scope::check_now()?;
    ready.truncate(sources.len());
    Ok(ready)
}

impl Action for WakeupFd {
    fn stopped(&self, _: &Error) {
        self.wake();
    }
}

/// Blocks until a source is ready or `until` has passed. Neither a signal nor a stop ends it.
pub(crate) fn poll(sources: &[Source<'_>], until: Time) -> io::Result<Ready> {
    loop {
        let timeout = (until != Time::NEVER).then(|| until.since(now()));
        match scope::own_wait(|| readiness::poll(sources, timeout)) {
            Ok(ready) if ready.contains(&true) || now() >= until => return Ok(ready),
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
}
