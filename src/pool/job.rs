//! One call: its work, its outcome, and who still wants it.
//!
//! ```text
//! Awaited --detach--> Detached
//! Awaited | Detached --abandon--> Stuck
//! any of the three --the helper returns, or the job is taken off the queue--> Finished
//! ```
//!
//! Invariants:
//! 1. Every choice between two changes of `status` is made under the pool's lock.
//! 2. A job that finishes while `Awaited` leaves its outcome for the caller. Otherwise the helper
//!    drops the outcome first, while it still counts as busy.
//! 3. Work and values are user code: they run, and are dropped, with no lock held.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::keys::Key;
use crate::error::Error;
use crate::panics::{self, Payload};
use crate::primitives::atomic::AtomicU8;
use crate::primitives::{Mutex, Signal};
use crate::scope::Token;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Status {
    Awaited,
    Detached,
    Stuck,
    Finished,
}

/// The part of a job that does not depend on its types.
pub(super) struct Ticket {
    pub(super) token: Token,
    pub(super) key: Key,
    pub(super) finished: Arc<Signal>,
    /// Its key in the queue, or 0. Used only under the pool's lock.
    pub(super) queue_number: AtomicU64,
    status: AtomicU8,
}

impl Ticket {
    #[inline]
    pub(super) fn status(&self) -> Status {
        use Status::{Awaited, Detached, Finished, Stuck};
        // Acquire and Release: a caller who sees `Finished` must find the outcome in place.
        [Awaited, Detached, Stuck, Finished][usize::from(self.status.load(Acquire))]
    }

    pub(super) fn set_status(&self, status: Status) {
        self.status.store(status as u8, Release);
    }
}

/// A job as the pool sees it.
pub(super) trait Job: Send + Sync {
    fn ticket(&self) -> &Ticket;

    /// Runs the work unless its scope has stopped. `Ok` if the scope was live when it ended.
    fn run(&self) -> Result<(), Error>;

    /// Drops the work or its outcome. Logs any panic, and says whether there was one.
    fn discard(&self) -> bool;
}

/// A job as its caller sees it.
pub(super) trait Yields<T>: Job {
    fn has_outcome(&self) -> bool;

    fn take(&self) -> Option<Result<T, Payload>>;
}

pub(super) struct Call<F, T> {
    ticket: Ticket,
    stage: Mutex<Stage<F, T>>,
}

enum Stage<F, T> {
    Waiting(F),
    Returned(T),
    Panicked(Payload),
    Empty,
}

impl<F, T> Call<F, T> {
    pub(super) fn new(token: Token, key: Option<&str>, work: F) -> Call<F, T> {
        let ticket = Ticket {
            token,
            key: key.map(Arc::from),
            finished: Arc::default(),
            queue_number: AtomicU64::new(0),
            status: AtomicU8::new(Status::Awaited as u8),
        };
        let stage = Mutex::new(Stage::Waiting(work));
        Call { ticket, stage }
    }

    fn take_stage(&self) -> Stage<F, T> {
        mem::replace(&mut self.stage.lock(), Stage::Empty)
    }
}

impl<F: FnOnce() -> T + Send, T: Send> Job for Call<F, T> {
    fn ticket(&self) -> &Ticket {
        &self.ticket
    }

    fn run(&self) -> Result<(), Error> {
        let token = &self.ticket.token;
        let Stage::Waiting(work) = self.take_stage() else {
            unreachable!("a job is given to one helper");
        };
        let mut verdict = token.check_now();
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            verdict.as_ref().ok()?;
            let value = token.run_isolated(work);
            verdict = token.check_now();
            verdict.is_ok().then_some(value)
        }));
        let stage = match outcome {
            Ok(Some(value)) => Stage::Returned(value),
            Ok(None) => return verdict,
            Err(payload) => Stage::Panicked(payload),
        };
        *self.stage.lock() = stage;
        verdict
    }

    fn discard(&self) -> bool {
        const WHAT: &str = "a helper whose caller had left";
        match self.take_stage() {
            Stage::Panicked(payload) => {
                panics::report(WHAT, payload);
                true
            }
            other => !panics::contain(WHAT, || drop(other)),
        }
    }
}

impl<F: FnOnce() -> T + Send, T: Send> Yields<T> for Call<F, T> {
    fn has_outcome(&self) -> bool {
        matches!(*self.stage.lock(), Stage::Returned(_) | Stage::Panicked(_))
    }

    fn take(&self) -> Option<Result<T, Payload>> {
        match self.take_stage() {
            Stage::Returned(value) => Some(Ok(value)),
            Stage::Panicked(payload) => Some(Err(payload)),
            Stage::Waiting(_) | Stage::Empty => None,
        }
    }
}
