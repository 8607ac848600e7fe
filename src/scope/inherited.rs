//! Nodes that a forked child has inherited.
//!
//! Their timers stayed with the parent's watchdog, and a thread that the child does not have may
//! have been holding a node's lock or spreading its stop. A node is repaired when it is first used.
//!
//! Invariants:
//! 1. No thread of the child takes a node's lock before that lock has been tested. So if the test
//!    finds it held, its holder is gone, and the lock is *lost*.
//! 2. What a lost lock guards may be half changed, so it is never read or dropped. The node is
//!    cancelled, and a substitute lock holds that cause.
//! 3. A lost list of children cannot be told of the stop. So each node, as it is repaired, takes on
//!    any stop of its parents.
//!
//! Locks: `SUBSTITUTES` is a leaf.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::cause::Stop;
use super::node::{Links, Node};
use super::stop::SETTLED;
use crate::error::Error;
use crate::primitives::{Generation, Global, Mutex, MutexGuard, Time};

const GENERATION: u8 = 0x3f;
const NEEDS_REPAIR: u8 = 0x40;
const LOCK_IS_LOST: u8 = 0x80;

type LinksLock = Mutex<Option<Box<Links>>>;

/// By the node's address. They are leaked, and are no more than the locks that were held at the fork.
static SUBSTITUTES: Global<Mutex<HashMap<usize, &'static LinksLock>>> = Global::new(Mutex::default);

/// The last process that made or tested a node, as the low bits of its generation, and two flags.
pub(super) struct ProcessMark(AtomicU8);

impl ProcessMark {
    #[inline]
    pub(super) fn new() -> ProcessMark {
        ProcessMark(AtomicU8::new(this_process()))
    }
}

#[inline]
fn this_process() -> u8 {
    Generation::current().low_byte() & GENERATION
}

impl Node {
    /// Whether it comes from before a fork, and has either not been repaired or lost its lock.
    #[inline]
    pub(super) fn is_inherited(&self) -> bool {
        self.process.0.load(Relaxed) != this_process()
    }

    #[inline]
    pub(super) fn lock_links(&self) -> MutexGuard<'_, Option<Box<Links>>> {
        if self.is_inherited()
            && let Some(substitute) = self.test_lock()
        {
            return substitute.lock();
        }
        self.links.lock()
    }

    /// For a node that is being dropped.
    #[inline]
    pub(super) fn take_links(&mut self) -> Option<Box<Links>> {
        let links = self.links.get_mut().take()?;
        // A dead node may have been moved, so its address cannot be used to look it up.
        if self.is_inherited() && self.links.is_locked() {
            mem::forget(links);
            return None;
        }
        Some(links)
    }

    /// Tests the lock, unless this process has done so before. `Some` if it is lost.
    #[cold]
    fn test_lock(&self) -> Option<&'static LinksLock> {
        let substitutes = SUBSTITUTES.get();
        let mut substitutes = substitutes.lock();
        let mut mark = self.process.0.load(Relaxed);
        if mark & GENERATION != this_process() {
            mark = this_process() | NEEDS_REPAIR;
            if self.links.is_locked() {
                substitutes.insert(self.address(), cancelled_links());
                self.state.store(SETTLED, Release);
                mark |= LOCK_IS_LOST;
            }
            self.process.0.store(mark, Relaxed);
        }
        (mark & LOCK_IS_LOST != 0).then(|| substitutes[&self.address()])
    }

    /// In a forked child, gives the timers of this node and its ancestors to this process's
    /// watchdog, and finishes any stop that could not reach them.
    #[inline]
    pub(super) fn repair_if_inherited(self: &Arc<Self>) {
        if self.is_inherited() {
            self.repair();
        }
    }

    #[cold]
    fn repair(self: &Arc<Self>) {
        let mut claimed = Vec::new();
        self.visit_ancestors(|node| {
            node.test_lock();
            let is_due = node.process.0.fetch_and(!NEEDS_REPAIR, Relaxed) & NEEDS_REPAIR != 0;
            if is_due {
                claimed.push(node.clone());
            }
            is_due
        });
        for node in claimed.iter().rev() {
            if let Some(parent) = node.parents().iter().find(|it| it.stop().is_some()) {
                node.follow(parent);
            }
            node.start_timer();
            if let Some(Some(lease)) = node.read_extras(|extras| extras.lease.clone()) {
                lease.expire_or_wait();
            }
        }
    }
}

fn cancelled_links() -> &'static LinksLock {
    let reason = "another thread was using the scope when this process was forked";
    let mut links = Box::<Links>::default();
    links.stop = Some(Stop {
        cause: Error::cancelled(Some(reason.into())),
        // Before anything that the child has done, however late this is found.
        at: Time(i64::MIN),
    });
    Box::leak(Box::new(Mutex::new(Some(links))))
}
