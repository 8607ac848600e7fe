//! Where each thread keeps its [`Current`].

use std::cell::Cell;
use std::mem::{self, ManuallyDrop};
use std::rc::{Rc, Weak};
use std::sync::Arc;

use super::current::Current;
use super::slot::ThreadSlot;
use crate::error::Error;
use crate::primitives::per_thread;

per_thread! {
    static CURRENT: Handles = {
        #[cfg(not(hardstop_loom))]
        fork::notify_this_thread();
        Handles::new()
    };
}

struct Handles {
    current: Rc<Current>,
    /// The slot of `current`, which `check` reaches with one load less.
    slot: Arc<ThreadSlot>,
}

impl Handles {
    fn new() -> Handles {
        let current = Rc::new(Current::new());
        let slot = current.slot.slot.clone();
        Handles { current, slot }
    }
}

per_thread! {
    /// Stands in once `CURRENT` has been destroyed. It has no destructor, so it is always there.
    static LATE: ManuallyDrop<Cell<Weak<Current>>> = const { ManuallyDrop::new(Cell::new(Weak::new())) };
}

impl Drop for Handles {
    /// `process::exit` runs this without leaving the thread's scopes. The exit handlers that follow
    /// are no part of the work that an `interrupt` among them was given.
    fn drop(&mut self) {
        mem::forget(self.current.switch_interrupt(None));
    }
}

/// Calls `work` with this thread's state.
///
/// `work` is called in one place, outside `try_with`, so that it is inlined and its value is not copied.
#[inline(always)]
pub(super) fn with_current<T>(work: impl FnOnce(&Current) -> T) -> T {
    let current = CURRENT.try_with(|handles| handles.current.clone());
    work(&current.unwrap_or_else(|_| late()))
}

#[inline]
pub(super) fn check() -> Result<(), Error> {
    match CURRENT.try_with(|handles| handles.slot.is_raised()) {
        Ok(false) => Ok(()),
        _ => check_raised(),
    }
}

#[cold]
fn check_raised() -> Result<(), Error> {
    with_current(Current::check_raised)
}

/// Serves scopes in thread-local destructors. The state lasts until its outermost use returns.
#[cold]
fn late() -> Rc<Current> {
    existing_late().unwrap_or_else(|| {
        let current = Rc::new(Current::new());
        LATE.with(|late| late.set(Rc::downgrade(&current)));
        current
    })
}

fn existing_late() -> Option<Rc<Current>> {
    LATE.with(|late| {
        let kept = late.take();
        late.set(kept.clone());
        kept.upgrade()
    })
}

/// Call this as a [`Current`] is dropped. Nothing else would free one that [`late`] made.
pub(super) fn release_late() {
    let _ = LATE.try_with(|late| late.take());
}

/// The thread that calls `fork` is the only one in the child. It may be in a scope, and its next
/// check must find out that its timer has stayed behind.
#[cfg(not(hardstop_loom))]
mod fork {
    use super::{CURRENT, Cell, existing_late};

    thread_local! {
        /// Keeps the handler from making `CURRENT`, since it must not allocate.
        static HAS_STATE: Cell<bool> = const { Cell::new(false) };
    }

    pub(super) fn notify_this_thread() {
        crate::sys::fork::call_in_child(in_child);
        HAS_STATE.set(true);
    }

    fn in_child() {
        if !HAS_STATE.get() {
            return;
        }
        let current = CURRENT.try_with(|handles| handles.current.clone());
        if let Some(current) = current.ok().or_else(existing_late) {
            current.slot.forked();
        }
    }
}
