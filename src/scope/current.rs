//! The scope that a thread is in.
//!
//! `with_timeout` only writes `limit`, and keeps the outer one on the call stack. Such a deadline is
//! *pending*. It becomes a node when something has to refer to it: a token, a blocking call, or
//! its own stop. Tokens that the thread runs under, and shields, are entries in `stack`.
//!
//! Invariants:
//! 1. The current scope is the top entry's node, tightened by `limit` if that is earlier.
//! 2. While the flag is down, the top node lists it as a watcher and the slot covers a pending
//!    deadline. Entering a node only raises the flag, so work that never checks never registers.
//! 3. Leaving an entry raises the flag, because a look inside it restored 2 only for that entry.
//! 4. `stack` is never borrowed while a stop spreads, since that may call a waker.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::panic::Location;
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::cause::{Limit, When};
use super::flag::Slot;
use super::node::{Node, Watcher};
use crate::error::Error;
use crate::primitives::{self, Time, per_thread};
use crate::watchdog::Clock;

/// How far ahead arming files, so that a finished scope does not keep the watchdog for long.
const FIRST_FILING: Duration = Duration::from_secs(30);

per_thread! {
    static CURRENT: Current = Current::new();
}

per_thread! {
    /// Stands in once `CURRENT` has been destroyed. It has no destructor, so it is always there.
    static LATE: ManuallyDrop<Cell<Option<Rc<Current>>>> = const { ManuallyDrop::new(Cell::new(None)) };
}

pub(super) struct Current {
    slot: Slot,
    limit: Cell<Limit>,
    /// The length of `stack`, and whether its top has a manual clock, readable with no borrow.
    depth: Cell<usize>,
    has_manual_clock: Cell<bool>,
    stack: RefCell<Vec<Entry>>,
    /// The node that was left last still lists the flag, so entering it again takes no lock.
    last_left: Cell<Option<(Weak<Node>, usize)>>,
}

struct Entry {
    /// `None` for a shield.
    node: Option<Arc<Node>>,
    /// Where the node lists the flag. `None` until the first look, and if it had stopped by then.
    place: Option<usize>,
    /// `false` for a pending deadline that became a node, which nobody can cancel by itself.
    entered: bool,
}

/// Restores the enclosing scope, on return or on a panic.
pub(super) struct Frame<'a> {
    current: &'a Current,
    limit: Limit,
    depth: usize,
}

/// Calls `work` with this thread's state.
#[inline]
pub(super) fn with<T>(work: impl FnOnce(&Current) -> T) -> T {
    let mut work = Some(work);
    let mut call = |current: &Current| work.take().expect("called once")(current);
    match CURRENT.try_with(&mut call) {
        Ok(value) => value,
        Err(_) => with_late(call),
    }
}

#[inline]
pub(super) fn check() -> Result<(), Error> {
    match CURRENT.try_with(|current| current.slot.is_raised()) {
        Ok(false) => Ok(()),
        _ => check_now(),
    }
}

/// Like `check`, but it reads the clock and does not wait for the watchdog.
#[cold]
pub(crate) fn check_now() -> Result<(), Error> {
    with(Current::check_now)
}

/// Serves scopes in thread-local destructors. The outermost use frees the state again.
#[cold]
fn with_late<T>(work: impl FnOnce(&Current) -> T) -> T {
    struct Restore(Option<Rc<Current>>);

    impl Drop for Restore {
        fn drop(&mut self) {
            LATE.with(|late| late.set(self.0.take()));
        }
    }

    let outer = Restore(LATE.with(|late| late.take()));
    let current = outer.0.clone().unwrap_or_else(|| Rc::new(Current::new()));
    LATE.with(|late| late.set(Some(current.clone())));
    work(&current)
}

impl Current {
    fn new() -> Current {
        Current {
            slot: Slot::new(),
            limit: Cell::new(Limit::NONE),
            depth: Cell::new(0),
            has_manual_clock: Cell::new(false),
            stack: RefCell::default(),
            last_left: Cell::new(None),
        }
    }

    #[inline]
    pub(super) fn deadline(&self) -> Time {
        self.limit.get().at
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
        match self.has_manual_clock.get() {
            true => self.with_top(|top| top.clock()).unwrap_or_default(),
            false => Clock::System,
        }
    }

    /// Runs `work` with the deadline in force.
    #[inline]
    pub(super) fn tightened<T>(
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
                let _ = check_now();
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
        }
    }

    #[cold]
    fn arm(&self, limit: Limit, now: Time) -> Frame<'_> {
        if limit.began_expired() {
            // An enclosing deadline that has passed unnoticed is the first cause.
            let _ = self.check_now();
        }
        let frame = self.frame(limit);
        if limit.began_expired() || self.has_manual_clock.get() {
            self.node();
        } else {
            // Filing early lets the tighter deadlines that follow find themselves covered.
            self.file(now.plus((limit.at.since(now) / 2).min(FIRST_FILING)));
        }
        frame
    }

    fn file(&self, at: Time) {
        if let Err(no_watchdog) = self.slot.file(at) {
            self.node().inspect(|node| node.cancel(no_watchdog));
        }
    }

    /// Replaces the current scope with `node`, or with none.
    pub(super) fn enter(&self, node: Option<Arc<Node>>) -> Frame<'_> {
        let frame = self.frame(node.as_ref().map_or(Limit::NONE, |node| node.limit));
        self.push(node, true);
        frame
    }

    /// The current scope as a node, if there is a scope.
    pub(super) fn node(&self) -> Option<Arc<Node>> {
        let top = self.with_top(Arc::clone);
        if !self.is_pending() {
            return top;
        }
        let clock = self.clock();
        let node = Node::with_deadline(top, &clock, self.limit.get(), clock.now());
        self.push(Some(node.clone()), false);
        Some(node)
    }

    fn check_now(&self) -> Result<(), Error> {
        self.check_at(self.now_if_limited())
    }

    /// The time matters only to a deadline, so with none the clock is not read.
    pub(super) fn now_if_limited(&self) -> Time {
        match self.deadline() {
            Time::NEVER => Time(0),
            _ => self.clock().now(),
        }
    }

    pub(super) fn check_at(&self, now: Time) -> Result<(), Error> {
        self.slot.lower();
        self.watch_top();
        let deadline = self.deadline();
        if now < deadline && self.is_pending() && !self.slot.covers(deadline) {
            self.file(deadline.min(now.plus(FIRST_FILING)));
        }
        if now < deadline && self.with_top(|top| top.is_live()).unwrap_or(true) {
            return Ok(());
        }
        self.slot.raise();
        self.node().map_or(Ok(()), |node| node.check_at(now))
    }

    fn is_pending(&self) -> bool {
        self.deadline() < self.with_top(|top| top.limit.at).unwrap_or(Time::NEVER)
    }

    #[inline]
    fn with_top<T>(&self, read: impl FnOnce(&Arc<Node>) -> T) -> Option<T> {
        self.stack.borrow().last()?.node.as_ref().map(read)
    }

    fn push(&self, node: Option<Arc<Node>>, entered: bool) {
        let place = node.as_ref().and_then(|node| self.place_kept_in(node));
        if node
            .as_ref()
            .is_some_and(|node| place.is_none() || !node.is_live())
        {
            self.slot.raise();
        }
        self.stack.borrow_mut().push(Entry {
            node,
            place,
            entered,
        });
        self.stack_changed();
    }

    fn place_kept_in(&self, node: &Node) -> Option<usize> {
        let mut last_left = self.last_left.take();
        let kept = last_left.take_if(|(last, _)| node.is(last));
        self.last_left.set(last_left);
        kept.map(|(_, place)| place)
    }

    fn watch_top(&self) {
        let stack = self.stack.borrow();
        let Some(Entry {
            node: Some(node),
            place: None,
            ..
        }) = stack.last()
        else {
            return;
        };
        let (node, top) = (node.clone(), stack.len() - 1);
        drop(stack);
        let place = node.watch(Watcher::Thread(self.slot.flag.clone()));
        self.stack.borrow_mut()[top].place = place.ok();
    }

    /// Pops the entries above `depth`, and restores `limit`.
    fn leave(&self, depth: usize, limit: Limit) {
        if self.slot.timer_has_fired() {
            // A deadline that passed with nobody checking still counts as a timeout.
            let _ = self.check_now();
        }
        while self.depth.get() > depth {
            let entry = self.stack.borrow_mut().pop().expect("depth is the length");
            self.stack_changed();
            if let (Some(node), Some(place)) = (entry.node, entry.place) {
                self.set_last_left(Some((Arc::downgrade(&node), place)));
            }
        }
        self.limit.set(limit);
        if self.may_stop() {
            self.slot.raise();
        }
    }

    fn set_last_left(&self, left: Option<(Weak<Node>, usize)>) {
        if let Some((node, place)) = self.last_left.replace(left)
            && let Some(node) = node.upgrade()
        {
            node.unwatch(place);
        }
    }

    fn stack_changed(&self) {
        self.depth.set(self.stack.borrow().len());
        let manual = self.with_top(|top| top.has_manual_clock);
        self.has_manual_clock.set(manual.unwrap_or(false));
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        self.set_last_left(None);
    }
}

impl Drop for Frame<'_> {
    #[inline]
    fn drop(&mut self) {
        let current = self.current;
        if current.depth.get() == self.depth && !current.slot.timer_has_fired() {
            current.limit.set(self.limit);
        } else {
            current.leave(self.depth, self.limit);
        }
    }
}
