//! What a server reports about itself.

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
    /// Handlers and streams that are still running, though their request has ended without them.
    pub stuck: usize,
    /// Worker threads, busy or idle.
    pub workers: usize,
    /// The streamed responses that count against `max_streams`.
    pub streams: usize,
    /// Open connections.
    pub connections: usize,
    /// The bytes that count against `max_buffered`.
    pub buffered: usize,
}
