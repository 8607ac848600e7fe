//! The URLs that one call has yet to fetch, in a queue for each host. This has no clock, lock or
//! thread.
//!
//! Every key of `hosts` is in exactly one state: *ready* (in `ready`, with an item waiting), *busy*
//! (given out by `take` and not yet released), or *resting* (in `resting`). Only a ready host is
//! given out, so a host has one fetch at a time and then its rest.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::backoff::Backoff;

pub(super) type Host = Arc<str>;

pub(super) struct Schedule<T> {
    hosts: HashMap<Host, VecDeque<T>>,
    ready: VecDeque<Host>,
    resting: BinaryHeap<Reverse<(Instant, Host)>>,
    waiting: usize,
}

impl<T> Schedule<T> {
    pub(super) fn new() -> Schedule<T> {
        Schedule {
            hosts: HashMap::new(),
            ready: VecDeque::new(),
            resting: BinaryHeap::new(),
            waiting: 0,
        }
    }

    pub(super) fn resting_hosts(&self) -> usize {
        self.resting.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting == 0
    }

    pub(super) fn push_back(&mut self, host: Host, item: T) {
        self.queue_for_push(host).push_back(item);
    }

    pub(super) fn push_front(&mut self, host: Host, item: T) {
        self.queue_for_push(host).push_front(item);
    }

    fn queue_for_push(&mut self, host: Host) -> &mut VecDeque<T> {
        self.waiting += 1;
        self.hosts.entry(host).or_insert_with_key(|host| {
            self.ready.push_back(host.clone());
            VecDeque::new()
        })
    }

    /// The next item whose host is free. The host is busy until it is released.
    pub(super) fn take(&mut self, now: Instant) -> Option<(Host, T)> {
        while self.next_wake().is_some_and(|wake| wake <= now) {
            let Reverse((_, host)) = self.resting.pop()?;
            if self.hosts[&host].is_empty() {
                self.hosts.remove(&host);
            } else {
                self.ready.push_back(host);
            }
        }
        let host = self.ready.pop_front()?;
        let queue = self.hosts.get_mut(&host)?;
        let item = queue.pop_front()?;
        if queue.len() <= queue.capacity() / 4 {
            queue.shrink_to_fit();
        }
        self.waiting -= 1;
        Some((host, item))
    }

    /// Lets a busy host rest.
    pub(super) fn release(&mut self, host: Host, until: Instant) {
        self.resting.push(Reverse((until, host)));
    }

    pub(super) fn next_wake(&self) -> Option<Instant> {
        self.resting.peek().map(|Reverse((until, _))| *until)
    }

    /// Empties the schedule, and gives the items that were waiting.
    pub(super) fn clear(&mut self) -> impl Iterator<Item = T> + use<T> {
        let old = std::mem::replace(self, Schedule::new());
        old.hosts.into_values().flatten()
    }
}

/// The pause before a retry that `earlier` others have come before.
pub(super) fn nth_pause(mut pauses: Backoff, earlier: u32) -> Duration {
    for _ in 0..earlier {
        pauses.next_pause();
    }
    pauses.next_pause()
}
