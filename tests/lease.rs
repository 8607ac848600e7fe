//! `Lease`: a deadline that moves.

mod support;

use std::thread;
use std::time::Duration;

use hardstop::testing::Clock;
use hardstop::{Lease, Token, check, sleep, with_timeout};
use support::*;

const NANOSECOND: Duration = Duration::from_nanos(1);

#[test]
fn a_lease_stops_exactly_one_period_after_its_last_renewal_and_stays_stopped() {
    let clock = Clock::new();
    let (lease, line) = (clock.run(|| Lease::new(HOUR)), line!());
    for _ in 0..100 {
        clock.advance(HOUR - NANOSECOND);
        assert_eq!(lease.clone().renew(), Ok(()));
    }
    clock.advance(HOUR - NANOSECOND);
    assert_eq!(lease.token().check(), Ok(()));
    clock.advance(NANOSECOND);
    let stop = timeout(lease.token().check());
    assert_eq!((stop.is_idle(), stop.budget()), (true, HOUR));
    assert_eq!(
        (stop.location().file(), stop.location().line()),
        (file!(), line)
    );
    assert_eq!(timeout(lease.renew()), stop);
}

#[test]
fn a_lease_wakes_a_blocked_call_in_real_time() {
    let stop = ends_after(20 * MS, || Lease::new(20 * MS).token().run(|| sleep(HOUR)));
    assert!(timeout(stop).is_idle());
}

#[test]
fn renewals_from_other_threads_keep_a_waiter_alive_until_they_end() {
    let lease = Lease::new(SECOND);
    let renew = || {
        for _ in 0..15 {
            thread::sleep(100 * MS);
            lease.renew().unwrap();
        }
    };
    let stop = ends_after(2500 * MS, || {
        thread::scope(|threads| {
            threads.spawn(renew);
            threads.spawn(renew);
            lease.token().run(|| sleep(HOUR))
        })
    });
    assert!(timeout(stop).is_idle());
}

#[test]
fn a_lease_is_a_child_of_the_current_scope_and_stops_nothing_above_it() {
    let clock = Clock::new();
    clock.run(|| {
        with_timeout(3 * HOUR, || {
            let (short, long) = (Lease::new(HOUR), Lease::new(4 * HOUR));
            assert_eq!(short.token().deadline(), hardstop::deadline());
            clock.advance(HOUR);
            assert!(timeout(short.renew()).is_idle());
            assert_eq!((check(), long.renew()), (Ok(()), Ok(())));
            clock.advance(2 * HOUR);
            assert!(!timeout(long.renew()).is_idle());
        });
    });
    let lease = Lease::new(HOUR);
    assert_eq!(lease.token().deadline(), None);
    lease.token().cancel();
    cancelled(lease.renew());
}

#[test]
fn a_token_expires_though_its_lease_has_been_dropped() {
    let clock = Clock::new();
    let token: Token = clock.run(|| Lease::new(HOUR)).token().child();
    clock.advance(HOUR);
    assert!(timeout(token.check()).is_idle());
}

#[test]
fn a_zero_period_is_stopped_from_the_start_and_an_enormous_one_never_stops() {
    let zero = Lease::new(Duration::ZERO);
    assert!(timeout(zero.token().check()).is_idle());
    timeout(zero.renew());

    let clock = Clock::new();
    for period in [Duration::MAX, Duration::from_secs(u64::MAX / 2)] {
        let lease = clock.run(|| Lease::new(period));
        clock.advance(Duration::MAX);
        assert_eq!(
            (lease.renew(), Lease::new(period).renew()),
            (Ok(()), Ok(()))
        );
    }
}
