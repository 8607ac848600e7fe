//! The caller's side of a job.

use std::cell::Cell;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::{fmt, mem};

use super::job::{Header, Job, JobCell, Status, TypedJob};
use super::shared::Shared;
use crate::error::Error;
use crate::primitives::{Generation, Signal, Time, per_thread};
use crate::scope::{self, Token};

per_thread! {
    /// The signal that this thread lends to each job that it sleeps on, to save an allocation.
    static SIGNAL: Cell<Option<(Generation, Arc<Signal>)>> = const { Cell::new(None) };
}

/// Work that was started by [`Pool::spawn`](crate::Pool::spawn). Dropping it cancels the work.
///
/// A task belongs to the process that spawned it. In a forked child, waiting for it gives
/// `Cancelled` at once.
///
/// ```
/// use hardstop::{Pool, with_timeout};
/// use std::{sync::mpsc, time::Duration};
///
/// let (release, released) = mpsc::channel();
/// let task = Pool::new(1).spawn(move || released.recv())?;
///
/// // A wait that is stopped leaves the task running.
/// assert!(with_timeout(Duration::from_millis(5), || task.wait()).is_err());
/// release.send(42).unwrap();
/// assert_eq!(task.join()?, Ok(42));
/// # Ok::<(), hardstop::Error>(())
/// ```
#[must_use = "dropping a task cancels it; call `detach` to let it run"]
pub struct Task<T> {
    pool: Arc<Shared>,
    job: Arc<dyn TypedJob<T>>,
    is_worth_spinning: bool,
    /// Joined or detached, so `drop` has nothing to do.
    is_consumed: bool,
}

/// Runs `work` on a helper, and waits until it ends or the job's token stops.
///
/// That token is a child of the current scope, so unlike a [`Task`] this need watch no other.
pub(super) fn call<T: Send + 'static>(
    pool: &Arc<Shared>,
    header: Header,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Error> {
    let job = Arc::new(JobCell::new(header, work));
    let is_worth_spinning = pool.submit(job.clone(), true)?;
    let header = job.header();
    if !(is_worth_spinning && spin(pool, header)) {
        // The helper's verdict decides, not this one: the work may have ended just in time.
        let _ = header.token.run_isolated(|| sleep(header));
    }
    check_outcome(pool, &*job)?;
    Ok(take_value(&*job))
}

pub(super) fn spawn<T: Send + 'static>(
    pool: &Arc<Shared>,
    header: Header,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<Task<T>, Error> {
    let job = Arc::new(JobCell::new(header, work));
    Ok(Task {
        is_worth_spinning: pool.submit(job.clone(), false)?,
        pool: pool.clone(),
        job,
        is_consumed: false,
    })
}

impl<T> Task<T> {
    /// Blocks until the work has ended, and leaves its value for [`join`](Task::join).
    ///
    /// # Errors
    ///
    /// The cause, if the current scope stops: that has no effect on the task. Also if the task's
    /// own scope stops before the work has ended, so that stuck work holds nobody up.
    pub fn wait(&self) -> Result<(), Error> {
        scope::check()?;
        if self.pool.is_inherited() {
            let reason = "the task belongs to the process that this one was forked from";
            return Err(Error::cancelled(Some(reason.into())));
        }
        let header = self.job.header();
        if !(is_finished(header) || self.is_worth_spinning && spin(&self.pool, header)) {
            let waited = header.token.run(|| sleep(header));
            waited.or_else(|_| scope::check())?;
        }
        check_outcome(&self.pool, &*self.job)
    }

    /// Blocks until the work has ended, and returns its value.
    ///
    /// # Errors
    ///
    /// As for [`wait`](Task::wait). The task is then dropped, which cancels it.
    ///
    /// # Panics
    ///
    /// A panic in the work resumes here.
    pub fn join(mut self) -> Result<T, Error> {
        self.wait()?;
        self.is_consumed = true;
        Ok(take_value(&*self.job))
    }

    /// Stops the work's scope. Queued work never starts, and a value that came first is kept.
    pub fn cancel(&self) {
        if !self.pool.is_inherited() {
            self.token().cancel();
            self.pool.abandon(&*self.job);
        }
    }

    /// Whether the work has returned, has panicked, or will never start.
    pub fn is_finished(&self) -> bool {
        is_finished(self.job.header()) || self.pool.is_inherited()
    }

    /// Lets the work run on with nobody waiting for it. Its scope still applies.
    pub fn detach(mut self) {
        if !self.pool.is_inherited() {
            self.is_consumed = true;
            self.pool.detach(&*self.job);
        }
    }

    fn token(&self) -> &Token {
        &self.job.header().token
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        if self.is_consumed {
            return;
        }
        if self.pool.is_inherited() {
            // The fork may have caught another thread halfway through changing either of them.
            return mem::forget((self.pool.clone(), self.job.clone()));
        }
        if !self.is_finished() {
            self.cancel();
        }
        if self.is_finished() {
            self.pool.discard(&*self.job);
        }
    }
}

impl<T> fmt::Debug for Task<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Task")
            .field("finished", &self.is_finished())
            .field("token", self.token())
            .finish()
    }
}

#[inline]
fn is_finished(header: &Header) -> bool {
    header.status() == Status::Finished
}

/// Says whether the job finished meanwhile.
fn spin(pool: &Shared, header: &Header) -> bool {
    // Other callers' jobs do not make up for a time slice that this one loses.
    let progress = || 0;
    pool.caller_spinner
        .spin(&pool.contention, || is_finished(header), progress)
}

/// Blocks until the job finishes or the current scope stops.
fn sleep(header: &Header) -> Result<(), Error> {
    let signal = header.signal(this_threads_signal);
    scope::block_on(&signal, Time::NEVER, || is_finished(header))
}

/// For a job that has finished or whose token has stopped. `Ok` if there is an outcome to take.
fn check_outcome<T>(pool: &Shared, job: &dyn TypedJob<T>) -> Result<(), Error> {
    let header = job.header();
    if (is_finished(header) || pool.abandon(job)) && job.has_outcome() {
        return Ok(());
    }
    let stopped = header.token.check();
    Err(stopped.expect_err("only a stop leaves no outcome"))
}

fn take_value<T>(job: &dyn TypedJob<T>) -> T {
    let outcome = job.take_outcome().expect("`check_outcome` saw one");
    outcome.unwrap_or_else(|payload| resume_unwind(payload))
}

/// A signal may be notified for an earlier job too, which only makes its sleeper test again.
fn this_threads_signal() -> Arc<Signal> {
    let lend = |kept: &Cell<Option<(Generation, Arc<Signal>)>>| {
        let generation = Generation::current();
        let signal = match kept.take() {
            Some((made_in, signal)) if made_in == generation => signal,
            // A thread that did not survive the fork may hold its lock.
            inherited => {
                mem::forget(inherited);
                Arc::default()
            }
        };
        kept.set(Some((generation, signal.clone())));
        signal
    };
    SIGNAL.try_with(lend).unwrap_or_default()
}
