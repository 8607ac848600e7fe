//! How blocking calls hear of a stop. Every one of them is built on [`Token::watch`].

use std::sync::Arc;

use super::Token;
use super::node::Watcher;
use crate::error::Error;
use crate::primitives::{Mutex, Signal, Time};

/// What to do when a scope stops.
pub(crate) trait Action: Send + Sync {
    /// Runs at most once, perhaps on the watchdog, and perhaps just after its [`Watch`] was dropped.
    /// It must be quick and run no user code, and that includes its own `Drop`.
    fn stopped(&self, cause: &Error);
}

impl Action for Signal {
    fn stopped(&self, _: &Error) {
        self.notify();
    }
}

/// Keeps an action registered.
#[must_use]
pub(crate) struct Watch {
    token: Token,
    place: usize,
}

impl Watch {
    pub(crate) fn token(&self) -> &Token {
        &self.token
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.token.0.unwatch(self.place);
    }
}

impl Token {
    /// Registers `action` for as long as the token lives. If it has stopped, runs `action` now.
    pub(crate) fn on_stop(&self, action: Arc<dyn Action>) {
        if let Err(cause) = self.0.watch(Watcher::Action(action.clone())) {
            action.stopped(&cause);
        }
    }

    /// Registers `action`, or fails without it if the token has stopped.
    pub(crate) fn watch(self, action: Arc<dyn Action>) -> Result<Watch, Error> {
        let place = self.0.watch(Watcher::Action(action))?;
        Ok(Watch { token: self, place })
    }

    /// Waits on `signal` until `ready` holds, the system clock reaches `until`, or the token stops.
    /// Fails if it has stopped, whatever else holds. `ready` runs under the signal's lock.
    pub(crate) fn block_on(
        self,
        signal: &Arc<Signal>,
        until: Time,
        ready: impl Fn() -> bool,
    ) -> Result<(), Error> {
        let watch = self.watch(signal.clone())?;
        let token = watch.token();
        // Waking itself at the deadline is quicker than being woken by the watchdog.
        let until = until.min(token.system_deadline());
        signal.wait_until(until, || ready() || !token.is_live());
        token.check_now()
    }
}

/// [`Token::block_on`] for the current scope.
pub(crate) fn block_on(
    signal: &Arc<Signal>,
    until: Time,
    ready: impl Fn() -> bool,
) -> Result<(), Error> {
    let Some(token) = Token::current() else {
        signal.wait_until(until, ready);
        return Ok(());
    };
    token.block_on(signal, until, ready)
}

/// Runs `work`, and calls `kill` if the current scope stops first. The rules of [`Action`] apply.
///
/// On `Err`, `kill` has run to its end. On `Ok`, it never will. If the scope had already stopped,
/// `work` does not run.
pub(crate) fn guarded<T>(
    kill: impl FnOnce(&Error) + Send + 'static,
    work: impl FnOnce() -> T,
) -> Result<T, Error> {
    let Some(token) = Token::current() else {
        return Ok(work());
    };
    let switch = Armed(Arc::new(Switch(Mutex::new(Some(kill)))));
    let outcome = token.watch(switch.0.clone()).and_then(|watch| {
        let value = work();
        // Disarm before the verdict. The other way round, a stop in between would kill and yet
        // leave an `Ok`.
        let unused = switch.0.disarm();
        let verdict = watch.token().check_now();
        if let (Err(cause), Some(kill)) = (&verdict, unused) {
            kill(cause);
        }
        verdict.map(|()| value)
    });
    outcome.inspect_err(|cause| switch.0.stopped(cause))
}

/// Whoever takes the function out owns it.
struct Switch<F>(Mutex<Option<F>>);

impl<F> Switch<F> {
    fn disarm(&self) -> Option<F> {
        self.0.lock().take()
    }
}

impl<F: FnOnce(&Error) + Send> Action for Switch<F> {
    fn stopped(&self, cause: &Error) {
        // The lock is held throughout, so `disarm` waits for a kill that has begun.
        let mut kill = self.0.lock();
        if let Some(kill) = kill.take() {
            kill(cause);
        }
    }
}

/// Disarms if the work panics.
struct Armed<F>(Arc<Switch<F>>);

impl<F> Drop for Armed<F> {
    fn drop(&mut self) {
        self.0.disarm();
    }
}

/// Runs one of the crate's own blocking system calls, which `interrupt` must leave alone: a stop
/// ends it by itself, and promises that its descriptors survive.
#[inline]
pub(crate) fn own_wait<T>(wait: impl FnOnce() -> T) -> T {
    wait()
}
