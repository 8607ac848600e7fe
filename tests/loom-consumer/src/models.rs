use std::sync::Arc;
use std::time::Duration;

use hardstop::sync::{Condvar, Mutex, RwLock, Semaphore};
use hardstop::testing::Clock;
use hardstop::{Error, Pool, Token, check, sleep, with_timeout};
use loom::cell::Cell;
use loom::thread;

use crate::Account;

const SECOND: Duration = Duration::from_secs(1);

fn model(work: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(2);
    builder.check(work);
}

fn charge_as_time_runs_out(charge: fn(&Account, &Pool, Duration) -> Result<(), Error>) {
    model(move || {
        let (account, clock) = (Account::default(), Clock::new());
        let pool = Pool::builder().max_threads(1).queue(1).build();
        let mover = thread::spawn({
            let clock = clock.clone();
            move || clock.advance(SECOND)
        });
        clock.run(|| charge(&account, &pool, SECOND)).unwrap();
        assert!(account.charges() == 1, "charged twice");
        mover.join().unwrap();
    });
}

#[test]
#[should_panic = "charged twice"]
fn loom_finds_the_planted_race() {
    charge_as_time_runs_out(Account::charge_and_retry);
}

#[test]
fn loom_passes_the_cure() {
    charge_as_time_runs_out(Account::charge_once);
}

#[test]
#[should_panic = "cancelled first"]
fn a_failure_inside_scopes_is_an_ordinary_panic() {
    loom::model(|| {
        let token = Token::root();
        let canceller = token.clone();
        let canceller = thread::spawn(move || canceller.cancel());
        token.run(|| with_timeout(SECOND, check).expect("cancelled first"));
        canceller.join().unwrap();
    });
}

#[test]
fn tokens_and_scopes_work_in_a_plain_model() {
    loom::model(|| {
        let token = Token::root();
        let child = token.child();
        let sleeper = thread::spawn(move || child.run(|| with_timeout(SECOND, || sleep(SECOND))));
        token.cancel();
        assert!(matches!(sleeper.join().unwrap(), Err(Error::Cancelled(_))));
    });
}

#[test]
fn pools_work_in_a_plain_model() {
    loom::model(|| assert_eq!(Pool::new(1).call(SECOND, || 7), Ok(7)));
    loom::model(|| assert_eq!(hardstop::call(SECOND, || 7), Ok(7)));
}

#[test]
fn a_clock_works_in_a_plain_model() {
    loom::model(|| {
        let clock = Clock::new();
        let token = clock.run(|| Token::root().child_with_timeout(SECOND));
        let waiter = thread::spawn(move || token.wait());
        clock.advance(SECOND);
        assert!(matches!(waiter.join().unwrap(), Error::Timeout(_)));
    });
}

/// Calls `work` on two threads at once. loom's threads need no `Send`, so it can share a `Cell`,
/// whose every use loom checks for a race.
fn twice<T: 'static>(shared: T, work: fn(&T)) -> Arc<T> {
    let shared = Arc::new(shared);
    let theirs = shared.clone();
    let other = thread::spawn(move || work(&theirs));
    work(&shared);
    other.join().unwrap();
    shared
}

fn increment(count: &Cell<u32>) {
    count.set(count.get() + 1);
}

#[test]
fn loom_sees_that_locks_and_permits_protect_data() {
    model(|| {
        let mutex = Mutex::new(Cell::new(0));
        let mutex = twice(mutex, |mutex| increment(&mutex.lock().unwrap()));
        assert_eq!(mutex.lock().unwrap().get(), 2);
    });
    model(|| {
        twice(RwLock::new(Cell::new(0)), |lock| {
            increment(&lock.write().unwrap());
            assert!(lock.read().unwrap().get() > 0);
        });
    });
    model(|| {
        twice((Semaphore::new(1), Cell::new(0)), |(semaphore, count)| {
            let _permit = semaphore.acquire().unwrap();
            increment(count);
        });
    });
}

#[test]
#[should_panic = "Causality violation"]
fn loom_finds_a_write_under_a_read_lock() {
    model(|| {
        twice(RwLock::new(Cell::new(0)), |lock| {
            increment(&lock.read().unwrap());
        });
    });
}

#[test]
#[should_panic = "an update was lost"]
fn loom_finds_an_update_that_is_split_over_two_locks() {
    model(|| {
        let mutex = twice(Mutex::new(0), |mutex| {
            let old = *mutex.lock().unwrap();
            *mutex.lock().unwrap() = old + 1;
        });
        let count = mutex.lock().unwrap();
        assert!(*count == 2, "an update was lost");
    });
}

#[test]
#[should_panic = "it was held"]
fn loom_finds_the_schedule_in_which_try_lock_fails() {
    model(|| {
        twice(Mutex::new(()), |mutex| {
            drop(mutex.try_lock().expect("it was held"));
        });
    });
}

#[test]
fn a_clock_ends_a_wait_on_a_condition_variable() {
    model(|| {
        let clock = Clock::new();
        let token = clock.run(|| Token::root().child_with_timeout(SECOND));
        let mover = thread::spawn(move || clock.advance(SECOND));
        let (mutex, condvar) = (Mutex::new(7), Condvar::new());
        let mut guard = mutex.lock().unwrap();
        let result = token.run(|| condvar.wait(&mut guard));
        assert!(matches!((result, *guard), (Err(Error::Timeout(_)), 7)));
        mover.join().unwrap();
    });
}
