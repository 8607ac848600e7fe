//! Keeps the failures of the user's code from the server's threads, and logs them.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};

use log::Level;

use super::BoxError;

/// An error may quote the request, so it is logged with escapes.
pub(super) fn log_error(level: Level, what: &str, error: &BoxError) {
    log::log!(target: "hardstop", level, "{what}: {:?}", error.to_string());
}

/// Turns a panic into an error.
pub(super) fn caught<T>(work: impl FnOnce() -> T) -> Result<T, BoxError> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|payload| {
        let error = match (
            payload.downcast_ref::<&str>(),
            payload.downcast_ref::<String>(),
        ) {
            (Some(message), _) => format!("panicked: {message}"),
            (_, Some(message)) => format!("panicked: {message}"),
            _ => "panicked".to_owned(),
        };
        // The payload's own `Drop` may panic too.
        mem::forget(catch_unwind(AssertUnwindSafe(|| drop(payload))));
        error.into()
    })
}
