//! The scope that a thread is in.
//!
//! `with_timeout` only writes `limit`, and keeps the outer one on the call stack. Such a deadline is
//! *pending*. It becomes a node when something has to refer to it: a token, or its own stop. Tokens
//! that the thread runs under, and shields, are entries in `stack`.
//!
//! Invariants:
//! 1. The current scope is the top entry's node, tightened by `limit` if that is earlier.
//! 2. While the flag is down, any stop of the current scope will raise it: the top node lists this
//!    thread as a watcher, and the thread's timer is set for no later than a pending deadline.
//!    `refresh` is what lowers the flag, and it makes both true.
//! 3. Entering a node that does not list the thread only raises the flag, so short work takes no
//!    lock. Leaving an entry raises it too, since 2 may have been true of that entry alone.
//! 4. `stack` is never borrowed while a stop spreads, since that may call a waker.

use std::cell::{Cell, RefCell};
use std::panic::Location;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::Tag;
use super::cause::{Limit, When};
use super::local::release_late;
use super::node::{Context, Node};
use super::overrun::report_if_unnoticed;
use super::slot::{CallIndex, SlotOwner};
use super::watchers::{Place, Watcher};
use crate::error::Error;
use crate::primitives::{self, Time};
use crate::watchdog::Clock;

/// How far ahead the timer is set at most, so that a finished scope does not keep the watchdog long.
const LONGEST_TIMER: Duration = Duration::from_secs(30);
/// The first checks under a node read its state, which is cheaper than being listed in it. The
/// models are there to test the listing.
const CHECKS_BEFORE_LISTING: u8 = if cfg!(hardstop_loom) { 0 } else { 8 };

pub(super) struct Current {
    pub(super) slot: SlotOwner,
    limit: Cell<Limit>,
    /// The length of `stack`, and whether its top has a manual clock, readable with no borrow.
    depth: Cell<usize>,
    has_manual_clock: Cell<bool>,
    checks_before_listing: Cell<u8>,
    stack: RefCell<Vec<Entry>>,
    /// The node that was left last still lists the thread, so entering it again takes no lock.
    last_left: Cell<Option<(Weak<Node>, Place)>>,
    pub(super) tag: RefCell<Option<Tag>>,
    /// Where the slot lists the innermost `interrupt`, unless the thread is in something that it
    /// must leave alone.
    pub(super) active_interrupt: Cell<Option<CallIndex>>,
}

struct Entry {
    /// `None` for a shield.
    node: Option<Arc<Node>>,
    /// Where the node lists the thread. `None` until a `refresh`, and if it had stopped by then.
    place: Option<Place>,
    /// `false` for a pending deadline that became a node, which nobody can cancel by itself.
    entered: bool,
}

/// Restores the enclosing scope, on return or on a panic.
pub(super) struct Frame<'a> {
    current: &'a Current,
    limit: Limit,
    depth: usize,
    /// `false` where the work is expected to outlast its deadline, as on a helper.
    warns_of_overrun: bool,
}

impl Current {
    pub(super) fn new() -> Current {
        Current {
            slot: SlotOwner::new(),
            limit: Cell::new(Limit::NONE),
            depth: Cell::new(0),
            has_manual_clock: Cell::new(false),
            checks_before_listing: Cell::new(0),
            stack: RefCell::default(),
            last_left: Cell::new(None),
            tag: RefCell::new(None),
            active_interrupt: Cell::new(None),
        }
    }

    #[inline]
    pub(super) fn deadline(&self) -> Time {
        self.limit.get().at
    }

    /// When a timed wait in the kernel should end. A manual clock's deadline is no such time.
    pub(super) fn system_deadline(&self) -> Time {
        if self.has_manual_clock.get() {
            return Time::NEVER;
        }
        self.deadline()
    }

    /// `false` if nothing can stop this thread.
    #[inline]
    pub(super) fn may_stop(&self) -> bool {
        self.deadline() != Time::NEVER || self.with_top(|_| ()).is_some()
    }

    pub(super) fn is_under_token(&self) -> bool {
        let stack = self.stack.borrow();
        let last = stack.iter().rfind(|entry| entry.entered);
        last.is_some_and(|entry| entry.node.is_some())
    }

    #[inline]
    pub(super) fn clock(&self) -> Clock {
        if !self.has_manual_clock.get() {
            return Clock::System;
        }
        self.with_top(|top| top.clock()).unwrap_or_default()
    }

    /// For a token that is made on this thread.
    #[inline(always)]
    pub(super) fn context(&self) -> Context {
        Context {
            clock: self.clock(),
            tag: self.tag.borrow().clone(),
        }
    }

    /// For a node that only this thread enters.
    pub(super) fn untagged_context(&self) -> Context {
        let clock = self.clock();
        Context { clock, tag: None }
    }

    /// Runs `work` with the deadline in force.
    #[inline]
    pub(super) fn with_limit<T>(
        &self,
        when: When,
        location: &'static Location<'static>,
        work: impl FnOnce() -> T,
    ) -> T {
        let manual = self.has_manual_clock.get();
        let now = if manual {
            self.manual_now()
        } else {
            primitives::now()
        };
        let limit = Limit::new(when, now, location);
        // A looser deadline needs no frame. What happens inside belongs to the enclosing scope.
        let _frame = if limit.at >= self.deadline() {
            if limit.began_expired() {
                // So has the enclosing deadline, though the watchdog may not have got to it.
                self.stopped_node(now);
            }
            None
        } else if self.slot.covers(limit.at) && !limit.began_expired() && !manual {
            Some(self.frame(limit))
        } else {
            Some(self.arm(limit, now))
        };
        work()
    }

    #[cold]
    fn manual_now(&self) -> Time {
        self.clock().now()
    }

    #[inline]
    fn frame(&self, limit: Limit) -> Frame<'_> {
        Frame {
            current: self,
            limit: self.limit.replace(limit),
            depth: self.depth.get(),
            warns_of_overrun: true,
        }
    }

    #[cold]
    fn arm(&self, limit: Limit, now: Time) -> Frame<'_> {
        if limit.began_expired() {
            // An enclosing deadline that has passed unnoticed is the first cause.
            self.stopped_node(now);
        }
        let frame = self.frame(limit);
        if limit.began_expired() || self.has_manual_clock.get() {
            self.node();
        } else {
            // An early timer also serves the tighter deadlines that follow.
            self.raise_by(now.plus((limit.at.since(now) / 2).min(LONGEST_TIMER)));
        }
        frame
    }

    fn raise_by(&self, at: Time) {
        if let Err(no_watchdog) = self.slot.raise_by(at)
            && let Some(node) = self.node()
        {
            node.cancel(no_watchdog);
        }
    }

    /// Enters `node`, which stops whenever the current scope does.
    #[inline]
    pub(super) fn enter(&self, node: Arc<Node>) -> Frame<'_> {
        let frame = self.frame(node.limit);
        self.push(Some(node), true);
        frame
    }

    /// Replaces the current scope with `node`, or with none.
    pub(super) fn isolate(&self, node: Option<Arc<Node>>) -> Frame<'_> {
        let mut frame = self.frame(node.as_ref().map_or(Limit::NONE, |node| node.limit));
        frame.warns_of_overrun = false;
        self.push(node, true);
        frame
    }

    /// The current scope as a node, if there is a scope.
    #[inline]
    pub(super) fn node(&self) -> Option<Arc<Node>> {
        if self.is_pending() {
            self.push_pending();
        }
        self.top()
    }

    fn push_pending(&self) {
        let now = self.clock().now();
        let node = Node::with_deadline(self.top(), self.untagged_context(), self.limit.get(), now);
        self.push(Some(node), false);
    }

    /// The current scope without its pending deadline.
    #[inline]
    pub(super) fn top(&self) -> Option<Arc<Node>> {
        self.with_top(Arc::clone)
    }

    /// The pending deadline and the address of the top node, as a blocked call lists them.
    #[inline(always)]
    pub(super) fn pending_and_top(&self) -> (Limit, usize) {
        let mut pending = self.limit.get();
        if !self.is_pending() {
            pending.at = Time::NEVER;
        }
        (pending, self.with_top(|top| top.address()).unwrap_or(0))
    }

    /// Fixes this scope's cause, if the top node has stopped. A call that was listed first could
    /// still be woken by its pending deadline, which would then pass for the first cause.
    pub(super) fn adopt_stop_of_top(&self) {
        if self.is_pending()
            && self.with_top(|top| top.is_inherited() || !top.is_live()) == Some(true)
            && let Some(top) = self.top()
        {
            top.repair_if_inherited();
            self.stopped_node(self.now_if_limited());
        }
    }

    /// Makes the pending deadline, which has passed, the cause of this scope's stop. A cancel from
    /// just before it may still be on its way here, but a socket has been reset for the deadline.
    pub(super) fn expire_pending(&self) {
        if self.is_pending() {
            let limit = self.limit.get();
            let node = Node::new(None, self.untagged_context(), limit);
            node.expire();
            self.push(Some(node), false);
        }
    }

    /// Fails if the scope has stopped or its deadline has passed by `now`.
    #[inline(always)]
    pub(super) fn check_at(&self, now: Time) -> Result<(), Error> {
        match self.stopped_node(now) {
            Some(node) => node.check(),
            None => Ok(()),
        }
    }

    /// `check`, once it has found the flag raised.
    pub(super) fn check_raised(&self) -> Result<(), Error> {
        let now = self.now_if_limited();
        let needs_repair = || self.with_top(|top| top.is_inherited()) == Some(true);
        match self.checks_before_listing.get().checked_sub(1) {
            Some(left) if !needs_repair() => self.checks_before_listing.set(left),
            _ => self.refresh(now),
        }
        self.check_at(now)
    }

    /// The time matters only to a deadline, so with none the clock is not read.
    #[inline]
    pub(super) fn now_if_limited(&self) -> Time {
        match self.deadline() {
            Time::NEVER => Time(0),
            _ if self.has_manual_clock.get() => self.manual_now(),
            _ => primitives::now(),
        }
    }

    /// Lowers the flag. Follow it with `stopped_node`, which raises it again for a stop.
    pub(super) fn refresh(&self, now: Time) {
        self.slot.lower();
        self.watch_top();
        let deadline = self.deadline();
        if now < deadline && self.is_pending() && !self.slot.covers(deadline) {
            self.raise_by(deadline.min(now.plus(LONGEST_TIMER)));
        }
    }

    /// The current scope's node, if it has stopped or its deadline has passed by `now`.
    #[inline(always)]
    fn stopped_node(&self, now: Time) -> Option<Arc<Node>> {
        if now < self.deadline() && self.is_top_live() {
            return None;
        }
        self.settle_stop(now)
    }

    /// Makes a node of a scope that has stopped, so that it keeps one cause from now on.
    #[cold]
    fn settle_stop(&self, now: Time) -> Option<Arc<Node>> {
        self.slot.raise();
        if self.is_pending() {
            if !primitives::TIME_PASSES {
                return self.top();
            }
            self.agree_with_listed_calls();
        }
        let node = self.node()?;
        node.expire_if_due(now);
        Some(node)
    }

    /// This scope has stopped, and is about to become a node. A cancel and its deadline may both be
    /// on their way to a call that is listed under it, so the slot decides the cause for both.
    #[cold]
    fn agree_with_listed_calls(&self) {
        let slot = &self.slot.slot;
        // This also records a stop that the top has only read from its parent. The new node, being
        // further down, would not see that one.
        if let Some(top) = self.top()
            && let Some(stop) = top.stop()
        {
            slot.node_stopped(top.address(), &stop);
        }
        // If the top has not stopped, then the deadline has passed.
        if slot.deadline_passed(self.deadline()) {
            self.expire_pending();
        }
    }

    /// Only reads atomics, so it may be called under a lock.
    #[inline]
    pub(super) fn is_top_live(&self) -> bool {
        let stack = self.stack.borrow();
        let Some(Entry {
            node: Some(node),
            place,
            ..
        }) = stack.last()
        else {
            return true;
        };
        // A node that lists this thread is attached, so its parent's stop is pushed to it.
        if place.is_some() {
            !node.is_marked()
        } else {
            node.is_live()
        }
    }

    #[inline]
    fn is_pending(&self) -> bool {
        self.deadline() < self.with_top(|top| top.limit.at).unwrap_or(Time::NEVER)
    }

    #[inline]
    fn with_top<T>(&self, read: impl FnOnce(&Arc<Node>) -> T) -> Option<T> {
        self.stack.borrow().last()?.node.as_ref().map(read)
    }

    fn push(&self, node: Option<Arc<Node>>, entered: bool) {
        let mut place = None;
        if let Some(node) = &node {
            place = self.place_kept_in(node);
            if place.is_none() || !node.is_live() {
                self.slot.raise();
                self.checks_before_listing.set(CHECKS_BEFORE_LISTING);
            }
        }
        self.stack.borrow_mut().push(Entry {
            node,
            place,
            entered,
        });
        self.stack_changed();
    }

    fn place_kept_in(&self, node: &Arc<Node>) -> Option<Place> {
        let mut last_left = self.last_left.take();
        let kept = last_left.take_if(|(last, _)| node.is(last));
        self.last_left.set(last_left);
        let (_, place) = kept?;
        node.repair_if_inherited();
        Some(place)
    }

    fn watch_top(&self) {
        let stack = self.stack.borrow();
        let Some(Entry {
            node: Some(node),
            place,
            ..
        }) = stack.last()
        else {
            return;
        };
        if place.is_some() && !node.is_inherited() {
            return;
        }
        let (node, place, top) = (node.clone(), *place, stack.len() - 1);
        drop(stack);
        node.repair_if_inherited();
        let place = place.or_else(|| node.watch(Watcher::Thread(self.slot.slot.clone())));
        self.stack.borrow_mut()[top].place = place;
    }

    /// Pops the entries above `frame`, and restores its limit.
    fn leave(&self, frame: &Frame<'_>) {
        let mut unnoticed = None;
        let has_own_deadline =
            primitives::TIME_PASSES && frame.warns_of_overrun && self.deadline() < frame.limit.at;
        if self.slot.timer_has_fired() || (has_own_deadline && !self.is_top_live()) {
            // A deadline that passed with nobody checking still counts as a timeout.
            let now = self.now_if_limited();
            self.refresh(now);
            let stopped = self.stopped_node(now).filter(|_| has_own_deadline);
            unnoticed = stopped.map(|node| (node, now));
        }
        while self.depth.get() > frame.depth {
            let entry = self.stack.borrow_mut().pop().expect("depth is the length");
            self.stack_changed();
            if let (Some(node), Some(place)) = (entry.node, entry.place) {
                self.set_last_left(Some((Arc::downgrade(&node), place)));
            }
        }
        self.limit.set(frame.limit);
        if self.may_stop() {
            self.slot.raise();
        }
        if let Some((node, now)) = unnoticed {
            report_if_unnoticed(&node, now);
        }
    }

    fn set_last_left(&self, left: Option<(Weak<Node>, Place)>) {
        if let Some((node, place)) = self.last_left.replace(left)
            && let Some(node) = node.upgrade()
        {
            node.unwatch(place);
        }
    }

    fn stack_changed(&self) {
        self.depth.set(self.stack.borrow().len());
        let manual = self.with_top(|top| top.shape.has_manual_clock());
        self.has_manual_clock.set(manual.unwrap_or(false));
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        self.set_last_left(None);
        release_late();
    }
}

impl Drop for Frame<'_> {
    #[inline]
    fn drop(&mut self) {
        let current = self.current;
        if current.depth.get() == self.depth && !current.slot.timer_has_fired() {
            current.limit.set(self.limit);
        } else {
            current.leave(self);
        }
    }
}
