//! Stops a foreign call through the kill switch that its library offers.
//!
//! Invariants:
//! 1. `hook` is `None` while it is being called, and for good once the caller has taken it back.
//! 2. No call begins once `over` is set, and the caller waits for one that has begun.
//! 3. The caller always takes the hook back, so it is dropped there. What the watchdog or the
//!    dispatcher may be left holding is empty.
//!
//! Locks: `Interrupter::state` is a leaf. The hook is called and dropped with it released.

pub(crate) mod cut;

use std::sync::{Arc, Weak};
use std::time::Duration;

use crate::error::Error;
use crate::panics;
use crate::primitives::{Condvar, Mutex, MutexGuard, Time, now};
use crate::scope::{Action, Token};
use crate::watchdog::dispatch;

/// Intervals are on the system's clock even under a manual one: the foreign call runs in real time.
const FIRST_INTERVAL: Duration = Duration::from_millis(2);
const LONGEST_INTERVAL: Duration = Duration::from_millis(500);
/// How long the thread that stopped the scope repeats the hook, if no other thread is to be had.
const STAND_IN: Duration = Duration::from_millis(100);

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
    let Some(token) = Token::current() else {
        // The work may rely on something that the hook owns, such as a channel's sender.
        let _hook = hook;
        return Ok(work());
    };
    token.check_now()?;
    let armed = Armed(Interrupter::new(hook));
    let watch = token.watch(armed.0.clone())?;
    let value = work();
    // Disarm before the verdict. The other way round, a stop in between would call the hook and yet
    // leave an `Ok`.
    drop(armed.0.disarm());
    // A value that has lost is dropped before `armed` waits: it may be a lock that the hook needs.
    watch.token().check_now().map(|()| value)
}

struct Interrupter<F> {
    me: Weak<Interrupter<F>>,
    /// A shield that keeps the caller's clock.
    shield: Token,
    state: Mutex<State<F>>,
    changed: Condvar,
}

struct State<F> {
    hook: Option<F>,
    /// Set when the work returns, or the hook panics.
    over: bool,
}

impl<F> Interrupter<F> {
    fn new(hook: F) -> Arc<Interrupter<F>> {
        Arc::new_cyclic(|me| Interrupter {
            me: me.clone(),
            shield: Token::root(),
            state: Mutex::new(State {
                hook: Some(hook),
                over: false,
            }),
            changed: Condvar::default(),
        })
    }

    fn disarm(&self) -> MutexGuard<'_, State<F>> {
        let mut state = self.state.lock();
        state.over = true;
        self.changed.notify_all();
        state
    }
}

impl<F: FnMut()> Interrupter<F> {
    /// Calls the hook until the work returns or `until` has passed.
    fn repeat(&self, until: Time) {
        let mut interval = FIRST_INTERVAL;
        let mut state = self.state.lock();
        while !state.over && now() < until {
            if let Some(mut hook) = state.hook.take() {
                let call = || panics::contain("a hook", || self.shield.run_isolated(&mut hook));
                let survived = MutexGuard::unlocked(&mut state, call);
                state.hook = Some(hook);
                state.over |= !survived;
                self.changed.notify_all();
            }
            let next = now().plus(interval).min(until);
            while !state.over && now() < next {
                self.changed.wait_until(&mut state, next);
            }
            interval = (interval * 2).min(LONGEST_INTERVAL);
        }
    }
}

impl<F: FnMut() + Send + 'static> Action for Interrupter<F> {
    fn stopped(&self, _: &Error) {
        let Some(me) = self.me.upgrade().filter(|_| !self.state.lock().over) else {
            return;
        };
        if !dispatch::run(move || me.repeat(Time::NEVER)) {
            // Nothing is left to retry, so the work would run unbounded. This is not the watchdog,
            // and the job stays queued to take over if a thread turns up.
            self.repeat(now().plus(STAND_IN));
        }
    }
}

/// Takes the hook back, on return or on a panic.
struct Armed<F>(Arc<Interrupter<F>>);

impl<F> Drop for Armed<F> {
    fn drop(&mut self) {
        let mut state = self.0.disarm();
        while state.hook.is_none() {
            self.0.changed.wait_until(&mut state, Time::NEVER);
        }
        let hook = state.hook.take();
        drop(state);
        drop(hook);
    }
}
