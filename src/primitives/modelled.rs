//! The primitives under loom, with a virtual clock.
//!
//! loom has no time, so each execution gets a [`World`] whose clock moves only when a model calls
//! `advance`. That wakes just the waits that are due, since a broadcast would hide lost wake-ups.
//! loom also needs every thread to end: once the model's closure has returned, each timed wait
//! jumps to its end, and so the watchdog and idle helpers exit by their normal paths.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::ops::{Deref, DerefMut};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use std::{io, ptr};

use super::Time;

pub(crate) use loom::sync::atomic;

use atomic::Ordering::Relaxed;

/// loom's default of 32 KiB cannot hold a panic's backtrace.
const STACK_SIZE: usize = 1 << 16;

/// loom's macro does not take `const` initialisers.
macro_rules! per_thread {
    ($(#[$meta:meta])* static $name:ident: $type:ty = const $init:block;) => {
        loom::thread_local!($(#[$meta])* static $name: $type = $init);
    };
    ($(#[$meta:meta])* static $name:ident: $type:ty = $init:expr;) => {
        loom::thread_local!($(#[$meta])* static $name: $type = $init);
    };
}
pub(crate) use per_thread;

/// What stands for the process in one execution.
struct World {
    now: atomic::AtomicI64,
    sleepers: Mutex<Sleepers>,
    globals: RefCell<HashMap<*const (), Rc<dyn Any>>>,
}

#[derive(Default)]
struct Sleepers {
    waiting: Vec<(Time, Arc<Waiter>)>,
    model_returned: bool,
}

/// loom makes its statics anew for each execution, and drops them when the closure returns.
struct Execution;

// loom runs all of a model's threads on one real thread, so they share this.
std::thread_local!(static WORLD: RefCell<Option<Rc<World>>> = const { RefCell::new(None) });
loom::thread_local!(static KNOWS_WORLD: Cell<bool> = Cell::new(false));
loom::lazy_static!(static ref EXECUTION: Execution = Execution::begin(););

impl Execution {
    fn begin() -> Execution {
        WORLD.set(Some(Rc::new(World {
            now: atomic::AtomicI64::new(0),
            sleepers: Mutex::default(),
            globals: RefCell::default(),
        })));
        Execution
    }
}

impl Drop for Execution {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        let world = current_world();
        let mut sleepers = world.sleepers.lock();
        sleepers.model_returned = true;
        for (_, waiter) in sleepers.waiting.drain(..) {
            waiter.wake();
        }
    }
}

fn current_world() -> Rc<World> {
    WORLD.with_borrow(|world| world.clone().expect("an execution has begun"))
}

fn world() -> Rc<World> {
    // Our threads and thread-local destructors outlive loom's statics, so they must not touch one.
    if KNOWS_WORLD
        .try_with(|knows| !knows.replace(true))
        .unwrap_or(false)
    {
        let _: &Execution = &EXECUTION;
    }
    current_world()
}

pub(crate) fn now() -> Time {
    Time(world().now.load(Relaxed))
}

/// Moves the virtual clock, and wakes the timed waits that this makes due.
#[cfg(test)]
pub(crate) fn advance(duration: Duration) {
    let world = world();
    let mut sleepers = world.sleepers.lock();
    let now = now().plus(duration);
    world.now.store(now.0, Relaxed);
    for (_, waiter) in sleepers.waiting.extract_if(.., |(until, _)| *until <= now) {
        waiter.wake();
    }
}

pub(crate) const fn tuning(_: Duration) -> Duration {
    Duration::ZERO
}

pub(crate) fn spawn(
    name: &str,
    _stack_size: Option<usize>,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<()> {
    world();
    let builder = loom::thread::Builder::new().name(name.to_owned());
    let thread = builder.stack_size(STACK_SIZE).spawn(move || {
        KNOWS_WORLD.with(|knows| knows.set(true));
        work();
    });
    thread.map(drop)
}

/// One value per execution. It is dropped after loom has finished with that execution, and it is
/// shared with no happens-before edge: it must have no `Drop` that locks, and hold no loom atomic.
pub(crate) struct Global<T>(fn() -> T);

impl<T> Global<T> {
    pub(crate) const fn new(init: fn() -> T) -> Global<T> {
        Global(init)
    }

    pub(crate) fn get(&'static self) -> impl Deref<Target = T> {
        let world = world();
        let mut globals = world.globals.borrow_mut();
        let value = globals.entry(ptr::from_ref(self).cast());
        let value = value.or_insert_with(|| Rc::new((self.0)())).clone();
        value.downcast::<T>().expect("one type per static")
    }
}

#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

pub(crate) struct MutexGuard<'a, T> {
    mutex: &'a Mutex<T>,
    held: Option<loom::sync::MutexGuard<'a, T>>,
}

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Mutex<T> {
        Mutex(loom::sync::Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        MutexGuard {
            mutex: self,
            held: Some(self.0.lock().expect("no panic under a lock")),
        }
    }

    pub(crate) fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().expect("no panic under a lock")
    }
}

impl<T> MutexGuard<'_, T> {
    pub(crate) fn unlocked<R>(guard: &mut Self, work: impl FnOnce() -> R) -> R {
        guard.held = None;
        let result = work();
        *guard = guard.mutex.lock();
        result
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.held.as_ref().expect("the lock is held")
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.held.as_mut().expect("the lock is held")
    }
}

/// One wait, which either a notification or the clock ends.
#[derive(Default)]
struct Waiter {
    woken: loom::sync::Mutex<bool>,
    changed: loom::sync::Condvar,
}

impl Waiter {
    fn wake(&self) {
        *self.woken.lock().expect("no panic under a lock") = true;
        self.changed.notify_one();
    }

    fn wait(&self) {
        let woken = self.woken.lock().expect("no panic under a lock");
        if !*woken {
            drop(self.changed.wait(woken));
        }
    }

    fn wait_until(self: &Arc<Self>, until: Time) {
        if until == Time::NEVER {
            return self.wait();
        }
        let world = world();
        let mut sleepers = world.sleepers.lock();
        if sleepers.model_returned {
            world.now.store(now().max(until).0, Relaxed);
        } else if now() < until {
            sleepers.waiting.push((until, self.clone()));
            drop(sleepers);
            self.wait();
        }
    }
}

#[derive(Default)]
pub(crate) struct Condvar(std::sync::Mutex<VecDeque<Arc<Waiter>>>);

impl Condvar {
    /// Never held across a call into loom, which may switch threads.
    fn waiters(&self) -> std::sync::MutexGuard<'_, VecDeque<Arc<Waiter>>> {
        self.0.lock().expect("no panic under a lock")
    }

    pub(crate) fn wait_until<T>(&self, guard: &mut MutexGuard<'_, T>, until: Time) {
        let waiter = Arc::new(Waiter::default());
        self.waiters().push_back(waiter.clone());
        MutexGuard::unlocked(guard, || {
            waiter.wait_until(until);
            self.waiters().retain(|other| !Arc::ptr_eq(other, &waiter));
        });
    }

    pub(crate) fn notify_one(&self) {
        let waiter = self.waiters().pop_front();
        waiter.inspect(|waiter| waiter.wake());
    }

    pub(crate) fn notify_all(&self) {
        let waiters = std::mem::take(&mut *self.waiters());
        waiters.iter().for_each(|waiter| waiter.wake());
    }
}
