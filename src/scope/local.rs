//! Where each thread keeps its [`Current`].

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::rc::Rc;

use super::current::Current;
use crate::error::Error;
use crate::primitives::per_thread;

per_thread! {
    static CURRENT: Current = {
        #[cfg(not(hardstop_loom))]
        fork::notify_this_thread();
        Current::new()
    };
}

per_thread! {
    /// Stands in once `CURRENT` has been destroyed. It has no destructor, so it is always there.
    static LATE: ManuallyDrop<Cell<Option<Rc<Current>>>> = const { ManuallyDrop::new(Cell::new(None)) };
}

/// Calls `work` with this thread's state.
#[inline]
pub(super) fn with_current<T>(work: impl FnOnce(&Current) -> T) -> T {
    let mut work = Some(work);
    let mut call = |current: &Current| work.take().expect("called once")(current);
    match CURRENT.try_with(&mut call) {
        Ok(value) => value,
        Err(_) => with_late(call),
    }
}

#[inline]
pub(super) fn check() -> Result<(), Error> {
    match CURRENT.try_with(|current| current.slot.is_raised()) {
        Ok(false) => Ok(()),
        _ => check_raised(),
    }
}

#[cold]
fn check_raised() -> Result<(), Error> {
    with_current(Current::check_raised)
}

/// Serves scopes in thread-local destructors. The outermost use frees the state again.
#[cold]
fn with_late<T>(work: impl FnOnce(&Current) -> T) -> T {
    struct Restore(Option<Rc<Current>>);

    impl Drop for Restore {
        fn drop(&mut self) {
            LATE.with(|late| late.set(self.0.take()));
        }
    }

    let outer = Restore(LATE.with(|late| late.take()));
    let current = outer.0.clone().unwrap_or_else(|| Rc::new(Current::new()));
    LATE.with(|late| late.set(Some(current.clone())));
    work(&current)
}

/// The thread that calls `fork` is the only one in the child. It may be in a scope, and its next
/// check must find out that its timer has stayed behind.
#[cfg(not(hardstop_loom))]
mod fork {
    use super::{CURRENT, Cell};

    thread_local! {
        /// Keeps the handler from making `CURRENT`, since it must not allocate.
        static HAS_STATE: Cell<bool> = const { Cell::new(false) };
    }

    pub(super) fn notify_this_thread() {
        crate::sys::fork::call_in_child(in_child);
        HAS_STATE.set(true);
    }

    fn in_child() {
        if HAS_STATE.get() {
            let _ = CURRENT.try_with(|current| current.slot.forked());
        }
    }
}
