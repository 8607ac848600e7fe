//! Which hosts are being fetched from and which are resting, across all of a fetcher's calls.
//!
//! A host has at most one [`Turn`] at a time, because `take` tests and marks it under one lock, and
//! only dropping that turn clears the mark. Nobody waits here: a caller that is refused is told when
//! to ask again, so calls that are nested or simultaneous cannot deadlock.
//!
//! Locks: `state` is a leaf.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::primitives::Mutex;

/// How soon to ask again for a host that another call is fetching from.
const RETRY_BUSY: Duration = Duration::from_millis(10);

#[derive(Clone, Default)]
pub(crate) struct Turns(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    hosts: HashMap<Arc<str>, HostState>,
    /// Rests that are over are forgotten whenever the number of hosts has doubled.
    sweep_above: usize,
}

enum HostState {
    Busy { is_contended: bool },
    RestingUntil(Instant),
}

/// The right to fetch from a host. Dropping it frees the host at once.
pub(crate) struct Turn {
    turns: Turns,
    host: Arc<str>,
    rest: Duration,
}

impl Turns {
    /// Gives the host's turn, or the time at which to ask again.
    pub(crate) fn take(&self, host: &Arc<str>, now: Instant) -> Result<Turn, Instant> {
        let mut state = self.0.lock();
        match state.hosts.get_mut(host) {
            Some(HostState::Busy { is_contended }) => {
                *is_contended = true;
                return Err(now + RETRY_BUSY);
            }
            Some(HostState::RestingUntil(end)) if now < *end => return Err(*end),
            _ => {}
        }
        if state.hosts.len() > state.sweep_above {
            let is_over =
                |host: &HostState| matches!(host, HostState::RestingUntil(end) if *end <= now);
            state.hosts.retain(|_, host| !is_over(host));
            state.sweep_above = 2 * state.hosts.len();
            state.hosts.shrink_to_fit();
        }
        let busy = HostState::Busy {
            is_contended: false,
        };
        state.hosts.insert(host.clone(), busy);
        Ok(Turn {
            turns: self.clone(),
            host: host.clone(),
            rest: Duration::ZERO,
        })
    }
}

impl Turn {
    /// Frees the host once `rest` has passed.
    pub(crate) fn end(mut self, rest: Duration) {
        self.rest = rest;
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let now = crate::now();
        let mut state = self.turns.0.lock();
        let rest = match state.hosts.remove(&self.host) {
            // Long enough for the other call to ask again, so that it has an equal chance.
            Some(HostState::Busy { is_contended: true }) => self.rest.max(RETRY_BUSY),
            _ => self.rest,
        };
        if !rest.is_zero() {
            let resting = HostState::RestingUntil(now + rest);
            state.hosts.insert(self.host.clone(), resting);
        }
    }
}
