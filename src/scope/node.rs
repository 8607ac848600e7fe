//! The stop tree: how nodes are made, linked and dropped. `stop.rs` has how they stop.
//!
//! Invariants:
//! 1. A child keeps its parents alive. A parent, and the wheel, hold it only weakly.
//! 2. A node is *attached* once its parent lists it, or once it has stopped. Every node that has a
//!    child or a watcher is attached. So a stop is pushed to everything but unwatched leaves, and
//!    those read their parent's state beside their own. Making and dropping one takes no lock.
//! 3. `limit` is the tightest deadline in force on the node's clock. Only the node that owns it
//!    has a timer, and the `parent` links lead there.
//! 4. Nothing here recurses, so a chain may be any length.
//!
//! Locks: `attach` holds a child's `links`, then its parent's. Everything else holds one at a time.
//! No user code runs under them: watchers are called and dropped after the lock is released.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::{mem, ptr};

use slab::Slab;

use super::Action;
use super::cause::{Limit, Stop};
use super::flag::Flag;
use super::stop::LIVE;
use crate::error::Error;
use crate::primitives::atomic::{AtomicBool, AtomicU8};
use crate::primitives::{Mutex, Time};
use crate::watchdog::{Clock, Key};

/// A node with no watchers left keeps room for this many.
const KEPT_WATCHERS: usize = 64;

/// What most nodes never need is boxed, which keeps a pending token under 128 bytes in all.
pub(super) struct Node {
    pub(super) parent: Option<Arc<Node>>,
    pub(super) limit: Limit,
    pub(super) owns_limit: bool,
    pub(super) has_manual_clock: bool,
    pub(super) state: AtomicU8,
    attached: AtomicBool,
    /// Set once, before the node is shared.
    timer: AtomicU32,
    pub(super) links: Mutex<Option<Box<Links>>>,
}

#[derive(Default)]
pub(super) struct Links {
    pub(super) stop: Option<Stop>,
    pub(super) watchers: Slab<Watcher>,
    place_in_parent: Option<usize>,
    /// Where two scopes apply at once: the one that is not `parent`, and the place in it.
    second_parent: Option<(Arc<Node>, usize)>,
    clock: Clock,
}

/// Who hears of a stop.
pub(super) enum Watcher {
    Child(Weak<Node>),
    Thread(Arc<Flag>),
    Action(Arc<dyn Action>),
    /// `None` once the stop has taken it.
    Waker(Option<Waker>),
}

impl Node {
    /// A node on `clock` that stops with `parent`, and at `own` if that is earlier.
    fn new(parent: Option<Arc<Node>>, clock: &Clock, own: Limit) -> Arc<Node> {
        let same_clock = parent.as_ref().filter(|parent| parent.clock() == *clock);
        let inherited = same_clock.map_or(Limit::NONE, |parent| parent.limit);
        let owns_limit = own.at < inherited.at;
        let changes_clock = parent.is_some() && same_clock.is_none();
        parent.as_ref().inspect(|parent| parent.attach());
        let links = clock.is_manual().then(|| Links {
            clock: clock.clone(),
            ..Links::default()
        });
        let node = Arc::new(Node {
            limit: if owns_limit { own } else { inherited },
            owns_limit,
            has_manual_clock: clock.is_manual(),
            state: AtomicU8::new(LIVE),
            attached: AtomicBool::new(parent.is_none()),
            timer: AtomicU32::new(Key::NONE.0),
            links: Mutex::new(links.map(Box::new)),
            parent,
        });
        if changes_clock {
            // The parent's times mean nothing here, so the stop must be dated as it arrives.
            node.attach();
        }
        node
    }

    pub(super) fn without_deadline(parent: Option<Arc<Node>>, clock: &Clock) -> Arc<Node> {
        Node::new(parent, clock, Limit::NONE)
    }

    pub(super) fn with_deadline(
        parent: Option<Arc<Node>>,
        clock: &Clock,
        own: Limit,
        now: Time,
    ) -> Arc<Node> {
        let node = Node::new(parent, clock, own);
        if node.limit.at <= now {
            node.expire();
        } else if node.owns_limit && node.is_live() {
            match clock.file(own.at, Arc::<Node>::downgrade(&node)) {
                Ok(key) => node.timer.store(key.0, Relaxed),
                Err(no_watchdog) => node.cancel(no_watchdog),
            }
        }
        node
    }

    /// A node that stops when either does. A manual clock wins over the system's.
    pub(super) fn join(outer: Arc<Node>, inner: &Arc<Node>) -> Arc<Node> {
        let parent = inner.parent.as_ref();
        if Arc::ptr_eq(&outer, inner) || parent.is_some_and(|it| Arc::ptr_eq(it, &outer)) {
            return inner.clone();
        }
        let outer_leads = match outer.clock() == inner.clock() {
            true => outer.limit.at <= inner.limit.at,
            false => !inner.has_manual_clock,
        };
        let (first, second) = match outer_leads {
            true => (outer, inner.clone()),
            false => (inner.clone(), outer),
        };
        let clock = first.clock();
        let node = Node::without_deadline(Some(first), &clock);
        if outer_leads {
            // First, so that an enclosing scope that has stopped keeps the cause it has reported.
            node.attach();
        }
        match second.watch(Watcher::Child(Arc::downgrade(&node))) {
            Ok(place) => {
                node.links.lock().get_or_insert_default().second_parent = Some((second, place));
            }
            Err(_) => node.follow(&second),
        }
        // Left as a leaf, it would hear of a later stop of `second` before an earlier one of `first`.
        node.attach();
        node
    }

    pub(super) fn clock(&self) -> Clock {
        if !self.has_manual_clock {
            return Clock::System;
        }
        let links = self.links.lock();
        links
            .as_ref()
            .map(|it| it.clock.clone())
            .unwrap_or_default()
    }

    /// Adds a watcher and returns its place, unless the node has stopped.
    pub(super) fn watch(self: &Arc<Self>, watcher: Watcher) -> Result<usize, Error> {
        self.attach();
        self.add(watcher).map_err(|_refused| self.settle().cause)
    }

    /// Gives the watcher back if the node has stopped, to be dropped outside the lock.
    fn add(&self, watcher: Watcher) -> Result<usize, Watcher> {
        let mut links = self.links.lock();
        let links = links.get_or_insert_default();
        match links.stop {
            None => Ok(links.watchers.insert(watcher)),
            Some(_) => Err(watcher),
        }
    }

    /// Swaps the watcher at `place`, unless the node has stopped.
    pub(super) fn rewatch(&self, place: usize, watcher: &mut Watcher) {
        let mut links = self.links.lock();
        let links = links.get_or_insert_default();
        if links.stop.is_none() {
            mem::swap(&mut links.watchers[place], watcher);
        }
    }

    pub(super) fn unwatch(&self, place: usize) {
        let mut links = self.links.lock();
        let watchers = &mut links.get_or_insert_default().watchers;
        let watcher = watchers.remove(place);
        if watchers.is_empty() && watchers.capacity() > KEPT_WATCHERS {
            *watchers = Slab::new();
        }
        drop(links);
        drop(watcher);
    }

    fn attach(self: &Arc<Self>) {
        let Some(parent) = self
            .parent
            .as_ref()
            .filter(|_| !self.attached.load(Acquire))
        else {
            return;
        };
        let mut links = self.links.lock();
        let place = &mut links.get_or_insert_default().place_in_parent;
        if place.is_none() {
            *place = parent.add(Watcher::Child(Arc::downgrade(self))).ok();
        }
        let listed = place.is_some();
        drop(links);
        if !listed {
            self.follow(parent);
        }
        // Last, so that nobody hangs a child on a node that has missed its parent's stop.
        self.attached.store(true, Release);
    }

    /// Takes a dead node out of the wheel and its parents' lists, and hands the parents over.
    fn unlink(&mut self, second_parents: &mut Vec<Arc<Node>>) -> Option<Arc<Node>> {
        let timer = Key(mem::replace(self.timer.get_mut(), Key::NONE.0));
        let parent = self.parent.take();
        let mut clock = Clock::System;
        if let Some(links) = self.links.get_mut().take() {
            if let (Some(parent), Some(place)) = (&parent, links.place_in_parent) {
                parent.unwatch(place);
            }
            if let Some((second, place)) = links.second_parent {
                second.unwatch(place);
                second_parents.push(second);
            }
            clock = links.clock;
        }
        // If the key was reused by another dead node, removing that one does no harm.
        clock.unfile(timer, |target| target.strong_count() == 0);
        parent
    }

    pub(super) fn is(&self, other: &Weak<Node>) -> bool {
        ptr::eq(self, other.as_ptr())
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let mut second_parents = Vec::new();
        let mut parent = self.unlink(&mut second_parents);
        while let Some(next) = parent.or_else(|| second_parents.pop()) {
            parent = Arc::into_inner(next).and_then(|mut dead| dead.unlink(&mut second_parents));
        }
    }
}
