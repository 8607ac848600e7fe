//! What a server counts.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// A server's totals and gauges, from [`Server::stats`](super::Server::stats).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ServerStats {
    /// Requests that arrived whole, whatever became of them.
    pub requests: u64,
    /// Requests that reached their deadline, whoever answered them.
    pub timeouts: u64,
    /// Requests and connections that the server answered with 503.
    pub refusals: u64,
    /// Requests whose client left before the response had been sent.
    pub clients_gone: u64,
    /// Workers that are still running a request that has ended without them. Part of `workers`.
    pub stuck: usize,
    /// Worker threads, busy or idle.
    pub workers: usize,
    /// Open connections.
    pub connections: usize,
    /// The bytes that count against `max_buffered`.
    pub buffered: usize,
}

/// Nothing is published through these. A connection's lock orders its own changes to them.
#[derive(Default)]
pub(crate) struct Counters {
    pub(super) requests: AtomicU64,
    pub(super) timeouts: AtomicU64,
    pub(super) refusals: AtomicU64,
    pub(super) clients_gone: AtomicU64,
    pub(super) stuck: AtomicUsize,
    pub(super) buffered: AtomicUsize,
    /// Requests that are queued or on a worker.
    pub(super) load: AtomicUsize,
}

impl Counters {
    pub(crate) fn read(&self, workers: usize, connections: usize) -> ServerStats {
        ServerStats {
            requests: self.requests.load(Relaxed),
            timeouts: self.timeouts.load(Relaxed),
            refusals: self.refusals.load(Relaxed),
            clients_gone: self.clients_gone.load(Relaxed),
            stuck: self.stuck.load(Relaxed),
            buffered: self.buffered.load(Relaxed),
            workers,
            connections,
        }
    }
}
