//! Calls into the operating system, and the crate's only `unsafe`.

#![allow(unsafe_code)]

#[cfg(unix)]
pub(crate) mod bell;
#[cfg(unix)]
pub(crate) mod child;
pub(crate) mod fork;
#[cfg(unix)]
pub(crate) mod nowait;
#[cfg(unix)]
pub(crate) mod processes;
#[cfg(unix)]
pub(crate) mod queues;
pub(crate) mod scheduler;
#[cfg(unix)]
pub(crate) mod socket;
pub(crate) mod threads;
