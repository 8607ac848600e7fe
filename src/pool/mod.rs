//! Bounded helper threads, for work that cannot be stopped.

mod abandon;
mod builder;
mod helper;
mod job;
mod keys;
mod lineage;
mod shared;
mod spin;
mod state;
mod stopped;
mod stuck;
mod task;

use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use crate::error::Error;
use crate::primitives::{Global, PerProcess};
use crate::scope::{self, Token};
use job::Header;
use shared::Shared;
use state::Phase;

pub use builder::PoolBuilder;
pub use stuck::StuckCall;
pub use task::Task;

static GLOBAL: Global<Handle> = Global::new(|| Handle::new(Pool::builder()));

/// [`Pool::call`] on [`Pool::global`], whose 256 helpers the whole process shares.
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
    Pool::global().call(timeout, work)
}

/// A bounded set of helper threads, for calls that have no way to be stopped.
///
/// The caller leaves on time; the helper stays counted until the work returns. Threads are started
/// on demand and exit when idle. Clones share one pool. Dropping the last one ends the idle
/// helpers, lets accepted work finish, and waits for nothing.
///
/// In a forked child, a pool starts again with no helpers, no jobs and totals of zero. With the
/// `tracing` feature, each job runs in the span that its caller was in.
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
pub struct Pool(Kind);

#[derive(Clone)]
enum Kind {
    /// Looked up at each use, so that it is still the pool behind `call` in a forked child.
    Global,
    Built(Arc<Handle>),
}

/// What the clones of a pool share.
struct Handle {
    options: PoolBuilder,
    owner: PerProcess<Owner>,
    /// A forked child reads this to learn that the pool had been shut down.
    is_shut_down: AtomicBool,
}

/// Closes the pool when the last clone goes. Helpers and tasks hold `Shared` too, so that cannot
/// tell by itself when its users have gone.
struct Owner(Arc<Shared>);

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
    /// The busy helpers whose work's scope has stopped. [`Pool::stuck`] lists them.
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

    /// The pool behind [`call`]. It has the [builder](PoolBuilder)'s defaults.
    ///
    /// Every library in the process shares it, so only a program that is about to exit should
    /// [shut it down](Pool::shutdown): as with any pool, every later `call` is then `Cancelled`.
    ///
    /// ```
    /// hardstop::call(std::time::Duration::from_secs(5), || ())?;
    /// assert!(hardstop::Pool::global().stats().completed >= 1);
    /// # Ok::<(), hardstop::Error>(())
    /// ```
    pub fn global() -> &'static Pool {
        static POOL: Pool = Pool(Kind::Global);
        &POOL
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
        task::call(self.shared(), Header::new(token, None), work)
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
        task::call(self.shared(), Header::new(token, Some(key)), work)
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
    #[track_caller]
    pub fn spawn<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<Task<T>, Error> {
        task::spawn(self.shared(), Header::new(Token::inherit(), None), work)
    }

    /// Like [`spawn`](Pool::spawn), within the per-key limits. A task whose scope stops counts as
    /// stuck on its key until it returns, even if it is detached.
    ///
    /// # Errors
    ///
    /// As for `spawn`, and `Saturated` if `key` is at [`max_per_key`](PoolBuilder::max_per_key) or
    /// [`max_stuck_per_key`](PoolBuilder::max_stuck_per_key).
    ///
    /// ```
    /// let pool = hardstop::Pool::builder().max_per_key(4).build();
    /// assert_eq!(pool.spawn_keyed("printer", || 42)?.join(), Ok(42));
    /// # Ok::<(), hardstop::Error>(())
    /// ```
    #[track_caller]
    pub fn spawn_keyed<T: Send + 'static>(
        &self,
        key: &str,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<Task<T>, Error> {
        let header = Header::new(Token::inherit(), Some(key));
        task::spawn(self.shared(), header, work)
    }

    /// The calls and tasks whose scope has stopped and whose work has not returned, with the most
    /// overdue first. It looks at each one's thread, and disturbs none.
    ///
    /// ```
    /// use std::{thread, time::Duration};
    ///
    /// let pool = hardstop::Pool::new(4);
    /// let print = || thread::sleep(Duration::MAX);
    /// assert!(pool.call_keyed("printer", Duration::from_millis(200), print).is_err());
    /// for call in pool.stuck() {
    ///     assert_eq!(call.key(), Some("printer"));
    ///     println!("{call}");
    /// }
    /// ```
    pub fn stuck(&self) -> Vec<StuckCall> {
        stuck::list(self.shared())
    }

    /// The gauges and totals, all from one moment.
    pub fn stats(&self) -> PoolStats {
        self.shared().stats()
    }

    /// Cancels running and queued work, and makes later calls `Cancelled`. It waits for nothing:
    /// [`drain`](Pool::drain) does.
    pub fn shutdown(&self) {
        self.handle().is_shut_down.store(true, Relaxed);
        self.shared().shutdown();
    }

    /// Blocks until no job is left: none queued, running or stuck, and every late value dropped.
    ///
    /// It keeps no new work out, so call [`shutdown`](Pool::shutdown) first to wait only for the
    /// jobs' clean-up. It cannot succeed in a sub-task that one of the jobs is waiting for.
    ///
    /// # Errors
    ///
    /// - The cause, if the current scope stops. That has no effect on the jobs.
    /// - `Cancelled` at once on one of this pool's own helpers, which would wait for itself.
    ///
    /// ```
    /// use hardstop::{Pool, sleep, with_timeout};
    /// use std::time::Duration;
    ///
    /// let pool = Pool::new(4);
    /// pool.spawn(|| sleep(Duration::MAX))?.detach();
    ///
    /// pool.shutdown();
    /// with_timeout(Duration::from_secs(5), || pool.drain())?;
    /// assert_eq!(pool.stats().busy, 0);
    /// # Ok::<(), hardstop::Error>(())
    /// ```
    pub fn drain(&self) -> Result<(), Error> {
        scope::check()?;
        if self.owns_current_thread() {
            let reason = "a job cannot wait for its own pool to drain";
            return Err(Error::cancelled(Some(reason.into())));
        }
        self.shared().drain()
    }

    /// Whether the calling thread is one of this pool's helpers.
    pub(crate) fn owns_current_thread(&self) -> bool {
        helper::is_helper_of(self.shared())
    }

    fn with_options(options: PoolBuilder) -> Pool {
        Pool(Kind::Built(Arc::new(Handle::new(options))))
    }

    #[inline]
    fn handle(&self) -> &Handle {
        match &self.0 {
            Kind::Global => GLOBAL.leak(),
            Kind::Built(handle) => handle,
        }
    }

    #[inline]
    fn shared(&self) -> &Arc<Shared> {
        let handle = self.handle();
        let start_afresh = || {
            let owner = Owner::new(&handle.options);
            if handle.is_shut_down.load(Relaxed) {
                owner.0.close(Phase::ShutDown);
            }
            owner
        };
        &handle.owner.get_or_init(start_afresh).0
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("options", &self.handle().options)
            .field("stats", &self.stats())
            .finish()
    }
}

impl Handle {
    fn new(options: PoolBuilder) -> Handle {
        Handle {
            owner: PerProcess::new(Owner::new(&options)),
            options,
            is_shut_down: AtomicBool::new(false),
        }
    }
}

impl Owner {
    fn new(options: &PoolBuilder) -> Owner {
        Owner(Arc::new(Shared::new(options.clone())))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.close(Phase::Dropped);
    }
}
