//! What a fetcher counts.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::error::Error;
use super::page::{Page, Trimmed};

#[derive(Default)]
pub(super) struct Counters {
    fetched: AtomicU64,
    bytes: AtomicU64,
    timeouts: AtomicU64,
    rejected: AtomicU64,
    failed: AtomicU64,
    robots_timeouts: AtomicU64,
}

/// A fetcher's gauge and totals, from [`Fetcher::stats`](super::Fetcher::stats).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct FetchStats {
    /// Helper threads that exist now, stuck ones included.
    pub helpers: usize,
    /// Pages returned, of any status, trimmed or not.
    pub fetched: u64,
    /// The decoded size of their bodies.
    pub bytes: u64,
    /// Fetches that ran out of time, including those that returned part of a page.
    pub timeouts: u64,
    /// Attempts that ended in `Saturated`.
    pub rejected: u64,
    /// Fetches that ended in any other error, such as a robots.txt that forbids or is unreachable.
    pub failed: u64,
    /// The `timeouts` that were spent waiting for robots.txt.
    pub robots_timeouts: u64,
}

impl Counters {
    pub(super) fn read(&self, helpers: usize) -> FetchStats {
        FetchStats {
            helpers,
            fetched: self.fetched.load(Relaxed),
            bytes: self.bytes.load(Relaxed),
            timeouts: self.timeouts.load(Relaxed),
            rejected: self.rejected.load(Relaxed),
            failed: self.failed.load(Relaxed),
            robots_timeouts: self.robots_timeouts.load(Relaxed),
        }
    }

    pub(super) fn record_robots_timeout(&self) {
        self.robots_timeouts.fetch_add(1, Relaxed);
    }

    pub(super) fn record(&self, result: &Result<Page, Error>) {
        let counter = match result {
            Ok(page) => {
                self.bytes.fetch_add(page.body.len() as u64, Relaxed);
                if page.trimmed == Some(Trimmed::Time) {
                    self.timeouts.fetch_add(1, Relaxed);
                }
                &self.fetched
            }
            Err(error) if error.is_timeout() => &self.timeouts,
            Err(error) if error.is_saturated() => &self.rejected,
            Err(_) => &self.failed,
        };
        counter.fetch_add(1, Relaxed);
    }
}
