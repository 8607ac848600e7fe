//! A pool's options.

use std::sync::Arc;
use std::time::Duration;

use super::{Handle, Pool, Shared};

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
    /// The wait counts against the call's timeout, and a call that expires there never starts. The
    /// pool's own helpers are refused rather than queued, since they could be waiting for themselves.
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
        Pool(Arc::new(Handle(Arc::new(Shared::new(self)))))
    }

    pub(super) fn stuck_limit(&self) -> usize {
        (self.max_stuck_per_key).unwrap_or((self.max_threads / 8).max(2))
    }
}
