//! Deadlines and cancellation for synchronous code.

#![cfg_attr(docsrs, feature(doc_cfg))]
// Windows builds leave out the layers that use some of the core's internals.
#![cfg_attr(not(unix), allow(dead_code, unused_imports))]

#[cfg(feature = "enough")]
mod enough;
mod error;
mod interrupt;
#[cfg(all(test, hardstop_loom))]
mod models;
mod panics;
mod pool;
mod primitives;
mod scope;
mod sys;
mod watchdog;

pub mod channel;
#[cfg(all(unix, feature = "client"))]
pub mod client;
#[cfg(all(unix, feature = "fetch"))]
pub mod fetch;
#[cfg(unix)]
pub mod io;
#[cfg(unix)]
pub mod net;
#[cfg(unix)]
pub mod process;
#[cfg(all(unix, feature = "server"))]
pub mod server;
pub mod testing;
pub mod thread;

pub use error::{Cancelled, Error, Saturated, Timeout};
pub use interrupt::*;
pub use pool::{Pool, PoolBuilder, PoolStats, Task, call};
pub use scope::{
    CancelGuard, Stats, Token, WaitForStop, check, deadline, remaining, shield, sleep, stats,
    with_deadline, with_timeout,
};
