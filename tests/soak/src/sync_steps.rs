//! Steps on leases, and on locks that all the soak's threads share.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Instant;

use fastrand::Rng;
use hardstop::sync::{Condvar, Mutex, RwLock, Semaphore};
use hardstop::{Error, Lease, check, sleep, with_timeout};

use crate::bound::{bounded, span};
use crate::{LOST, World};

const PERMITS: usize = 2;

static MUTEX: Mutex<()> = Mutex::new(());
static RWLOCK: RwLock<()> = RwLock::new(());
static SEMAPHORE: Semaphore = Semaphore::new(PERMITS);
/// How much of each of the three is in use. A writer uses all of its lock.
static IN_USE: [AtomicUsize; 3] = [const { AtomicUsize::new(0) }; 3];

/// Threads wait for each other and give up at random. Exclusion holds, and no wake-up is lost.
pub(crate) fn locks(world: &World, rng: &mut Rng) {
    const READERS: usize = 1000;

    let kind = rng.u8(..4);
    let visit = |rng: &mut Rng| match kind {
        0 => hold(MUTEX.lock()?, &IN_USE[0], 1, 1, rng),
        1 if rng.bool() => hold(RWLOCK.write()?, &IN_USE[1], READERS, READERS, rng),
        1 | 2 => hold(RWLOCK.read()?, &IN_USE[1], 1, READERS, rng),
        _ => hold(SEMAPHORE.acquire()?, &IN_USE[2], 1, PERMITS, rng),
    };
    thread::scope(|threads| {
        for mut rng in [rng.fork(), rng.fork(), rng.fork()] {
            threads.spawn(move || {
                bounded(world, &mut rng, |bound, rng| {
                    if let Err(cause) = visit(rng) {
                        bound.explains(&cause);
                    }
                });
            });
        }
        with_timeout(LOST, || visit(rng)).expect("a wake-up or a permit was lost");
    });
}

fn hold<G>(
    _guard: G,
    in_use: &AtomicUsize,
    share: usize,
    limit: usize,
    rng: &mut Rng,
) -> Result<(), Error> {
    let others = in_use.fetch_add(share, SeqCst);
    assert!(others + share <= limit, "too many were let in");
    let slept = sleep(span(rng) / 16);
    in_use.fetch_sub(share, SeqCst);
    slept
}

/// However often the waiters are stopped, each notification that is delivered ends one wait.
pub(crate) fn condvar(world: &World, rng: &mut Rng) {
    let (woken, condvar) = (&Mutex::new(0), &Condvar::new());
    let wait = || {
        let mut woken = woken.lock()?;
        condvar.wait(&mut woken)?;
        *woken += 1;
        Ok::<_, Error>(())
    };
    let mut delivered = 0;
    thread::scope(|threads| {
        for mut rng in [rng.fork(), rng.fork(), rng.fork()] {
            threads.spawn(move || {
                bounded(world, &mut rng, |bound, _| {
                    if let Err(cause) = wait() {
                        bound.explains(&cause);
                    }
                });
            });
        }
        thread::sleep(span(rng) / 4);
        delivered += usize::from(condvar.notify_one());
        thread::sleep(span(rng) / 4);
        delivered += condvar.notify_all();
    });
    assert_eq!(*woken.lock().unwrap(), delivered);
}

/// A lease runs out only a whole period after its last renewal, and then stays stopped.
pub(crate) fn lease(world: &World, rng: &mut Rng) {
    bounded(world, rng, |bound, rng| {
        let period = span(rng) / 4;
        let mut renewed_at = Instant::now();
        let lease = Lease::new(period);
        for _ in 0..rng.u8(..8) {
            thread::sleep(period.mul_f64(rng.f64()));
            let before = Instant::now();
            if lease.renew().is_ok() {
                renewed_at = before;
            }
        }
        let cause = lease.token().wait();
        assert!(lease.renew().is_err(), "a stopped lease was renewed");
        match &cause {
            Error::Timeout(timeout) if timeout.is_idle() => {
                assert!(renewed_at.elapsed() >= period, "early: {timeout}");
                assert_eq!(timeout.budget(), period);
                assert_ne!(check(), Err(cause), "a stop flowed up");
            }
            _ => bound.explains(&cause),
        }
    });
}
