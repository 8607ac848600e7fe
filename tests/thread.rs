//! Sub-tasks: `thread::scope`, `try_map` and `race`.

mod support;

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Barrier, Mutex};
use std::thread::current;
use std::time::Duration;

use hardstop::testing::Clock;
use hardstop::thread::{race, scope, try_map};
use hardstop::{Error, Token, channel, check, deadline, shield, sleep, with_timeout};
use support::*;

#[derive(Debug, PartialEq)]
enum Failure {
    Stopped(Error),
    Item(usize),
}

impl From<Error> for Failure {
    fn from(cause: Error) -> Failure {
        Failure::Stopped(cause)
    }
}

fn until_stopped<T>() -> Result<T, Failure> {
    Err(sleep(Duration::MAX).unwrap_err().into())
}

fn panic_message<T>(work: impl FnOnce() -> T) -> &'static str {
    let payload = catch_unwind(AssertUnwindSafe(work)).err().unwrap();
    *payload.downcast().unwrap()
}

#[test]
fn scoped_threads_borrow_and_inherit_the_scope_that_they_are_spawned_in() {
    let mut seen = None;
    let inner = with_timeout(HOUR, || {
        scope(|threads| {
            let outer = threads.spawn(move || threads.spawn(deadline).join().unwrap());
            assert_eq!(outer.join().unwrap(), deadline());
            with_timeout(PATIENCE, || {
                threads.spawn(|| seen = deadline());
                deadline()
            })
        })
    });
    assert!(inner.is_some());
    assert_eq!(seen, inner);
}

#[test]
fn a_cancel_reaches_scoped_threads() {
    let token = Token::root();
    let slept = token.run(|| {
        scope(|threads| {
            let sleeper = threads.spawn(|| sleep(HOUR));
            token.cancel();
            sleeper.join().unwrap()
        })
    });
    cancelled(slept);
}

#[test]
fn a_panic_in_the_body_cancels_the_threads_and_reaches_the_caller() {
    let run = || {
        scope(|threads| {
            threads.spawn(|| sleep(HOUR));
            panic!("the body");
        })
    };
    assert_eq!(panic_message(run), "the body");
    assert!(catch_unwind(|| scope(|threads| _ = threads.spawn(|| panic!("a thread")))).is_err());
}

#[test]
fn a_panic_in_a_thread_cancels_its_siblings_and_the_body() {
    let (_sender, receiver) = crossbeam_channel::unbounded::<()>();
    let reasons = Mutex::new(Vec::new());
    let wait = || {
        let reason = cancelled(channel::recv(&receiver));
        reasons.lock().unwrap().extend(reason);
    };
    let run = || {
        scope(|threads| {
            threads.spawn(wait);
            // From another thread, and from a scope that is cut off from the others.
            threads.spawn(move || shield(|| drop(threads.spawn(|| panic!("a thread")))));
            wait();
        })
    };
    assert!(with_timeout(PATIENCE, || catch_unwind(run)).is_err());
    assert_eq!(
        *reasons.lock().unwrap(),
        ["another sub-task has panicked"; 2]
    );
}

#[test]
fn a_panic_that_is_joined_keeps_its_payload_and_ends_with_its_scope() {
    scope(|outer| {
        let bystander = outer.spawn(Token::inherit).join().unwrap();
        let joined = scope(|threads| threads.spawn(|| panic!("a thread")).join());
        assert_eq!(joined.unwrap_err().downcast_ref(), Some(&"a thread"));
        assert_eq!(check(), Ok(()));
        assert!(!bystander.is_stopped());
    });
}

#[test]
fn a_panic_that_its_thread_catches_cancels_nothing() {
    scope(|threads| {
        let caught = threads.spawn(|| catch_unwind(|| panic!("caught")).is_err());
        assert!(caught.join().unwrap());
        assert_eq!(check(), Ok(()));
    });
}

#[test]
fn a_return_cancels_nothing() {
    let from_scope = scope(|threads| threads.spawn(Token::inherit).join().unwrap());
    let inherit = |_| Ok::<_, Error>(Token::inherit());
    let mapped = try_map(0..4, 2, inherit).unwrap();
    let winner = race(0..4, 4, inherit).unwrap().unwrap();
    assert!(
        !mapped
            .iter()
            .chain([&from_scope, &winner])
            .any(Token::is_stopped)
    );
}

#[test]
fn try_map_keeps_the_order_within_its_threads_at_any_size() {
    for items in [0, 1, 2, 1024, 1025, 100_000, 300_000] {
        for max_threads in [1, 2, 5] {
            let threads = Mutex::new(HashSet::from([current().id()]));
            let doubled = try_map(0..items, max_threads, |item| {
                threads.lock().unwrap().insert(current().id());
                Ok::<_, Error>(item * 2)
            });
            assert!(doubled.unwrap().into_iter().eq((0..items).map(|it| it * 2)));
            assert!(threads.into_inner().unwrap().len() <= max_threads);
        }
    }
}

#[test]
fn items_run_at_once_and_the_caller_takes_one() {
    let all = Barrier::new(4);
    let threads = try_map(0..4, 4, |_| {
        all.wait();
        Ok::<_, Error>(current().id())
    });
    assert!(threads.unwrap().contains(&current().id()));
}

#[test]
fn nested_calls_do_not_deadlock() {
    fn leaves(depth: u32) -> Result<u32, Error> {
        match depth {
            0 => Ok(1),
            _ => Ok(try_map([depth - 1; 3], 2, leaves)?.iter().sum()),
        }
    }
    assert_eq!(leaves(4), Ok(81));
}

#[test]
fn try_map_reports_the_error_that_began_it_and_skips_the_rest() {
    for _ in 0..100 {
        let started = AtomicUsize::new(0);
        let result = try_map(0..50, 4, |item| {
            started.fetch_add(1, SeqCst);
            if item == 3 {
                Err(Failure::Item(3))
            } else {
                until_stopped::<()>()
            }
        });
        assert_eq!(result, Err(Failure::Item(3)));
        assert!(started.into_inner() <= 4);
        assert_eq!(check(), Ok(()));
    }
}

#[test]
fn a_stop_that_leaves_items_undone_is_an_error_even_if_the_work_never_checks() {
    for max_threads in [1, 3] {
        let clock = Clock::new();
        let work = |_| {
            clock.advance(HOUR);
            Ok::<_, Error>(())
        };
        let result = clock.run(|| with_timeout(HOUR, || try_map(0..100, max_threads, work)));
        assert_eq!(timeout(result).budget(), HOUR);
    }
}

#[test]
fn a_stopped_scope_starts_nothing() {
    let never = |_| -> Result<(), Error> { unreachable!() };
    timeout(with_timeout(Duration::ZERO, || try_map(0..3, 2, never)));
    timeout(with_timeout(Duration::ZERO, || race(0..3, 2, never)));
}

#[test]
fn the_first_panic_cancels_the_rest_and_keeps_its_payload() {
    let work = |item| match item {
        2 => panic!("the first"),
        _ => Ok::<u8, Failure>(until_stopped().expect("an induced panic")),
    };
    assert_eq!(panic_message(|| try_map(0..3, 3, work)), "the first");
    assert_eq!(panic_message(|| race(0..3, 3, work)), "the first");
    let items = (0..3).inspect(|&item| assert!(item < 2, "the iterator"));
    assert_eq!(panic_message(|| try_map(items, 3, work)), "the iterator");
}

#[test]
fn zero_threads_is_a_panic() {
    let message = panic_message(|| try_map([1], 0, Ok::<_, Error>));
    assert_eq!(message, "max_threads must be at least 1");
}

#[test]
fn the_first_success_wins_a_race_and_cancels_the_rest() {
    let result = race(0..4, 4, |item| match item {
        0 => Err(Failure::Item(0)),
        3 => Ok(item),
        _ => until_stopped(),
    });
    assert_eq!(result, Ok(Some(3)));
}

#[test]
fn a_race_with_no_winner_says_why() {
    let fail = |item| Err::<(), _>(Failure::Item(item));
    assert_eq!(race(0..0, 2, fail), Ok(None));
    assert_eq!(race(5..9, 1, fail), Err(Failure::Item(5)));
    let work = |item| if item == 0 { fail(0) } else { until_stopped() };
    let late = ends_after(20 * MS, || with_timeout(20 * MS, || race(0..2, 2, work)));
    assert!(matches!(late, Err(Failure::Stopped(Error::Timeout(_)))));
}

#[test]
fn an_endless_iterator_that_is_not_send_is_fed_past_an_item_that_blocks() {
    let step = Rc::new(1);
    let found = race((0..).map(|item| item * *step), 2, |item| match item {
        0 => until_stopped(),
        50_000 => Ok(item),
        _ => Err(Failure::Item(item)),
    });
    assert_eq!(found, Ok(Some(50_000)));
}

#[test]
fn items_that_wait_for_each_other_run_at_once_past_the_read_ahead() {
    let (all, threads) = (Barrier::new(4), Mutex::new(HashSet::new()));
    let met = try_map((0..4000).map(Box::new), 4, |item| {
        if *item < 4 {
            all.wait();
            threads.lock().unwrap().insert(current().id());
        }
        Ok::<_, Error>(())
    });
    assert_eq!(met.unwrap().len(), 4000);
    assert!(threads.into_inner().unwrap().contains(&current().id()));
}

#[test]
fn a_thread_is_started_only_for_an_item_that_has_none() {
    let (done, threads) = (AtomicUsize::new(0), Mutex::new(HashSet::new()));
    let one_by_one = (0..200).inspect(|&item| eventually(|| done.load(SeqCst) == item));
    let mapped = try_map(one_by_one, usize::MAX, |_| {
        threads.lock().unwrap().insert(current().id());
        Ok::<_, Error>(done.fetch_add(1, SeqCst))
    });
    assert!(mapped.unwrap().into_iter().eq(0..200));
    assert!(threads.into_inner().unwrap().len() < 50);
}

#[test]
fn an_outcome_ends_a_wait_in_the_iterator() {
    let stalling = || (0..).take_while(|&item| item == 0 || sleep(2 * PATIENCE).is_ok());
    ends_after(Duration::ZERO, || {
        let fail = |item| Err::<(), _>(Failure::Item(item));
        assert_eq!(try_map(stalling(), 2, fail), Err(Failure::Item(0)));
        assert_eq!(race(stalling(), 2, Ok::<_, Error>), Ok(Some(0)));
    });
}

#[test]
fn a_stop_reaches_a_caller_that_is_far_ahead() {
    let work = |_| until_stopped::<()>();
    let mapped = with_timeout(20 * MS, || try_map(0.., 3, work).map(drop));
    let raced = with_timeout(20 * MS, || race(0.., 3, work).map(drop));
    for result in [mapped, raced] {
        assert!(matches!(result, Err(Failure::Stopped(Error::Timeout(_)))));
    }
}

#[test]
fn a_slow_item_on_the_caller_does_not_hold_up_a_long_list() {
    let caller = current().id();
    let result = with_timeout(PATIENCE, || {
        try_map(0..50_000, 2, |item| match item {
            49_999 => Err(Failure::Item(item)),
            _ if current().id() == caller => until_stopped(),
            _ => Ok(()),
        })
    });
    assert_eq!(result, Err(Failure::Item(49_999)));
}

#[test]
fn a_stop_that_ends_a_wait_in_the_iterator_is_not_the_end_of_the_items() {
    for max_threads in [1, 3] {
        let (sender, receiver) = std::sync::mpsc::channel();
        sender.send(1).unwrap();
        let items = std::iter::from_fn(|| channel::recv(&receiver).ok());
        let map = || try_map(items, max_threads, Ok::<_, Error>);
        timeout(with_timeout(100 * MS, map));
    }
}

#[test]
fn a_stop_during_the_last_item_of_a_list_loses_no_result() {
    let token = Token::root();
    let work = |item| {
        if item == 2 {
            token.cancel();
        }
        Ok::<_, Error>(item)
    };
    assert_eq!(token.run(|| try_map(0..3, 1, work)), Ok(vec![0, 1, 2]));
}
