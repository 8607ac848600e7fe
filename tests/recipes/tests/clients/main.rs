//! The recipes for clients, against real servers where there is one to be had.

#![cfg(target_os = "linux")]

mod others;
mod postgres;
mod redis;
mod servers;
mod sqlite;
#[path = "../../../support/mod.rs"]
mod support;
mod unmodified;

use std::thread;

use hardstop::{Error, Token, with_timeout};
use support::*;

type Outcome<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[track_caller]
fn stop_behind<T>(outcome: Outcome<T>) -> Error {
    let Err(error) = outcome else {
        panic!("expected a stop, got a success")
    };
    let found = Error::find(&*error).cloned();
    found.unwrap_or_else(|| panic!("expected a stop, got {error:?}"))
}

/// Runs `work` under a deadline, which must be what ends it. Gives the error's text.
#[track_caller]
fn times_out<T>(work: impl FnOnce() -> Outcome<T>) -> String {
    let outcome = ends_after(300 * MS, || with_timeout(300 * MS, work));
    let stop = stop_behind(outcome);
    assert!(matches!(stop, Error::Timeout(_)), "{stop}");
    stop.to_string()
}

/// Cancels `work` once `is_waiting` holds, and asserts that the cancel is what ends it.
#[track_caller]
fn cancel_when<T>(is_waiting: impl FnMut() -> bool + Send, work: impl FnOnce() -> Outcome<T>) {
    let token = Token::root();
    thread::scope(|threads| {
        threads.spawn(|| {
            let _on_drop = token.cancel_on_drop();
            eventually(is_waiting);
        });
        let stop = stop_behind(token.run(work));
        assert!(matches!(stop, Error::Cancelled(_)), "{stop}");
    });
}
