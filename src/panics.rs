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
        log::error!(target: "hardstop", "{what} panicked: {:?}", message(&payload));
    }));
    mem::forget(logged);
}

/// Runs users' code, and turns a panic into its message. Never unwinds, and logs nothing.
#[cfg(feature = "server")]
pub(crate) fn catch<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|payload| {
        let message = message(&payload).to_owned();
        mem::forget(catch_unwind(AssertUnwindSafe(|| drop(payload))));
        message
    })
}

fn message(payload: &Payload) -> &str {
    if let Some(message) = payload.downcast_ref::<&str>() {
        return message;
    }
    payload
        .downcast_ref::<String>()
        .map_or("(no message)", String::as_str)
}
