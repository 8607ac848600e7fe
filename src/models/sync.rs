//! Releases and notifications against waiters that arrive, sleep and give up.

use std::sync::Arc;

use loom::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::{Event, explore, reach, reach_within, spawn_with};
use crate::Token;
use crate::sync::{Condvar, Mutex, RwLock, Semaphore};

/// Loses a count unless loom sees that the calls exclude and follow each other.
fn increment(count: &AtomicUsize) {
    count.store(count.load(Relaxed) + 1, Relaxed);
}

#[test]
fn a_mutex_excludes_and_wakes_each_waiter() {
    reach_within(2, [3], || {
        let mutex = Arc::new(Mutex::new(AtomicUsize::new(0)));
        let visit = |mutex: Arc<Mutex<AtomicUsize>>| increment(&mutex.lock().unwrap());
        let others = [spawn_with(&mutex, visit), spawn_with(&mutex, visit)];
        visit(mutex.clone());
        for other in others {
            other.join().unwrap();
        }
        mutex.try_lock().unwrap().load(Relaxed)
    });
}

#[test]
fn a_permit_excludes_and_its_release_wakes_the_waiter() {
    reach([2], || {
        let shared = Arc::new((Semaphore::new(1), AtomicUsize::new(0)));
        let visit = |shared: Arc<(Semaphore, AtomicUsize)>| {
            let _permit = shared.0.acquire().unwrap();
            increment(&shared.1);
        };
        let other = spawn_with(&shared, visit);
        visit(shared.clone());
        other.join().unwrap();
        shared.1.load(Relaxed)
    });
}

#[test]
fn a_waiter_that_gives_up_passes_its_wake_up_on() {
    reach_within(2, [false, true], || {
        let (semaphore, token) = (Arc::new(Semaphore::new(0)), Token::root());
        let scope = token.clone();
        let doomed = spawn_with(&semaphore, move |semaphore| {
            scope.run(|| semaphore.acquire().is_ok())
        });
        let patient = spawn_with(&semaphore, |semaphore| drop(semaphore.acquire().unwrap()));
        semaphore.add_permits(1);
        token.cancel();
        patient.join().unwrap();
        let acquired = doomed.join().unwrap();
        assert_eq!(semaphore.available_permits(), 1);
        acquired
    });
}

#[test]
fn two_releases_wake_two_waiters() {
    reach_within(2, [0], || {
        let semaphore = Arc::new(Semaphore::new(0));
        let take = |semaphore: Arc<Semaphore>| semaphore.acquire().unwrap().forget();
        let waiters = [spawn_with(&semaphore, take), spawn_with(&semaphore, take)];
        semaphore.add_permits(1);
        semaphore.add_permits(1);
        for waiter in waiters {
            waiter.join().unwrap();
        }
        semaphore.available_permits()
    });
}

#[test]
fn a_writer_that_gives_up_lets_the_reader_behind_it_in() {
    reach_within(2, [()], || {
        let (lock, token) = (Arc::new(RwLock::new(())), Token::root());
        let _held = lock.read().unwrap();
        let scope = token.clone();
        let writer = spawn_with(&lock, move |lock| scope.run(|| lock.write().is_err()));
        let reader = spawn_with(&lock, |lock| drop(lock.read().unwrap()));
        token.cancel();
        reader.join().unwrap();
        assert!(writer.join().unwrap());
        assert!(lock.try_read().is_some());
    });
}

#[test]
fn readers_that_waited_for_a_writer_are_let_in_together() {
    reach_within(2, [()], || {
        let lock = Arc::new(RwLock::new(AtomicUsize::new(0)));
        let held = lock.write().unwrap();
        let read = |own: Event, other: Event| {
            spawn_with(&lock, move |lock| {
                let guard = lock.read().unwrap();
                assert_eq!(guard.load(Relaxed), 1);
                own.set();
                other.wait();
            })
        };
        let (one, two) = (Event::default(), Event::default());
        let readers = [read(one.clone(), two.clone()), read(two, one)];
        increment(&held);
        drop(held);
        for reader in readers {
            reader.join().unwrap();
        }
    });
}

#[test]
fn a_notification_at_any_moment_reaches_the_waiter() {
    explore(|| {
        let shared = Arc::new((Mutex::new(false), Condvar::new()));
        let notifier = spawn_with(&shared, |shared| {
            *shared.0.lock().unwrap() = true;
            shared.1.notify_one();
        });
        let mut is_set = shared.0.lock().unwrap();
        shared.1.wait_while(&mut is_set, |set| !*set).unwrap();
        drop(is_set);
        notifier.join().unwrap();
    });
}

#[test]
fn a_wait_succeeds_exactly_if_it_used_up_the_notification() {
    reach_within(2, [false, true], || {
        let (shared, token) = (Arc::new((Mutex::new(()), Condvar::new())), Token::root());
        let mut guard = shared.0.lock().unwrap();
        let notifier = spawn_with(&shared, |shared| shared.1.notify_one());
        let canceller = spawn_with(&token, |token| token.cancel());
        let result = token.run(|| shared.1.wait(&mut guard));
        assert!(shared.0.try_lock().is_none(), "the guard is valid");
        canceller.join().unwrap();
        assert_eq!(notifier.join().unwrap(), result.is_ok());
        result.is_ok()
    });
}
