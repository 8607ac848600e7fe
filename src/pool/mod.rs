//! Bounded helper threads, for work that cannot be stopped.

mod builder;
mod helper;
mod job;
mod keys;
mod shared;
mod spin;
mod task;

use std::fmt;
use std::mem::ManuallyDrop;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::time::Duration;

use crate::error::Error;
use crate::primitives::Global;
use crate::scope::Token;
use shared::Shared;

pub use builder::PoolBuilder;
pub use task::Task;

static SHARED_POOL: Global<ManuallyDrop<Pool>> =
    Global::new(|| ManuallyDrop::new(Pool::builder().build()));

/// [`Pool::call`] on a pool of at most 256 helpers that the whole process shares.
///
/// # Errors
///
/// As for [`Pool::call`].
///
/// ```
/// use std::time::Duration;
///
/// let exists = hardstop::call(Duration::from_secs(5), || std::fs::exists("."))?;
/// assert!(exists.unwrap());
/// # Ok::<(), hardstop::Error>(())
/// ```
#[track_caller]
pub fn call<T: Send + 'static>(
    timeout: Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Error> {
    SHARED_POOL.get().call(timeout, work)
}

/// A bounded set of helper threads, for calls that have no way to be stopped.
///
/// The caller leaves on time; the helper stays counted until the work returns. Threads are started
/// on demand and exit when idle. Clones share one pool. Dropping the last one dismisses the idle
/// helpers, lets accepted work finish, and waits for nothing.
///
/// ```
/// use hardstop::{Error, Pool};
/// use std::{thread, time::Duration};
///
/// let pool = Pool::new(1);
/// let stuck = pool.call(Duration::from_millis(200), || thread::sleep(Duration::MAX));
/// assert!(matches!(stuck, Err(Error::Timeout(_))));
///
/// let refused = pool.call(Duration::from_secs(1), || 42);
/// assert!(matches!(refused, Err(Error::Saturated(_))));
/// ```
#[derive(Clone)]
pub struct Pool(Arc<Handle>);

/// Helpers and tasks hold `Shared` too, so it cannot tell by itself when the users have gone.
struct Handle(Arc<Shared>);

// No user code runs under the pool's lock, so a panic cannot leave it half changed.
impl UnwindSafe for Pool {}
impl RefUnwindSafe for Pool {}

/// A pool's gauges and totals, from [`Pool::stats`]. Each call adds to one of `completed`,
/// `timed_out`, `cancelled` and `rejected`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// Helpers that exist.
    pub threads: usize,
    /// Helpers that have work.
    pub busy: usize,
    /// The busy helpers whose caller has given up on them.
    pub stuck: usize,
    /// Calls that wait for a helper.
    pub queued: usize,
    /// Calls whose work ended before their scope stopped.
    pub completed: u64,
    /// Calls that ended in `Timeout`.
    pub timed_out: u64,
    /// Calls that ended in `Cancelled`.
    pub cancelled: u64,
    /// Calls that ended in `Saturated`.
    pub rejected: u64,
    /// Panics that had no caller left to resume in. Each was logged.
    pub late_panics: u64,
}

impl Pool {
    /// A pool of at most `max_threads` helpers, with the [builder](PoolBuilder)'s other defaults.
    ///
    /// # Panics
    ///
    /// If `max_threads` is zero.
    #[track_caller]
    pub fn new(max_threads: usize) -> Pool {
        Pool::builder().max_threads(max_threads).build()
    }

    /// Starts from the defaults.
    pub fn builder() -> PoolBuilder {
        PoolBuilder::default()
    }

    /// Runs `work` on a helper, and waits for at most `timeout`.
    ///
    /// The work runs under a child of the current scope, so checks and sockets inside it stop too.
    /// A value that comes too late is dropped on the helper.
    ///
    /// # Errors
    ///
    /// - `Timeout` or `Cancelled` if that scope stopped before the work returned. The work may
    ///   still be running, and may have had its effect.
    /// - `Saturated` if the pool is full. The work never started.
    ///
    /// # Panics
    ///
    /// A panic in `work` resumes here. If the caller has left, it is logged and counted.
    #[track_caller]
    pub fn call<T: Send + 'static>(
        &self,
        timeout: Duration,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Error> {
        let token = Token::inherit_with_timeout(timeout);
        Task::start(self.shared(), token, None, work)?.join_from_parent()
    }

    /// Like [`call`](Pool::call), within the per-key limits, so that one dead host or device cannot
    /// take the whole pool.
    ///
    /// # Errors
    ///
    /// As for `call`, and `Saturated` if `key` is at [`max_per_key`](PoolBuilder::max_per_key) or
    /// [`max_stuck_per_key`](PoolBuilder::max_stuck_per_key).
    ///
    /// ```
    /// # use std::time::Duration;
    /// let pool = hardstop::Pool::builder().max_threads(16).max_per_key(4).build();
    /// assert_eq!(pool.call_keyed("printer", Duration::from_secs(5), || 42), Ok(42));
    /// ```
    #[track_caller]
    pub fn call_keyed<T: Send + 'static>(
        &self,
        key: &str,
        timeout: Duration,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Error> {
        let token = Token::inherit_with_timeout(timeout);
        Task::start(self.shared(), token, Some(key), work)?.join_from_parent()
    }

    /// Starts `work` under a child of the current scope, and does not wait for it.
    ///
    /// # Errors
    ///
    /// `Saturated` if the pool is full, or the cause if the scope has stopped or the pool has been
    /// shut down. The work never started.
    ///
    /// ```
    /// let pool = hardstop::Pool::new(2);
    /// let (left, right) = (pool.spawn(|| 1)?, pool.spawn(|| 2)?);
    /// assert_eq!(left.join()? + right.join()?, 3);
    /// # Ok::<(), hardstop::Error>(())
    /// ```
    pub fn spawn<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<Task<T>, Error> {
        Task::start(self.shared(), Token::inherit(), None, work)
    }

    /// The gauges and totals, all from one moment.
    pub fn stats(&self) -> PoolStats {
        self.shared().stats()
    }

    /// Cancels running and queued work, and makes later calls `Cancelled`. It waits for nothing.
    pub fn shutdown(&self) {
        self.shared().shutdown();
    }

    fn shared(&self) -> &Arc<Shared> {
        &self.0.0
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("options", &self.shared().options)
            .field("stats", &self.stats())
            .finish()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.0.close();
    }
}
