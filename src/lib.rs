//! Deadlines and cancellation for synchronous code, with no async runtime.
//!
//! One scope bounds everything under it: database calls, loops, sockets, name lookups, sub-tasks,
//! child processes and HTTP. A scope *stops* when its deadline passes or it is cancelled.
//!
//! On Linux, [`interrupt`] ends a blocking call in a library that knows nothing of this crate:
//!
//! ```
//! use hardstop::{interrupt, with_timeout};
//! use std::{io::Read, net::TcpListener, net::TcpStream, time::Duration};
//!
//! # if cfg!(not(target_os = "linux")) { return Ok(()); }
//! let silent = TcpListener::bind("127.0.0.1:0")?; // a server that never answers
//! let mut client = TcpStream::connect(silent.local_addr()?)?; // or a redis::Connection, or ...
//! let reply = with_timeout(Duration::from_millis(10), || {
//!     interrupt(|| client.read_to_end(&mut Vec::new()))
//! });
//! // timed out after 10ms (set at src/main.rs:7:17) while waiting on 127.0.0.1:40213
//! println!("{}", reply.unwrap_err());
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! # Ways to stop work
//!
//! | The work is | Use | At the deadline |
//! |---|---|---|
//! | a library that waits on a connection or a child | [`interrupt`] | that is cut, and the call fails |
//! | your own loop | [`check`] | the next check fails |
//! | your own blocking call | `net`, `io`, `process`, [`channel`], [`sync`], [`sleep`] | the call is woken, and fails |
//! | a library with a kill switch | [`interrupt_with`] | the switch is pressed |
//! | anything else | [`call`], [`Pool`] | the caller leaves; the work runs on |
//!
//! [`interrupt`] cannot cut a name lookup, a lock, a sleep, a file or a computation, and on other
//! systems it cuts nothing. Where the caller must leave on time whatever the work does, use a pool
//! with [`PoolBuilder::interrupt`].
//!
//! A [`Token`] is a scope as a value: cancel it from another thread, or carry it to one.
//! [`thread`] starts sub-tasks that inherit the scope, and [`testing`] has a manual clock.
//!
//! A scope alone does not stop a std or foreign blocking call, and does not reach a thread that was
//! started by [`std::thread::spawn`]. Use [`interrupt`] or [`call`] for the first, and
//! [`Token::inherit`] for the second.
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
//! | `tracing` | the caller's span on helpers, sub-tasks, hooks and fetch workers; an event for each stop |
//! | `enough` | `enough::Stop` for [`Token`] |

#![cfg_attr(docsrs, feature(doc_cfg))]
// Some internals serve only what Windows, or a build for loom, leaves out.
#![cfg_attr(any(not(unix), hardstop_loom), allow(dead_code, unused_imports))]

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
