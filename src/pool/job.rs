//! One call: its work, its outcome, and who still wants it.
//!
//! ```text
//! Awaited --detach--> Detached
//! Awaited | Detached --abandon--> Abandoned
//! any of the three --the helper returns, or the job is dropped before it starts--> Finished
//! ```
//!
//! Invariants:
//! 1. Where two threads could change the status, both do so under the pool's lock.
//! 2. A job that finishes while `Awaited` leaves its outcome for the caller. Otherwise the helper
//!    drops the outcome first, while it still counts as busy, so that a slow `Drop` is bounded too.
//! 3. Work and values are user code: they run, and are dropped, with no lock held. They are gone
//!    before the job's owner lets go of it, so dropping any other handle to a job runs no user code.

use std::mem;
use std::panic::{AssertUnwindSafe, Location, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::keys::CallKey;
use crate::diagnostics::Span;
use crate::error::Error;
use crate::panics::{self, Payload};
use crate::primitives::atomic::AtomicU8;
use crate::primitives::{Mutex, Signal};
use crate::scope::{self, Tag, Token};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Status {
    Awaited,
    Detached,
    /// Its scope stopped, and its outcome will be dropped. While it holds a helper, that is stuck.
    Abandoned,
    Finished,
}

/// The part of a job that does not depend on its types.
pub(super) struct Header {
    pub(super) token: Token,
    pub(super) key: CallKey,
    pub(super) location: &'static Location<'static>,
    /// Names the jobs that the caller was working for. See `lineage.rs`.
    pub(super) caller_tag: Option<Tag>,
    /// Its place in the order of arrival. It is written and read only under the pool's lock.
    number: AtomicU64,
    status: AtomicU8,
    /// Set only when somebody goes to sleep on the job, which a quick call never needs.
    signal: Mutex<Option<Arc<Signal>>>,
}

impl Header {
    #[track_caller]
    pub(super) fn new(token: Token, key: Option<&str>) -> Header {
        Header {
            token,
            key: key.map(Arc::from),
            location: Location::caller(),
            caller_tag: scope::tag(),
            number: AtomicU64::new(0),
            status: AtomicU8::new(Status::Awaited as u8),
            signal: Mutex::new(None),
        }
    }

    pub(super) fn number(&self) -> u64 {
        self.number.load(Relaxed)
    }

    pub(super) fn set_number(&self, number: u64) {
        self.number.store(number, Relaxed);
    }

    #[inline]
    pub(super) fn status(&self) -> Status {
        use Status::{Abandoned, Awaited, Detached, Finished};
        // Acquire and Release: a caller who sees `Finished` must find the outcome in place.
        [Awaited, Detached, Abandoned, Finished][usize::from(self.status.load(Acquire))]
    }

    pub(super) fn set_status(&self, status: Status) {
        self.status.store(status as u8, Release);
    }

    /// The signal to sleep on until the job finishes. The first sleeper supplies it.
    ///
    /// Test the status after this. The helper sets the status before `wake_sleepers`, so whichever
    /// of the two takes the lock second sees what the other did.
    pub(super) fn signal(&self, supply: impl FnOnce() -> Arc<Signal>) -> Arc<Signal> {
        self.signal.lock().get_or_insert_with(supply).clone()
    }

    pub(super) fn wake_sleepers(&self) {
        let signal = self.signal.lock().take();
        if let Some(signal) = signal {
            signal.notify();
        }
    }
}

/// A job as the pool sees it.
pub(super) trait Job: Send + Sync {
    fn header(&self) -> &Header;

    /// Runs the work unless its scope has stopped. `Ok` if the scope was live when it ended.
    fn run(&self, tag: Option<&Tag>, interrupt: bool) -> Result<(), Error>;

    /// Drops the work or its outcome. Logs any panic, and says whether there was one.
    fn discard(&self) -> bool;
}

/// A job as its caller sees it.
pub(super) trait TypedJob<T>: Job {
    fn has_outcome(&self) -> bool;

    fn take_outcome(&self) -> Option<Result<T, Payload>>;
}

/// A job's one allocation.
pub(super) struct JobCell<F, T> {
    header: Header,
    stage: Mutex<Stage<F, T>>,
}

enum Stage<F, T> {
    Waiting(F, Span),
    Returned(T),
    Panicked(Payload),
    Empty,
}

impl<F, T> JobCell<F, T> {
    pub(super) fn new(header: Header, work: F) -> JobCell<F, T> {
        let stage = Mutex::new(Stage::Waiting(work, Span::current()));
        JobCell { header, stage }
    }

    fn take_stage(&self) -> Stage<F, T> {
        mem::replace(&mut self.stage.lock(), Stage::Empty)
    }
}

impl<F: FnOnce() -> T + Send, T: Send> Job for JobCell<F, T> {
    fn header(&self) -> &Header {
        &self.header
    }

    fn run(&self, tag: Option<&Tag>, interrupt: bool) -> Result<(), Error> {
        let token = &self.header.token;
        let Stage::Waiting(work, span) = self.take_stage() else {
            unreachable!("a job is taken by one helper");
        };
        let work = || match tag {
            Some(tag) => scope::with_tag(tag, work),
            None => work(),
        };
        let work = || {
            if interrupt {
                crate::interrupt(work).ok()
            } else {
                Some(work())
            }
        };
        let mut verdict = token.check_now();
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            // Moved in, because closing a span calls the subscriber, which may panic.
            let span = span;
            span.in_scope(|| {
                verdict.as_ref().ok()?;
                let value = token.run_isolated(work);
                verdict = token.check_now();
                value.filter(|_| verdict.is_ok())
            })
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

impl<F: FnOnce() -> T + Send, T: Send> TypedJob<T> for JobCell<F, T> {
    fn has_outcome(&self) -> bool {
        matches!(*self.stage.lock(), Stage::Returned(_) | Stage::Panicked(_))
    }

    fn take_outcome(&self) -> Option<Result<T, Payload>> {
        match self.take_stage() {
            Stage::Returned(value) => Some(Ok(value)),
            Stage::Panicked(payload) => Some(Err(payload)),
            Stage::Waiting(..) | Stage::Empty => None,
        }
    }
}
