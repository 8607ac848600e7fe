//! Calls into the operating system, and the crate's only `unsafe`.

#![allow(unsafe_code)]

pub(crate) mod cache;
pub(crate) mod child;
pub(crate) mod fork;
#[cfg(unix)]
pub(crate) mod nonblocking;
#[cfg(unix)]
pub(crate) mod processes;
pub(crate) mod queues;
pub(crate) mod readiness;
#[cfg(feature = "server")]
pub(crate) mod receive;
pub(crate) mod scheduler;
pub(crate) mod socket;
pub(crate) mod threads;
pub(crate) mod wakeup;
