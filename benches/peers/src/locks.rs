//! The locks and the semaphore of `sync`, each under a deadline.

use std::hint::black_box;

use futures_lite::future::block_on;
use hardstop::sync::{Mutex, RwLock, Semaphore};
use hardstop::with_timeout;

use crate::measure::{FAR, nanos_per, on_threads};
use crate::report::{Group, Target, compare, metric, versioned};

pub(crate) const GROUPS: &[Group] = &[("lock-alone", alone), ("lock-contended", contended)];

fn alone() {
    const CALLS: usize = 1_000_000;

    let (ours, theirs) = (Mutex::new(0_u64), parking_lot::Mutex::new(0_u64));
    let lock = || *black_box(&ours).lock().unwrap() += 1;
    compare(
        metric("`sync::Mutex`, uncontended", "ns", Target::Times(0.8)),
        "parking_lot 0.12",
        9,
        || with_timeout(FAR, || nanos_per(CALLS, lock)),
        || nanos_per(CALLS, || *black_box(&theirs).lock() += 1),
    );

    let (ours, theirs) = (Semaphore::new(1), tokio::sync::Semaphore::new(1));
    let acquire = || drop(black_box(&ours).acquire().unwrap());
    // This is tokio's quickest way to a permit, since it polls no future.
    let try_acquire = || drop(black_box(&theirs).try_acquire().unwrap());
    compare(
        metric("`sync::Semaphore`, uncontended", "ns", Target::Times(2.0)),
        &(versioned("tokio") + ", `try_acquire`"),
        9,
        || with_timeout(FAR, || nanos_per(CALLS, acquire)),
        || nanos_per(CALLS, try_acquire),
    );
}

fn contended() {
    let row = |work| metric(work, "ns", Target::None);

    let (ours, theirs) = (Mutex::new(()), parking_lot::Mutex::new(()));
    compare(
        row("`sync::Mutex`, eight threads"),
        "parking_lot 0.12",
        5,
        || nanos_per_turn(|_| hold(ours.lock().unwrap())),
        || nanos_per_turn(|_| hold(theirs.lock())),
    );

    let (ours, theirs) = (RwLock::new(()), parking_lot::RwLock::new(()));
    let our_turn = |turn: usize| match turn % 20 {
        0 => hold(ours.write().unwrap()),
        _ => hold(ours.read().unwrap()),
    };
    let their_turn = |turn: usize| match turn % 20 {
        0 => hold(theirs.write()),
        _ => hold(theirs.read()),
    };
    compare(
        row("`sync::RwLock`, eight threads, one write in twenty"),
        "parking_lot 0.12",
        5,
        || nanos_per_turn(our_turn),
        || nanos_per_turn(their_turn),
    );

    let (ours, theirs) = (Semaphore::new(2), tokio::sync::Semaphore::new(2));
    compare(
        row("`sync::Semaphore`, eight threads, two permits"),
        &(versioned("tokio") + ", `block_on`"),
        5,
        || nanos_per_turn(|_| hold(ours.acquire().unwrap())),
        || nanos_per_turn(|_| hold(block_on(theirs.acquire()).unwrap())),
    );
}

/// The wall time for each call of `take_turn`, from eight threads that also work between turns.
fn nanos_per_turn(take_turn: impl Fn(usize) + Sync) -> f64 {
    const THREADS: usize = 8;
    const TURNS: usize = 20_000;

    let take_turns = || {
        for turn in 0..TURNS {
            take_turn(turn);
            compute(400);
        }
    };
    let run = || drop(on_threads(THREADS, || with_timeout(FAR, take_turns)));
    nanos_per(1, run) / (THREADS * TURNS) as f64
}

fn hold<G>(_guard: G) {
    compute(200);
}

fn compute(steps: u32) {
    for step in 0..steps {
        black_box(step);
    }
}
