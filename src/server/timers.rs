//! When each connection must next be advanced.

use std::collections::BTreeSet;

use crate::primitives::Time;

#[derive(Default)]
pub(crate) struct Timers {
    /// Each time comes with a connection's id.
    scheduled: BTreeSet<(Time, usize)>,
    /// `Some` while the poller waits.
    poller_wakes: Option<Time>,
}

impl Timers {
    /// Moves a connection's timer. Returns whether the poller must be woken to see it in time.
    pub(crate) fn reschedule(&mut self, id: usize, from: Time, to: Time) -> bool {
        self.scheduled.remove(&(from, id));
        if to != Time::NEVER {
            self.scheduled.insert((to, id));
        }
        self.poller_wakes.take_if(|wakes| to < *wakes).is_some()
    }

    /// The poller is about to wait. It must wake at the time returned, which is at most `limit`.
    pub(crate) fn start_wait(&mut self, limit: Time) -> Time {
        let first = self.scheduled.first().map_or(Time::NEVER, |&(at, _)| at);
        *self.poller_wakes.insert(first.min(limit))
    }

    /// The poller has woken. Gives the connections that are due. Each stays so until it is updated.
    pub(crate) fn end_wait(&mut self, now: Time) -> Vec<usize> {
        self.poller_wakes = None;
        let due = self.scheduled.range(..=(now, usize::MAX));
        due.map(|&(_, id)| id).collect()
    }
}
