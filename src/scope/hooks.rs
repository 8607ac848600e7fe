//! Calls that a hook thread must end: `interrupt` and `interrupt_with`.
//!
//! Invariants:
//! 1. The call is taken off the thread's list, and its hook is ended, before the scope is read. A
//!    hook is triggered only after a stop, so a call whose hook has run never gives `Ok`.
//! 2. A hook that was not triggered has never been seen by another thread. So ending it needs no lock,
//!    and it can be used again.
//! 3. At most one `interrupt` may cut what the thread waits on: the innermost, whose scope stops
//!    whenever an enclosing one does. Under `shield` or `run_isolated`, and in the crate's own
//!    waits, none may.

use std::sync::Arc;

use super::current::Current;
use super::slot::{CallIndex, Wake};
use super::watch::{ensure_wakeup, list_call};
use super::with_current;
use crate::error::Error;

/// The other thread's side of a call.
pub(crate) trait Hook: Send + Sync {
    /// Has a hook thread begin. It may run on the watchdog, and just after [`Hook::end`].
    fn trigger(self: Arc<Self>, cause: &Error);

    /// Lets nothing more begin, and says what was cut.
    fn end(&self) -> Option<String>;

    /// Waits for what began before [`Hook::end`], and drops any user code.
    fn join(&self) {}

    /// Pausing returns only once a cut that has begun is over.
    fn set_paused(&self, _is_paused: bool) {}
}

/// Whether a hook cuts what the thread waits on, and so must pause for what it should leave alone.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum HookKind {
    Cuts,
    CallsUser,
}

/// Runs `work`, and triggers the hook if the current scope stops first. A hook that was not triggered
/// goes to `if_unused`.
#[inline]
pub(crate) fn hooked<T>(
    make_hook: impl FnOnce() -> Arc<dyn Hook>,
    if_unused: impl FnOnce(Arc<dyn Hook>),
    kind: HookKind,
    work: impl FnOnce() -> T,
) -> Result<T, Error> {
    with_current(|current| {
        let index = list_call(current, Wake::Hook(make_hook()));
        let mut call = HookedCall {
            current,
            is_listed: true,
            triggered: None,
        };
        ensure_wakeup(current)?;
        let interrupt = (kind == HookKind::Cuts).then(|| current.switch_interrupt(Some(index)));
        let value = work();
        drop(interrupt);
        if let Some(hook) = call.unlist() {
            if_unused(hook);
        }
        let cut = call.triggered.as_ref().and_then(|hook| hook.end());
        match current.check_at(current.now_if_limited()) {
            Ok(()) => Ok(value),
            // The value is dropped here, before `call` waits: the hook may need its lock.
            Err(cause) => Err(cause.while_waiting_on(cut)),
        }
    })
}

/// Ends the hook and waits for it, on return or on a panic.
struct HookedCall<'a> {
    current: &'a Current,
    is_listed: bool,
    triggered: Option<Arc<dyn Hook>>,
}

impl HookedCall<'_> {
    /// Returns the hook if it was not triggered.
    #[inline(always)]
    fn unlist(&mut self) -> Option<Arc<dyn Hook>> {
        self.is_listed = false;
        let call = self.current.slot.pop_call()?;
        let Wake::Hook(hook) = call.wake else {
            unreachable!("calls leave the list in the order that they nest");
        };
        if call.woken_by.is_none() {
            return Some(hook);
        }
        self.triggered = Some(hook);
        None
    }
}

impl Drop for HookedCall<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.is_listed {
            self.unlist();
        }
        if let Some(hook) = &self.triggered {
            hook.end();
            hook.join();
        }
    }
}

/// Gives the thread back to the enclosing `interrupt`, on return or on a panic.
pub(super) struct InterruptGuard<'a> {
    current: &'a Current,
    outer: Option<CallIndex>,
}

impl Current {
    /// Pauses the enclosing `interrupt`, if there is one, and puts the listed call `inner` in its
    /// place.
    #[inline]
    pub(super) fn switch_interrupt(&self, inner: Option<CallIndex>) -> InterruptGuard<'_> {
        let outer = self.active_interrupt.replace(inner);
        if let Some(index) = outer {
            self.set_paused(index, true);
        }
        InterruptGuard {
            current: self,
            outer,
        }
    }

    fn set_paused(&self, index: CallIndex, is_paused: bool) {
        if let Some(hook) = self.slot.hook_at(index) {
            hook.set_paused(is_paused);
        }
    }
}

impl Drop for InterruptGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(index) = self.outer {
            self.current.set_paused(index, false);
        }
        self.current.active_interrupt.set(self.outer);
    }
}

/// Runs one of the crate's own blocking system calls, which `interrupt` must leave alone: a stop
/// ends it by itself, and promises that its descriptors survive.
#[inline]
pub(crate) fn own_wait<T>(wait: impl FnOnce() -> T) -> T {
    with_current(|current| {
        let _interrupt = current.switch_interrupt(None);
        wait()
    })
}
