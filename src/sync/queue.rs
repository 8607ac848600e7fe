//! The queue of waiting threads that every type in this module is built on.
//!
//! The queue does not own the *resource* (a lock, or a count of permits), and never hands it over. A
//! release only wakes the first waiter, which then tries to take the resource itself. So a waiter
//! whose scope stops has nothing to give back.
//!
//! Invariants:
//! 1. While there are waiters, the first one is awake or `WAKE_ON_RELEASE` is set. It sets that bit
//!    before each attempt, and a release reads the bit after it has freed the resource. So either
//!    the attempt finds the resource free, or the release finds the bit and wakes the waiter.
//! 2. A first waiter that gives up wakes the next, because it may have used up a wake-up, or have
//!    been all that kept the next one out. One that succeeds does so only if there is room for
//!    another. If there is none, it leaves the bit set, and the next release wakes that waiter.
//! 3. `state` changes only under the lock of `waiters`, so it can be read and then overwritten.
//!
//! A condition variable has no resource. Its notifications remove waiters from the front instead.
//!
//! Locks: `waiters` is a leaf. Waiters are signalled after it has been released.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{self, AcqRel, Relaxed, SeqCst};
use std::sync::atomic::compiler_fence;
use std::time::Duration;

use crate::error::Error;
use crate::primitives::atomic::{AtomicBool, AtomicUsize};
use crate::primitives::{Generation, Mutex, MutexGuard, Signal, Time, now, tuning};
use crate::scope::{self, Token};

/// The first waiter is asleep, or about to be.
const WAKE_ON_RELEASE: usize = 1;
/// The first waiter has waited for long enough, so newcomers must queue.
const RESERVED: usize = 2;
/// The rest of the state counts the waiters for [`Access::Exclusive`].
const ONE_EXCLUSIVE: usize = 4;

/// How long newcomers may overtake the first waiter. Without overtaking, a busy lock would stand
/// idle for a context switch after every release.
const MAX_OVERTAKING: Duration = tuning(Duration::from_micros(500));

/// What a thread waits for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Access {
    /// A mutex, a write lock or one permit.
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
        let is_woken = || self.is_woken.load(Relaxed);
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

    /// Queues, and waits until `try_acquire` succeeds or the current scope stops.
    ///
    /// `has_room` says whether the next waiter could succeed too, before anything is released. Both
    /// functions run under the queue's lock.
    pub(super) fn acquire<G>(
        &self,
        access: Access,
        try_acquire: impl Fn() -> Option<G>,
        has_room: impl FnOnce() -> bool,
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
            if result.is_err() || has_room() {
                self.wake_first(waiters);
            }
        } else {
            self.update(|state| state - count);
        }
        result
    }

    /// Call this straight after the atomic read-modify-write that has freed the resource.
    #[inline]
    pub(super) fn released(&self) {
        if model_is_failing() {
            return;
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
        if state & WAKE_ON_RELEASE != 0 {
            self.wake_after_release();
        }
    }

    #[cold]
    fn wake_after_release(&self) {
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

    /// Queues, calls `unlock`, and waits for a notification or the stop of the current scope.
    pub(super) fn wait_for_notification(&self, unlock: impl FnOnce()) -> Result<(), Error> {
        let waiter = Waiter::new(Token::current());
        let mut waiters = self.lock();
        waiters.list.push_back(waiter.clone());
        self.update(|_| WAKE_ON_RELEASE);
        drop(waiters);
        unlock();

        let slept = waiter.sleep();
        if slept.is_ok() {
            return Ok(());
        }
        let mut waiters = self.lock();
        if waiter.is_woken.load(Relaxed) {
            // The notification came before the stop, and nobody else has been given it.
            return Ok(());
        }
        waiters.remove(&waiter);
        if waiters.list.is_empty() {
            self.update(|_| 0);
        }
        slept
    }

    /// Wakes up to `limit` waiters whose scopes have not stopped, and returns how many.
    #[inline]
    pub(super) fn notify(&self, limit: usize) -> usize {
        // A waiter queues before it unlocks its mutex. Whoever has since changed the condition has
        // locked that mutex, and so sees the waiter here.
        if self.state.load(Relaxed) == 0 {
            return 0;
        }
        self.notify_waiters(limit)
    }

    fn notify_waiters(&self, limit: usize) -> usize {
        let mut woken = Vec::new();
        let mut waiters = self.lock();
        while woken.len() < limit
            && let Some(waiter) = waiters.list.pop_front()
        {
            if waiter.scope.as_ref().is_none_or(Token::is_live) {
                waiter.is_woken.store(true, Relaxed);
                woken.push(waiter);
            }
        }
        if waiters.list.is_empty() {
            self.update(|_| 0);
        }
        drop(waiters);
        for waiter in &woken {
            waiter.signal.notify();
        }
        woken.len()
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
            // A swap and not a store, so that it is ordered with `released`.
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
