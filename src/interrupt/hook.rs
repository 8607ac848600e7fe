//! `interrupt_with`: stops a foreign call through the kill switch that its library offers.
//!
//! Invariants:
//! 1. `hook` is `None` while it is being called, and for good once the caller has taken it back.
//! 2. No call begins once `is_over` is set, and the caller waits for one that has begun.
//! 3. The caller takes back a hook that was set off, so it is always dropped there. What the watchdog
//!    or a hook thread may be left holding is empty.
//!
//! Locks: `Interrupter::state` is a leaf. The hook is called and dropped with it released.

use std::sync::Arc;
use std::time::Duration;

use super::repeat_elsewhere;
use crate::backoff::Backoff;
use crate::diagnostics::Span;
use crate::error::Error;
use crate::panics;
use crate::primitives::{Condvar, Mutex, MutexGuard, Time, now};
use crate::scope::{self, Hook, HookKind, Token};
use crate::watchdog::Clock;

/// These are on the system's clock even under a manual one: the foreign call runs in real time.
const INTERVALS: Backoff = Backoff::new(Duration::from_millis(2), Duration::from_millis(500));

/// Runs `work`, and calls `hook` to end it if the current scope stops.
///
/// The hook runs shielded, on a thread of its own that exists only after a stop. It is called again
/// at growing intervals (2 ms, doubling up to 500 ms) until `work` returns, because SQLite,
/// PostgreSQL and others lose an interrupt that arrives between statements. If it panics, that is
/// logged and it is not called again. If the system refuses every new thread, the thread that
/// cancelled the scope calls it.
///
/// When this returns, the hook has finished or will never run, and has been dropped. So the hook
/// must not wait for a lock that the caller holds around this call.
///
/// # Errors
///
/// The cause, if the scope stopped before `work` returned. The value of `work` is then dropped. If
/// the scope had already stopped, neither `work` nor `hook` runs.
///
/// ```
/// use hardstop::{interrupt_with, with_timeout};
/// use std::{sync::mpsc, time::Duration};
///
/// let (wake, woken) = mpsc::channel();
/// let result = with_timeout(Duration::from_millis(10), || {
///     interrupt_with(move || _ = wake.send(()), || woken.recv())
/// });
/// assert!(matches!(result, Err(hardstop::Error::Timeout(_))));
/// ```
pub fn interrupt_with<T>(
    hook: impl FnMut() + Send + 'static,
    work: impl FnOnce() -> T,
) -> Result<T, Error> {
    if !scope::may_stop() {
        // The work may rely on something that the hook owns, such as a channel's sender.
        let _hook = hook;
        return Ok(work());
    }
    scope::check()?;
    let interrupter = Arc::new(Interrupter {
        clock: scope::clock(),
        state: Mutex::new(State {
            hook: Some((hook, Span::current())),
            is_over: false,
        }),
        changed: Condvar::default(),
    });
    scope::hooked(|| interrupter, drop, HookKind::CallsUser, work)
}

struct Interrupter<F> {
    /// The caller's, which the hook keeps.
    clock: Clock,
    state: Mutex<State<F>>,
    changed: Condvar,
}

struct State<F> {
    hook: Option<(F, Span)>,
    /// Set when the work returns, or the hook panics.
    is_over: bool,
}

impl<F: FnMut()> Interrupter<F> {
    /// Calls the hook until the work returns or `until` has passed.
    fn repeat(&self, until: Time) {
        let (shield, mut intervals) = (Token::root_on(&self.clock), INTERVALS);
        let mut state = self.state.lock();
        while !state.is_over && now() < until {
            if let Some((mut hook, span)) = state.hook.take() {
                let call = || span.in_scope(|| shield.run_isolated(&mut hook));
                let survived = MutexGuard::unlocked(&mut state, || panics::contain("a hook", call));
                state.hook = Some((hook, span));
                state.is_over |= !survived;
                self.changed.notify_all();
            }
            let next = intervals.next_end().min(until);
            while !state.is_over && now() < next {
                self.changed.wait_until(&mut state, next);
            }
        }
    }
}

impl<F: FnMut() + Send + 'static> Hook for Interrupter<F> {
    fn trigger(self: Arc<Self>, _: &Error) {
        if !self.state.lock().is_over {
            repeat_elsewhere(self, Interrupter::repeat);
        }
    }

    fn end(&self) -> Option<String> {
        self.state.lock().is_over = true;
        self.changed.notify_all();
        None
    }

    fn join(&self) {
        let mut state = self.state.lock();
        while state.hook.is_none() {
            self.changed.wait_until(&mut state, Time::NEVER);
        }
        let hook = state.hook.take();
        drop(state);
        drop(hook);
    }
}
