//! Callers against helpers.
//!
//! Deadlines here are on a manual clock or never come, which spares loom the watchdog's thread.

use std::time::Duration;

use super::{Event, MS, advance, explore, reach, reach_within, spawn_with, word, words};
use crate::testing::Clock;
use crate::{Pool, PoolStats, Token};

const NEVER: Duration = Duration::MAX;

/// Asserts that the totals count each of `outcomes` once, and nothing else.
#[track_caller]
fn assert_totals(pool: &Pool, outcomes: &[&str]) {
    let count = |word| outcomes.iter().filter(|&&it| it == word).count() as u64;
    let others = count("ok") + count("timeout") + count("saturated");
    let stats = pool.stats();
    let expected = PoolStats {
        completed: count("ok"),
        timed_out: count("timeout"),
        rejected: count("saturated"),
        cancelled: outcomes.len() as u64 - others,
        ..stats
    };
    assert_eq!(stats, expected);
}

/// Sets its event when it is dropped.
struct Value(Event);

impl Drop for Value {
    fn drop(&mut self) {
        self.0.set();
    }
}

#[test]
fn a_call_handed_to_a_helper_that_is_retiring_runs() {
    reach([false, true], || {
        let pool = Pool::builder().max_threads(1).idle_timeout(MS).build();
        let helper = || pool.call(NEVER, || loom::thread::current().id()).unwrap();
        let first = helper();
        advance(MS);
        let was_reused = helper() == first;
        assert!(pool.stats().threads <= 1);
        was_reused
    });
}

#[test]
fn back_to_back_calls_on_a_pool_of_one_are_never_refused() {
    explore(|| {
        let pool = Pool::new(1);
        assert_eq!(pool.call(NEVER, || 1), Ok(1));
        assert_eq!(pool.call(NEVER, || 2), Ok(2));
        assert_eq!(pool.stats().busy, 0);
    });
}

#[test]
fn a_result_racing_its_timeout_has_one_outcome() {
    reach(words(["ok", "timeout"]), || {
        let (clock, pool, dropped) = (Clock::new(), Pool::new(1), Event::default());
        let value = Value(dropped.clone());
        let mover = spawn_with(&clock, |clock| clock.advance(MS));
        let outcome = word(&clock.run(|| pool.call(MS, || value)));
        mover.join().unwrap();
        dropped.wait();
        assert_totals(&pool, &[&outcome]);
        outcome
    });
}

#[test]
fn work_that_returns_after_its_scope_stopped_is_never_a_success() {
    explore(|| {
        let (token, pool) = (Token::root(), Pool::new(1));
        let own = token.clone();
        let result = token.run(|| pool.call(NEVER, move || own.cancel()));
        assert_eq!(word(&result), "cancelled");
        assert_totals(&pool, &["cancelled"]);
    });
}

#[test]
fn of_two_callers_for_the_last_helper_at_least_one_gets_it() {
    reach([0, 1], || {
        let pool = Pool::new(1);
        let other = spawn_with(&pool, |pool| word(&pool.call(NEVER, || ())));
        let mine = word(&pool.call(NEVER, || ()));
        assert_totals(&pool, &[&other.join().unwrap(), &mine]);
        assert_eq!(pool.stats().threads, 1);
        pool.stats().rejected
    });
}

#[test]
fn a_call_queued_as_the_helper_finishes_runs() {
    explore(|| {
        let pool = Pool::builder().max_threads(1).queue(1).build();
        let first = pool.spawn(|| 1).unwrap();
        assert_eq!(pool.call(NEVER, || 2), Ok(2));
        assert_eq!(first.join(), Ok(1));
    });
}

#[test]
fn a_queued_task_that_is_cancelled_as_its_turn_comes_is_counted_once() {
    reach(words(["ok", "cancelled"]), || {
        let pool = Pool::builder().max_threads(1).queue(2).build();
        let first = pool.spawn(|| ()).unwrap();
        let second = pool.spawn(|| ()).unwrap();
        second.cancel();
        let outcome = word(&second.join());
        assert_eq!((pool.call(NEVER, || ()), first.join()), (Ok(()), Ok(())));
        assert_totals(&pool, &["ok", &outcome, "ok"]);
        let stats = pool.stats();
        assert_eq!((stats.busy, stats.stuck, stats.queued), (0, 0, 0));
        outcome
    });
}

/// The task is alive throughout, so only the helper can have dropped the value.
#[test]
fn a_value_that_races_a_cancel_is_kept_or_dropped_on_the_helper() {
    reach(words(["ok", "cancelled"]), || {
        let (pool, dropped) = (Pool::new(1), Event::default());
        let value = Value(dropped.clone());
        let task = pool.spawn(|| value).unwrap();
        task.cancel();
        let outcome = task.wait();
        match outcome {
            Ok(()) => assert!(!dropped.is_set()),
            Err(_) => dropped.wait(),
        }
        word(&outcome)
    });
}

#[test]
fn a_shutdown_ends_a_call_that_is_arriving() {
    explore(|| {
        let pool = Pool::new(1);
        let closer = spawn_with(&pool, |pool| pool.shutdown());
        let outcome = word(&pool.call(NEVER, || crate::sleep(NEVER)));
        assert_eq!(outcome, "the pool was shut down");
        closer.join().unwrap();
        assert_totals(&pool, &[&outcome]);
    });
}

#[test]
fn a_shutdown_never_starts_queued_work() {
    explore(|| {
        let pool = Pool::builder().max_threads(1).queue(1).build();
        let running = pool.spawn(|| crate::sleep(NEVER)).unwrap();
        let ran = Event::default();
        let queued = pool.spawn({
            let ran = ran.clone();
            move || ran.set()
        });
        pool.shutdown();
        assert!(running.join().is_err() && queued.unwrap().join().is_err());
        assert!(!ran.is_set());
        assert_totals(&pool, &["cancelled"; 2]);
    });
}

/// With no idle timeout, a helper that missed the news would be a deadlock.
#[test]
fn a_helper_exits_when_its_pool_is_dropped_as_it_goes_idle() {
    explore(|| {
        let pool = Pool::builder().idle_timeout(NEVER).build();
        let task = pool.spawn(|| ()).unwrap();
        drop(pool);
        assert_eq!(task.wait(), Ok(()));
    });
}

/// The first job ends only once the second has run, so a helper left asleep would be a deadlock.
/// Both helpers have run a job before, so each may be searching or asleep when these two arrive.
#[test]
fn a_job_behind_one_that_blocks_gets_another_helper() {
    reach_within(2, [()], || {
        let pool = Pool::builder().max_threads(2).idle_timeout(NEVER).build();
        for _ in 0..2 {
            let second_ran = Event::default();
            let event = second_ran.clone();
            let first = pool.spawn(move || event.wait()).unwrap();
            pool.call(NEVER, move || second_ran.set()).unwrap();
            first.join().unwrap();
        }
    });
}

#[test]
fn a_drain_returns_only_after_the_last_job_and_its_value() {
    explore(|| {
        let pool = Pool::builder().max_threads(1).queue(1).build();
        let dropped = Event::default();
        let value = Value(dropped.clone());
        pool.spawn(|| ()).unwrap().detach();
        pool.spawn(|| value).unwrap().detach();
        assert_eq!(pool.drain(), Ok(()));
        assert!(dropped.is_set());
        assert_eq!(pool.stats().completed, 2);
    });
}

/// The job leaves through its helper if it has started, and through the shutdown if it has not.
#[test]
fn a_drain_hears_of_a_job_that_a_shutdown_ends() {
    reach_within(2, [false, true], || {
        let (pool, started) = (Pool::new(1), Event::default());
        let event = started.clone();
        let work = move || {
            event.set();
            crate::sleep(NEVER)
        };
        pool.spawn(work).unwrap().detach();
        let closer = spawn_with(&pool, |pool| pool.shutdown());
        assert_eq!(pool.drain(), Ok(()));
        assert_eq!(pool.stats().busy, 0);
        closer.join().unwrap();
        started.is_set()
    });
}

#[test]
fn a_drain_racing_a_cancel_leaves_the_job_alone() {
    reach_within(2, words(["ok", "cancelled"]), || {
        let (pool, token) = (Pool::new(1), Token::root());
        let task = pool.spawn(|| 7).unwrap();
        let canceller = spawn_with(&token, |token| token.cancel());
        let outcome = token.run(|| pool.drain());
        assert!(outcome.is_err() || task.is_finished());
        assert_eq!(task.join(), Ok(7));
        canceller.join().unwrap();
        word(&outcome)
    });
}

/// The work is dropped by the helper if that takes the job first, and otherwise by a hook thread.
#[test]
fn a_drain_waits_until_work_that_never_started_has_been_dropped() {
    reach_within(2, [()], || {
        let (pool, token, dropped) = (Pool::new(1), Token::root(), Event::default());
        let value = Value(dropped.clone());
        let task = token.run(|| pool.spawn_keyed("a", || drop(value)));
        task.unwrap().detach();
        token.cancel();
        assert_eq!(pool.stats().queued, 0);
        pool.drain().unwrap();
        assert!(dropped.is_set());
    });
}

/// Nobody waits for the task, so `stats` has to find that it stopped.
#[test]
fn a_detached_task_that_stops_is_counted_once_and_frees_its_key() {
    reach(words(["ok", "cancelled"]), || {
        let (pool, token) = (Pool::builder().max_per_key(1).build(), Token::root());
        token.run(|| pool.spawn_keyed("a", || ())).unwrap().detach();
        token.cancel();
        assert!(pool.stats().stuck <= 1);
        pool.drain().unwrap();
        let stats = pool.stats();
        assert_eq!((stats.completed + stats.cancelled, stats.stuck), (1, 0));
        assert_eq!(pool.call_keyed("a", NEVER, || ()), Ok(()));
        let outcome = if stats.completed == 1 {
            "ok"
        } else {
            "cancelled"
        };
        outcome.to_owned()
    });
}
