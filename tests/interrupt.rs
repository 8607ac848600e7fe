//! `interrupt_with`: when the hook runs, where, and when it is over.

mod support;

use std::io::Read;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use hardstop::testing::Clock;
use hardstop::{Token, check, interrupt_with, with_timeout};
use support::*;

/// Reports the thread that drops it.
struct DropSpy(mpsc::Sender<thread::ThreadId>);

impl Drop for DropSpy {
    fn drop(&mut self) {
        self.0.send(thread::current().id()).unwrap();
    }
}

#[test]
fn work_that_ends_in_time_gives_its_value_and_no_hook_runs() {
    let (called, calls) = mpsc::channel();
    let hook = move || called.send(()).unwrap();
    assert_eq!(interrupt_with(hook.clone(), || 6), Ok(6));
    let token = Token::root();
    assert_eq!(token.run(|| interrupt_with(hook, || 7)), Ok(7));
    token.cancel();
    assert_eq!(calls.try_recv(), Err(mpsc::TryRecvError::Disconnected));
}

#[test]
fn a_stopped_scope_runs_neither() {
    let (ran, runs) = mpsc::channel();
    let run = move || ran.send(()).unwrap();
    timeout(with_timeout(Duration::ZERO, || {
        interrupt_with(run.clone(), run)
    }));
    assert_eq!(runs.try_recv(), Err(mpsc::TryRecvError::Disconnected));
}

#[test]
fn the_hook_runs_shielded_on_its_own_thread_and_the_call_fails() {
    let (report, reports) = mpsc::channel();
    let hook = move || _ = report.send((thread::current().name().map(str::to_owned), check()));
    let (token, mut seen) = (Token::root(), None);
    let work = || {
        token.cancel_with("enough");
        seen = reports.recv().ok();
    };
    let reason = cancelled(token.run(|| interrupt_with(hook, work)));
    assert_eq!(reason.as_deref(), Some("enough"));
    assert_eq!(seen, Some((Some("hardstop-hook".to_owned()), Ok(()))));
}

#[test]
fn the_hook_repeats_at_growing_intervals_even_on_a_manual_clock() {
    let (called, calls) = mpsc::channel();
    let (clock, mut times) = (Clock::new(), Vec::new());
    let hook = move || _ = called.send(Instant::now());
    let work = || {
        clock.advance(HOUR);
        times.extend(calls.iter().take(6));
    };
    timeout(clock.run(|| with_timeout(HOUR, || interrupt_with(hook, work))));
    for (pair, least) in times.windows(2).zip([2, 4, 8, 16, 32]) {
        assert!(pair[1] - pair[0] >= least * MS, "{times:?}");
    }
}

#[test]
fn the_hook_keeps_a_manual_clock() {
    let (report, reports) = mpsc::channel();
    let (clock, mut deadline) = (Clock::new(), None);
    let hook = move || _ = report.send(with_timeout(SECOND, hardstop::deadline));
    let work = || {
        clock.advance(HOUR);
        deadline = reports.recv().unwrap();
    };
    timeout(clock.run(|| with_timeout(HOUR, || interrupt_with(hook, work))));
    assert_eq!(deadline, Some(clock.now() + SECOND));
}

#[test]
fn a_running_hook_is_waited_for_and_dropped_by_the_caller_even_on_a_panic() {
    for panics in [false, true] {
        let ((begin, begun), (dropped, drops)) = (mpsc::channel(), mpsc::channel());
        let (finished, token) = (Arc::new(AtomicBool::new(false)), Token::root());
        let (finish, spy) = (finished.clone(), DropSpy(dropped));
        let hook = move || {
            let _owned = &spy;
            begin.send(()).unwrap();
            thread::sleep(30 * MS);
            finish.store(true, SeqCst);
        };
        let work = || {
            token.cancel();
            begun.recv().unwrap();
            assert!(!panics, "as planned");
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            token.run(|| interrupt_with(hook, work))
        }));
        assert_eq!(outcome.is_err(), panics);
        assert!(finished.load(SeqCst));
        assert_eq!(drops.try_recv(), Ok(thread::current().id()));
    }
}

#[test]
fn a_lock_that_the_work_returns_does_not_hold_up_the_hook() {
    let (lock, token) = (Arc::new(Mutex::new(())), Token::root());
    let ((begin, begun), shared) = (mpsc::channel(), lock.clone());
    let hook = move || {
        begin.send(()).unwrap();
        drop(shared.lock());
    };
    let work = || {
        let held = lock.lock().unwrap();
        token.cancel();
        begun.recv().unwrap();
        held
    };
    cancelled(token.run(|| interrupt_with(hook, work)));
}

#[test]
fn a_hook_that_panics_is_logged_and_not_repeated() {
    logged("");
    let token = Token::root();
    let work = || {
        token.cancel();
        eventually(|| !logged("only once").is_empty());
        thread::sleep(30 * MS);
    };
    cancelled(token.run(|| interrupt_with(|| panic!("only once"), work)));
    assert_eq!(logged("only once").len(), 1);
}

#[test]
fn a_hook_that_blocks_and_one_that_panics_delay_no_other_deadline() {
    let gate = Gate::default();
    let stopped_by_watchdog = |hook: Box<dyn FnMut() + Send>| {
        timeout(with_timeout(SECOND, || interrupt_with(hook, gate.work())));
    };
    thread::scope(|threads| {
        let stuck = gate.clone();
        threads.spawn(|| stopped_by_watchdog(Box::new(move || stuck.pass())));
        threads.spawn(|| stopped_by_watchdog(Box::new(|| panic!("as planned"))));
        eventually(|| gate.arrivals() == 3);

        let (near, _far) = connected();
        let mut near = hardstop::net::TcpStream::from_std(near).unwrap();
        timeout(ends_after(10 * MS, || {
            with_timeout(10 * MS, || near.read(&mut [0]))
        }));
        let (wake, woken) = mpsc::channel();
        let interrupted = || interrupt_with(move || _ = wake.send(()), || woken.recv());
        timeout(ends_after(10 * MS, || with_timeout(10 * MS, interrupted)));
        gate.open();
    });
}

#[test]
fn no_hook_runs_after_a_return_that_raced_its_deadline() {
    let faults = Arc::new(AtomicUsize::new(0));
    for round in 0..10_000 {
        let [returned, called] = [(); 2].map(|()| Arc::new(AtomicBool::new(false)));
        let (over, call, fault) = (returned.clone(), called.clone(), faults.clone());
        let hook = move || {
            call.store(true, SeqCst);
            fault.fetch_add(usize::from(over.load(SeqCst)), SeqCst);
        };
        let end = Instant::now() + Duration::from_micros(round % 250);
        let work = || while Instant::now() < end {};
        let result = with_timeout(Duration::from_micros(60), || interrupt_with(hook, work));
        returned.store(true, SeqCst);
        assert!(result.is_err() || !called.load(SeqCst));
        assert_eq!(Arc::strong_count(&called), 1, "the hook has been dropped");
    }
    assert_eq!(faults.load(SeqCst), 0);
}

#[test]
#[cfg(target_os = "linux")]
fn no_thread_starts_while_nothing_stops() {
    in_own_process(|| {
        let before = thread_names();
        let during = Token::root().run(|| interrupt_with(|| (), thread_names));
        assert_eq!(during, Ok(before));
    });
}

#[test]
#[cfg(target_os = "linux")]
fn with_no_thread_to_be_had_the_canceller_calls_the_hook() {
    use rustix::process::{Resource, Rlimit, Uid, setrlimit};

    in_own_process(|| {
        let ((wake, woken), token, gate) = (mpsc::channel(), Token::root(), Gate::default());
        let hook = move || _ = wake.send(thread::current().id());
        let (canceller_token, canceller_gate) = (token.clone(), gate.clone());
        let canceller = thread::spawn(move || {
            canceller_gate.pass();
            // The limit does not apply to root. This changes the user of this thread alone.
            let _ = rustix::thread::set_thread_uid(Uid::from_raw(65534));
            canceller_token.cancel();
        });
        let none = Rlimit {
            current: Some(0),
            maximum: Some(0),
        };
        setrlimit(Resource::Nproc, none).unwrap();
        let mut caller = None;
        let work = || {
            gate.open();
            caller = woken.recv().ok();
        };
        cancelled(token.run(|| interrupt_with(hook, work)));
        assert_eq!(caller, Some(canceller.thread().id()));
    });
}
