//! Locks, atomics, threads and time: std's, or loom's under `--cfg hardstop_loom`.
//!
//! Everything that takes part in a concurrent protocol comes from here, so the loom models run the
//! shipped code. `Arc` and `Weak` are always std's, because loom has no `Weak`.

#[cfg_attr(hardstop_loom, path = "modelled.rs")]
#[cfg_attr(not(hardstop_loom), path = "native.rs")]
mod backend;
mod signal;
mod time;

pub(crate) use crate::sys::fork::{Generation, PerProcess};
pub(crate) use backend::*;
pub(crate) use signal::Signal;
pub(crate) use time::Time;
