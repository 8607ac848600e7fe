//! Finishes the kills that are due when this process exits.
//!
//! A program often returns from `main` as soon as a call has timed out, while another thread has yet
//! to kill the child. The exit would take that thread with it, and the child would run on.
//!
//! Locks: `TREES` is a leaf.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;
use std::{process, ptr};

use super::lifecycle::Lifecycle;
use crate::primitives::{self, Global, Mutex, Signal, Time, now};
use crate::sys::child::{at_exit, pause_while};

/// The longest that the exit is held up.
const LONGEST_DELAY: Duration = Duration::from_secs(2);
/// What is left of any grace once the process is exiting.
const LONGEST_GRACE: Duration = Duration::from_millis(250);

/// The trees that are not yet over, by address.
static TREES: Global<Mutex<HashMap<usize, Arc<Lifecycle>>>> = Global::new(Mutex::default);
/// The process that last needed the handler, or 0. A forked copy inherits the handler, and finds its
/// parent here unless it has needed it too.
static HANDLER_OWNER: AtomicU32 = AtomicU32::new(0);
/// Each [`Hold`] is a reference to this.
static HOLDS: Global<Arc<()>> = Global::new(Arc::default);

/// While one exists, an exit waits, within its bound. It is for a thread that is about to find out
/// whether there is a tree to kill.
pub(crate) struct Hold {
    _counted: Arc<()>,
}

impl Hold {
    pub(crate) fn new() -> Hold {
        install_handler();
        Hold {
            _counted: HOLDS.get().clone(),
        }
    }
}

/// A stop that has yet to reach a call under `interrupt` counts too, since it will take a [`Hold`].
pub(crate) fn is_held() -> bool {
    crate::scope::is_waking_threads() || Arc::strong_count(&HOLDS.get()) > 1
}

pub(crate) fn install_handler() {
    // No thread may go on before the handler is in place, so threads that race each install it. A
    // lock would not do, since a fork could copy it while it is held.
    if HANDLER_OWNER.load(Acquire) == 0 && cfg!(not(hardstop_loom)) {
        at_exit(on_exit);
    }
    HANDLER_OWNER.store(process::id(), Release);
}

pub(super) fn register(lifecycle: &Arc<Lifecycle>) {
    install_handler();
    let key = Arc::as_ptr(lifecycle).addr();
    TREES.get().lock().insert(key, lifecycle.clone());
}

pub(super) fn unregister(lifecycle: &Lifecycle) {
    let trees = TREES.get();
    let mut trees = trees.lock();
    // The caller has a reference too, so this is not the last.
    trees.remove(&ptr::from_ref(lifecycle).addr());
    if trees.is_empty() {
        trees.shrink_to(16);
    }
}

/// The trees that are not yet over and that `wanted` accepts. It runs under the list's lock.
pub(super) fn trees_where(wanted: impl Fn(&Lifecycle) -> bool) -> Vec<Arc<Lifecycle>> {
    let trees = TREES.get();
    let trees = trees.lock();
    trees.values().filter(|it| wanted(it)).cloned().collect()
}

extern "C" fn on_exit() {
    /// The process in which this has run. It may have been installed more than once.
    static RAN_IN: AtomicU32 = AtomicU32::new(0);

    let pid = process::id();
    if HANDLER_OWNER.load(Relaxed) != pid || RAN_IN.swap(pid, Relaxed) == pid {
        return;
    }
    if !is_held() && TREES.get().lock().is_empty() {
        return;
    }
    let give_up = now().plus(LONGEST_DELAY);
    let progress = Arc::new((AtomicBool::new(false), Signal::default()));
    let (is_done, signal) = &*progress;
    let shared = progress.clone();
    let work = move || {
        end_due_trees(give_up);
        pause_while(LONGEST_DELAY, is_held);
        shared.0.store(true, Relaxed);
        shared.1.notify();
    };
    // On another thread, the work cannot hold the exit up for long even if it blocks in the kernel.
    if primitives::spawn("hardstop-exit", None, work).is_ok() {
        signal.wait_until(give_up, || is_done.load(Relaxed));
    } else {
        end_due_trees(give_up);
    }
}

/// Ends every tree whose scope has stopped, or that something else has begun to end.
pub(crate) fn end_due_trees(give_up: Time) {
    let mut trees = trees_where(Lifecycle::is_ours);
    trees.retain(|tree| tree.check_scope().is_err() || tree.is_ending());
    // One slow spawn must not use up the time of the others.
    let (started, mut starting): (Vec<_>, Vec<_>) =
        trees.into_iter().partition(|it| it.wait_for_start(now()));
    end_together(&started);
    starting.retain(|tree| tree.wait_for_start(give_up));
    end_together(&starting);
}

/// Takes each step for all the trees before the next, so that the children die first.
fn end_together(trees: &[Arc<Lifecycle>]) {
    for tree in trees {
        tree.signal_if_stopped();
    }
    pause_while(LONGEST_GRACE, || trees.iter().any(|it| it.is_in_grace()));
    for tree in trees {
        let _ = tree.kill_child();
    }
    for tree in trees {
        tree.kill_all();
    }
    for tree in trees {
        tree.finish();
    }
}
