//! The stop tree: how nodes are made, linked and dropped. `stop.rs` has how they stop, and
//! `ancestors.rs` how a long chain is kept short.
//!
//! Invariants:
//! 1. A child keeps its parents alive. A parent, and the wheel, hold it only weakly.
//! 2. A node is *attached* once its parents list it, or once it has stopped. Every node that has a
//!    child or a watcher is attached. So a stop is pushed to everything but unwatched leaves, and
//!    those read their parent's state beside their own. Making and dropping one takes no lock.
//! 3. That read is sound because `parent` never changes. A *deep* node has no `parent`: it is
//!    attached from the start, and keeps its parents under its lock, where they can be replaced.
//! 4. `limit` is the tightest deadline in force on the node's clock. Only the node that owns it has
//!    a timer. A live node that does not own its limit has a parent with the same one.
//! 5. Nothing here recurses, so a chain may be any length.
//!
//! Locks: a child's `links`, then its parent's. No user code runs under them: watchers are called
//! and dropped after the lock is released.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Weak};
use std::{mem, ptr};

use smallvec::SmallVec;

use super::Tag;
use super::cause::{Limit, Stop};
use super::inherited::ProcessMark;
use super::lease::LeaseTimer;
use super::stop::LIVE;
use super::watchers::{Place, Watcher, Watchers};
use crate::primitives::atomic::{AtomicBool, AtomicU8};
use crate::primitives::{Mutex, Time};
use crate::watchdog::{Clock, Key};

/// A node with this many ancestors in a row is deep. The models need a short chain to get there.
const DEEP: u8 = if cfg!(all(test, hardstop_loom)) { 4 } else { 8 };

/// What most nodes never need is boxed, which keeps a pending token under 128 bytes in all.
pub(super) struct Node {
    pub(super) parent: Option<Arc<Node>>,
    pub(super) limit: Limit,
    pub(super) shape: Shape,
    pub(super) state: AtomicU8,
    attached: AtomicBool,
    pub(super) process: ProcessMark,
    pub(super) timer: AtomicU32,
    /// Take it through `lock_links`, since in a forked child it may never be released.
    pub(super) links: Mutex<Option<Box<Links>>>,
}

/// What never changes about a node, packed into a byte: its depth, and three flags.
#[derive(Clone, Copy)]
pub(super) struct Shape(u8);

#[derive(Default)]
pub(super) struct Links {
    pub(super) stop: Option<Stop>,
    /// Whether any call has returned that stop.
    pub(super) was_reported: bool,
    pub(super) watchers: Watchers,
    place_in_parent: Option<Place>,
    pub(super) extras: Option<Box<Extras>>,
}

/// What even a watched node seldom needs.
#[derive(Default)]
pub(super) struct Extras {
    /// The parents other than `Node::parent`, each with this node's place in it.
    pub(super) parents: Vec<(Arc<Node>, Place)>,
    /// How many more levels may be added below before the ancestors are pruned.
    pub(super) levels_until_pruning: usize,
    pub(super) lease: Option<Arc<LeaseTimer>>,
    clock: Clock,
    tag: Option<Tag>,
}

/// What a node takes from the code that makes it, and not from its parent.
pub(super) struct Context {
    pub(super) clock: Clock,
    pub(super) tag: Option<Tag>,
}

impl Shape {
    const DEPTH: u8 = 0x0f;
    const OWNS_LIMIT: u8 = 0x10;
    const MANUAL_CLOCK: u8 = 0x20;
    const TAGGED: u8 = 0x40;

    #[inline]
    fn new(depth: u8, owns_limit: bool, context: &Context) -> Shape {
        let flag = |flag: u8, is_set: bool| if is_set { flag } else { 0 };
        Shape(
            depth.min(DEEP)
                | flag(Shape::OWNS_LIMIT, owns_limit)
                | flag(Shape::MANUAL_CLOCK, context.clock.is_manual())
                | flag(Shape::TAGGED, context.tag.is_some()),
        )
    }

    fn depth(self) -> u8 {
        self.0 & Shape::DEPTH
    }

    pub(super) fn is_deep(self) -> bool {
        self.depth() == DEEP
    }

    pub(super) fn owns_limit(self) -> bool {
        self.0 & Shape::OWNS_LIMIT != 0
    }

    pub(super) fn has_manual_clock(self) -> bool {
        self.0 & Shape::MANUAL_CLOCK != 0
    }

    fn is_tagged(self) -> bool {
        self.0 & Shape::TAGGED != 0
    }
}

impl Links {
    pub(super) fn extras(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }

    /// Takes a dead node out of its parents' lists, and gives the clock that has its timer.
    fn leave_parents(self, parent: Option<&Node>, other_parents: &mut Vec<Arc<Node>>) -> Clock {
        if let (Some(parent), Some(place)) = (parent, self.place_in_parent) {
            parent.unwatch(place);
        }
        let Some(extras) = self.extras else {
            return Clock::System;
        };
        for (other, place) in extras.parents {
            other.unwatch(place);
            other_parents.push(other);
        }
        extras.clock
    }
}

impl Node {
    /// A node that stops with `parent`, and at `own` if that is earlier. It has no timer yet.
    #[inline(always)]
    pub(super) fn new(parent: Option<Arc<Node>>, context: Context, own: Limit) -> Arc<Node> {
        let depth = parent.as_ref().map_or(0, |parent| parent.shape.depth() + 1);
        Node::at_depth(depth, parent, context, own)
    }

    #[inline(always)]
    fn at_depth(depth: u8, parent: Option<Arc<Node>>, context: Context, own: Limit) -> Arc<Node> {
        let mut inherited = Limit::NONE;
        let mut changes_clock = false;
        if let Some(parent) = &parent {
            parent.attach();
            changes_clock = parent.clock() != context.clock;
            if !changes_clock {
                inherited = parent.limit;
            }
        }
        let shape = Shape::new(depth, own.at < inherited.at, &context);
        let (parent, deep_parent) = if shape.is_deep() {
            (None, parent)
        } else {
            (parent, None)
        };
        let limit = if shape.owns_limit() { own } else { inherited };
        let node = Node::allocate(parent, context, limit, shape);
        if let Some(parent) = deep_parent {
            let levels = parent.prune_ancestors_if_due() - 1;
            node.with_links(|links| links.extras().levels_until_pruning = levels);
            node.stop_with_parent(parent);
        } else if changes_clock {
            // The parent's times mean nothing here, so the stop must be dated as it arrives.
            node.attach();
        }
        node
    }

    #[inline(always)]
    fn allocate(
        parent: Option<Arc<Node>>,
        context: Context,
        limit: Limit,
        shape: Shape,
    ) -> Arc<Node> {
        Arc::new(Node {
            limit,
            shape,
            state: AtomicU8::new(LIVE),
            attached: AtomicBool::new(parent.is_none()),
            process: ProcessMark::new(),
            timer: AtomicU32::new(Key::NONE.0),
            links: Mutex::new(context.into_links()),
            parent,
        })
    }

    #[inline]
    pub(super) fn without_deadline(parent: Option<Arc<Node>>, context: Context) -> Arc<Node> {
        Node::new(parent, context, Limit::NONE)
    }

    #[inline(always)]
    pub(super) fn with_deadline(
        parent: Option<Arc<Node>>,
        context: Context,
        own: Limit,
        now: Time,
    ) -> Arc<Node> {
        let node = Node::new(parent, context, own);
        if node.limit.at <= now {
            node.expire();
        } else {
            node.start_timer();
        }
        node
    }

    #[inline]
    pub(super) fn start_timer(self: &Arc<Self>) {
        if self.shape.owns_limit() && self.is_live() {
            let target = Arc::<Node>::downgrade(self);
            match self.clock().schedule(self.limit.at, target) {
                Ok(key) => self.timer.store(key.0, Relaxed),
                Err(no_watchdog) => self.cancel(no_watchdog),
            }
        }
    }

    /// A node that stops when either does. A manual clock wins over the system's.
    pub(super) fn join(outer: Arc<Node>, inner: &Arc<Node>) -> Arc<Node> {
        let parent = inner.parent.as_ref();
        if Arc::ptr_eq(&outer, inner) || parent.is_some_and(|it| Arc::ptr_eq(it, &outer)) {
            return inner.clone();
        }
        let outer_leads = if outer.shares_clock_with(inner) {
            outer.limit.at <= inner.limit.at
        } else {
            !inner.shape.has_manual_clock()
        };
        let (first, second) = if outer_leads {
            (outer, inner.clone())
        } else {
            (inner.clone(), outer)
        };
        let depth = first.shape.depth().max(second.shape.depth()) + 1;
        let levels = second
            .shape
            .is_deep()
            .then(|| second.prune_ancestors_if_due() - 1);
        let context = Context {
            clock: first.clock(),
            tag: None,
        };
        if !outer_leads && let Some(stop) = second.stop() {
            // An enclosing scope that has stopped keeps the cause that it has reported.
            let shape = Shape::new(0, false, &context);
            let node = Node::allocate(None, context, first.limit, shape);
            node.spread(&node.stop_on_own_clock(&second, &stop), false);
            return node;
        }
        let node = Node::at_depth(depth, Some(first), context, Limit::NONE);
        // Left as a leaf, it would hear of a later stop of `second` before an earlier one of `first`.
        node.attach();
        if let Some(levels) = levels {
            node.with_links(|links| {
                let own = &mut links.extras().levels_until_pruning;
                *own = levels.min(*own);
            });
        }
        node.stop_with_parent(second);
        node
    }

    /// Makes `parent` one of this node's parents, or takes on its stop.
    fn stop_with_parent(self: &Arc<Self>, parent: Arc<Node>) {
        if !self.add_parent(&parent) {
            self.follow(&parent);
        }
    }

    /// Returns `false`, and changes nothing, if `parent` has stopped.
    pub(super) fn add_parent(self: &Arc<Self>, parent: &Arc<Node>) -> bool {
        parent.attach();
        self.with_links(|links| {
            let parents = &mut links.extras().parents;
            if parents.iter().any(|(known, _)| Arc::ptr_eq(known, parent)) {
                return true;
            }
            let Ok(place) = parent.add_watcher(Watcher::Child(Arc::downgrade(self))) else {
                return false;
            };
            parents.push((parent.clone(), place));
            true
        })
    }

    pub(super) fn parents(&self) -> SmallVec<[Arc<Node>; 2]> {
        let mut parents: SmallVec<[Arc<Node>; 2]> = self.parent.iter().cloned().collect();
        self.read_extras(|extras| parents.extend(extras.parents.iter().map(|it| it.0.clone())));
        parents
    }

    #[inline]
    pub(super) fn clock(&self) -> Clock {
        if !self.shape.has_manual_clock() {
            return Clock::System;
        }
        let clock = self.read_extras(|extras| extras.clock.clone());
        clock.unwrap_or_default()
    }

    #[inline]
    pub(super) fn shares_clock_with(&self, other: &Node) -> bool {
        let is_manual = self.shape.has_manual_clock() || other.shape.has_manual_clock();
        !is_manual || self.clock() == other.clock()
    }

    #[inline]
    pub(super) fn tag(&self) -> Option<Tag> {
        if !self.shape.is_tagged() {
            return None;
        }
        self.read_extras(|extras| extras.tag.clone())?
    }

    pub(super) fn with_links<T>(&self, work: impl FnOnce(&mut Links) -> T) -> T {
        work(self.lock_links().get_or_insert_default())
    }

    pub(super) fn read_extras<T>(&self, read: impl FnOnce(&Extras) -> T) -> Option<T> {
        Some(read(self.lock_links().as_ref()?.extras.as_ref()?))
    }

    /// Adds a watcher and returns its place, unless the node has stopped.
    pub(super) fn watch(self: &Arc<Self>, watcher: Watcher) -> Option<Place> {
        self.attach();
        self.add_watcher(watcher).ok()
    }

    /// Gives the watcher back if the node has stopped, to be dropped outside the lock.
    fn add_watcher(&self, watcher: Watcher) -> Result<Place, Watcher> {
        self.with_links(|links| match links.stop {
            None => Ok(links.watchers.insert(watcher)),
            Some(_) => Err(watcher),
        })
    }

    /// Swaps the watcher at `place`, unless the node has stopped.
    pub(super) fn swap_watcher(&self, place: Place, watcher: &mut Watcher) {
        self.with_links(|links| {
            if links.stop.is_none()
                && let Some(old) = links.watchers.get_mut(place)
            {
                mem::swap(old, watcher);
            }
        });
    }

    pub(super) fn unwatch(&self, place: Place) {
        let _dropped_unlocked = self.with_links(|links| links.watchers.remove(place));
    }

    #[inline]
    pub(super) fn attach(self: &Arc<Self>) {
        self.repair_if_inherited();
        if let Some(parent) = &self.parent
            && !self.attached.load(Acquire)
        {
            self.attach_to(parent);
        }
    }

    fn attach_to(self: &Arc<Self>, parent: &Arc<Node>) {
        let is_listed = self.with_links(|links| {
            if links.place_in_parent.is_none() {
                let child = Watcher::Child(Arc::downgrade(self));
                links.place_in_parent = parent.add_watcher(child).ok();
            }
            links.place_in_parent.is_some()
        });
        if !is_listed {
            self.follow(parent);
        }
        // Last, so that nobody hangs a child on a node that has missed its parent's stop.
        self.attached.store(true, Release);
    }

    /// Takes a dead node out of the wheel and its parents' lists, and hands the parents over.
    #[inline(always)]
    fn unlink(&mut self, other_parents: &mut Vec<Arc<Node>>) -> Option<Arc<Node>> {
        let timer = Key(mem::replace(self.timer.get_mut(), Key::NONE.0));
        let parent = self.parent.take();
        let clock = match self.take_links() {
            Some(links) => links.leave_parents(parent.as_deref(), other_parents),
            None => Clock::System,
        };
        // If the key was reused by another dead node, removing that one does no harm.
        clock.unschedule(timer, |target| target.strong_count() == 0);
        parent
    }

    pub(super) fn is(&self, other: &Weak<Node>) -> bool {
        ptr::eq(self, other.as_ptr())
    }

    /// Tells this node from every other that is alive.
    pub(super) fn address(&self) -> usize {
        ptr::from_ref(self).addr()
    }
}

impl Context {
    #[inline]
    fn into_links(self) -> Option<Box<Links>> {
        (self.clock.is_manual() || self.tag.is_some()).then(|| self.box_up())
    }

    #[cold]
    fn box_up(self) -> Box<Links> {
        let mut links = Box::<Links>::default();
        links.extras().clock = self.clock;
        links.extras().tag = self.tag;
        links
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let mut other_parents = Vec::new();
        let mut parent = self.unlink(&mut other_parents);
        while let Some(next) = parent.or_else(|| other_parents.pop()) {
            parent = Arc::into_inner(next).and_then(|mut dead| dead.unlink(&mut other_parents));
        }
    }
}
