//! Deadlines and cancellation for synchronous code.

#![cfg_attr(docsrs, feature(doc_cfg))]
// Windows builds leave out the layers that use some of the core's internals.
#![cfg_attr(not(unix), allow(dead_code, unused_imports))]

mod error;
#[cfg(all(test, hardstop_loom))]
mod models;
mod panics;
mod pool;
mod primitives;
mod scope;
mod sys;
mod watchdog;

#[cfg(unix)]
pub mod io;
#[cfg(unix)]
pub mod net;
pub mod testing;

pub use error::{Cancelled, Error, Saturated, Timeout};
pub use pool::{Pool, PoolBuilder, PoolStats, Task, call};
pub use scope::{
    CancelGuard, Stats, Token, WaitForStop, check, deadline, remaining, shield, sleep, stats,
    with_deadline, with_timeout,
};
