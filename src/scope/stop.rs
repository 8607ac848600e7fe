//! How a stop spreads through the tree, and how it is read.
//!
//! ```text
//! LIVE --cause recorded--> SPREADING --all below is marked, its threads flagged--> SETTLED
//! ```
//!
//! Invariants:
//! 1. The cause is written once, under the node's lock, before `state` leaves `LIVE`.
//! 2. Nobody reports a stop before it has settled: whoever finds it `SPREADING` helps to spread it.
//!    So once any call has reported it, every check below fails.
//! 3. Whoever records a node's cause wakes its blocked calls and runs its actions and wakers, after
//!    the whole stop has settled. Wakers are user code and may block, so they come last.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use smallvec::SmallVec;

use super::cause::Stop;
use super::lease::LeaseTimer;
use super::node::{Links, Node};
use super::slot::ThreadSlot;
use super::watchers::{Place, Watcher, Watchers};
use super::{Action, stats};
use crate::diagnostics;
use crate::error::Error;
use crate::primitives::{Generation, Global, TIME_PASSES, Time};
use crate::watchdog::{Fire, dispatch};

pub(super) const LIVE: u8 = 0;
const SPREADING: u8 = 1;
pub(super) const SETTLED: u8 = 2;

/// Children taken from a parent's list at a time, so that they are still in the cache when visited.
const BATCH: usize = if cfg!(all(test, hardstop_loom)) {
    1
} else {
    256
};

/// Each walk that has yet to wake its threads holds a reference to this.
static WAKING_THREADS: Global<Arc<()>> = Global::new(Arc::default);

/// Whether some stop has been recorded, and perhaps seen, but has yet to wake a blocked call.
pub(crate) fn is_waking_threads() -> bool {
    let walks = Arc::strong_count(&WAKING_THREADS.get()) - 1;
    // A caller who finds no walk must see what the last one did.
    std::sync::atomic::fence(Acquire);
    walks > 0
}

/// One walk down from a stopped node. For a leaf with one waiter it allocates nothing.
#[derive(Default)]
struct Walk {
    /// Children to visit. Those of the node that was marked last come last.
    children: Vec<Arc<Node>>,
    to_notify: SmallVec<[(ToNotify, Stop); 1]>,
    /// Set from the first thread in `to_notify` until all have been told.
    waking_threads: Option<Arc<()>>,
    wakers: dispatch::Wakers,
}

/// A node that has been marked, while its children have not.
struct Spreading {
    node: Arc<Node>,
    stop: Stop,
    /// Where its children begin in `Walk::children`.
    first_child: usize,
    /// Where its list goes on, if it has more than were taken.
    more: Option<Place>,
}

enum ToNotify {
    /// A thread, with the node that it is under.
    Thread(Arc<ThreadSlot>, Arc<Node>),
    Action(Arc<dyn Action>),
}

impl Node {
    /// Only reads atomics, so it may be called under a lock. To report a stop, use `check`.
    #[inline]
    pub(super) fn is_live(&self) -> bool {
        !self.is_marked() && !self.parent.as_deref().is_some_and(Node::is_marked)
    }

    /// Whether a stop has been recorded in this node itself.
    #[inline]
    pub(super) fn is_marked(&self) -> bool {
        self.state.load(Relaxed) != LIVE
    }

    #[inline]
    pub(super) fn check(self: &Arc<Self>) -> Result<(), Error> {
        self.repair_if_inherited();
        if self.is_live() {
            return Ok(());
        }
        Err(self.report())
    }

    /// `check().is_err()`, which needs no lock once a cancel has settled.
    #[inline]
    pub(super) fn is_stopped(self: &Arc<Self>) -> bool {
        let settled = |node: &Node| node.state.load(Acquire) == SETTLED;
        let is_settled = || settled(self) || self.parent.as_deref().is_some_and(settled);
        (!self.is_live() && !self.tracks_reports() && is_settled()) || self.check().is_err()
    }

    /// Like `check`, but it reads the clock and does not wait for the watchdog.
    pub(super) fn check_now(self: &Arc<Self>) -> Result<(), Error> {
        if self.limit.at != Time::NEVER && self.is_live() {
            self.expire_if_due(self.clock().now());
        }
        self.check()
    }

    /// The stop, if there is one, for the crate's own use: this does not count as a report.
    pub(super) fn stop(self: &Arc<Self>) -> Option<Stop> {
        (!self.is_live()).then(|| self.settle())
    }

    /// Whether anything depends on knowing that a call has returned this node's stop.
    #[inline]
    fn tracks_reports(&self) -> bool {
        (TIME_PASSES && self.limit.at != Time::NEVER) || cfg!(feature = "tracing")
    }

    /// The cause of a node that is not live, on its way to the user.
    #[cold]
    fn report(self: &Arc<Self>) -> Error {
        let cause = self.settle().cause;
        if self.tracks_reports() && self.mark_reported() {
            diagnostics::record_stop(&cause);
        }
        cause
    }

    /// Notes that this stop has been seen, here and in the ancestors that it came through. Returns
    /// `false` if that was known.
    pub(super) fn mark_reported(self: &Arc<Self>) -> bool {
        let mark =
            |node: &Node| node.with_links(|it| !std::mem::replace(&mut it.was_reported, true));
        if !mark(self) {
            return false;
        }
        let mut node = self.clone();
        while let Some(parent) = node.parents().into_iter().find(|it| !it.is_live())
            && mark(&parent)
        {
            node = parent;
        }
        true
    }

    pub(super) fn expire_if_due(self: &Arc<Self>, now: Time) {
        if self.limit.at <= now {
            self.expire();
        }
    }

    /// Stops the node that owns the deadline, which has passed.
    pub(super) fn expire(self: &Arc<Self>) {
        if !self.shape.owns_limit() {
            return self.expire_owner();
        }
        if self.stop().is_none() {
            self.spread(&self.limit.expiry(), true);
        }
    }

    #[cold]
    fn expire_owner(self: &Arc<Self>) {
        let (mut node, clock) = (self.clone(), self.clock());
        let shares_limit = |it: &Arc<Node>| it.limit.at == self.limit.at && it.clock() == clock;
        while !node.shape.owns_limit()
            && node.is_live()
            && let Some(parent) = node.parents().into_iter().find(shares_limit)
        {
            node = parent;
        }
        if node.stop().is_none() {
            node.spread(&node.limit.expiry(), true);
        }
    }

    /// Stops the node with `cause`, unless something else came first.
    pub(super) fn cancel(self: &Arc<Self>, cause: Error) {
        let at = self.clock().now();
        self.stop_first(Stop { cause, at }, true);
    }

    /// Stops the node, unless it has stopped or its deadline came before `stop`.
    pub(super) fn stop_first(self: &Arc<Self>, stop: Stop, is_counted: bool) {
        self.expire_if_due(stop.at);
        if self.stop().is_none() {
            self.spread(&stop, is_counted);
        }
    }

    /// Finishes and returns the stop of a node that is not live.
    #[cold]
    fn settle(self: &Arc<Self>) -> Stop {
        if self.state.load(Relaxed) == LIVE {
            let parent = self.parent.as_ref();
            self.follow(parent.expect("only a parent stops a live node"));
        }
        self.settle_recorded()
    }

    /// Finishes and returns a stop that this node has recorded.
    pub(super) fn settle_recorded(self: &Arc<Self>) -> Stop {
        let recorded = self.with_links(|links| links.stop.clone());
        let stop = recorded.expect("the cause precedes the state");
        // Acquire: a caller who skips the walk must still see the flags that the walk raised.
        if self.state.load(Acquire) != SETTLED {
            self.spread(&stop, false);
        }
        stop
    }

    /// Takes on the stop of a parent that could not push it here.
    pub(super) fn follow(self: &Arc<Self>, parent: &Arc<Node>) {
        let stop = parent.settle_recorded();
        self.spread(&self.stop_on_own_clock(parent, &stop), false);
    }

    /// A parent's stop, on this node's clock.
    #[inline]
    pub(super) fn stop_on_own_clock<'a>(&self, parent: &Node, stop: &'a Stop) -> Cow<'a, Stop> {
        if self.shares_clock_with(parent) {
            return Cow::Borrowed(stop);
        }
        let (cause, at) = (stop.cause.clone(), self.clock().now());
        Cow::Owned(Stop { cause, at })
    }

    /// Stops this node and all below it. `is_counted` is set where a stop begins, for the stats.
    pub(super) fn spread(self: &Arc<Self>, stop: &Stop, is_counted: bool) {
        let mut walk = Walk::default();
        let mut spreading: Vec<Spreading> = Vec::new();
        if let Some(first) = self.mark(stop, is_counted, &mut walk) {
            spreading.push(first);
        }
        while let Some(parent) = spreading.last_mut() {
            if walk.children.len() > parent.first_child
                && let Some(child) = walk.children.pop()
            {
                let stop = child.stop_on_own_clock(&parent.node, &parent.stop);
                if let Some(next) = child.mark(&stop, false, &mut walk) {
                    spreading.push(next);
                }
            } else if let Some(start) = parent.more {
                // A stopped node takes no new watcher, so none is missed between two batches.
                let take = |links: &mut Links| {
                    take_children(&mut links.watchers, start, &mut walk.children)
                };
                parent.more = parent.node.with_links(take);
            } else {
                // At once, because a joined node is reached by two paths. Unless it has settled by
                // the second, each level of nesting doubles the walk.
                parent.node.state.store(SETTLED, Release);
                spreading.pop();
            }
        }
        for (target, stop) in &walk.to_notify {
            match target {
                ToNotify::Thread(slot, node) => slot.node_stopped(node.address(), stop),
                ToNotify::Action(action) => action.stopped(&stop.cause),
            }
        }
        drop(walk.waking_threads);
        if !walk.wakers.is_empty() {
            dispatch::wake(&mut walk.wakers);
        }
    }

    /// Records the stop in this node. `Some` if it has children, which are left to the caller.
    #[inline(always)]
    fn mark(
        self: &Arc<Self>,
        arriving: &Stop,
        is_counted: bool,
        walk: &mut Walk,
    ) -> Option<Spreading> {
        let mut links = self.lock_links();
        if self.state.load(Acquire) == SETTLED {
            return None;
        }
        let links = links.get_or_insert_default();
        let is_first = links.stop.is_none();
        if is_first {
            let lease = links.extras.as_ref().and_then(|it| it.lease.as_deref());
            links.stop = Some(self.first_cause(arriving, lease, is_counted));
            // Before any flag: a thread that cleared its flag and then read `LIVE` would run on.
            self.state.store(SPREADING, Relaxed);
        }
        let stop = links.stop.as_ref().expect("it has been recorded");
        let mut has_children = false;
        links.watchers.visit_from(Place::FIRST, |_, watcher| {
            match watcher {
                Watcher::Child(_) => has_children = true,
                Watcher::Thread(slot) => {
                    slot.raise();
                    if is_first {
                        walk.waking_threads
                            .get_or_insert_with(|| WAKING_THREADS.get().clone());
                        let thread = ToNotify::Thread(slot.clone(), self.clone());
                        walk.to_notify.push((thread, stop.clone()));
                    }
                }
                Watcher::Action(action, generation) => {
                    if is_first && *generation == Generation::current() {
                        let action = ToNotify::Action(action.clone());
                        walk.to_notify.push((action, stop.clone()));
                    }
                }
                Watcher::Waker(waker) => {
                    if let Some(waker) = waker.take() {
                        walk.wakers.push(waker);
                    }
                }
            }
            true
        });
        if !has_children {
            self.state.store(SETTLED, Release);
            return None;
        }
        Some(Spreading {
            node: self.clone(),
            stop: stop.clone(),
            first_child: walk.children.len(),
            more: take_children(&mut links.watchers, Place::FIRST, &mut walk.children),
        })
    }

    /// The node's own deadline, or its lease's, came first if it passed, unnoticed, before the arriving stop.
    #[inline(always)]
    fn first_cause(&self, arriving: &Stop, lease: Option<&LeaseTimer>, is_counted: bool) -> Stop {
        if let Some(stop) = lease.and_then(|lease| lease.stop_before(arriving.at)) {
            stats::count(&stop.cause);
            return stop;
        }
        let has_expired =
            self.shape.owns_limit() && self.limit.at <= arriving.at && !self.limit.began_expired();
        let stop = if has_expired {
            self.limit.expiry()
        } else {
            arriving.clone()
        };
        if has_expired || is_counted {
            stats::count(&stop.cause);
        }
        stop
    }
}

/// Adds a batch of the children from `start` on. Returns where the list goes on, if it does.
fn take_children(
    watchers: &mut Watchers,
    start: Place,
    children: &mut Vec<Arc<Node>>,
) -> Option<Place> {
    let (limit, mut more) = (children.len() + BATCH, None);
    watchers.visit_from(start, |place, watcher| {
        match watcher {
            Watcher::Child(_) if children.len() == limit => more = Some(place),
            Watcher::Child(child) => children.extend(child.upgrade()),
            _ => {}
        }
        more.is_none()
    });
    // They are popped, and going up through memory suits the processor best.
    children[limit - BATCH..].reverse();
    more
}

impl Fire for Node {
    fn fire(self: Arc<Self>) {
        self.expire();
    }
}
