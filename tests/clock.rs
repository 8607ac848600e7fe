//! The manual clock.

mod support;

use std::thread;
use std::time::Duration;

use hardstop::testing::Clock;
use hardstop::{Token, check, remaining, shield, sleep, with_deadline, with_timeout};
use support::{HOUR, MS, SECOND, cancelled, timeout};

const NANO: Duration = Duration::from_nanos(1);

#[test]
fn a_timeout_stops_at_its_nanosecond_and_not_before() {
    let clock = Clock::new();
    let start = clock.now();
    clock.run(|| {
        with_timeout(HOUR, || {
            assert_eq!(hardstop::deadline(), Some(start + HOUR));
            clock.advance(HOUR - NANO);
            assert_eq!(remaining(), Ok(Some(NANO)));
            clock.advance(NANO);
            assert_eq!(timeout(check()).budget(), HOUR);
        });
        assert_eq!(check(), Ok(()));
    });
    assert_eq!(clock.now(), start + HOUR);
}

#[test]
fn real_time_does_not_count() {
    let clock = Clock::new();
    let late = || {
        thread::sleep(5 * MS);
        remaining()
    };
    assert_eq!(clock.run(|| with_timeout(MS, late)), Ok(Some(MS)));
    let deadline = clock.now() + MS;
    assert_eq!(clock.run(|| with_deadline(deadline, late)), Ok(Some(MS)));
}

#[test]
fn clocks_do_not_affect_each_other_or_the_system_clock() {
    let (moved, still) = (Clock::new(), Clock::new());
    let token = || Token::root().child_with_timeout(HOUR);
    let tokens = [moved.run(token), moved.run(|| still.run(token)), token()];
    moved.advance(2 * HOUR);
    assert_eq!(tokens.map(|it| it.is_stopped()), [true, false, false]);
}

#[test]
fn run_replaces_the_current_scope_and_then_restores_it() {
    with_timeout(Duration::ZERO, || {
        assert_eq!(Clock::new().run(remaining), Ok(None));
        timeout(check());
    });
}

#[test]
fn a_shield_keeps_the_clock() {
    let clock = Clock::new();
    let clean_up = || {
        clock.advance(HOUR);
        check()
    };
    timeout(clock.run(|| shield(|| with_timeout(HOUR, clean_up))));
}

#[test]
fn a_token_takes_its_clock_to_another_thread() {
    let clock = Clock::new();
    let token = clock.run(Token::inherit);
    let made = thread::spawn(move || token.run(|| Token::inherit().child_with_timeout(HOUR)));
    let made = made.join().unwrap();
    clock.advance(HOUR);
    timeout(made.check());
}

#[test]
fn a_token_from_outside_can_still_cancel_work_on_the_clock() {
    let (clock, outside) = (Clock::new(), Token::root());
    let child = clock.run(|| outside.child_with_timeout(HOUR));
    outside.cancel();
    clock.advance(HOUR);
    cancelled(child.check());
}

#[test]
fn a_jump_of_years_fires_each_due_deadline_and_no_other() {
    const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
    let clock = Clock::new();
    clock.advance(3 * YEAR);
    let budgets = [NANO, SECOND, YEAR, YEAR + NANO, Duration::MAX];
    let tokens = budgets.map(|it| clock.run(|| Token::root().child_with_timeout(it)));
    let stopped = || tokens.iter().filter(|it| it.is_stopped()).count();
    clock.advance(YEAR);
    assert_eq!(stopped(), 3);
    clock.advance(Duration::MAX);
    assert_eq!(stopped(), 4);
}

#[test]
fn a_backoff_can_be_stepped_through_one_sleep_at_a_time() {
    let clock = Clock::new();
    let (start, pauses) = (clock.now(), [1, 2, 4, 8].map(|it| it * HOUR));
    thread::scope(|threads| {
        let sleeper = threads.spawn(|| clock.run(|| pauses.into_iter().try_for_each(sleep)));
        for pause in pauses {
            clock.wait_for_sleepers(1).unwrap();
            clock.advance(pause - NANO);
            clock.wait_for_sleepers(1).unwrap();
            clock.advance(NANO);
        }
        assert_eq!(sleeper.join().unwrap(), Ok(()));
    });
    assert_eq!(clock.now(), start + 15 * HOUR);
}

#[test]
fn a_sleeper_whose_scope_has_stopped_no_longer_counts() {
    let clock = Clock::new();
    thread::scope(|threads| {
        let nap = || clock.run(|| with_timeout(SECOND, || sleep(HOUR)));
        let sleepers = [threads.spawn(nap), threads.spawn(nap)];
        clock.wait_for_sleepers(2).unwrap();
        clock.advance(SECOND);
        timeout(with_timeout(MS, || clock.wait_for_sleepers(1)));
        for sleeper in sleepers {
            timeout(sleeper.join().unwrap());
        }
    });
}

#[cfg(target_os = "linux")]
#[test]
fn helpers_use_the_clock_and_no_watchdog_starts() {
    support::in_own_process(|| {
        let (clock, pool) = (Clock::new(), hardstop::Pool::new(1));
        thread::scope(|threads| {
            let caller = threads.spawn(|| clock.run(|| pool.call(HOUR, || sleep(2 * HOUR))));
            clock.wait_for_sleepers(1).unwrap();
            clock.advance(HOUR);
            assert_eq!(timeout(caller.join().unwrap()).budget(), HOUR);
        });
        let names = support::thread_names();
        assert!(names.iter().any(|it| it.starts_with("hardstop-help")));
        assert!(!names.iter().any(|it| it.starts_with("hardstop-watch")));
    });
}

/// Each level has two parents below the last, so a walk that took every path would never end.
#[test]
fn a_deadline_stops_a_hundred_nested_runs_at_once() {
    fn nest(levels: usize, clock: &Clock) {
        match levels {
            0 => clock.advance(HOUR),
            _ => Token::inherit().child().run(|| nest(levels - 1, clock)),
        }
        timeout(check());
    }
    let clock = Clock::new();
    clock.run(|| with_timeout(HOUR, || nest(100, &clock)));
}

#[test]
fn a_token_that_timed_out_before_it_was_run_keeps_that_cause() {
    let clock = Clock::new();
    let (outer, inner) = clock.run(|| (Token::root(), Token::root().child_with_timeout(HOUR)));
    clock.advance(HOUR);
    let cancel_and_check = || {
        outer.cancel();
        check()
    };
    timeout(outer.run(|| inner.run(cancel_and_check)));
}
