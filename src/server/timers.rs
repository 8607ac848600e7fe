//! When each connection next needs a look.
//!
//! Filing is lazy: a connection that is filed for an earlier time is left there, and filed anew
//! when that time comes. So a busy connection seldom takes this lock.

use std::collections::BTreeSet;
use std::time::Instant;

#[derive(Default)]
pub(super) struct Timers {
    filed: BTreeSet<(Instant, usize)>,
    /// While the poller waits: until when, if there is a limit.
    asleep_until: Option<Option<Instant>>,
}

impl Timers {
    /// Moves the entry of `key`. Returns whether the poller must be woken to see it in time.
    pub(super) fn refile(
        &mut self,
        key: usize,
        from: Option<Instant>,
        to: Option<Instant>,
    ) -> bool {
        if let Some(from) = from {
            self.filed.remove(&(from, key));
        }
        let Some(to) = to else { return false };
        self.filed.insert((to, key));
        let oversleeps = |until: &mut Option<Instant>| until.is_none_or(|until| to < until);
        self.asleep_until.take_if(oversleeps).is_some()
    }

    /// When the poller must wake: at the first entry, and no later than `limit`.
    pub(super) fn go_to_sleep(&mut self, limit: Option<Instant>) -> Option<Instant> {
        let until = earliest(self.filed.first().map(|&(at, _)| at), limit);
        self.asleep_until = Some(until);
        until
    }

    /// Takes out the keys that are due.
    pub(super) fn wake_up(&mut self, now: Instant) -> Vec<usize> {
        self.asleep_until = None;
        let due = self.filed.extract_if(..=(now, usize::MAX), |_| true);
        due.map(|(_, key)| key).collect()
    }
}

/// `None` is never.
pub(super) fn earliest(one: Option<Instant>, other: Option<Instant>) -> Option<Instant> {
    one.into_iter().chain(other).min()
}
