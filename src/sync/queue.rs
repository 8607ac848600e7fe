//! The queue of waiting threads that every type in this module is built on.
//!
//! The queue does not own the *resource* (a lock, or a count of permits). It is used in two ways:
//! - A lock's release only wakes the first waiter, which then tries to take the lock itself. So a
//!   waiter whose scope stops has nothing to give back, and a running thread may overtake it.
//! - A notification or a permit is *granted*: its giver takes the waiter off the front. Several can
//!   then be waking at once, so a strict order does not make each wait for the one before it to run.
//!
//! Invariants:
//! 1. While there are waiters, the first one is awake or `WAKE_ON_RELEASE` is set. That bit is set
//!    before each attempt, and a release reads the bit after it has freed the resource. So either
//!    the attempt finds the resource free, or the release finds the bit and wakes the waiter.
//! 2. A lock's first waiter that gives up wakes the next, because it may have used up a wake-up, or
//!    have been all that kept the next one out. One that succeeds does so only if it is a reader.
//!    Otherwise it leaves the bit set, and its release wakes that waiter.
//! 3. `state` changes only under the lock of `waiters`, so it can be read and then overwritten.
//!
//! Locks: `waiters` is a leaf. Waiters are signalled after it has been released.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;
use std::time::Duration;

use smallvec::SmallVec;

use crate::error::Error;
use crate::primitives::atomic::{AtomicBool, AtomicUsize};
use crate::primitives::{Generation, Mutex, MutexGuard, Signal, Time, now, tuning};
use crate::scope::{self, Token};

/// The first waiter is asleep, or about to be.
const WAKE_ON_RELEASE: usize = 1;
/// The first waiter has waited for long enough, so newcomers must queue.
const RESERVED: usize = 2;
/// The rest of the state counts the waiters, other than those for [`Access::Shared`].
const ONE_EXCLUSIVE: usize = 4;

/// How long newcomers may overtake the first waiter. Without overtaking, a busy lock would stand
/// idle for a context switch after every release.
const MAX_OVERTAKING: Duration = tuning(Duration::from_micros(500));

/// What a thread waits for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Access {
    /// A mutex or a write lock.
    Exclusive,
    /// A read lock.
    Shared,
}

pub(super) struct WaitQueue {
    /// What the fast paths need to know about `waiters`. It is zero while nobody waits.
    state: AtomicUsize,
    waiters: Mutex<Waiters>,
}

struct Waiters {
    list: VecDeque<Arc<Waiter>>,
    /// When the first waiter came to the front.
    first_since: Time,
}

/// How a wait for a grant ended.
pub(super) struct GrantResult {
    pub(super) was_granted: bool,
    /// The cause, if the scope has stopped. That can come just after a grant.
    pub(super) scope: Result<(), Error>,
}

/// One thread's wait.
struct Waiter {
    /// Lets a notification pass over a waiter that has stopped. Only a condition variable sets it.
    scope: Option<Token>,
    /// Changes only under the queue's lock.
    is_woken: AtomicBool,
    signal: Arc<Signal>,
    generation: Generation,
}

impl Waiter {
    fn new(scope: Option<Token>) -> Arc<Waiter> {
        Arc::new(Waiter {
            scope,
            is_woken: AtomicBool::new(false),
            signal: Arc::default(),
            generation: Generation::current(),
        })
    }

    /// Blocks until the waiter is woken. Fails if the current scope has stopped, woken or not.
    fn sleep(&self) -> Result<(), Error> {
        let is_woken = || self.is_woken.load(Acquire);
        scope::block_on(&self.signal, Time::NEVER, is_woken)
    }
}

impl WaitQueue {
    const_unless_loom! {
        pub(super) fn new() -> WaitQueue {
            WaitQueue {
                state: AtomicUsize::new(0),
                waiters: Mutex::new(Waiters { list: VecDeque::new(), first_since: Time::NEVER }),
            }
        }
    }

    /// Whether a thread that has not queued may try to take a lock. A reader overtakes a writer
    /// only while the first waiter is waking up. If it did so at any time, readers that overlap
    /// would keep the lock from ever being free.
    #[inline]
    pub(super) fn may_overtake(&self, access: Access) -> bool {
        let state = self.state.load(Relaxed);
        let writer_is_asleep = state >= ONE_EXCLUSIVE && state & WAKE_ON_RELEASE != 0;
        state & RESERVED == 0 && (access == Access::Exclusive || !writer_is_asleep)
    }

    #[inline]
    pub(super) fn exclusive_waiters(&self) -> usize {
        self.state.load(Relaxed) / ONE_EXCLUSIVE
    }

    /// Queues, and waits until `try_acquire` succeeds or the current scope stops. That function runs
    /// under the queue's lock.
    pub(super) fn acquire<G>(
        &self,
        access: Access,
        try_acquire: impl Fn() -> Option<G>,
    ) -> Result<G, Error> {
        let count = match access {
            Access::Exclusive => ONE_EXCLUSIVE,
            Access::Shared => 0,
        };
        let waiter = Waiter::new(None);
        let mut waiters = self.lock();
        if waiters.list.is_empty() {
            waiters.first_since = now();
        }
        waiters.list.push_back(waiter.clone());
        self.update(|state| state + count);

        let result = loop {
            if Arc::ptr_eq(&waiters.list[0], &waiter) {
                waiter.is_woken.store(false, Relaxed);
                self.update(|state| state | WAKE_ON_RELEASE);
                if let Some(guard) = try_acquire() {
                    break Ok(guard);
                }
            }
            drop(waiters);
            let slept = waiter.sleep();
            waiters = self.lock();
            if let Err(cause) = slept {
                break Err(cause);
            }
        };

        let was_first = waiters.remove(&waiter) == Some(0);
        if waiters.list.is_empty() {
            self.update(|_| 0);
        } else if was_first {
            waiters.first_since = now();
            self.update(|state| (state - count) & !RESERVED);
            if result.is_err() || access == Access::Shared {
                self.wake_first(waiters);
            }
        } else {
            self.update(|state| state - count);
        }
        result
    }

    /// Whether a waiter needs waking. Call this straight after the atomic read-modify-write that has
    /// freed the resource.
    #[inline]
    pub(super) fn release_must_wake(&self) -> bool {
        if model_is_failing() {
            return false;
        }
        // By invariant 1, the state must not be read before the release is visible.
        let is_x86 = cfg!(any(target_arch = "x86", target_arch = "x86_64"));
        let state = if is_x86 && !cfg!(any(hardstop_loom, miri)) {
            // There every read-modify-write is a full barrier, so the release has been one, and
            // only the compiler needs holding back. A second would add half to the cost of a lock.
            compiler_fence(SeqCst);
            self.state.load(Relaxed)
        } else {
            // If this comes before the waiter's `update`, that one acquires the release from it.
            self.state.fetch_or(0, AcqRel)
        };
        state & WAKE_ON_RELEASE != 0
    }

    #[cold]
    pub(super) fn wake_after_release(&self) {
        self.wake_first(self.lock());
    }

    fn wake_first(&self, waiters: MutexGuard<'_, Waiters>) {
        let Some(first) = waiters.list.front().cloned() else {
            return;
        };
        first.is_woken.store(true, Relaxed);
        let is_overdue = now().since(waiters.first_since) >= MAX_OVERTAKING;
        let reserved = if is_overdue { RESERVED } else { 0 };
        self.update(|state| (state & !WAKE_ON_RELEASE) | reserved);
        drop(waiters);
        first.signal.notify();
    }

    /// Queues, calls `once_queued`, and waits for a grant or the stop of the current scope. Once
    /// `skip_if_stopped` has stopped, grants pass this waiter over.
    pub(super) fn wait_for_grant(
        &self,
        skip_if_stopped: Option<Token>,
        once_queued: impl FnOnce(),
    ) -> GrantResult {
        let waiter = Waiter::new(skip_if_stopped);
        let mut waiters = self.lock();
        waiters.list.push_back(waiter.clone());
        self.publish_length(&waiters);
        drop(waiters);
        once_queued();

        let scope = waiter.sleep();
        if scope.is_err() {
            let mut waiters = self.lock();
            waiters.remove(&waiter);
            self.publish_length(&waiters);
        }
        let was_granted = waiter.is_woken.load(Acquire);
        GrantResult { was_granted, scope }
    }

    /// Wakes waiters from the front for as long as `take_one` has something to give them, and returns
    /// how many. That function runs under the queue's lock.
    #[cold]
    pub(super) fn grant_while(&self, mut take_one: impl FnMut() -> bool) -> usize {
        let mut woken = SmallVec::<[_; 2]>::new();
        let mut waiters = self.lock();
        while let Some(first) = waiters.list.front() {
            if first.scope.as_ref().is_none_or(Token::is_live) {
                if !take_one() {
                    break;
                }
                // The waiter takes no lock on its way out, so this is what orders it after the giver.
                first.is_woken.store(true, Release);
                woken.push(first.signal.clone());
            }
            waiters.list.pop_front();
        }
        self.publish_length(&waiters);
        drop(waiters);
        for signal in &woken {
            signal.notify();
        }
        woken.len()
    }

    /// Sets the state of a queue whose waiters all wait for grants.
    fn publish_length(&self, waiters: &Waiters) {
        self.update(|_| match waiters.list.len() {
            0 => 0,
            length => (length * ONE_EXCLUSIVE) | WAKE_ON_RELEASE,
        });
    }

    /// Shows loom the operation on a parking_lot lock that comes next, which it cannot see itself.
    /// loom switches threads only on the way into its own calls, so the two are one step to it.
    #[inline]
    pub(super) fn show_to_loom(&self, ordering: Ordering) {
        if cfg!(hardstop_loom) && !model_is_failing() {
            self.state.fetch_or(0, ordering);
        }
    }

    fn lock(&self) -> MutexGuard<'_, Waiters> {
        let mut waiters = self.waiters.lock();
        let is_inherited = |waiter: &Arc<Waiter>| waiter.generation != Generation::current();
        if waiters.list.front().is_some_and(is_inherited) {
            // This is a forked child, where those threads do not exist and would never leave.
            waiters.list.clear();
            self.update(|_| 0);
        }
        waiters
    }

    /// The caller holds the lock of `waiters`.
    fn update(&self, change: impl FnOnce(usize) -> usize) {
        let old = self.state.load(Relaxed);
        let new = change(old);
        if new != old {
            // A swap and not a store, so that it is ordered with `release_must_wake`.
            self.state.swap(new, AcqRel);
        }
    }
}

/// Whether a loom model is unwinding. Its guards must not call loom then: it may switch threads and
/// finish the unwinding outside the model, which turns the failure into an abort.
#[inline]
pub(super) fn model_is_failing() -> bool {
    cfg!(hardstop_loom) && std::thread::panicking()
}

impl Waiters {
    /// Returns the position that `waiter` had, if it was still queued.
    fn remove(&mut self, waiter: &Arc<Waiter>) -> Option<usize> {
        let position = self.list.iter().position(|it| Arc::ptr_eq(it, waiter))?;
        self.list.remove(position);
        Some(position)
    }
}
