//! Waits for a child's pipes and its exit, under the current scope.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use crate::error::Error;
use crate::primitives::{Time, now};
use crate::scope::{Action, Token, Watch, own_wait};
use crate::sys::child::{ExitEvent, PipeReader, PipeWriter, Poller};

impl Action for Poller {
    fn stopped(&self, _: &Error) {
        self.wake();
    }
}

/// Waits under the scope that it was made in. A wait may end for no reason.
pub(super) struct ScopedPoller {
    poller: Arc<Poller>,
    watch: Option<Watch>,
}

impl ScopedPoller {
    pub(super) fn new() -> io::Result<ScopedPoller> {
        let token = Token::current();
        token.as_ref().map_or(Ok(()), Token::check)?;
        let poller = Arc::new(Poller::new()?);
        let watch = token.map(|token| token.watch(poller.clone())).transpose()?;
        Ok(ScopedPoller { poller, watch })
    }

    pub(super) fn inner(&self) -> &Arc<Poller> {
        &self.poller
    }

    /// Waits until one of `readers` is ready, `exit` has happened, or `until` has passed.
    pub(super) fn wait(
        &self,
        readers: &[&PipeReader],
        exit: Option<&ExitEvent>,
        until: Time,
    ) -> io::Result<()> {
        own_wait(|| self.poller.wait(readers, exit, self.timeout(until)))?;
        Ok(self.check()?)
    }

    /// Waits for room and writes. Fails with `WouldBlock` if the wait ended without any.
    pub(super) fn write(&self, writer: &PipeWriter, bytes: &[u8]) -> io::Result<usize> {
        let written = own_wait(|| self.poller.write(writer, bytes, self.timeout(Time::NEVER)));
        if written.is_err() {
            self.check()?;
        }
        written
    }

    fn check(&self) -> Result<(), Error> {
        self.token().map_or(Ok(()), Token::check_now)
    }

    fn token(&self) -> Option<&Token> {
        self.watch.as_ref().map(Watch::token)
    }

    fn timeout(&self, until: Time) -> Option<Duration> {
        // Waking itself at the deadline is quicker than being woken by the watchdog.
        let until = until.min(self.token().map_or(Time::NEVER, Token::system_deadline));
        (until != Time::NEVER).then(|| until.since(now()))
    }
}

pub(super) fn would_block<T>(result: &io::Result<T>) -> bool {
    matches!(result, Err(error) if error.kind() == io::ErrorKind::WouldBlock)
}
