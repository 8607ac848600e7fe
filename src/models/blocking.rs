//! Hooks against their callers, and the dispatcher.
//!
//! The dispatcher's threads outlive a model's closure, and loom fails a model in which a wait never
//! ends. So "the hook is called" is modelled as work that waits for it.

use std::sync::Arc;
use std::time::Duration;

use loom::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use super::{advance, explore, spawn};
use crate::primitives::{Signal, Time};
use crate::watchdog::dispatch;
use crate::{Token, interrupt_with};

#[derive(Clone, Default)]
struct Event(Arc<(AtomicBool, Signal)>);

impl Event {
    fn set(&self) {
        self.0.0.store(true, Relaxed);
        self.0.1.notify();
    }

    fn wait(&self) {
        self.0.1.wait_until(Time::NEVER, || self.0.0.load(Relaxed));
    }
}

fn cancel_soon(token: &Token) -> loom::thread::JoinHandle<()> {
    let token = token.clone();
    spawn(move || token.cancel())
}

#[test]
fn a_hook_has_finished_or_never_runs_once_its_call_returns() {
    explore(|| {
        let (token, steps) = (Token::root(), Arc::new(AtomicUsize::new(0)));
        let (counted, returned) = (steps.clone(), Arc::new(AtomicBool::new(false)));
        let has_returned = returned.clone();
        let hook = move || {
            counted.fetch_add(1, Relaxed);
            assert!(!has_returned.load(Relaxed));
            counted.fetch_add(1, Relaxed);
        };
        let canceller = cancel_soon(&token);
        let result = token.run(|| interrupt_with(hook, || ()));
        returned.store(true, Relaxed);
        assert_eq!(Arc::strong_count(&steps), 1, "the hook has been dropped");
        match steps.load(Relaxed) {
            0 => {}
            steps => assert!(steps == 2 && result.is_err()),
        }
        canceller.join().unwrap();
    });
}

#[test]
fn a_stop_at_any_moment_reaches_the_hook() {
    explore(|| {
        let (token, called) = (Token::root(), Event::default());
        let (canceller, call) = (cancel_soon(&token), called.clone());
        let result = token.run(|| interrupt_with(move || call.set(), || called.wait()));
        assert!(result.is_err());
        canceller.join().unwrap();
    });
}

#[test]
fn a_dispatched_job_never_waits_behind_another() {
    explore(|| {
        let (second_ran, first_ended) = (Event::default(), Event::default());
        let (awaited, end) = (second_ran.clone(), first_ended.clone());
        dispatch::run(move || {
            awaited.wait();
            end.set();
        });
        dispatch::run(move || second_ran.set());
        first_ended.wait();
    });
}

#[test]
fn a_job_dispatched_as_the_idle_thread_exits_runs() {
    explore(|| {
        for _ in 0..2 {
            let ran = Event::default();
            let run = ran.clone();
            dispatch::run(move || run.set());
            ran.wait();
            advance(Duration::from_secs(3600));
        }
    });
}
