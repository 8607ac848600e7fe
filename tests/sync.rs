//! `sync::{Mutex, RwLock, Condvar, Semaphore}`.

mod support;

use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::Duration;

use hardstop::sync::{Condvar, Mutex, RwLock, Semaphore};
use hardstop::{Error, Token, shield, with_timeout};
use support::*;

/// Runs `work` on a thread under `token`. A wait that is never woken ends in a timeout.
fn spawn_under<'scope, T: Send + 'scope>(
    threads: &'scope Scope<'scope, '_>,
    token: &Token,
    work: impl FnOnce() -> T + Send + 'scope,
) -> ScopedJoinHandle<'scope, T> {
    let token = token.child_with_timeout(PATIENCE);
    threads.spawn(move || token.run(work))
}

fn until_queued(semaphore: &Semaphore, waiters: usize) {
    eventually(|| format!("{semaphore:?}").contains(&format!("waiters: {waiters} ")));
}

/// A condition variable, and the number of threads that have begun to wait on it.
#[derive(Default)]
struct Monitor {
    arrivals: Mutex<usize>,
    condvar: Condvar,
}

impl Monitor {
    fn wait(&self) -> Result<(), Error> {
        let mut arrivals = self.arrivals.lock()?;
        *arrivals += 1;
        let result = self.condvar.wait(&mut arrivals);
        assert!(*arrivals > 0 && self.arrivals.try_lock().is_none());
        result
    }

    fn until_arrived(&self, count: usize) {
        eventually(|| *self.arrivals.lock().unwrap() == count);
    }
}

#[test]
fn every_wait_ends_with_its_scope_and_leaves_no_trace() {
    let mutex = Mutex::new(());
    let held = mutex.lock().unwrap();
    stops_every_way(|| mutex.lock());
    drop(held);
    assert!(mutex.try_lock().is_some());

    let lock = RwLock::new(());
    let held = lock.write().unwrap();
    stops_every_way(|| lock.read());
    stops_every_way(|| lock.write());
    drop(held);
    let held = lock.try_read().unwrap();
    stops_every_way(|| lock.write());
    assert!(lock.try_read().is_some());
    drop(held);
    assert!(lock.try_write().is_some());

    let semaphore = Semaphore::new(1);
    let held = semaphore.acquire().unwrap();
    stops_every_way(|| semaphore.acquire());
    drop(held);
    assert_eq!(semaphore.available_permits(), 1);

    let monitor = Monitor::default();
    stops_every_way(|| monitor.wait());
    assert!(!monitor.condvar.notify_one());
}

#[test]
fn a_stopped_scope_fails_at_once_even_with_nothing_to_wait_for() {
    let (mutex, lock, condvar) = (Mutex::new(()), RwLock::new(()), Condvar::new());
    let semaphore = Arc::new(Semaphore::new(1));
    with_timeout(Duration::ZERO, || {
        timeout(mutex.lock());
        timeout(lock.read());
        timeout(lock.write());
        timeout(semaphore.acquire());
        timeout(semaphore.clone().acquire_owned());
        assert!(lock.try_read().is_some() && semaphore.try_acquire().is_some());
        let mut guard = shield(|| mutex.lock()).unwrap();
        timeout(condvar.wait(&mut guard));
        timeout(condvar.wait_while(&mut guard, |()| false));
    });
}

#[test]
fn the_types_have_parking_lots_shapes() {
    static STATICS: (Mutex<u8>, RwLock<u8>, Condvar, Semaphore) = (
        Mutex::new(1),
        RwLock::new(2),
        Condvar::new(),
        Semaphore::new(3),
    );
    let held = STATICS.0.lock().unwrap();
    assert_eq!(format!("{held} {held:?}"), "1 1");
    assert_eq!(
        format!("{STATICS:?}"),
        "(Mutex { data: <locked> }, RwLock { data: 2 }, Condvar { .. }, \
        Semaphore { available_permits: 3, waiters: 0 })"
    );

    let slice: &Mutex<[u8]> = &Mutex::new([1, 2]);
    assert_eq!(slice.lock().unwrap().len(), 2);
    let object: Arc<RwLock<dyn Debug + Send + Sync>> = Arc::new(RwLock::new("text"));
    assert_eq!(format!("{:?}", object.read().unwrap()), "\"text\"");

    let (mut mutex, mut lock) = (Mutex::<u8>::default(), RwLock::from(5));
    *mutex.get_mut() += 1;
    *lock.get_mut() += 1;
    assert_eq!((mutex.into_inner(), lock.into_inner()), (1, 6));
}

#[test]
fn a_panic_releases_and_poisons_nothing() {
    let (mutex, lock, semaphore) = (Mutex::new(()), RwLock::new(()), Semaphore::new(1));
    let panics = AssertUnwindSafe(|| {
        let _held = (mutex.lock(), lock.write(), semaphore.acquire());
        panic!("with everything held");
    });
    assert!(catch_unwind(panics).is_err());
    with_timeout(PATIENCE, || {
        assert!(mutex.lock().is_ok() && lock.write().is_ok() && semaphore.acquire().is_ok());
    });
}

#[test]
fn a_writer_holds_new_readers_back_until_it_gives_up() {
    let (lock, token) = (RwLock::new(()), Token::root());
    let _first_reader = lock.read().unwrap();
    let inside = AtomicUsize::new(0);
    thread::scope(|threads| {
        let writer = spawn_under(threads, &token, || lock.write().map(drop));
        eventually(|| lock.try_read().is_none());
        for _ in 0..3 {
            spawn_under(threads, &Token::root(), || {
                let _guard = lock.read().unwrap();
                inside.fetch_add(1, SeqCst);
                eventually(|| inside.load(SeqCst) == 3);
            });
        }
        thread::sleep(20 * MS);
        assert_eq!(inside.load(SeqCst), 0);
        token.cancel();
        cancelled(writer.join().unwrap());
    });
}

#[test]
fn a_lock_is_kept_for_a_writer_that_has_waited_for_long() {
    let lock = RwLock::new("old");
    thread::scope(|threads| {
        let reader = lock.read().unwrap();
        spawn_under(threads, &Token::root(), || *lock.write().unwrap() = "new");
        eventually(|| lock.try_read().is_none());
        thread::sleep(2 * MS);
        drop(reader);
        assert_eq!(*lock.read().unwrap(), "new");
    });
}

/// Calls `wait` while `hogs` threads each hold a guard for nearly all of the time.
fn gets_past<G, T>(hogs: usize, hog: impl Fn() -> G + Sync, wait: impl Fn() -> Result<T, Error>) {
    let (done, turns) = (AtomicBool::new(false), AtomicUsize::new(0));
    thread::scope(|threads| {
        for _ in 0..hogs {
            threads.spawn(|| {
                while !done.load(SeqCst) {
                    let _guard = hog();
                    turns.fetch_add(1, SeqCst);
                    thread::sleep(MS);
                }
            });
        }
        let result = (0..20).try_for_each(|_| {
            let before = turns.load(SeqCst);
            eventually(|| turns.load(SeqCst) > before);
            with_timeout(PATIENCE, &wait).map(drop)
        });
        done.store(true, SeqCst);
        result.unwrap();
    });
}

#[test]
fn nobody_starves() {
    let (mutex, lock) = (Mutex::new(()), RwLock::new(()));
    gets_past(2, || mutex.lock(), || mutex.lock());
    gets_past(4, || lock.read(), || lock.write());
    gets_past(2, || lock.write(), || lock.read());
}

#[test]
fn permits_go_in_order_of_arrival_past_those_who_gave_up() {
    let (semaphore, order) = (&Semaphore::new(0), &Mutex::new(Vec::new()));
    let tokens = [(); 6].map(|()| Token::root());
    thread::scope(|threads| {
        for (number, token) in tokens.iter().enumerate() {
            spawn_under(threads, token, move || {
                let _permit = semaphore.acquire()?;
                order.lock().map(|mut order| order.push(number))
            });
            until_queued(semaphore, number + 1);
        }
        tokens[0].cancel();
        tokens[3].cancel();
        semaphore.add_permits(1);
        let _latecomer = with_timeout(PATIENCE, || semaphore.acquire()).unwrap();
        assert_eq!(*order.lock().unwrap(), [1, 2, 4, 5]);
    });
    assert_eq!(semaphore.available_permits(), 1);
}

#[test]
fn added_permits_wake_as_many_waiters_and_the_rest_are_free_at_once() {
    let semaphore = Arc::new(Semaphore::new(0));
    thread::scope(|threads| {
        let take = || semaphore.clone().acquire_owned();
        let waiters = [(); 3].map(|()| spawn_under(threads, &Token::root(), take));
        until_queued(&semaphore, 3);
        semaphore.add_permits(4);
        let [one, two, three] = waiters.map(|waiter| waiter.join().unwrap().unwrap());
        semaphore.try_acquire().unwrap().forget();
        assert!(semaphore.clone().try_acquire_owned().is_none());
        one.forget();
        drop((two, three));
    });
    assert_eq!(semaphore.available_permits(), 2);
}

#[test]
fn an_enormous_number_of_permits_does_not_wrap() {
    let semaphore = Semaphore::new(usize::MAX);
    let permit = semaphore.acquire().unwrap();
    semaphore.add_permits(usize::MAX);
    drop(permit);
    semaphore.add_permits(usize::MAX);
    assert!(semaphore.available_permits() >= usize::MAX / 2);
}

#[test]
fn a_notification_passes_over_a_waiter_that_has_stopped() {
    for _ in 0..50 {
        let (monitor, token) = (Monitor::default(), Token::root());
        thread::scope(|threads| {
            let first = spawn_under(threads, &token, || monitor.wait());
            monitor.until_arrived(1);
            let second = spawn_under(threads, &Token::root(), || monitor.wait());
            monitor.until_arrived(2);
            token.cancel();
            assert!(monitor.condvar.notify_one());
            cancelled(first.join().unwrap());
            assert_eq!(second.join().unwrap(), Ok(()));
        });
    }
}

#[test]
fn a_notification_that_came_before_the_stop_is_reported() {
    let (monitor, token) = (Monitor::default(), Token::root());
    thread::scope(|threads| {
        let waiter = spawn_under(threads, &token, || monitor.wait());
        monitor.until_arrived(1);
        let held = monitor.arrivals.lock().unwrap();
        assert!(monitor.condvar.notify_one());
        token.cancel();
        drop(held);
        assert_eq!(waiter.join().unwrap(), Ok(()));
    });
}

#[test]
fn notify_one_wakes_one_and_notify_all_the_rest() {
    let monitor = Monitor::default();
    thread::scope(|threads| {
        for _ in 0..4 {
            spawn_under(threads, &Token::root(), || monitor.wait().unwrap());
        }
        monitor.until_arrived(4);
        assert!(monitor.condvar.notify_one());
        assert_eq!(monitor.condvar.notify_all(), 3);
        assert_eq!(monitor.condvar.notify_all(), 0);
    });
}

#[test]
fn exclusion_holds_while_stops_race_the_releases() {
    /// Takes `acquire` from several threads, some with tiny budgets and some that must succeed.
    fn admits_at_most<G>(limit: usize, acquire: impl Fn() -> Result<G, Error> + Sync) {
        let inside = AtomicUsize::new(0);
        let visit = || {
            let _guard = acquire()?;
            assert!(inside.fetch_add(1, SeqCst) < limit);
            thread::sleep(Duration::from_micros(20));
            inside.fetch_sub(1, SeqCst);
            Ok::<_, Error>(())
        };
        thread::scope(|threads| {
            for _ in 0..3 {
                threads.spawn(|| (0..100).for_each(|_| with_timeout(PATIENCE, visit).unwrap()));
                threads.spawn(|| {
                    for micros in 0..300 {
                        let _may_time_out = with_timeout(Duration::from_micros(micros), visit);
                    }
                });
            }
        });
    }
    let (mutex, lock, semaphore) = (Mutex::new(()), RwLock::new(()), Semaphore::new(2));
    admits_at_most(1, || mutex.lock());
    admits_at_most(1, || lock.read().map(drop).and_then(|()| lock.write()));
    admits_at_most(2, || semaphore.acquire());
    assert_eq!(semaphore.available_permits(), 2);
}

#[test]
#[cfg(target_os = "linux")]
fn a_wait_does_not_poll() {
    let sleeps = || {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        let field = |line: &str| {
            line.strip_prefix("voluntary_ctxt_switches:")?
                .trim()
                .parse()
                .ok()
        };
        status.lines().find_map::<u32, _>(field).unwrap()
    };
    let mutex = Mutex::new(());
    let _held = mutex.lock().unwrap();
    let before = sleeps();
    timeout(Token::root().run(|| with_timeout(400 * MS, || mutex.lock())));
    assert!(sleeps() - before < 20);
}
