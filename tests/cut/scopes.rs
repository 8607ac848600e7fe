//! How `interrupt` meets scopes, shields and the crate's own waits.

use std::io;
use std::net::TcpStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;
use std::rc::Rc;
use std::time::Duration;

use hardstop::process::Runner;
use hardstop::testing::Clock;
use hardstop::{shield, with_timeout};

use crate::support::*;
use crate::*;

#[test]
fn work_that_ends_in_time_may_borrow_and_gives_its_value() {
    let (mut calls, not_send) = (0, Rc::new(6));
    let mut work = || {
        calls += 1;
        not_send.clone()
    };
    assert_eq!(*interrupt(&mut work).unwrap(), 6);
    assert_eq!(*with_timeout(HOUR, || interrupt(&mut work)).unwrap(), 6);
    assert_eq!(calls, 2);
}

#[test]
fn a_stopped_scope_runs_nothing() {
    let result = with_timeout(Duration::ZERO, || interrupt(|| panic!("it ran")));
    timeout::<(), _>(result);
}

#[test]
fn a_deadline_cuts_a_read_and_never_early() {
    let (near, far) = connected();
    let read = || with_timeout(200 * MS, || interrupt(|| read_byte(&near)));
    assert_eq!(timeout(ends_after(200 * MS, read)).budget(), 200 * MS);
    assert_reset(&far);
}

#[test]
fn a_manual_clock_cuts_a_read() {
    let (clock, (near, far)) = (Clock::new(), connected());
    let read = || {
        clock.advance(HOUR);
        read_byte(&near)
    };
    timeout(clock.run(|| with_timeout(HOUR, || interrupt(read))));
    assert_reset(&far);
}

#[test]
fn nothing_is_cut_once_it_has_returned_or_panicked() {
    let works: [fn(&Token); 4] = [
        |_| {},
        Token::cancel,
        |_| panic!("planned"),
        |token| {
            token.cancel();
            panic!("planned")
        },
    ];
    for work in works {
        let (token, (near, far)) = (Token::root(), connected());
        let reader = thread::spawn(move || {
            token.run(|| {
                let _ = catch_unwind(AssertUnwindSafe(|| interrupt(|| work(&token))));
                token.cancel();
                read_byte(near)
            })
        });
        thread::sleep(50 * MS);
        send_byte(far);
        assert_eq!(reader.join().unwrap().unwrap(), 7);
    }
}

#[test]
fn a_shielded_or_isolated_read_is_spared_and_the_next_one_is_cut() {
    let shelters: [fn(TcpStream) -> io::Result<u8>; 4] = [
        |stream| shield(|| read_byte(stream)),
        |stream| Token::root().run_isolated(|| read_byte(stream)),
        |stream| shield(|| with_timeout(HOUR, || interrupt(|| read_byte(stream))))?,
        |stream| {
            shield(|| {
                // The end of an inner shield must not end the outer one.
                shield(|| ());
                read_byte(stream)
            })
        },
    ];
    for shelter in shelters {
        let ((sheltered, sheltered_far), (exposed, exposed_far)) = (connected(), connected());
        let stopped = Stopped::start(move || (shelter(sheltered), read_byte(exposed)));
        stopped.assert_runs_on();
        send_byte(&sheltered_far);
        let ((first, second), _) = stopped.finish();
        assert_eq!(first.unwrap(), 7);
        second.unwrap_err();
        assert_reset(&exposed_far);
    }
}

#[test]
fn a_shielded_child_is_spared() {
    let (input, feeder) = io::pipe().unwrap();
    let clean_up = || shield(|| Command::new("cat").stdin(input).status());
    assert!(is_spared(clean_up, || drop(feeder)).unwrap().success());
}

#[test]
fn an_interrupt_inside_a_shield_obeys_its_own_deadline() {
    let (near, far) = connected();
    let clean_up = move || shield(|| with_timeout(200 * MS, || interrupt(|| read_byte(near))));
    let (result, _) = ends_after(200 * MS, || Stopped::start(clean_up).finish());
    timeout(result);
    assert_reset(&far);
}

#[test]
fn an_inner_deadline_cuts_only_inside_the_inner_interrupt() {
    let ((inner, _inner_far), (outer, outer_far)) = (connected(), connected());
    let (report, reports) = mpsc::channel();
    let work = move || {
        timeout(with_timeout(20 * MS, || interrupt(|| read_byte(inner))));
        report.send(()).unwrap();
        read_byte(outer)
    };
    let worker = thread::spawn(|| with_timeout(HOUR, || interrupt(work)));
    reports.recv().unwrap();
    thread::sleep(50 * MS);
    send_byte(outer_far);
    assert_eq!(worker.join().unwrap().unwrap().unwrap(), 7);
}

#[test]
fn an_outer_interrupt_still_cuts_after_an_inner_one_has_returned() {
    let ((near, far), token) = (connected(), Token::root());
    let work = || {
        assert_eq!(interrupt(|| 6), Ok(6));
        token.cancel();
        read_byte(&near)
    };
    cancelled(token.run(|| interrupt(work)));
    assert_reset(&far);
}

#[test]
fn a_wait_for_readiness_is_stopped_without_a_reset() {
    // The wait and the look are woken by the same stop, so either may come first.
    for _ in 0..100 {
        let pair = connected();
        let wait = || hardstop::io::wait_readable(&pair.0);
        timeout(with_timeout(MS, || interrupt(wait)));
        assert_works(&pair);
    }
}

#[test]
fn a_child_of_the_crates_own_keeps_its_grace() {
    let (token, (ready, announce)) = (Token::root(), io::pipe().unwrap());
    let script = "trap 'sleep 0.2; echo tidy; exit' TERM; echo >&2; while :; do sleep 0.01; done";
    let mut command = Command::new("sh");
    command.args(["-c", script]).stderr(announce);
    let mut outcome = None;
    thread::scope(|threads| {
        threads.spawn(|| {
            read_byte(&ready).unwrap();
            token.cancel();
        });
        let run = || outcome = Some(Runner::new().grace(PATIENCE).output(&mut command));
        cancelled(token.run(|| interrupt(run)));
    });
    assert_eq!(outcome.unwrap().unwrap_err().stdout(), b"tidy\n");
}
