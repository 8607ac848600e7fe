//! Which `interrupt` may cut what this thread waits on.
//!
//! At most one may: the innermost, whose scope stops whenever an enclosing one does. Under `shield`
//! or `run_isolated`, and in the crate's own waits, none may.

use std::sync::Arc;

use super::current::Current;
use super::with_current;

/// An `interrupt`, as the thread that it watches sees it.
pub(crate) trait Pausable {
    /// Pausing returns only once a cut that has begun is over.
    fn set_paused(&self, is_paused: bool);
}

/// Gives the thread back to the enclosing `interrupt`, on return or on a panic.
pub(super) struct Exposure<'a> {
    current: &'a Current,
    outer: Option<Arc<dyn Pausable>>,
}

impl Current {
    /// Pauses the enclosing `interrupt`, if there is one, and puts `inner` in its place.
    #[inline]
    pub(super) fn expose_to(&self, inner: Option<Arc<dyn Pausable>>) -> Exposure<'_> {
        let outer = self.interrupt.replace(inner);
        if let Some(outer) = &outer {
            outer.set_paused(true);
        }
        Exposure {
            current: self,
            outer,
        }
    }
}

impl Drop for Exposure<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(outer) = &self.outer {
            outer.set_paused(false);
        }
        self.current.interrupt.set(self.outer.take());
    }
}

/// Runs `work` with `interrupt` as the one that may cut what it waits on.
#[inline]
pub(crate) fn exposed_to<T>(interrupt: Arc<dyn Pausable>, work: impl FnOnce() -> T) -> T {
    with_current(|current| {
        let _exposure = current.expose_to(Some(interrupt));
        work()
    })
}

/// Runs one of the crate's own blocking system calls, which `interrupt` must leave alone: a stop
/// ends it by itself, and promises that its descriptors survive.
#[inline]
pub(crate) fn own_wait<T>(wait: impl FnOnce() -> T) -> T {
    with_current(|current| {
        let _exposure = current.expose_to(None);
        wait()
    })
}
