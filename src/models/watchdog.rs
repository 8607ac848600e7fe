//! Arming, disarming and firing, against the watchdog thread.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::{
    Event, MS, advance, explore, reach, spawn, until_check_fails, until_stopped, word, words,
};
use crate::primitives::{demote, is_demoted};
use crate::scope::Action;
use crate::{Error, Token, check, shield, with_timeout};

/// Longer than the watchdog stays with nothing to do.
const IDLE: Duration = Duration::from_secs(61);

#[track_caller]
fn assert_budget(cause: Error, budget: Duration) {
    assert!(
        matches!(&cause, Error::Timeout(timeout) if timeout.budget() == budget),
        "{cause}"
    );
}

#[test]
fn a_deadline_armed_as_the_watchdog_goes_to_sleep_fires() {
    explore(|| {
        let far = Token::root().child_with_timeout(50 * MS);
        let near = Token::root().child_with_timeout(MS);
        advance(2 * MS);
        assert_budget(until_stopped(&near), MS);
        assert_eq!(far.check(), Ok(()));
    });
}

#[test]
fn a_deadline_armed_as_the_watchdog_exits_fires() {
    explore(|| {
        drop(Token::root().child_with_timeout(MS));
        advance(IDLE);
        let token = Token::root().child_with_timeout(MS);
        advance(2 * MS);
        assert_budget(until_stopped(&token), MS);
    });
}

#[test]
fn two_first_deadlines_share_one_watchdog_and_both_fire() {
    explore(|| {
        let other = spawn(|| Token::root().child_with_timeout(MS));
        let token = Token::root().child_with_timeout(2 * MS);
        let other = other.join().unwrap();
        advance(3 * MS);
        assert_budget(until_stopped(&other), MS);
        assert_budget(until_stopped(&token), 2 * MS);
    });
}

/// Records whether the thread that stopped a token has a low priority.
#[derive(Default)]
struct Priority {
    was_demoted: OnceLock<bool>,
    is_known: Event,
}

impl Action for Priority {
    fn stopped(&self, _: &Error) {
        self.was_demoted.get_or_init(is_demoted);
        self.is_known.set();
    }
}

/// The old watchdog may be visiting the shards as the new one does.
#[test]
fn no_timer_is_lost_when_a_demoted_watchdog_is_replaced() {
    reach([false, true], || {
        let first = spawn(|| {
            demote();
            Token::root().child_with_timeout(MS)
        });
        let first = first.join().unwrap();
        let (second, priority) = (
            Token::root().child_with_timeout(8 * MS),
            Arc::<Priority>::default(),
        );
        first.on_stop(priority.clone());
        advance(2 * MS);
        priority.is_known.wait();
        advance(8 * MS);
        assert_budget(until_stopped(&second), 8 * MS);
        priority.was_demoted.get() == Some(&true)
    });
}

#[test]
fn a_deadline_does_not_fire_within_the_tick_before_it() {
    explore(|| {
        let early = Token::root().child_with_timeout(MS / 2);
        let token = Token::root().child_with_timeout(MS);
        advance(MS - Duration::from_nanos(1));
        until_stopped(&early);
        assert_eq!(token.check(), Ok(()));
        advance(MS);
        until_stopped(&token);
    });
}

/// The second scope finds the slot covered by the first one's timer, which may fire at any point.
#[test]
fn a_scope_rearmed_as_the_old_timer_fires_sets_it_again() {
    explore(|| {
        with_timeout(MS, || ());
        advance(MS);
        with_timeout(2 * MS, || {
            assert_eq!(check(), Ok(()));
            advance(3 * MS);
            assert_budget(until_check_fails(), 2 * MS);
        });
    });
}

/// The timer that is replaced may already have left the wheel, and its key may be reused.
#[test]
fn a_tighter_scope_replaces_a_timer_that_is_firing() {
    explore(|| {
        with_timeout(8 * MS, || {
            advance(5 * MS);
            assert_eq!(check(), Ok(()));
            with_timeout(MS, || {
                advance(2 * MS);
                assert_budget(until_check_fails(), MS);
            });
            assert_eq!(check(), Ok(()));
        });
    });
}

#[test]
fn an_outer_deadline_fires_after_an_inner_scope_used_up_the_timer() {
    explore(|| {
        with_timeout(2 * MS, || {
            advance(3 * MS / 2);
            assert_eq!(shield(check), Ok(()));
            advance(MS);
            assert_budget(until_check_fails(), 2 * MS);
        });
    });
}

#[test]
fn a_scope_that_is_left_as_it_fires_does_not_stop_the_next() {
    reach(words(["ok", "timeout"]), || {
        let first = with_timeout(MS, || {
            advance(2 * MS);
            check()
        });
        assert_eq!(check(), Ok(()));
        assert_eq!(with_timeout(50 * MS, check), Ok(()));
        word(&first)
    });
}

/// The new token takes over the key of the one that fired.
#[test]
fn dropping_a_token_as_it_fires_leaves_other_timers_alone() {
    explore(|| {
        let old = Token::root().child_with_timeout(MS);
        advance(2 * MS);
        let new = Token::root().child_with_timeout(MS);
        drop(old);
        advance(2 * MS);
        assert_budget(until_stopped(&new), MS);
    });
}

#[test]
fn a_token_that_outlives_its_scope_still_fires() {
    explore(|| {
        let token = spawn(|| with_timeout(MS, Token::inherit)).join().unwrap();
        advance(2 * MS);
        assert_budget(until_stopped(&token), MS);
    });
}

#[test]
fn a_zero_timeout_is_stopped_even_if_the_watchdog_is_late() {
    explore(|| {
        with_timeout(MS, || {
            advance(2 * MS);
            assert_budget(with_timeout(Duration::ZERO, check).unwrap_err(), MS);
        });
    });
}

#[test]
fn a_cancel_after_the_deadline_is_not_the_cause_even_if_the_watchdog_is_late() {
    explore(|| {
        let parent = Token::root();
        let child = parent.child_with_timeout(MS);
        advance(2 * MS);
        parent.cancel();
        assert_budget(child.check().unwrap_err(), MS);
    });
}

#[test]
fn a_cancel_in_the_tick_that_fires_leaves_one_cause() {
    reach(words(["cancelled", "timeout"]), || {
        let token = Token::root().child_with_timeout(MS);
        let mover = spawn(|| advance(2 * MS));
        token.cancel();
        let first = token.check();
        mover.join().unwrap();
        assert_eq!(token.child().check(), first);
        word(&first)
    });
}

/// The second scope finds the first one's timer fired, and so sets another as it is left.
#[test]
fn a_finished_scope_leaves_no_timer_at_its_far_deadline() {
    explore(|| {
        for _ in 0..2 {
            with_timeout(60 * IDLE, || ());
            let after_the_timer = Token::root().child_with_timeout(IDLE);
            advance(IDLE + MS);
            until_stopped(&after_the_timer);
        }
        assert_eq!(crate::watchdog::counters().fired, 4);
    });
}
