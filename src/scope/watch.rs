//! How blocking calls hear of a stop.
//!
//! A call that blocks on this thread uses [`OnStop`], which allocates nothing and takes only the
//! thread's own lock. Whatever outlives a call, or belongs to another scope than the current one,
//! uses [`Token::watch`].

use std::marker::PhantomData;
use std::mem;
use std::sync::Arc;

use super::current::Current;
use super::slot::{BlockedCall, CallIndex, Wake, WokenBy};
use super::watchers::{Place, Watcher};
use super::{Token, with_current};
use crate::error::Error;
use crate::primitives::{Generation, Signal, Time};

/// What to do when a scope stops.
pub(crate) trait Action: Send + Sync {
    /// Runs at most once for each registration, perhaps on the watchdog, and perhaps just after the
    /// registration was dropped. It must be quick and run no user code, and that includes its `Drop`.
    fn stopped(&self, cause: &Error);
}

impl Action for Signal {
    fn stopped(&self, _: &Error) {
        self.notify();
    }
}

/// Keeps an action registered with a token.
#[must_use]
pub(crate) struct Watch {
    token: Token,
    place: Place,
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
        let watcher = Watcher::Action(action.clone(), Generation::current());
        if self.0.watch(watcher).is_none() {
            action.stopped(&self.0.settle_recorded().cause);
        }
    }

    /// Registers `action`, or fails without it if the token has stopped.
    pub(crate) fn watch(self, action: Arc<dyn Action>) -> Result<Watch, Error> {
        match self.0.watch(Watcher::Action(action, Generation::current())) {
            Some(place) => Ok(Watch { token: self, place }),
            None => Err(self.check().expect_err("only a stop refuses a watcher")),
        }
    }
}

/// Keeps an action registered with the current scope. Drop it in the scope that it was made in, and
/// before any that was made earlier.
#[must_use]
pub(crate) struct OnStop {
    /// It belongs to the thread's own list.
    not_send: PhantomData<*const ()>,
}

impl OnStop {
    /// Registers `action`, or fails if the scope has stopped. It may then have been run.
    #[inline]
    pub(crate) fn notify(action: Arc<dyn Action>) -> Result<OnStop, Error> {
        with_current(|current| {
            let on_stop = OnStop::list(current, Wake::Notify(action));
            ensure_wakeup(current).map(|()| on_stop)
        })
    }

    #[inline]
    fn list(current: &Current, wake: Wake) -> OnStop {
        list_call(current, wake);
        let not_send = PhantomData;
        OnStop { not_send }
    }

    #[inline]
    fn take_call(self, current: &Current) -> Option<BlockedCall> {
        mem::forget(self);
        current.slot.pop_call()
    }
}

impl Drop for OnStop {
    fn drop(&mut self) {
        with_current(|current| current.slot.pop_call());
    }
}

/// Lists a call that is under the current scope, and returns its index.
#[inline(always)]
pub(super) fn list_call(current: &Current, wake: Wake) -> CallIndex {
    if current.slot.is_raised() {
        current.adopt_stop_of_top();
    }
    let (pending, node) = current.pending_and_top();
    current.slot.push_call(BlockedCall {
        pending,
        node,
        wake,
        woken_by: None,
    })
}

/// Makes sure that a stop will find the call that has just been listed, or fails if it has come.
#[inline]
pub(super) fn ensure_wakeup(current: &Current) -> Result<(), Error> {
    if !current.slot.is_raised() {
        return Ok(());
    }
    refresh_and_check(current)
}

#[cold]
fn refresh_and_check(current: &Current) -> Result<(), Error> {
    let now = current.now_if_limited();
    current.refresh(now);
    current.check_at(now)
}

/// Waits on `signal` until `ready` holds, the system clock reaches `until`, or the current scope
/// stops. Fails if it has stopped, whatever else holds. `ready` runs under the signal's lock.
pub(crate) fn block_on(
    signal: &Arc<Signal>,
    until: Time,
    ready: impl Fn() -> bool,
) -> Result<(), Error> {
    with_current(|current| {
        let on_stop = current.may_stop().then(|| OnStop::notify(signal.clone()));
        let on_stop = on_stop.transpose()?;
        // Whichever is quicker ends the wait at a deadline: its own timeout, or the watchdog.
        let until = until.min(current.system_deadline());
        signal.wait_until(until, || ready() || !current.is_top_live());
        drop(on_stop);
        current.check_at(current.now_if_limited())
    })
}

/// Runs `work`, and sets off `kill` if the current scope stops first. `kill` must not use scopes.
///
/// On `Err`, `kill` has run to its end. On `Ok`, it never will. If the scope had already stopped,
/// `work` does not run.
#[inline]
pub(crate) fn guarded<T>(kill: Arc<dyn Action>, work: impl FnOnce() -> T) -> Result<T, Error> {
    with_current(|current| {
        if !current.may_stop() {
            return Ok(work());
        }
        let on_stop = OnStop::list(current, Wake::Kill(kill));
        let outcome = ensure_wakeup(current).map(|()| work());
        // Disarm before the verdict. The other way round, a stop in between would kill and yet
        // leave an `Ok`.
        let call = on_stop.take_call(current);
        let woken_by = call.as_ref().and_then(|call| call.woken_by);
        if woken_by == Some(WokenBy::PendingDeadline) {
            current.expire_pending();
        }
        let verdict = current.check_at(current.now_if_limited());
        if let (Err(cause), None) = (&verdict, woken_by)
            && let Some(Wake::Kill(kill)) = call.map(|call| call.wake)
        {
            kill.stopped(cause);
        }
        verdict.and(outcome)
    })
}
