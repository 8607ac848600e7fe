//! The current scope: deadlines, nesting, shields and errors.

mod support;

use std::cell::RefCell;
use std::panic::catch_unwind;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{io, thread};

use hardstop::testing::Clock;
use hardstop::{Error, Token, check, deadline, remaining, shield, sleep};
use hardstop::{with_deadline, with_timeout};
use support::*;

/// Ends only when the watchdog raises the flag: `check` never reads the clock by itself.
fn spin() -> Result<(), Error> {
    let start = Instant::now();
    loop {
        check()?;
        assert!(start.elapsed() < PATIENCE, "the deadline was lost");
    }
}

#[test]
fn with_no_scope_nothing_stops() {
    assert_eq!((check(), deadline(), remaining()), (Ok(()), None, Ok(None)));
    assert_eq!(ends_after(MS, || sleep(MS)), Ok(()));
}

#[test]
fn a_busy_loop_stops_and_never_early() {
    for micros in [1, 15, 17, 100, 999, 1100, 20_000, 70_000] {
        let budget = Duration::from_micros(micros);
        let result = ends_after(budget, || with_timeout(budget, spin));
        assert_eq!(timeout(result).budget(), budget);
    }
}

#[test]
fn a_sleep_ends_at_the_deadline_or_at_its_own_end() {
    timeout(ends_after(20 * MS, || {
        with_timeout(20 * MS, || sleep(HOUR))
    }));
    assert_eq!(
        ends_after(5 * MS, || with_timeout(HOUR, || sleep(5 * MS))),
        Ok(())
    );
}

#[test]
fn zero_and_past_deadlines_are_stopped_from_the_start() {
    assert_eq!(
        timeout(with_timeout(Duration::ZERO, check)).budget(),
        Duration::ZERO
    );
    // On Windows, no instant is earlier than the boot.
    let past = Instant::now() - SECOND;
    with_deadline(past, || {
        assert_eq!(timeout(check()).budget(), Duration::ZERO);
        assert_eq!(deadline(), Some(past));
        timeout(remaining());
        timeout(sleep(Duration::ZERO));
    });
    timeout(Token::root().child_with_deadline(past).check());
    timeout(Token::root().child_with_timeout(Duration::ZERO).check());
}

#[test]
fn enormous_durations_are_never() {
    for forever in [
        Duration::MAX,
        Duration::from_secs(u64::MAX / 2),
        Duration::from_nanos(u64::MAX),
    ] {
        with_timeout(forever, || {
            assert_eq!((check(), deadline()), (Ok(()), None))
        });
        assert_eq!(Token::root().child_with_timeout(forever).deadline(), None);
        timeout(with_timeout(MS, || sleep(forever)));
    }
    let centuries = HOUR * 24 * 365 * 250;
    assert!(with_timeout(centuries, remaining).unwrap().unwrap() > centuries - HOUR);
    assert_eq!(Token::root().child_with_timeout(centuries).check(), Ok(()));
}

#[test]
fn a_timer_left_by_a_finished_scope_does_not_stop_a_later_one() {
    with_timeout(2 * MS, || ());
    let result = ends_after(50 * MS, || with_timeout(50 * MS, spin));
    assert_eq!(timeout(result).budget(), 50 * MS);
}

#[test]
fn a_short_deadline_armed_after_a_long_one_fires_first() {
    with_timeout(HOUR, || {
        let long = Token::root().child_with_timeout(HOUR);
        timeout(ends_after(10 * MS, || with_timeout(10 * MS, spin)));
        assert_eq!((check(), long.check()), (Ok(()), Ok(())));
    });
}

#[test]
fn an_outer_deadline_still_fires_after_inner_scopes_came_and_went() {
    let result = ends_after(60 * MS, || {
        with_timeout(60 * MS, || {
            timeout(with_timeout(MS, spin));
            with_timeout(5 * MS, || ());
            shield(|| with_timeout(HOUR, remaining)).unwrap();
            spin()
        })
    });
    assert_eq!(timeout(result).budget(), 60 * MS);
}

#[test]
fn an_outer_deadline_that_passes_inside_a_shield_is_seen_after_it() {
    with_timeout(5 * MS, || {
        assert_eq!(
            shield(|| with_timeout(HOUR, || sleep(30 * MS).and(check()))),
            Ok(())
        );
        timeout(check());
    });
}

#[test]
fn a_stopped_scope_stays_stopped_with_its_first_cause() {
    let token = Token::root();
    token.run(|| {
        with_timeout(MS, || {
            let first = spin().unwrap_err();
            token.cancel();
            let later = [
                check(),
                sleep(HOUR),
                remaining().map(drop),
                with_timeout(HOUR, check),
                with_timeout(Duration::ZERO, check),
                with_deadline(Instant::now() - SECOND, check),
                Token::root().run(check),
                Token::inherit().check(),
            ];
            assert_eq!(later.to_vec(), vec![Err(first); 8]);
        });
        cancelled(check());
    });
}

#[test]
fn the_earlier_cause_wins_even_if_nobody_looked_in_between() {
    let token = Token::root();
    let deadline_first = token.run(|| {
        with_timeout(MS, || {
            thread::sleep(5 * MS);
            token.cancel();
            check()
        })
    });
    timeout(deadline_first);

    let token = Token::root();
    token.cancel();
    let cancel_first = token.run(|| {
        with_timeout(MS, || {
            thread::sleep(5 * MS);
            check()
        })
    });
    cancelled(cancel_first);
}

#[test]
fn whoever_sees_the_deadline_pass_stops_the_scope_for_all() {
    for _ in 0..200 {
        with_timeout(Duration::from_micros(50), || {
            let inherited = Token::inherit();
            while let Ok(left) = remaining() {
                assert!(left.unwrap() > Duration::ZERO);
            }
            assert_eq!(timeout(check()), timeout(inherited.check()));
        });
    }
}

#[test]
fn a_looser_child_reports_its_parents_budget_and_line() {
    let line = line!() + 1;
    let result = with_timeout(10 * MS, || {
        let outer = deadline();
        with_timeout(SECOND, || {
            assert_eq!(deadline(), outer);
            sleep(HOUR)
        })
    });
    let message = result.clone().unwrap_err().to_string();
    let timeout = timeout(result);
    assert_eq!((timeout.budget(), timeout.is_idle()), (10 * MS, false));
    assert_eq!(
        (timeout.location().file(), timeout.location().line()),
        (file!(), line)
    );
    assert!(message.contains("10ms") && message.contains(&format!("{}:{line}", file!())));
}

#[test]
fn a_stop_never_flows_up() {
    let clock = Clock::new();
    clock.run(|| {
        with_timeout(HOUR, || {
            with_timeout(SECOND, || {
                clock.advance(SECOND);
                timeout(check());
            });
            Token::inherit().cancel();
            assert_eq!(remaining(), Ok(Some(HOUR - SECOND)));
        });
    });
}

#[test]
fn a_shield_hides_cancels_and_deadlines_until_it_ends() {
    let token = Token::root();
    token.cancel();
    token.run(|| {
        with_timeout(Duration::ZERO, || {
            shield(|| {
                assert_eq!((check(), deadline()), (Ok(()), None));
                assert_eq!(Token::inherit().check(), Ok(()));
                timeout(with_timeout(MS, spin));
            });
            cancelled(check());
        });
    });
}

#[test]
fn a_scope_returns_what_its_closure_returned_even_when_stopped() {
    assert_eq!(with_timeout(Duration::ZERO, || 42), 42);
}

#[test]
fn a_panic_restores_the_enclosing_scope() {
    with_timeout(HOUR, || {
        let outer = deadline();
        let stopped = Token::root();
        stopped.cancel();
        let unwinds = || with_timeout(Duration::ZERO, || stopped.run(|| panic!("planned")));
        assert!(catch_unwind(unwinds).is_err());
        assert_eq!((check(), deadline()), (Ok(()), outer));
    });
}

#[test]
fn scopes_work_in_thread_local_destructors() {
    struct OnExit(mpsc::Sender<[Result<(), Error>; 3]>);

    impl Drop for OnExit {
        fn drop(&mut self) {
            let timed = with_timeout(5 * MS, || with_timeout(HOUR, spin));
            let token = Token::root();
            let cancel = token.run(|| {
                token.cancel();
                check()
            });
            self.0.send([timed, cancel, check()]).unwrap();
        }
    }

    thread_local! {
        static BEFORE: RefCell<Option<OnExit>> = const { RefCell::new(None) };
        static AFTER: RefCell<Option<OnExit>> = const { RefCell::new(None) };
    }

    // One is destroyed before the crate's own state and one after, whatever the order is.
    let (sender, results) = mpsc::channel();
    let thread = thread::spawn(move || {
        BEFORE.set(Some(OnExit(sender.clone())));
        with_timeout(HOUR, || ());
        AFTER.set(Some(OnExit(sender)));
    });
    thread.join().unwrap();
    for _ in 0..2 {
        let [timed, cancel, outside] = results.recv().unwrap();
        assert_eq!(timeout(timed).budget(), 5 * MS);
        cancelled(cancel);
        assert_eq!(outside, Ok(()));
    }
}

#[test]
fn a_stop_survives_a_trip_through_io_error_and_is_never_one_that_callers_retry() {
    #[derive(Debug, thiserror::Error)]
    #[error("the request failed")]
    struct Wrapper(#[source] io::Error);

    let expired = with_timeout(Duration::ZERO, check).unwrap_err();
    let token = Token::root();
    token.cancel();
    let kinds = [io::ErrorKind::TimedOut, io::ErrorKind::Other];
    for (stop, kind) in [expired, token.wait()].into_iter().zip(kinds) {
        let error = io::Error::from(stop.clone());
        assert_eq!(error.kind(), kind);
        assert_eq!(Error::find(&Wrapper(io::Error::other(error))), Some(&stop));
    }
    assert_eq!(Error::find(&io::Error::from(io::ErrorKind::TimedOut)), None);
}

#[test]
fn a_cancel_reason_cannot_break_a_log_line() {
    let token = Token::root();
    token.cancel_with("it's\nforged");
    assert_eq!(token.wait().to_string(), r"cancelled: it's\nforged");
    assert_eq!(cancelled(token.check()).unwrap(), "it's\nforged");
}

#[test]
fn a_stop_is_found_behind_wrappers_that_pass_on_only_its_source() {
    #[derive(Debug, thiserror::Error)]
    enum Wrapper {
        #[error(transparent)]
        Ours(Error),
        #[error(transparent)]
        Io(io::Error),
        #[error(transparent)]
        Shared(std::sync::Arc<dyn std::error::Error + Send + Sync>),
        #[error(transparent)]
        Any(anyhow::Error),
    }

    let stop = with_timeout(Duration::ZERO, check).unwrap_err();
    let io = || io::Error::from(stop.clone());
    for wrapper in [
        Wrapper::Ours(stop.clone()),
        Wrapper::Io(io()),
        Wrapper::Io(io::Error::other(Wrapper::Io(io()))),
        Wrapper::Shared(std::sync::Arc::new(io())),
        Wrapper::Any(stop.clone().into()),
    ] {
        assert_eq!(Error::find(&wrapper), Some(&stop), "{wrapper:?}");
        let report = format!("{:#}", anyhow::Error::from(wrapper));
        assert_eq!(report, format!("{stop}: stopped by hardstop"));
    }
    assert_eq!(Error::find(&Box::new(stop.clone())), Some(&stop));
}
