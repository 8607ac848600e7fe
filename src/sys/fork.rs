//! Telling a forked child from the process that it was copied from, where the other threads live.

use std::marker::PhantomData;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32};

/// 0 until the handler that counts forks has been registered.
static GENERATION: AtomicU32 = AtomicU32::new(0);
/// The number of [`StartingThread`]s.
static STARTING: AtomicU32 = AtomicU32::new(0);
static IN_CHILD: OnceLock<fn()> = OnceLock::new();

/// Differs, in a forked child, from every value that was taken before the fork.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Generation(u32);

impl Generation {
    /// One load, and no system call.
    #[inline]
    pub(crate) fn current() -> Generation {
        match GENERATION.load(Acquire) {
            0 => count_forks(),
            generation => Generation(generation),
        }
    }

    /// Enough to tell a process from its 255 nearest ancestors.
    #[inline]
    pub(crate) fn low_byte(self) -> u8 {
        self.0 as u8
    }
}

/// Delays a fork while it exists. std holds a lock of its own as a thread starts, and a child that
/// inherited that lock could start no thread. A program that has just set its first deadline does not
/// know that one is starting.
#[cfg(not(hardstop_loom))]
pub(crate) struct StartingThread(());

#[cfg(not(hardstop_loom))]
impl StartingThread {
    pub(crate) fn new() -> StartingThread {
        Generation::current();
        STARTING.fetch_add(1, Relaxed);
        StartingThread(())
    }
}

#[cfg(not(hardstop_loom))]
impl Drop for StartingThread {
    fn drop(&mut self) {
        STARTING.fetch_sub(1, Release);
    }
}

/// Has `fork` call `handler` in the child, where it may neither lock nor allocate. There is room
/// for one handler.
#[cfg(not(hardstop_loom))]
pub(crate) fn call_in_child(handler: fn()) {
    Generation::current();
    IN_CHILD.get_or_init(|| handler);
}

/// Two threads may both get here. A fork is then counted twice, which does no harm, whereas a lock
/// could be held at the moment of a fork.
#[cold]
fn count_forks() -> Generation {
    #[cfg(all(unix, not(miri)))]
    {
        extern "C" fn before_fork() {
            // For a tenth of a second at most, since a busy program may never be without one.
            for _ in (0..1000).take_while(|_| STARTING.load(Acquire) > 0) {
                std::thread::sleep(std::time::Duration::from_micros(100));
            }
        }
        extern "C" fn in_child() {
            STARTING.store(0, Relaxed);
            GENERATION.fetch_add(1, Relaxed);
            if let Some(handler) = IN_CHILD.get() {
                handler();
            }
        }
        // SAFETY: the handlers live as long as the program, and neither lock nor allocate.
        unsafe { libc::pthread_atfork(Some(before_fork), None, Some(in_child)) };
    }
    let _ = GENERATION.compare_exchange(0, 1, Release, Relaxed);
    Generation(GENERATION.load(Acquire))
}

/// A value of which a forked child gets a new one. The inherited one is leaked, because threads that
/// no longer exist may hold its locks.
pub(crate) struct PerProcess<T> {
    /// Null, or from `Box::into_raw`. Nothing frees an entry but `drop`.
    entry: AtomicPtr<(Generation, T)>,
    /// Makes this `Send` and `Sync` exactly when a `OnceLock<T>` is.
    owns: PhantomData<OnceLock<T>>,
}

impl<T> PerProcess<T> {
    pub(crate) const fn empty() -> PerProcess<T> {
        PerProcess {
            entry: AtomicPtr::new(ptr::null_mut()),
            owns: PhantomData,
        }
    }

    pub(crate) fn new(value: T) -> PerProcess<T> {
        let cell = PerProcess::empty();
        cell.get_or_init(|| value);
        cell
    }

    /// Threads that come at once may each call `init`. One value is kept, and the others are dropped.
    #[inline]
    pub(crate) fn get_or_init(&self, init: impl FnOnce() -> T) -> &T {
        let entry = self.entry.load(Acquire);
        // SAFETY: an entry that was published stays valid while `self` is borrowed.
        match unsafe { entry.as_ref() } {
            Some((generation, value)) if *generation == Generation::current() => value,
            _ => self.replace(entry, init),
        }
    }

    #[cold]
    fn replace(&self, stale: *mut (Generation, T), init: impl FnOnce() -> T) -> &T {
        let fresh = Box::into_raw(Box::new((Generation::current(), init())));
        let kept = match self.entry.compare_exchange(stale, fresh, AcqRel, Acquire) {
            Ok(_) => fresh,
            Err(rival) => {
                // SAFETY: `fresh` came from `Box::into_raw` above, and was never shared.
                drop(unsafe { Box::from_raw(fresh) });
                rival
            }
        };
        // SAFETY: `kept` has been published, so it is not null and stays valid as above.
        unsafe { &(*kept).1 }
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        let entry = *self.entry.get_mut();
        // SAFETY: the entry is null or valid.
        if unsafe { entry.as_ref() }.is_some_and(|entry| entry.0 == Generation::current()) {
            // SAFETY: it came from `Box::into_raw`, and no borrow of it outlives `self`.
            drop(unsafe { Box::from_raw(entry) });
        }
    }
}
