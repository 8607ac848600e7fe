//! Feature `tracing`: the caller's span follows its work, and a stop is recorded as an event.
//!
//! `tests/pool/spans.rs` has the cases that are about a pool's queue and about name lookups.

#![cfg(feature = "tracing")]

mod support;

use std::fmt::Debug;
use std::sync::{Arc, Barrier, Mutex, mpsc};
use std::thread::{self, ThreadId};
use std::time::Duration;

use hardstop::thread::{race, scope, try_map};
use hardstop::{Error, Pool, Token, check, interrupt_with, sleep, with_timeout};
use support::*;
use tracing::field::Field;
use tracing::{Event, Span, Subscriber, info_span};
use tracing_subscriber::Registry;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;

#[derive(Debug, PartialEq)]
struct Recorded {
    cause: String,
    span: Option<&'static str>,
    thread: ThreadId,
}

/// Keeps hardstop's events.
#[derive(Clone, Default)]
struct Recorder(Arc<Mutex<Vec<Recorded>>>);

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Recorder {
    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        assert_eq!(event.metadata().target(), "hardstop");
        let mut cause = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            if field.name() == "cause" {
                cause = format!("{value:?}");
            }
        });
        self.0.lock().unwrap().push(Recorded {
            cause,
            span: context.event_span(event).map(|span| span.name()),
            thread: thread::current().id(),
        });
    }
}

/// Runs `work` in a span named "request", under a subscriber that only this thread has.
fn in_request<T>(work: impl FnOnce() -> T) -> (T, Vec<Recorded>) {
    let recorder = Recorder::default();
    let subscriber = Registry::default().with(recorder.clone());
    let request = || info_span!("request").in_scope(work);
    let value = tracing::subscriber::with_default(subscriber, request);
    let events = recorder.0.lock().unwrap().drain(..).collect();
    (value, events)
}

fn span_name() -> Option<&'static str> {
    Span::current().metadata().map(|span| span.name())
}

/// The event that this thread records for `cause` in the request.
fn seen_here(cause: &Error) -> Recorded {
    Recorded {
        cause: cause.to_string(),
        span: Some("request"),
        thread: thread::current().id(),
    }
}

#[test]
fn a_helper_runs_in_its_callers_span_and_keeps_nothing_of_it() {
    let pool = Pool::new(1);
    let (seen, _) = in_request(|| pool.call(HOUR, span_name));
    assert_eq!(seen, Ok(Some("request")));
    assert_eq!(pool.call(HOUR, span_name), Ok(None));
}

#[test]
fn the_threads_of_try_map_and_race_run_in_the_callers_span() {
    // No item passes this until each has a thread of its own.
    let all = Barrier::new(3);
    let work = |_| {
        all.wait();
        assert_eq!(span_name(), Some("request"));
        Ok::<_, Error>(())
    };
    in_request(|| {
        assert_eq!(try_map(0..3, 3, work), Ok(vec![(); 3]));
        assert_eq!(race(0..3, 3, work), Ok(Some(())));
    });
}

#[test]
fn a_scoped_thread_runs_in_the_span_that_it_was_spawned_in() {
    let (seen, _) = in_request(|| {
        scope(|threads| {
            let outer = threads.spawn(span_name);
            let inner = info_span!("step").in_scope(|| threads.spawn(span_name));
            [outer, inner].map(|thread| thread.join().unwrap())
        })
    });
    assert_eq!(seen, [Some("request"), Some("step")]);
}

#[test]
fn a_hook_runs_in_the_span_of_the_call_that_it_interrupts() {
    let ((report, reports), token) = (mpsc::channel(), Token::root());
    let hook = move || _ = report.send(span_name());
    let mut seen = None;
    let work = || {
        token.cancel();
        seen = reports.recv_timeout(PATIENCE).unwrap();
    };
    let (result, _) = in_request(|| token.run(|| interrupt_with(hook, work)));
    cancelled(result);
    assert_eq!(seen, Some("request"));
}

#[test]
fn a_timeout_is_recorded_once_in_the_span_that_saw_it() {
    let (result, events) = in_request(|| {
        with_timeout(10 * MS, || {
            timeout(sleep(HOUR));
            timeout(with_timeout(HOUR, check));
            check()
        })
    });
    assert_eq!(events, [seen_here(&cause(result))]);
}

#[test]
fn a_cancel_is_recorded_by_the_work_and_not_by_whoever_cancelled() {
    let token = Token::root();
    let (result, events) = in_request(|| {
        thread::scope(|threads| {
            threads.spawn(|| token.cancel_with("the user left"));
            token.run(|| sleep(HOUR))
        })
    });
    assert_eq!(events, [seen_here(&cause(result))]);
}

#[test]
fn a_wait_for_a_lock_records_its_stop() {
    let mutex = hardstop::sync::Mutex::new(());
    let _held = mutex.lock().unwrap();
    let (result, events) = in_request(|| with_timeout(10 * MS, || mutex.lock()));
    assert_eq!(events, [seen_here(&cause(result))]);
}

#[test]
fn work_that_ends_in_time_records_nothing() {
    let (result, events) = in_request(|| {
        with_timeout(HOUR, || {
            try_map(0..3, 3, |_| sleep(Duration::ZERO))?;
            hardstop::call(HOUR, || ())
        })
    });
    assert_eq!((result, events), (Ok(()), vec![]));
}
