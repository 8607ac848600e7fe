//! Deadlines and cancellation for synchronous code, with no async runtime.
//!
//! One scope bounds everything under it: loops, sockets, name lookups, sub-tasks, child processes,
//! database calls and HTTP. A scope *stops* when its deadline passes or it is cancelled.
//!
//! ```
//! use hardstop::{Error, check, with_timeout};
//! use std::time::Duration;
//!
//! fn search() -> Result<u64, Error> {
//!     loop {
//!         check()?;
//!         // ...one step of the work...
//!     }
//! }
//!
//! let error = with_timeout(Duration::from_millis(10), search).unwrap_err();
//! println!("{error}"); // timed out after 10ms (set at src/main.rs:11:13)
//! ```
//!
//! # Three ways to stop work
//!
//! | The work is | Use | At the deadline |
//! |---|---|---|
//! | your own loop | [`check`] | the next check fails |
//! | blocked on something with a kill switch | `net`, `io`, `process`, [`channel`], [`sync`], [`interrupt_with`] | the call is woken, and fails |
//! | foreign code that cannot be stopped | [`call`], [`Pool`] | the caller leaves; the helper stays counted |
//!
//! A [`Token`] is a scope as a value: cancel it from another thread, or carry it to one.
//! [`thread`] starts sub-tasks that inherit the scope, and [`testing`] has a manual clock.
//!
//! A scope does not stop a std or foreign blocking call, and does not reach a thread that was
//! started by [`std::thread::spawn`]. Use [`call`] for the first, and [`Token::inherit`] for the
//! second.
//!
//! # Features
//!
//! None is on by default.
//!
//! | Feature | Adds |
//! |---|---|
//! | `client` | a `ureq` agent whose requests obey the scope |
//! | `fetch` | a fetcher with one budget per page, robots.txt and polite crawling |
//! | `server` | an HTTP/1.1 server whose processing timeout always answers |
//! | `enough` | `enough::Stop` for [`Token`] |

#![cfg_attr(docsrs, feature(doc_cfg))]
// Windows builds leave out the layers that use some of the core's internals.
#![cfg_attr(not(unix), allow(dead_code, unused_imports))]

mod backoff;
mod diagnostics;
#[cfg(feature = "enough")]
mod enough;
mod error;
mod interrupt;
#[cfg(all(doctest, unix))]
mod manual;
#[cfg(all(test, hardstop_loom))]
mod models;
mod panics;
mod pool;
mod primitives;
mod scope;
mod sys;
mod watchdog;

pub mod channel;
#[cfg(feature = "client")]
pub mod client;
#[cfg(feature = "fetch")]
pub mod fetch;
pub mod io;
pub mod net;
pub mod process;
#[cfg(feature = "server")]
pub mod server;
pub mod sync;
pub mod testing;
pub mod thread;

pub use error::{Cancelled, Error, Resource, Saturated, Timeout};
pub use interrupt::{interrupt, interrupt_with};
pub use pool::{Pool, PoolBuilder, PoolStats, StuckCall, Task, call};
pub use scope::{
    CancelGuard, Lease, Stats, Token, WaitForStop, check, deadline, now, remaining, shield, sleep,
    stats, with_deadline, with_timeout, with_timeout_from,
};
