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
//! 3. Whoever records a node's cause runs its actions and wakers, after the whole stop has settled.
//!    Wakers are user code and may block, so they come last.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::Waker;

use smallvec::SmallVec;

use super::cause::Stop;
use super::node::{Node, Watcher};
use super::{Action, stats};
use crate::error::Error;
use crate::primitives::Time;
use crate::watchdog::{Fire, dispatch};

pub(super) const LIVE: u8 = 0;
const SPREADING: u8 = 1;
const SETTLED: u8 = 2;

/// One walk down from a stopped node. For a leaf with one waiter it allocates nothing.
#[derive(Default)]
struct Walk {
    /// Children to visit, each with the index in `spreading` of the parent that it follows.
    children: Vec<(Arc<Node>, usize)>,
    spreading: Vec<(Arc<Node>, Stop)>,
    actions: SmallVec<[(Arc<dyn Action>, Error); 1]>,
    wakers: SmallVec<[Waker; 1]>,
}

impl Walk {
    fn settle_from(&mut self, index: usize) {
        for (node, _) in self.spreading.drain(index..) {
            node.state.store(SETTLED, Release);
        }
    }
}

impl Node {
    /// Only reads atomics, so it may be called under a lock. To report a stop, use `check`.
    #[inline]
    pub(super) fn is_live(&self) -> bool {
        let live = |node: &Node| node.state.load(Relaxed) == LIVE;
        live(self) && self.parent.as_deref().is_none_or(live)
    }

    #[inline]
    pub(super) fn check(self: &Arc<Self>) -> Result<(), Error> {
        match self.is_live() {
            true => Ok(()),
            false => Err(self.settle().cause),
        }
    }

    /// `check().is_err()`, which needs no lock once the stop has settled.
    #[inline]
    pub(super) fn is_stopped(self: &Arc<Self>) -> bool {
        let settled = |node: &Node| node.state.load(Acquire) == SETTLED;
        !self.is_live()
            && (settled(self)
                || self.parent.as_deref().is_some_and(settled)
                || self.check().is_err())
    }

    /// Like `check`, but it reads the clock and does not wait for the watchdog.
    pub(super) fn check_now(self: &Arc<Self>) -> Result<(), Error> {
        if self.limit.at != Time::NEVER && self.is_live() {
            return self.check_at(self.clock().now());
        }
        self.check()
    }

    pub(super) fn check_at(self: &Arc<Self>, now: Time) -> Result<(), Error> {
        if self.limit.at <= now {
            self.expire();
        }
        self.check()
    }

    /// Stops the node that owns the deadline, which has passed.
    pub(super) fn expire(self: &Arc<Self>) {
        let mut owner = self;
        while let Some(parent) = owner
            .parent
            .as_ref()
            .filter(|_| !owner.owns_limit && owner.is_live())
        {
            owner = parent;
        }
        if owner.check().is_ok() {
            owner.spread(owner.limit.expiry(), true);
        }
    }

    /// Stops the node with `cause`, unless something else came first.
    pub(super) fn cancel(self: &Arc<Self>, cause: Error) {
        let at = self.clock().now();
        if self.check_at(at).is_ok() {
            self.spread(Stop { cause, at }, true);
        }
    }

    /// Finishes and returns the stop of a node that is not live.
    #[cold]
    pub(super) fn settle(self: &Arc<Self>) -> Stop {
        if self.state.load(Relaxed) == LIVE {
            self.follow(
                self.parent
                    .as_ref()
                    .expect("only a parent stops a live node"),
            );
        }
        self.settle_recorded()
    }

    fn settle_recorded(self: &Arc<Self>) -> Stop {
        let recorded = self.links.lock().as_ref().and_then(|it| it.stop.clone());
        let stop = recorded.expect("the cause precedes the state");
        // Acquire: a caller who skips the walk must still see the flags that the walk raised.
        if self.state.load(Acquire) != SETTLED {
            self.spread(stop.clone(), false);
        }
        stop
    }

    /// Takes on the stop of a parent that could not push it here.
    pub(super) fn follow(self: &Arc<Self>, parent: &Arc<Node>) {
        let stop = self.dated(parent, &parent.settle_recorded());
        self.spread(stop, false);
    }

    /// A parent's stop, on this node's clock.
    fn dated(&self, parent: &Node, stop: &Stop) -> Stop {
        let clock = self.clock();
        let at = match clock == parent.clock() {
            true => stop.at,
            false => clock.now(),
        };
        let cause = stop.cause.clone();
        Stop { cause, at }
    }

    fn spread(self: &Arc<Self>, stop: Stop, begins_here: bool) {
        let mut walk = Walk::default();
        self.mark(stop, begins_here, &mut walk);
        while let Some((child, parent)) = walk.children.pop() {
            // All below the later entries has been visited. A joined node is reached by two paths,
            // and unless it has settled by the second, each level of nesting doubles the walk.
            walk.settle_from(parent + 1);
            let (parent, stop) = &walk.spreading[parent];
            child.mark(child.dated(parent, stop), false, &mut walk);
        }
        walk.settle_from(0);
        for (action, cause) in walk.actions {
            action.stopped(&cause);
        }
        if !walk.wakers.is_empty() {
            dispatch::wake(walk.wakers);
        }
    }

    fn mark(self: &Arc<Self>, arriving: Stop, begins_here: bool, walk: &mut Walk) {
        let mut links = self.links.lock();
        if self.state.load(Acquire) == SETTLED {
            return;
        }
        let links = links.get_or_insert_default();
        let first = links.stop.is_none();
        let stop = (links.stop).get_or_insert_with(|| self.first_cause(arriving, begins_here));
        if first {
            // Before any flag: a thread that cleared its flag and then read `LIVE` would run on.
            self.state.store(SPREADING, Relaxed);
        }
        let children_before = walk.children.len();
        for (_, watcher) in &mut links.watchers {
            match watcher {
                Watcher::Child(child) => {
                    let parent = walk.spreading.len();
                    walk.children.extend(child.upgrade().map(|it| (it, parent)));
                }
                Watcher::Thread(flag) => flag.raise(),
                Watcher::Action(action) if first => {
                    walk.actions.push((action.clone(), stop.cause.clone()));
                }
                Watcher::Action(_) => {}
                Watcher::Waker(waker) => walk.wakers.extend(waker.take()),
            }
        }
        match walk.children.len() == children_before {
            true => self.state.store(SETTLED, Release),
            false => walk.spreading.push((self.clone(), stop.clone())),
        }
    }

    /// The node's own deadline came first if it passed, unnoticed, before the arriving stop.
    fn first_cause(&self, arriving: Stop, begins_here: bool) -> Stop {
        let expired =
            self.owns_limit && self.limit.at <= arriving.at && !self.limit.began_expired();
        let stop = if expired {
            self.limit.expiry()
        } else {
            arriving
        };
        if expired || begins_here {
            stats::count(&stop.cause);
        }
        stop
    }
}

impl Fire for Node {
    fn fire(self: Arc<Self>) {
        self.expire();
    }
}
