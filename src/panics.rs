//! Panics that have no caller to go to.

use std::any::Any;
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};

pub(crate) type Payload = Box<dyn Any + Send>;

/// Runs users' code on one of our threads. Logs a panic as coming from `what`, and returns `false`.
pub(crate) fn contain(what: &str, work: impl FnOnce()) -> bool {
    catch_unwind(AssertUnwindSafe(work))
        .map_err(|payload| report(what, payload))
        .is_ok()
}

/// Logs a panic and drops it. Never unwinds, even if the logger or the payload's `Drop` does.
pub(crate) fn report(what: &str, payload: Payload) {
    let logged = catch_unwind(AssertUnwindSafe(move || {
        let message = (payload.downcast_ref::<&str>().copied())
            .or(payload.downcast_ref::<String>().map(String::as_str))
            .unwrap_or("(no message)");
        log::error!(target: "hardstop", "{what} panicked: {message:?}");
    }));
    mem::forget(logged);
}
