//! Threads for the user code that a stop sets off, which must stay off the watchdog.
//!
//! Invariants:
//! 1. While a job is queued, a thread is `ready` for it, or a retry is scheduled with the watchdog.
//! 2. A thread restores 1 before it runs its job, so no job waits behind another. It also means
//!    that the watchdog starts one thread for a burst, and not one per job.
//!
//! Threads are bounded by the jobs: one per stopped call that is still in `interrupt` or
//! `interrupt_with`, one for each pool that has unstarted work to drop, and one for all wakers.
//!
//! Locks: `Dispatcher::state` is a leaf. Jobs run, and threads start, with it released.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use smallvec::SmallVec;

use super::{Fire, thread};
use crate::panics;
use crate::primitives::{self, Condvar, Global, Mutex, MutexGuard, now, per_thread};
use crate::sys::cache::prefetch;

const IDLE_EXIT: Duration = Duration::from_secs(1);
const RETRY_AFTER: Duration = Duration::from_millis(10);
const PREFETCH_DISTANCE: usize = 8;

static DISPATCHER: Global<Arc<Dispatcher>> = Global::new(Arc::default);

per_thread! {
    /// `Some` within [`without_wakers`].
    static HELD_BACK: RefCell<Option<Vec<Waker>>> = const { RefCell::new(None) };
}

pub(crate) type Wakers = SmallVec<[Waker; 1]>;

#[derive(Default)]
struct Dispatcher {
    state: Mutex<State>,
    queued: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Box<dyn FnOnce() + Send>>,
    /// Threads that are idle or starting.
    ready: usize,
    wakers: Vec<Waker>,
    /// Whether a job that empties `wakers` is queued or running.
    waking: bool,
}

/// Runs `job`, which must not unwind, on a thread of its own.
///
/// If the system refuses a thread, the watchdog keeps trying. Returns `false` if it refuses the
/// watchdog too: then the job stays queued until a later one gets a thread. On the watchdog, this
/// always returns `true`.
pub(crate) fn run(job: impl FnOnce() + Send + 'static) -> bool {
    let dispatcher = DISPATCHER.get();
    let mut state = dispatcher.state.lock();
    state.jobs.push_back(Box::new(job));
    dispatcher.ensure_thread(state)
}

/// Empties `wakers`. They are called here, unless this thread is within [`without_wakers`].
#[inline]
pub(crate) fn wake(wakers: &mut Wakers) {
    let _ = HELD_BACK.try_with(|held| {
        if let Some(held) = &mut *held.borrow_mut() {
            while let Some(waker) = wakers.pop() {
                held.push(waker);
            }
        }
    });
    if !wakers.is_empty() {
        call(mem::take(wakers));
    }
}

/// `false` within [`without_wakers`].
#[cfg(feature = "tracing")]
pub(crate) fn may_run_user_code() -> bool {
    HELD_BACK
        .try_with(|held| held.borrow().is_none())
        .unwrap_or(true)
}

/// Runs `fire` on a thread that must run no user code, such as the watchdog. The wakers that it sets
/// off are handed to another thread, all in one go. Calls must not nest.
pub(crate) fn without_wakers(fire: impl FnOnce()) {
    // In a thread-local destructor there may be nowhere to hold them, and they are called at once.
    let _ = HELD_BACK.try_with(|held| held.replace(Some(Vec::new())));
    fire();
    let held = HELD_BACK.try_with(RefCell::take);
    let mut wakers = held.ok().flatten().unwrap_or_default();
    if wakers.is_empty() {
        return;
    }
    let dispatcher = DISPATCHER.get();
    let mut state = dispatcher.state.lock();
    state.wakers.append(&mut wakers);
    if !mem::replace(&mut state.waking, true) {
        drop(state);
        run(call_queued_wakers);
    }
}

fn call(wakers: Wakers) {
    let mut wakers = wakers.into_iter();
    while let Some(waker) = wakers.next() {
        if let Some(later) = wakers.as_slice().get(PREFETCH_DISTANCE) {
            prefetch(later.data());
        }
        panics::contain("a waker", || waker.wake());
    }
}

fn call_queued_wakers() {
    let dispatcher = DISPATCHER.get();
    let mut state = dispatcher.state.lock();
    while !state.wakers.is_empty() {
        let wakers = mem::take(&mut state.wakers);
        MutexGuard::unlocked(&mut state, || call(wakers.into()));
    }
    state.waking = false;
}

impl Dispatcher {
    /// Restores invariant 1, and says whether it could.
    fn ensure_thread(self: &Arc<Self>, mut state: MutexGuard<'_, State>) -> bool {
        if state.jobs.is_empty() {
            return true;
        }
        if state.ready > 0 {
            drop(state);
            self.queued.notify_one();
            return true;
        }
        state.ready += 1;
        drop(state);
        let dispatcher = self.clone();
        if primitives::spawn("hardstop-hook", None, move || dispatcher.serve()).is_ok() {
            return true;
        }
        self.state.lock().ready -= 1;
        thread::schedule(now().plus(RETRY_AFTER), Arc::<Self>::downgrade(self)).is_ok()
    }

    fn serve(self: &Arc<Self>) {
        let mut state = self.state.lock();
        let mut exit = now().plus(IDLE_EXIT);
        loop {
            if let Some(job) = state.jobs.pop_front() {
                state.ready -= 1;
                self.ensure_thread(state);
                job();
                state = self.state.lock();
                state.ready += 1;
                exit = now().plus(IDLE_EXIT);
            } else if now() < exit {
                self.queued.wait_until(&mut state, exit);
            } else {
                state.ready -= 1;
                return;
            }
        }
    }
}

impl Fire for Dispatcher {
    fn fire(self: Arc<Self>) {
        self.ensure_thread(self.state.lock());
    }
}
