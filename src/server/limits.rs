//! A server's limits, and how much of them is in use.

use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

const MIB: usize = 1 << 20;

/// The options that are plain values. `ServerBuilder` describes each.
#[derive(Clone, Debug)]
pub(crate) struct Limits {
    pub(crate) processing_timeout: Duration,
    /// The line that a timeout's error names.
    pub(crate) set_at: &'static Location<'static>,
    pub(crate) grace: Duration,
    pub(crate) workers: usize,
    pub(crate) worker_idle_timeout: Duration,
    pub(crate) queue: usize,
    pub(crate) queue_timeout: Duration,
    pub(crate) max_streams: usize,
    pub(crate) max_connections: usize,
    pub(crate) read_timeout: Duration,
    pub(crate) write_timeout: Duration,
    pub(crate) keep_alive_timeout: Duration,
    pub(crate) max_head: usize,
    pub(crate) max_body: usize,
    pub(crate) max_buffered: Option<usize>,
}

impl Limits {
    #[track_caller]
    pub(crate) fn new() -> Limits {
        Limits {
            processing_timeout: Duration::MAX,
            set_at: Location::caller(),
            grace: Duration::from_millis(25),
            workers: 256,
            worker_idle_timeout: Duration::from_secs(5),
            queue: 4096,
            queue_timeout: Duration::from_secs(30),
            max_streams: 1024,
            max_connections: 16_384,
            read_timeout: Duration::from_secs(30),
            write_timeout: Duration::from_secs(30),
            keep_alive_timeout: Duration::from_secs(75),
            max_head: 64 << 10,
            max_body: 16 * MIB,
            max_buffered: None,
        }
    }
}

/// What the connections of one server share. The atomics publish nothing, so they are relaxed.
pub(crate) struct ServerContext {
    pub(crate) limits: Limits,
    /// Whether the user's `on_timeout` makes the timeout reply.
    pub(crate) has_on_timeout: bool,
    pub(crate) counters: ServerCounters,
}

/// `ServerStats` describes those that have no comment.
#[derive(Default)]
pub(crate) struct ServerCounters {
    pub(crate) requests: AtomicU64,
    pub(crate) timeouts: AtomicU64,
    pub(crate) refusals: AtomicU64,
    pub(crate) clients_gone: AtomicU64,
    pub(crate) stuck: AtomicUsize,
    pub(crate) buffered: AtomicUsize,
    pub(crate) streams: AtomicUsize,
    /// Requests that are queued or on a worker.
    pub(crate) admitted: AtomicUsize,
}

impl ServerContext {
    /// How many more bytes may be buffered, or `None` if the server is past `max_buffered`.
    pub(super) fn free_memory(&self) -> Option<usize> {
        let default = self.limits.max_body.saturating_mul(2).max(1024 * MIB);
        let max_buffered = self.limits.max_buffered.unwrap_or(default);
        max_buffered.checked_sub(self.counters.buffered.load(Relaxed))
    }
}

/// One place under a limit, with the memory that goes with it. Dropping it gives both back.
pub(crate) struct Reservation {
    context: Arc<ServerContext>,
    gauge: fn(&ServerCounters) -> &AtomicUsize,
    bytes: usize,
}

impl Reservation {
    /// Adds one to `gauge` and `bytes` to `buffered`, unless the gauge has reached `limit`.
    pub(super) fn take(
        context: &Arc<ServerContext>,
        gauge: fn(&ServerCounters) -> &AtomicUsize,
        limit: usize,
        bytes: usize,
    ) -> Option<Reservation> {
        let add_one = |taken| (taken < limit).then_some(taken + 1);
        let counters = &context.counters;
        gauge(counters)
            .fetch_update(Relaxed, Relaxed, add_one)
            .ok()?;
        counters.buffered.fetch_add(bytes, Relaxed);
        Some(Reservation {
            context: context.clone(),
            gauge,
            bytes,
        })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let counters = &self.context.counters;
        (self.gauge)(counters).fetch_sub(1, Relaxed);
        counters.buffered.fetch_sub(self.bytes, Relaxed);
    }
}
