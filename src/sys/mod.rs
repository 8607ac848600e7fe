//! Calls into the operating system, and the crate's only `unsafe`.

#![allow(unsafe_code)]

#[cfg(unix)]
pub(crate) mod bell;
#[cfg(unix)]
pub(crate) mod nowait;
#[cfg(unix)]
pub(crate) mod processes;
#[cfg(unix)]
pub(crate) mod queues;
mod scheduler;
#[cfg(unix)]
pub(crate) mod socket;
pub(crate) mod threads;

pub(crate) use scheduler::wake_punctually;
