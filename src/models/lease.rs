//! Renewing a lease, against its timer and against other renewals.

use super::{
    MS, advance, explore, reach, reach_within, spawn, spawn_with, until_stopped, word, words,
};
use crate::testing::Clock;
use crate::{Error, Lease, Token};

#[test]
fn a_renewal_that_succeeds_as_the_timer_fires_is_good_for_a_whole_period() {
    reach(words(["ok", "timeout"]), || {
        let lease = Lease::new(4 * MS);
        let witness = Token::root().child_with_timeout(5 * MS);
        advance(3 * MS);
        let mover = spawn(|| advance(3 * MS));
        let renewed = lease.renew();
        mover.join().unwrap();
        // The watchdog has been past the lease's first expiry.
        until_stopped(&witness);
        assert_eq!(lease.token().check(), renewed);
        word(&renewed)
    });
}

#[test]
fn a_lease_that_was_renewed_as_its_timer_fired_still_expires() {
    explore(|| {
        let lease = Lease::new(2 * MS);
        advance(MS);
        lease.renew().unwrap();
        advance(3 * MS / 2);
        let _ = lease.renew();
        advance(3 * MS);
        assert!(matches!(until_stopped(lease.token()), Error::Timeout(it) if it.is_idle()));
    });
}

#[test]
fn a_cancel_after_the_period_is_not_the_cause_even_if_the_watchdog_is_late() {
    for cancels_parent in [false, true] {
        explore(move || {
            let parent = Token::root();
            let lease = parent.run(|| Lease::new(MS));
            advance(2 * MS);
            let token = if cancels_parent {
                &parent
            } else {
                lease.token()
            };
            token.cancel();
            assert_eq!(word(&lease.token().check()), "timeout");
        });
    }
}

#[test]
fn two_late_renewals_both_fail() {
    reach_within(2, [()], || {
        let lease = Lease::new(MS);
        advance(2 * MS);
        let other = spawn_with(&lease, |lease| lease.renew());
        assert!(lease.renew().is_err() && other.join().unwrap().is_err());
    });
}

#[test]
fn a_renewal_against_an_advance_of_a_manual_clock_agrees_with_the_token() {
    reach(words(["ok", "timeout"]), || {
        let clock = Clock::new();
        let lease = clock.run(|| Lease::new(2 * MS));
        clock.advance(MS);
        let mover = spawn_with(&clock, |clock| clock.advance(MS));
        let renewed = lease.renew();
        mover.join().unwrap();
        assert_eq!(lease.token().check(), renewed);
        clock.advance(2 * MS);
        assert!(lease.token().is_stopped());
        word(&renewed)
    });
}
