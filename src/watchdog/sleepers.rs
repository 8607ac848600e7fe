//! The threads that are asleep on a manual clock, so that a test can wait for them.
//!
//! Locks: `arrived`'s, then `listed`, then the clock's.

use std::sync::Arc;

use slab::Slab;

use crate::primitives::{Mutex, Signal};

/// Asked each time, since a thread that has been woken may take a while to leave the list.
type IsAsleep = Box<dyn Fn() -> bool + Send>;

#[derive(Default)]
pub(crate) struct Sleepers {
    listed: Mutex<Slab<IsAsleep>>,
    pub(crate) arrived: Arc<Signal>,
}

/// Keeps a sleeper listed.
#[must_use]
pub(crate) struct Listed<'a> {
    sleepers: &'a Sleepers,
    place: usize,
}

impl Sleepers {
    pub(crate) fn list(&self, is_asleep: impl Fn() -> bool + Send + 'static) -> Listed<'_> {
        let place = self.listed.lock().insert(Box::new(is_asleep));
        self.arrived.notify();
        Listed {
            sleepers: self,
            place,
        }
    }

    pub(crate) fn count(&self) -> usize {
        let listed = self.listed.lock();
        listed.iter().filter(|(_, is_asleep)| is_asleep()).count()
    }
}

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        let _dropped_unlocked = self.sleepers.listed.lock().remove(self.place);
    }
}
