//! What a thread shares with those who may stop it: a flag, one timer, and the calls it is blocked in.
//!
//! The flag only means "look again". The timer raises it, and the owner, at its next check, finds out
//! whether a deadline has passed and sets the timer anew. So `with_timeout` shares nothing with the
//! watchdog, and leaving it leaves the timer where it is.
//!
//! A thread that is blocked cannot check. So before it blocks, it lists the call here, with its
//! deadline and with what ends it, and whoever raises the flag looks at that list too.
//!
//! Invariants:
//! 1. If `SlotOwner::scheduled` is not `NEVER`, the flag is raised with `TIMER` once the watchdog
//!    reaches that time, and it stays so until `lower` sets `scheduled` to `NEVER`.
//! 2. No call misses its stop. The owner lists the call and then reads the flag. The other side
//!    raises the flag and then reads the list. The list's lock orders the two, so either the call is
//!    found, or the owner sees the flag and does not block without checking.
//! 3. When the timer fires before the deadline of a listed call, the watchdog sets it again for that
//!    deadline. The owner only ever brings the timer forward, so it cannot undo that.
//! 4. A call is ended at most once, and [`Wake::Kill`] runs under the lock. So when the owner has
//!    taken a call off the list, a kill has finished or will never run.
//!
//! Locks: `ThreadSlot::state`, then the watchdog's. A node's lock is never held with it.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use smallvec::SmallVec;

use super::cause::{Limit, Stop};
use super::{Action, Hook};
use crate::error::Error;
use crate::primitives::atomic::AtomicU8;
use crate::primitives::{Generation, Mutex, MutexGuard, PerProcess, TIME_PASSES, Time, now};
use crate::watchdog::{Fire, Target, Timer};

const RECHECK: u8 = 1;
const TIMER: u8 = 2;

/// Aligned so that `check` reads a cache line that no other thread writes until a stop.
#[repr(align(64))]
pub(super) struct ThreadSlot {
    flag: AtomicU8,
    /// Empty in a forked child, which must not wake calls that go on in its parent.
    state: PerProcess<Mutex<State>>,
}

struct State {
    timer: Timer,
    /// The innermost is last.
    calls: Vec<BlockedCall>,
}

/// A call that must be woken when its scope stops.
pub(super) struct BlockedCall {
    /// The deadline that is not a node yet, if there is one.
    pub(super) pending: Limit,
    /// The address of the node that the thread was under, or 0. The thread keeps that node alive.
    pub(super) node: usize,
    pub(super) wake: Wake,
    pub(super) woken_by: Option<WokenBy>,
}

/// Where a call is in its thread's list. A forked child begins a new list, in which an index from
/// before the fork would name another call.
#[derive(Clone, Copy)]
pub(super) struct CallIndex(Generation, u32);

#[derive(Clone)]
pub(super) enum Wake {
    /// Has finished, or will never run, once the call is off the list. It must not use scopes.
    Kill(Arc<dyn Action>),
    /// May still run just after the call is off the list.
    Notify(Arc<dyn Action>),
    Hook(Arc<dyn Hook>),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum WokenBy {
    PendingDeadline,
    Node,
}

/// What is left to do once the lock has been released.
type Notifications = SmallVec<[(Wake, Error); 1]>;

impl ThreadSlot {
    #[inline]
    pub(super) fn is_raised(&self) -> bool {
        self.flag.load(Relaxed) != 0
    }

    pub(super) fn raise(&self) {
        // Release: whoever lowers the flag must see the stop that raised it.
        self.flag.fetch_or(RECHECK, Release);
    }

    /// Wakes the calls that are under the node at `address`. The flag must have been raised.
    pub(super) fn node_stopped(&self, address: usize, stop: &Stop) {
        let mut notifications = Notifications::new();
        let mut state = self.lock();
        for call in state.unwoken_calls().filter(|call| call.node == address) {
            // The call's own deadline came first if it passed, unnoticed, before this stop.
            if call.pending.at <= stop.at {
                call.expire(&mut notifications);
            } else {
                call.wake(WokenBy::Node, stop.cause.clone(), &mut notifications);
            }
        }
        drop(state);
        notify(notifications);
    }

    /// Wakes the calls whose pending deadline is `at`, unless something else has. Says whether
    /// that deadline is what any of them was woken for.
    pub(super) fn deadline_passed(&self, at: Time) -> bool {
        let mut notifications = Notifications::new();
        let mut state = self.lock();
        for call in state.unwoken_calls().filter(|call| call.pending.at == at) {
            call.expire(&mut notifications);
        }
        let by_deadline = Some(WokenBy::PendingDeadline);
        let mut calls = state.calls.iter();
        let is_cause = calls.any(|call| call.pending.at == at && call.woken_by == by_deadline);
        drop(state);
        notify(notifications);
        is_cause
    }

    #[inline]
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.get_or_init(State::new).lock()
    }

    fn as_target(self: &Arc<Self>) -> Target {
        Arc::<ThreadSlot>::downgrade(self)
    }
}

impl Fire for ThreadSlot {
    fn fire(self: Arc<Self>) {
        let (now, mut next) = (now(), Time::NEVER);
        let mut notifications = Notifications::new();
        let mut state = self.lock();
        // Under the lock, so that an owner who sees the flag finds that the timer needs setting.
        self.flag.fetch_or(TIMER, Release);
        state.timer.fired(now);
        for call in state.unwoken_calls() {
            if call.pending.at <= now {
                call.expire(&mut notifications);
            } else {
                next = next.min(call.pending.at);
            }
        }
        // This fails only if there is no watchdog, and this is the watchdog.
        let _ = state.timer.set_by(next, self.as_target());
        drop(state);
        notify(notifications);
    }
}

fn notify(notifications: Notifications) {
    for (wake, cause) in notifications {
        match wake {
            Wake::Kill(action) | Wake::Notify(action) => action.stopped(&cause),
            Wake::Hook(hook) => hook.trigger(&cause),
        }
    }
}

impl State {
    fn new() -> Mutex<State> {
        Mutex::new(State {
            timer: Timer::UNSET,
            calls: Vec::new(),
        })
    }

    fn unwoken_calls(&mut self) -> impl Iterator<Item = &mut BlockedCall> {
        self.calls.iter_mut().filter(|call| call.woken_by.is_none())
    }
}

impl BlockedCall {
    fn expire(&mut self, notifications: &mut Notifications) {
        let cause = self.pending.expiry().cause;
        self.wake(WokenBy::PendingDeadline, cause, notifications);
    }

    fn wake(&mut self, by: WokenBy, cause: Error, notifications: &mut Notifications) {
        self.woken_by = Some(by);
        match &self.wake {
            Wake::Kill(action) => action.stopped(&cause),
            later => notifications.push((later.clone(), cause)),
        }
    }
}

/// The owning thread's side of a slot.
pub(super) struct SlotOwner {
    pub(super) slot: Arc<ThreadSlot>,
    scheduled: Cell<Time>,
}

impl SlotOwner {
    pub(super) fn new() -> SlotOwner {
        let slot = ThreadSlot {
            flag: AtomicU8::new(0),
            state: PerProcess::new(State::new()),
        };
        SlotOwner {
            slot: Arc::new(slot),
            scheduled: Cell::new(Time::NEVER),
        }
    }

    #[inline]
    pub(super) fn is_raised(&self) -> bool {
        self.slot.is_raised()
    }

    #[inline]
    pub(super) fn timer_has_fired(&self) -> bool {
        self.slot.flag.load(Relaxed) & TIMER != 0
    }

    pub(super) fn raise(&self) {
        // Only the owner lowers it, so a flag that reads as raised stays so.
        if !self.is_raised() {
            self.slot.raise();
        }
    }

    /// Call this before looking: a stop that comes after it raises the flag again.
    pub(super) fn lower(&self) {
        if self.is_raised() && self.slot.flag.swap(0, Acquire) & TIMER != 0 {
            self.scheduled.set(Time::NEVER);
        }
    }

    /// Whether the flag is sure to be raised by `deadline`.
    #[inline]
    pub(super) fn covers(&self, deadline: Time) -> bool {
        self.scheduled.get() <= deadline
    }

    pub(super) fn raise_by(&self, at: Time) -> Result<(), Error> {
        if TIME_PASSES {
            self.slot.lock().timer.set_by(at, self.slot.as_target())?;
        }
        self.scheduled.set(at);
        Ok(())
    }

    /// The timer stayed with the parent's watchdog. This neither locks nor allocates.
    #[cfg(not(hardstop_loom))]
    pub(super) fn forked(&self) {
        self.scheduled.set(Time::NEVER);
        self.raise();
    }

    #[inline(always)]
    pub(super) fn push_call(&self, call: BlockedCall) -> CallIndex {
        let calls = &mut self.slot.lock().calls;
        calls.push(call);
        CallIndex(Generation::current(), calls.len() as u32 - 1)
    }

    pub(super) fn hook_at(&self, index: CallIndex) -> Option<Arc<dyn Hook>> {
        let CallIndex(generation, index) = index;
        if generation != Generation::current() {
            return None;
        }
        match &self.slot.lock().calls.get(index as usize)?.wake {
            Wake::Hook(hook) => Some(hook.clone()),
            Wake::Kill(_) | Wake::Notify(_) => None,
        }
    }

    /// `None` in a child that was forked during the call.
    #[inline(always)]
    pub(super) fn pop_call(&self) -> Option<BlockedCall> {
        self.slot.lock().calls.pop()
    }
}

impl Drop for SlotOwner {
    fn drop(&mut self) {
        if TIME_PASSES {
            self.slot.lock().timer.clear(&self.slot.as_target());
        }
    }
}
