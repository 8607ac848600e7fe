//! The caller's side of a job.

use std::fmt;
use std::panic::resume_unwind;
use std::sync::Arc;

use super::job::{Call, Status, Yields};
use super::shared::Shared;
use crate::error::Error;
use crate::primitives::Time;
use crate::scope::{self, Token};

/// Work that was started by [`Pool::spawn`](crate::Pool::spawn). Dropping it cancels the work.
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
    job: Arc<dyn Yields<T>>,
    is_worth_spinning: bool,
    /// Joined or detached, so `drop` has nothing to do.
    is_settled: bool,
}

impl<T: Send + 'static> Task<T> {
    pub(super) fn start(
        pool: &Arc<Shared>,
        token: Token,
        key: Option<&str>,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<Task<T>, Error> {
        let job = Arc::new(Call::new(token, key, work));
        Ok(Task {
            is_worth_spinning: pool.submit(job.clone())?,
            pool: pool.clone(),
            job,
            is_settled: false,
        })
    }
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
        if self.spin() || self.is_finished() {
            return self.outcome();
        }
        let waited = self.token().run(|| {
            scope::block_on(&self.job.ticket().finished, Time::NEVER, || {
                self.is_finished()
            })
        });
        if waited.is_err() {
            scope::check()?;
        }
        self.outcome()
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
    pub fn join(self) -> Result<T, Error> {
        self.wait()?;
        self.take()
    }

    /// Stops the work's scope. Queued work never starts, and a value that came first is kept.
    pub fn cancel(&self) {
        self.token().cancel();
        self.pool.abandon(&*self.job);
    }

    /// Whether the work has returned, has panicked, or will never start.
    pub fn is_finished(&self) -> bool {
        self.job.ticket().status() == Status::Finished
    }

    /// Lets the work run on with nobody waiting for it. Its scope still applies.
    pub fn detach(mut self) {
        self.is_settled = true;
        self.pool.detach(&*self.job);
    }

    /// `join`, where the task's scope is known to be a child of the current one.
    pub(super) fn join_from_parent(self) -> Result<T, Error> {
        if !self.spin() {
            let (token, signal) = (self.token().clone(), &self.job.ticket().finished);
            // The helper's verdict decides, not this one: the work may have ended just in time.
            let _ = token.block_on(signal, Time::NEVER, || self.is_finished());
        }
        self.outcome()?;
        self.take()
    }

    fn token(&self) -> &Token {
        &self.job.ticket().token
    }

    fn spin(&self) -> bool {
        self.is_worth_spinning
            && self
                .pool
                .caller_spinner
                .spin(&self.pool.contention, || self.is_finished())
    }

    /// For a job that has finished or whose token has stopped. `Ok` if there is something to take.
    fn outcome(&self) -> Result<(), Error> {
        let is_finished = self.is_finished() || self.pool.abandon(&*self.job);
        match is_finished && self.job.has_outcome() {
            true => Ok(()),
            false => Err(self
                .token()
                .check()
                .expect_err("only a stop leaves no outcome")),
        }
    }

    fn take(mut self) -> Result<T, Error> {
        self.is_settled = true;
        let outcome = self.job.take().expect("`outcome` saw one");
        outcome.map_err(|payload| resume_unwind(payload))
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        if self.is_settled {
            return;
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
