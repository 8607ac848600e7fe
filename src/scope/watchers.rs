//! Who hears of a node's stop.

use std::sync::{Arc, Weak};
use std::task::Waker;

use slab::Slab;

use super::Action;
use super::node::Node;
use super::slot::ThreadSlot;
use crate::primitives::Generation;

/// A list with no watchers left keeps room for this many.
const KEPT_CAPACITY: usize = 64;

pub(super) enum Watcher {
    Child(Weak<Node>),
    Thread(Arc<ThreadSlot>),
    /// A forked child does not run its parent's actions, which would end the parent's calls.
    Action(Arc<dyn Action>, Generation),
    /// `None` once the stop has taken it.
    Waker(Option<Waker>),
}

/// Names a watcher until it is removed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Place(u32);

impl Place {
    pub(super) const FIRST: Place = Place(0);
}

/// Most nodes have one watcher, which needs no allocation of its own here.
#[derive(Default)]
pub(super) struct Watchers {
    first: Option<Watcher>,
    others: Option<Box<Slab<Watcher>>>,
}

impl Watchers {
    pub(super) fn insert(&mut self, watcher: Watcher) -> Place {
        if self.first.is_none() {
            self.first = Some(watcher);
            return Place::FIRST;
        }
        let index = self.others.get_or_insert_default().insert(watcher);
        Place(u32::try_from(index + 1).expect("fewer than 4 billion watchers"))
    }

    #[inline]
    pub(super) fn get_mut(&mut self, place: Place) -> Option<&mut Watcher> {
        match place.0.checked_sub(1) {
            None => self.first.as_mut(),
            Some(index) => self.others.as_mut()?.get_mut(index as usize),
        }
    }

    pub(super) fn remove(&mut self, place: Place) -> Option<Watcher> {
        let Some(index) = place.0.checked_sub(1) else {
            return self.first.take();
        };
        let others = self.others.as_mut()?;
        let watcher = others.try_remove(index as usize);
        if others.is_empty() && others.capacity() > KEPT_CAPACITY {
            self.others = None;
        }
        watcher
    }

    /// Visits the watchers in order of place from `start`, for as long as `visit` returns `true`.
    #[inline(always)]
    pub(super) fn visit_from(
        &mut self,
        start: Place,
        mut visit: impl FnMut(Place, &mut Watcher) -> bool,
    ) {
        let end = 1 + self.others.as_ref().map_or(0, |others| others.capacity());
        for place in (start.0 as usize..end).map(|index| Place(index as u32)) {
            if self
                .get_mut(place)
                .is_some_and(|watcher| !visit(place, watcher))
            {
                return;
            }
        }
    }
}
