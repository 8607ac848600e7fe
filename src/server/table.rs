//! The open connections of a server, each with its lock and its timer.
//!
//! Invariants:
//! 1. No timeout is missed, because every change to a connection goes through `update`, which
//!    leaves its timer no later than its next expiration. A timer that is too early is left until
//!    it is due, so that a busy connection seldom takes the timers' lock.
//! 2. An event or a timer never reaches the wrong connection, because ids are not reused.
//!
//! Locks: an entry's `state`, then `timers`. `open` is a leaf. Effects are applied with none held.

use std::collections::HashMap;
use std::sync::Arc;

use super::connection::ServerConnection;
use super::connection::effects::Effects;
use super::connection::socket::ClientSocket;
use super::timers::Timers;
use crate::primitives::{Mutex, Signal, Time};

pub(crate) struct ConnectionTable<S> {
    open: Mutex<Open<S>>,
    pub(crate) timers: Mutex<Timers>,
    emptied: Signal,
}

struct Open<S> {
    entries: HashMap<usize, Arc<Entry<S>>>,
    /// How many of them are open only to be told 503.
    rejected: usize,
}

pub(crate) struct Entry<S> {
    id: usize,
    is_rejected: bool,
    /// The connection, and the time of its timer.
    state: Mutex<(ServerConnection<S>, Time)>,
}

impl<S: ClientSocket> ConnectionTable<S> {
    pub(crate) fn new() -> ConnectionTable<S> {
        let open = Open {
            entries: HashMap::new(),
            rejected: 0,
        };
        ConnectionTable {
            open: Mutex::new(open),
            timers: Mutex::default(),
            emptied: Signal::default(),
        }
    }

    /// The new entry has no timer until its first `update`.
    pub(crate) fn insert(
        &self,
        id: usize,
        connection: ServerConnection<S>,
        is_rejected: bool,
    ) -> Arc<Entry<S>> {
        let entry = Arc::new(Entry {
            id,
            is_rejected,
            state: Mutex::new((connection, Time::NEVER)),
        });
        let mut open = self.open.lock();
        open.entries.insert(id, entry.clone());
        open.rejected += usize::from(is_rejected);
        entry
    }

    pub(super) fn get(&self, id: usize) -> Option<Arc<Entry<S>>> {
        self.open.lock().entries.get(&id).cloned()
    }

    pub(super) fn all(&self) -> Vec<Arc<Entry<S>>> {
        self.open.lock().entries.values().cloned().collect()
    }

    /// How many connections are being served, and how many rejected.
    pub(super) fn counts(&self) -> (usize, usize) {
        let open = self.open.lock();
        (open.entries.len() - open.rejected, open.rejected)
    }

    pub(super) fn wait_until_empty(&self, until: Time) {
        self.emptied.wait_until(until, || self.counts() == (0, 0));
    }

    /// Changes a connection and advances it. Then calls `apply` with the effects, and with whether
    /// the poller must be woken.
    pub(crate) fn update<T>(
        &self,
        entry: &Entry<S>,
        now: Time,
        change: impl FnOnce(&mut ServerConnection<S>) -> T,
        apply: impl FnOnce(Effects, bool),
    ) -> T {
        let mut state = entry.state.lock();
        let (connection, timer) = &mut *state;
        let was_open = !connection.is_closed();
        let value = change(connection);
        connection.advance(now);
        let has_closed = was_open && connection.is_closed();
        let next = connection.next_expiration();
        let mut wake_poller = false;
        if next < *timer || *timer <= now || has_closed {
            wake_poller = self.timers.lock().reschedule(entry.id, *timer, next);
            *timer = next;
        }
        let effects = connection.take_effects();
        drop(state);
        apply(effects, wake_poller);
        if has_closed {
            self.remove(entry);
        }
        value
    }

    fn remove(&self, entry: &Entry<S>) {
        let mut open = self.open.lock();
        open.entries.remove(&entry.id);
        open.rejected -= usize::from(entry.is_rejected);
        let is_empty = open.entries.is_empty();
        drop(open);
        if is_empty {
            self.emptied.notify();
        }
    }
}
