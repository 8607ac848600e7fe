//! The primitives under loom, with a virtual clock.
//!
//! loom has no time, so each execution gets a [`World`] whose clock moves only when a model calls
//! `advance`. That wakes just the waits that are due, since a broadcast would hide lost wake-ups.
//! loom also needs every thread to end: once the model's closure has returned, each timed wait
//! jumps to its end, and so the watchdog and idle helpers exit by their normal paths.
//!
//! loom runs all of a model's threads on one real thread, and switches only inside its own calls.
//! So the clock and the lists of waiters are plain memory, with a [`Step`] before each use.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::ops::{Deref, DerefMut};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{io, mem, ptr, thread};

use super::Time;

pub(crate) use loom::sync::atomic;

/// Only this crate's own models can move the system clock. Users' models are spared the watchdog,
/// which would have nothing to fire, but would take one of loom's threads and multiply the schedules.
pub(crate) const TIME_PASSES: bool = cfg!(test);

/// In words. loom's default cannot hold a panic's backtrace.
pub(crate) const STACK_SIZE: usize = 1 << 15;

/// Like `thread_local!`. loom's macro does not take `const` initialisers.
macro_rules! per_thread {
    ($(#[$meta:meta])* static $name:ident: $type:ty = const $init:block;) => {
        $crate::primitives::per_thread!($(#[$meta])* static $name: $type = $init;);
    };
    ($(#[$meta:meta])* static $name:ident: $type:ty = $init:expr;) => {
        $(#[$meta])*
        static $name: $crate::primitives::LocalKey<$type> = {
            use $crate::primitives::{Local, LocalKey};
            loom::thread_local!(static KEY: Local<$type> = Local(Some($init)));
            LocalKey(&KEY)
        };
    };
}
pub(crate) use per_thread;

pub(crate) struct LocalKey<T: 'static>(pub(crate) &'static loom::thread::LocalKey<Local<T>>);

/// Leaks its value if the model fails. loom then drops it outside the model, where a destructor
/// that locks would turn the failure into an abort.
pub(crate) struct Local<T>(pub(crate) Option<T>);

impl<T> LocalKey<T> {
    pub(crate) fn with<R>(&self, work: impl FnOnce(&T) -> R) -> R {
        self.try_with(work).expect("not yet destroyed")
    }

    pub(crate) fn try_with<R>(
        &self,
        work: impl FnOnce(&T) -> R,
    ) -> Result<R, loom::thread::AccessError> {
        self.0
            .try_with(|local| work(local.0.as_ref().expect("only `drop` takes it")))
    }
}

impl<T> Drop for Local<T> {
    fn drop(&mut self) {
        if thread::panicking() {
            mem::forget(self.0.take());
        }
    }
}

/// Makes loom try the uses of something in every order. Unlike a lock, it synchronises no memory,
/// so it cannot stand in for an ordering that the code lacks.
#[derive(Default)]
struct Step(loom::sync::Condvar);

impl Step {
    fn take(&self) {
        // These orders matter only if time passes or if this crate's own locking is wrong.
        if cfg!(test) {
            self.0.notify_one();
        }
    }
}

/// What stands for the process in one execution.
#[derive(Default)]
struct World {
    step: Step,
    nanos: Cell<i64>,
    timed_waits: RefCell<Vec<(Time, Arc<Waiter>)>>,
    model_returned: Cell<bool>,
    globals: RefCell<HashMap<*const (), Rc<dyn Any>>>,
}

impl World {
    fn now(&self) -> Time {
        // Time only jumps from here on, and the order of those jumps is not worth exploring.
        if !self.model_returned.get() {
            self.step.take();
        }
        Time(self.nanos.get())
    }

    fn wake_until(&self, time: Time) {
        let mut waits = self.timed_waits.borrow_mut();
        for (_, waiter) in waits.extract_if(.., |(until, _)| *until <= time) {
            waiter.wake();
        }
    }
}

/// loom makes its statics anew for each execution, and drops them when the closure returns.
struct Execution;

std::thread_local!(static WORLD: RefCell<Option<Rc<World>>> = const { RefCell::new(None) });
loom::thread_local!(static KNOWS_WORLD: Cell<bool> = Cell::new(false));
loom::lazy_static!(static ref EXECUTION: Execution = Execution::begin(););

impl Execution {
    fn begin() -> Execution {
        WORLD.set(Some(Rc::default()));
        Execution
    }
}

impl Drop for Execution {
    fn drop(&mut self) {
        let world = current_world();
        if thread::panicking() {
            // As for `Local`: a failed model leaves jobs and nodes in its globals.
            return mem::forget(world);
        }
        world.model_returned.set(true);
        world.wake_until(Time::NEVER);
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
    world().now()
}

/// Moves the virtual clock, and wakes the timed waits that this makes due.
#[cfg(test)]
pub(crate) fn advance(duration: Duration) {
    let world = world();
    let now = world.now().plus(duration);
    world.nanos.set(now.0);
    world.wake_until(now);
}

pub(crate) const fn tuning(_: Duration) -> Duration {
    Duration::ZERO
}

loom::thread_local!(static IS_DEMOTED: Cell<bool> = Cell::new(false));

/// Stands for lowering the calling thread's priority, which the threads that it starts inherit.
#[cfg(test)]
pub(crate) fn demote() {
    IS_DEMOTED.with(|own| own.set(true));
}

pub(crate) fn is_demoted() -> bool {
    IS_DEMOTED.try_with(Cell::get).unwrap_or(false)
}

pub(crate) fn spawn(
    name: &str,
    _stack_size: Option<usize>,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<()> {
    world();
    let builder = loom::thread::Builder::new().name(name.to_owned());
    let is_demoted = is_demoted();
    let thread = builder.stack_size(STACK_SIZE).spawn(move || {
        IS_DEMOTED.with(|own| own.set(is_demoted));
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
        self.shared()
    }

    pub(crate) fn leak(&'static self) -> &'static T {
        Box::leak(Box::new(self.shared()))
    }

    fn shared(&'static self) -> Rc<T> {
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

    pub(crate) fn is_locked(&self) -> bool {
        self.0.try_lock().is_err()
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
struct Waiter {
    thread: loom::thread::Thread,
    is_parked: std::sync::atomic::AtomicBool,
    is_woken: std::sync::atomic::AtomicBool,
}

impl Waiter {
    fn wake(&self) {
        self.is_woken.store(true, Relaxed);
        // loom's `unpark` would also release a thread that is blocked on a lock.
        if self.is_parked.swap(false, Relaxed) {
            self.thread.unpark();
        }
    }

    fn wait(&self) {
        while !self.is_woken.load(Relaxed) {
            self.is_parked.store(true, Relaxed);
            loom::thread::park();
        }
    }

    fn wake_at(self: &Arc<Self>, until: Time) {
        let world = world();
        if world.now() >= until {
            self.wake();
        } else if world.model_returned.get() {
            world.nanos.set(until.0);
            self.wake();
        } else {
            world.timed_waits.borrow_mut().push((until, self.clone()));
        }
    }
}

#[derive(Default)]
pub(crate) struct Condvar {
    step: Step,
    /// Never held across a switch of threads.
    waiters: parking_lot::Mutex<VecDeque<Arc<Waiter>>>,
}

impl Condvar {
    pub(crate) fn wait_until<T>(&self, guard: &mut MutexGuard<'_, T>, until: Time) {
        let waiter = Arc::new(Waiter {
            thread: loom::thread::current(),
            is_parked: false.into(),
            is_woken: false.into(),
        });
        // A notification may come here, after the caller's test and before it is listed.
        self.step.take();
        self.waiters.lock().push_back(waiter.clone());
        if until != Time::NEVER {
            waiter.wake_at(until);
        }
        MutexGuard::unlocked(guard, || {
            waiter.wait();
            self.waiters
                .lock()
                .retain(|other| !Arc::ptr_eq(other, &waiter));
        });
    }

    pub(crate) fn notify_one(&self) {
        self.step.take();
        let waiter = self.waiters.lock().pop_front();
        if let Some(waiter) = waiter {
            waiter.wake();
        }
    }

    pub(crate) fn notify_all(&self) {
        self.step.take();
        let waiters = mem::take(&mut *self.waiters.lock());
        waiters.iter().for_each(|waiter| waiter.wake());
    }
}
