//! loom models of the shipped code. Run them with `cargo loom`.
//!
//! A lost wake-up fails a model as a deadlock. So where the point is that a timer fires, the model
//! waits with [`until_stopped`] or [`until_check_fails`], which never read the clock themselves.

mod blocking;
mod calls;
mod clock;
mod fetch;
mod lease;
#[cfg(unix)]
mod net;
mod pool;
#[cfg(unix)]
mod process;
#[cfg(unix)]
mod resolve;
mod server;
mod sync;
mod thread;
mod tree;
mod waits;
mod watchdog;

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

pub(crate) use crate::primitives::advance;
use crate::primitives::{STACK_SIZE, Signal, Time};
use crate::{Error, Token};

/// A model explores every schedule in which threads are preempted at most this often.
const PREEMPTIONS: usize = 3;

pub(crate) const MS: Duration = Duration::from_millis(1);

/// Explores `model` to the end: no limit on time or on the number of schedules.
pub(crate) fn explore(model: impl Fn() + Send + Sync + 'static) {
    reach([()], model);
}

/// Like [`explore`], and the values that `model` returns must be exactly `outcomes`. So a model
/// whose race never happens fails too.
#[track_caller]
pub(crate) fn reach<T: Ord + Debug + Send + 'static>(
    outcomes: impl IntoIterator<Item = T>,
    model: impl Fn() -> T + Send + Sync + 'static,
) {
    reach_within(PREEMPTIONS, outcomes, model);
}

/// [`reach`] with another bound, for a model with too many threads for the usual one.
#[track_caller]
pub(crate) fn reach_within<T: Ord + Debug + Send + 'static>(
    preemptions: usize,
    outcomes: impl IntoIterator<Item = T>,
    model: impl Fn() -> T + Send + Sync + 'static,
) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(preemptions));
    builder.max_branches = 10_000;
    builder.max_duration = None;
    builder.max_permutations = None;
    let reached = Arc::new(parking_lot::Mutex::new(BTreeSet::new()));
    let record = reached.clone();
    builder.check(move || {
        let outcome = model();
        record.lock().insert(outcome);
    });
    assert_eq!(*reached.lock(), BTreeSet::from_iter(outcomes));
}

pub(crate) fn spawn<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> loom::thread::JoinHandle<T> {
    let builder = loom::thread::Builder::new().stack_size(STACK_SIZE);
    builder.spawn(work).unwrap()
}

/// Runs `work` on a new thread, with its own clone of `shared`.
pub(crate) fn spawn_with<S: Clone + Send + 'static, T: Send + 'static>(
    shared: &S,
    work: impl FnOnce(S) -> T + Send + 'static,
) -> loom::thread::JoinHandle<T> {
    let shared = shared.clone();
    spawn(move || work(shared))
}

/// Blocks until somebody else stops `token`.
pub(crate) fn until_stopped(token: &Token) -> Error {
    let signal = Arc::new(Signal::default());
    if let Ok(_watch) = token.clone().watch(signal.clone()) {
        signal.wait_until(Time::NEVER, || !token.is_live());
    }
    token.check().unwrap_err()
}

/// Spins as a user's loop does. If the flag is never raised, loom reports too many branches.
pub(crate) fn until_check_fails() -> Error {
    loop {
        match crate::check() {
            Ok(()) => loom::thread::yield_now(),
            Err(cause) => return cause,
        }
    }
}

/// A result as one word, for [`reach`]: a cancel's reason, or the kind of error.
pub(crate) fn word<T>(result: &Result<T, Error>) -> String {
    let word = match result {
        Ok(_) => "ok",
        Err(Error::Timeout(_)) => "timeout",
        Err(Error::Cancelled(cancelled)) => cancelled.reason().unwrap_or("cancelled"),
        Err(Error::Saturated(_)) => "saturated",
    };
    word.to_owned()
}

pub(crate) fn words<const N: usize>(words: [&str; N]) -> [String; N] {
    words.map(str::to_owned)
}

/// Something that happens once, and that threads can wait for, deaf to any scope.
#[derive(Clone, Default)]
pub(crate) struct Event(Arc<(AtomicBool, Signal)>);

impl Event {
    pub(crate) fn set(&self) {
        self.0.0.store(true, Relaxed);
        self.0.1.notify();
    }

    /// loom does not see this read, so use it only where the answer should be settled.
    pub(crate) fn is_set(&self) -> bool {
        self.0.0.load(Relaxed)
    }

    pub(crate) fn wait(&self) {
        self.0.1.wait_until(Time::NEVER, || self.is_set());
    }
}
