//! The manual clock, against the threads that use it.

use super::{MS, explore, reach, spawn_with, word, words};
use crate::testing::Clock;
use crate::{Token, sleep};

#[test]
fn each_of_two_advances_returns_only_when_its_due_scopes_have_stopped() {
    explore(|| {
        let clock = Clock::new();
        let [first, second] =
            [MS, 2 * MS].map(|it| clock.run(|| Token::root().child_with_timeout(it)));
        let step = |(clock, first): (Clock, Token)| {
            clock.advance(MS);
            assert!(first.is_stopped());
        };
        let other = spawn_with(&(clock.clone(), first.clone()), step);
        step((clock, first));
        other.join().unwrap();
        assert!(second.is_stopped());
    });
}

#[test]
fn a_scope_armed_during_an_advance_stops_if_it_is_due() {
    reach(words(["ok", "timeout"]), || {
        let clock = Clock::new();
        let mover = spawn_with(&clock, |clock| clock.advance(MS));
        let token = clock.run(|| Token::root().child_with_timeout(MS));
        mover.join().unwrap();
        assert_eq!(token.is_stopped(), token.deadline() <= Some(clock.now()));
        word(&token.check())
    });
}

#[test]
fn a_sleep_that_was_waited_for_ends_at_the_next_advance() {
    explore(|| {
        let clock = Clock::new();
        let sleeper = spawn_with(&clock, |clock| {
            clock.run(|| sleep(MS).and_then(|()| sleep(MS)))
        });
        for _ in 0..2 {
            clock.wait_for_sleepers(1).unwrap();
            clock.advance(MS);
        }
        assert_eq!(sleeper.join().unwrap(), Ok(()));
    });
}

#[test]
fn a_sleep_whose_end_races_a_cancel_returns() {
    reach(words(["ok", "cancelled"]), || {
        let clock = Clock::new();
        let token = clock.run(Token::root);
        let sleeper = spawn_with(&token, |token| token.run(|| sleep(MS)));
        clock.advance(MS);
        token.cancel();
        word(&sleeper.join().unwrap())
    });
}

/// The second timer has the first one's target, and may take over its key during the advance.
#[test]
fn a_second_sleep_on_one_signal_keeps_its_timer() {
    explore(|| {
        let clock = Clock::new();
        let sleeper = spawn_with(&clock, |clock| {
            let signal = std::sync::Arc::default();
            let until = || crate::scope::clock().now().plus(MS);
            let sleep = || crate::scope::sleep_until(&signal, until(), || false);
            clock.run(|| sleep().and_then(|()| sleep()))
        });
        for _ in 0..2 {
            clock.wait_for_sleepers(1).unwrap();
            clock.advance(MS);
        }
        assert_eq!(sleeper.join().unwrap(), Ok(()));
    });
}
