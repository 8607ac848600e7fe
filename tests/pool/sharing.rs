//! Helpers take jobs from one list, and yet no job waits for another.

use std::sync::{Arc, Barrier};
use std::thread;

use hardstop::{Pool, Token};

use crate::support::*;

/// Each burst ends only if all of its jobs run at once. It meets helpers that are still awake from
/// the last one, and others that have gone to sleep.
#[test]
fn every_job_of_a_burst_gets_its_own_helper() {
    let pool = Pool::new(8);
    for size in (1..=8).cycle().take(400) {
        let barrier = Arc::new(Barrier::new(size));
        let spawn = |_| {
            let barrier = barrier.clone();
            pool.spawn(move || _ = barrier.wait()).unwrap()
        };
        let tasks: Vec<_> = (0..size).map(spawn).collect();
        for task in tasks {
            hardstop::with_timeout(PATIENCE, || task.join()).unwrap();
        }
    }
}

#[test]
fn as_many_callers_as_free_helpers_are_never_refused_or_held_up() {
    let (pool, gate) = (Pool::new(12), Gate::default());
    thread::scope(|threads| {
        for caller in 0..8 {
            let (pool, gate) = (&pool, &gate);
            threads.spawn(move || {
                for number in 0..2000 {
                    if caller < 4 && number == 400 * caller {
                        pool.spawn(gate.work()).unwrap().detach();
                    }
                    assert_eq!(pool.call(PATIENCE, move || number), Ok(number));
                }
            });
        }
    });
    gate.open();
}

#[test]
fn a_task_that_stops_before_its_helper_wakes_frees_that_helper() {
    let (mut attempts, mut unstarted) = (0, 0);
    while unstarted < 20 && attempts < 2000 {
        let (pool, token, gate) = (Pool::new(1), Token::root(), Gate::default());
        token.run(|| pool.spawn(gate.work())).unwrap().detach();
        token.cancel();
        let next = pool.call(HOUR, || ());
        // A refusal is right only if the helper took the task first.
        assert!(next.is_ok() || pool.stats().cancelled == 1);
        unstarted += u32::from(next.is_ok());
        attempts += 1;
        gate.open();
    }
    assert_eq!(unstarted, 20);
}
