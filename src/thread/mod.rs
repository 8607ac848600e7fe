//! Sub-tasks that inherit the current scope, may borrow, and have ended on return.
//!
//! Stopping is cooperative: a sub-task ends at its next [`check`](crate::check) or blocking call of
//! this crate, and the caller waits for that. For work that cannot be stopped, use a
//! [`Pool`](crate::Pool).

mod fan_out;
pub(crate) mod group;
mod scoped;

use crate::error::Error;
use crate::primitives::Mutex;
use crate::scope::check_now;
use fan_out::{FanOutResult, ItemResult, WhenFull};

pub use scoped::{Scope, scope};

/// Maps `items` on up to `max_threads` threads, and keeps their order.
///
/// The calling thread is one of them, and the others are started for this call, so nested calls
/// cannot deadlock. Items start in order.
///
/// The iterator stays on the calling thread, which does not read it while it runs an item itself.
/// It is read about 1,024 items ahead, or to its end if it promises at most 262,144 small items that
/// own nothing, such as numbers or references. What cancels the items also ends a wait in it.
///
/// # Errors
///
/// The first error of `work`, which cancels the running items and skips the rest. The cause, if the
/// scope had stopped on entry, or its stop left an item undone or may have cut the iterator short.
///
/// # Panics
///
/// If `max_threads` is zero. A panic in `work` cancels the rest, and resumes in the caller once they
/// have ended.
///
/// ```
/// use hardstop::{Error, thread, with_timeout};
/// use std::time::Duration;
///
/// let words = ["one", "three"];
/// let lengths = with_timeout(Duration::from_secs(5), || {
///     thread::try_map(&words, 4, |word| hardstop::check().map(|()| word.len()))
/// })?;
/// assert_eq!(lengths, [3, 5]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn try_map<I: Send, T: Send, E: From<Error> + Send>(
    items: impl IntoIterator<Item = I>,
    max_threads: usize,
    work: impl Fn(I) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    let run_item = |item| work(item).map_or_else(ItemResult::Decide, ItemResult::Keep);
    match fan_out::run(items, max_threads, WhenFull::RunItem, run_item)? {
        FanOutResult::Decided(error) => Err(error),
        FanOutResult::Exhausted(values) => Ok(values),
    }
}

/// Tries `items` on up to `max_threads` threads, and returns the first success.
///
/// That success cancels the running items and skips the rest. It does not cancel the scope that the
/// winner ran in, so a token or response body in its value stays live. `None` means that there were
/// no items.
///
/// Threads and the iterator are used as in [`try_map`], with one difference, so that an item which
/// hangs never keeps a later one from winning: once the calling thread is as far ahead as it may be,
/// it only feeds the others, and a new thread takes its place.
///
/// # Errors
///
/// The cause, if the scope stops before any item succeeds. Otherwise, if every item fails, the
/// error that came first.
///
/// # Panics
///
/// As for [`try_map`].
///
/// ```
/// use hardstop::{Error, sleep, thread};
/// use std::time::Duration;
///
/// let mirrors = [("far", 3_600_000), ("near", 1)];
/// let first = thread::race(mirrors, 2, |(name, millis)| {
///     sleep(Duration::from_millis(millis)).map(|()| name)
/// })?;
/// assert_eq!(first, Some("near"));
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn race<I: Send, T: Send, E: From<Error> + Send>(
    items: impl IntoIterator<Item = I>,
    max_threads: usize,
    work: impl Fn(I) -> Result<T, E> + Sync,
) -> Result<Option<T>, E> {
    let first_error = Mutex::new(None);
    let run_item = |item| match work(item) {
        Ok(value) => ItemResult::Decide(value),
        Err(error) => {
            fan_out::keep_first(&first_error, error);
            ItemResult::<(), T>::Skip
        }
    };
    match fan_out::run(items, max_threads, WhenFull::KeepFeeding, run_item)? {
        FanOutResult::Decided(value) => Ok(Some(value)),
        FanOutResult::Exhausted(_) => {
            check_now()?;
            first_error.lock().take().map_or(Ok(None), Err)
        }
    }
}
