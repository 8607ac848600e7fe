//! loom models of the shipped code. Run them with `cargo loom`.

mod blocking;
mod fetch;
mod pool;
mod server;
mod watchdog;

use std::time::Duration;

pub(crate) use crate::primitives::advance;

/// A model explores every schedule in which threads are preempted at most this often.
const PREEMPTIONS: usize = 3;
/// loom's default of 32 KiB cannot hold a panic's backtrace.
const STACK_SIZE: usize = 1 << 16;

pub(crate) const MS: Duration = Duration::from_millis(1);

/// Explores `model` to the end: no limit on time or on the number of schedules.
pub(crate) fn explore(model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(PREEMPTIONS);
    builder.max_branches = 10_000;
    builder.max_duration = None;
    builder.max_permutations = None;
    builder.check(model);
}

pub(crate) fn spawn<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> loom::thread::JoinHandle<T> {
    let builder = loom::thread::Builder::new().stack_size(STACK_SIZE);
    builder.spawn(work).unwrap()
}
