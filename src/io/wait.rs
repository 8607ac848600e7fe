//! Waits for descriptors to be ready, and leaves them untouched when the scope stops.
//!
//! This is `poll`, where a reactor would use epoll: it takes any descriptor, regular files included,
//! registers nothing, and keeps time to the nanosecond.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

use crate::error::Error;
use crate::primitives::{Time, now};
use crate::scope::{self, Action, Token, Watch};
use crate::sys::bell::Bell;

/// Some systems take the timeout as an int of milliseconds, which holds 24 days.
const LONGEST_POLL: Duration = Duration::from_secs(24 * 24 * 60 * 60);

/// Waits under the scope that it was made in. Keep one for a series of waits.
pub(crate) struct Waiter(Option<(Watch, Arc<Bell>)>);

impl Action for Bell {
    fn stopped(&self, _: &Error) {
        self.ring();
    }
}

impl Waiter {
    pub(crate) fn new() -> io::Result<Waiter> {
        let Some(token) = Token::current() else {
            return Ok(Waiter(None));
        };
        token.check()?;
        let bell = Arc::new(Bell::new()?);
        Ok(Waiter(Some((token.watch(bell.clone())?, bell))))
    }

    /// Blocks until a source is ready or `until` has passed, and says which sources are ready. One
    /// that has failed or hung up counts as ready. Fails if the scope has stopped.
    pub(crate) fn wait(
        &self,
        sources: &[(BorrowedFd<'_>, PollFlags)],
        until: Time,
    ) -> io::Result<Vec<bool>> {
        let bell = self
            .0
            .iter()
            .map(|(_, bell)| PollFd::new(bell, PollFlags::IN));
        let fds = sources.iter().map(|(fd, events)| PollFd::new(fd, *events));
        let mut fds: Vec<PollFd<'_>> = fds.chain(bell).collect();
        let token = self.0.as_ref().map(|(watch, _)| watch.token());
        // Waking itself at the deadline is quicker than being woken by the watchdog.
        poll(
            &mut fds,
            until.min(token.map_or(Time::NEVER, Token::system_deadline)),
        )?;
        token.map_or(Ok(()), Token::check_now)?;
        let ready = fds[..sources.len()].iter();
        Ok(ready.map(|fd| !fd.revents().is_empty()).collect())
    }
}

/// A plain `poll` that signals do not cut short. `false` once `until` has passed.
pub(crate) fn poll(fds: &mut [PollFd<'_>], until: Time) -> io::Result<bool> {
    loop {
        let timeout = (until != Time::NEVER).then(|| until.since(now()).min(LONGEST_POLL));
        let timeout = timeout.map(Timespec::try_from).transpose();
        let timeout = timeout.map_err(io::Error::other)?;
        match scope::own_wait(|| rustix::event::poll(fds, timeout.as_ref())) {
            Ok(0) if now() >= until => return Ok(false),
            Ok(0) | Err(Errno::INTR) => {}
            Ok(_) => return Ok(true),
            Err(error) => return Err(error.into()),
        }
    }
}
