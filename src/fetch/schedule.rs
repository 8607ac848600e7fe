//! Whose turn it is. This is pure: it has no clock, lock or thread.
//!
//! Invariant: a key of `hosts` is in exactly one state. It is *ready* (in `ready`, with an item
//! waiting), *busy* (given out by `take` and not yet released), or *resting* (in `resting`).

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

/// A host that rests is remembered even with nothing waiting, so their number needs its own bound.
const MAX_RESTING: usize = 65_536;

pub(super) type Host = Arc<str>;

pub(super) struct Schedule<T> {
    hosts: HashMap<Host, VecDeque<T>>,
    ready: VecDeque<Host>,
    resting: BinaryHeap<Reverse<(Instant, Host)>>,
    waiting: usize,
    max_waiting: usize,
}

impl<T> Schedule<T> {
    pub(super) fn new(max_waiting: usize) -> Schedule<T> {
        Schedule {
            hosts: HashMap::new(),
            ready: VecDeque::new(),
            resting: BinaryHeap::new(),
            waiting: 0,
            max_waiting,
        }
    }

    pub(super) fn has_room(&self) -> bool {
        self.waiting < self.max_waiting && self.resting.len() < MAX_RESTING.max(self.max_waiting)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting == 0
    }

    pub(super) fn add(&mut self, host: Host, item: T) {
        self.waiting += 1;
        let queue = self.hosts.entry(host).or_insert_with_key(|host| {
            self.ready.push_back(host.clone());
            VecDeque::new()
        });
        queue.push_back(item);
    }

    /// The next item whose host is free. The host is busy until it is released.
    pub(super) fn take(&mut self, now: Instant) -> Option<(Host, T)> {
        while self.next_wake().is_some_and(|wake| wake <= now) {
            let Reverse((_, host)) = self.resting.pop()?;
            match self.hosts[&host].is_empty() {
                true => drop(self.hosts.remove(&host)),
                false => self.ready.push_back(host),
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

    /// Lets a busy host rest. `again` goes to the head of its queue.
    pub(super) fn release(&mut self, host: Host, until: Instant, again: Option<T>) {
        if let Some((item, queue)) = again.zip(self.hosts.get_mut(&host)) {
            queue.push_front(item);
            self.waiting += 1;
        }
        self.resting.push(Reverse((until, host)));
    }

    pub(super) fn next_wake(&self) -> Option<Instant> {
        self.resting.peek().map(|Reverse((until, _))| *until)
    }

    pub(super) fn into_waiting(self) -> impl Iterator<Item = T> {
        self.hosts.into_values().flatten()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_host_has_one_turn_at_a_time_and_rests_even_with_nothing_waiting() {
        let (mut schedule, start) = (Schedule::new(3), Instant::now());
        let later = start + Duration::from_secs(1);
        for (host, item) in [("a", 1), ("a", 2), ("b", 3)] {
            schedule.add(host.into(), item);
        }
        assert!(!schedule.has_room());
        assert_eq!(schedule.take(start), Some(("a".into(), 1)));
        assert_eq!(schedule.take(start), Some(("b".into(), 3)));
        assert_eq!(schedule.take(start), None);

        schedule.release("a".into(), later, Some(1));
        schedule.release("b".into(), later, None);
        schedule.add("b".into(), 4);
        assert_eq!(
            (schedule.take(start), schedule.next_wake()),
            (None, Some(later))
        );
        assert_eq!(schedule.take(later), Some(("a".into(), 1)));
        assert_eq!(schedule.take(later), Some(("b".into(), 4)));

        schedule.release("b".into(), later, None);
        assert_eq!((schedule.take(later), schedule.hosts.len()), (None, 1));
        assert_eq!(Vec::from_iter(schedule.into_waiting()), [2]);
    }

    #[test]
    fn resting_hosts_are_bounded() {
        let (mut schedule, start) = (Schedule::new(1), Instant::now());
        for host in 0..MAX_RESTING {
            assert!(schedule.has_room());
            schedule.add(host.to_string().into(), ());
            let (host, ()) = schedule.take(start).unwrap();
            schedule.release(host, start + Duration::from_secs(1), None);
        }
        assert!(!schedule.has_room());
    }
}
