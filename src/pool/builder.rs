//! A pool's options.

use std::time::Duration;

use super::Pool;

/// Options for a [`Pool`].
///
/// ```
/// use std::time::Duration;
///
/// let pool = hardstop::Pool::builder().name("pdf").max_threads(4).queue(100).build();
/// assert_eq!(pool.call(Duration::from_secs(5), || 42), Ok(42));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct PoolBuilder {
    pub(super) max_threads: usize,
    pub(super) idle_timeout: Duration,
    pub(super) queue: usize,
    pub(super) name: String,
    pub(super) stack_size: Option<usize>,
    pub(super) max_per_key: usize,
    max_stuck_per_key: Option<usize>,
    pub(super) interrupt: bool,
    /// Whether a job could be waiting for work that it has put in the queue.
    pub(super) jobs_may_nest: bool,
}

impl Default for PoolBuilder {
    fn default() -> PoolBuilder {
        PoolBuilder {
            max_threads: 256,
            idle_timeout: Duration::from_secs(60),
            queue: 0,
            name: "hardstop-helper".to_owned(),
            stack_size: None,
            max_per_key: usize::MAX,
            max_stuck_per_key: None,
            interrupt: false,
            jobs_may_nest: true,
        }
    }
}

impl PoolBuilder {
    /// The most helpers that exist at once, stuck ones included. The default is 256.
    pub fn max_threads(mut self, threads: usize) -> PoolBuilder {
        self.max_threads = threads;
        self
    }

    /// How long a helper waits for work before it exits. The default is 60 s.
    pub fn idle_timeout(mut self, timeout: Duration) -> PoolBuilder {
        self.idle_timeout = timeout;
        self
    }

    /// How many calls may wait for a helper, in order of arrival. The default is none.
    ///
    /// The wait counts against the call's timeout, and a call that expires there never starts.
    ///
    /// A call is refused rather than queued if it comes from one of the pool's own running jobs,
    /// which could be waiting for it. That covers whatever the job has set going, even under
    /// `shield`: sub-tasks, threads that carry a token made in it, and jobs on other pools.
    pub fn queue(mut self, calls: usize) -> PoolBuilder {
        self.queue = calls;
        self
    }

    /// The name of the helper threads.
    pub fn name(mut self, name: impl Into<String>) -> PoolBuilder {
        self.name = name.into();
        self
    }

    /// The stack of each helper, in bytes. The default is std's.
    pub fn stack_size(mut self, bytes: usize) -> PoolBuilder {
        self.stack_size = Some(bytes);
        self
    }

    /// The most calls that one key may have running, stuck or queued. The default is no limit.
    pub fn max_per_key(mut self, calls: usize) -> PoolBuilder {
        self.max_per_key = calls;
        self
    }

    /// A key with this many stuck helpers is refused until one returns. The default is an eighth of
    /// `max_threads`, and at least 2.
    pub fn max_stuck_per_key(mut self, helpers: usize) -> PoolBuilder {
        self.max_stuck_per_key = Some(helpers);
        self
    }

    /// Runs each job under [`interrupt`](crate::interrupt), so that a stop also cuts the connection
    /// or kills the child that the job waits on, and the pool gets its helper back. The caller
    /// leaves on time even where nothing can be cut.
    ///
    /// The default is off, since some abandoned work must finish.
    ///
    /// ```
    /// use std::{io::Read, net::{TcpListener, TcpStream}, time::Duration};
    ///
    /// let pool = hardstop::Pool::builder().interrupt(true).build();
    /// let mute_peer = TcpListener::bind("127.0.0.1:0")?;
    /// let mut stream = TcpStream::connect(mute_peer.local_addr()?)?;
    ///
    /// let reply = pool.call(Duration::from_millis(20), move || stream.read(&mut [0]));
    /// assert!(matches!(reply, Err(hardstop::Error::Timeout(_))));
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn interrupt(mut self, on: bool) -> PoolBuilder {
        self.interrupt = on;
        self
    }

    /// Promises that no job of this pool ever waits for another. Then anybody may queue, its own
    /// helpers too, and its jobs need no tag.
    #[cfg(feature = "server")]
    pub(crate) fn independent_jobs(mut self) -> PoolBuilder {
        self.jobs_may_nest = false;
        self
    }

    /// Makes the pool. It starts no thread yet.
    ///
    /// # Panics
    ///
    /// If `max_threads`, `max_per_key` or `max_stuck_per_key` is zero, or `name` has a NUL in it.
    #[track_caller]
    pub fn build(self) -> Pool {
        assert!(self.max_threads > 0, "max_threads must be at least 1");
        assert!(self.max_per_key > 0, "max_per_key must be at least 1");
        assert!(
            self.stuck_limit() > 0,
            "max_stuck_per_key must be at least 1"
        );
        assert!(!self.name.contains('\0'), "a thread name cannot hold NUL");
        Pool::with_options(self)
    }

    pub(super) fn stuck_limit(&self) -> usize {
        let default = (self.max_threads / 8).max(2);
        self.max_stuck_per_key.unwrap_or(default)
    }
}
