//! Waiting for what gives no event.

use std::time::Duration;

use crate::primitives::{Time, now};

pub(super) fn pause_while(longest: Duration, mut holds: impl FnMut() -> bool) {
    let (give_up, mut pauses) = (now().plus(longest), Pauses::default());
    while holds() && now() < give_up {
        std::thread::sleep(pauses.next_end().since(now()));
    }
}

/// Pauses that grow.
#[derive(Default)]
pub(super) struct Pauses(Duration);

impl Pauses {
    pub(super) fn next_end(&mut self) -> Time {
        self.0 = (self.0 * 2).clamp(Duration::from_micros(100), Duration::from_millis(10));
        now().plus(self.0)
    }
}
