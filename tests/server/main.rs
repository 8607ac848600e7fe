//! The HTTP server, over loopback.

#![cfg(feature = "server")]

mod budgets;
mod client;
mod departures;
mod limits;
mod linux;
mod protocol;
mod shutdown;
mod streams;
#[path = "../support/mod.rs"]
mod support;
mod timeouts;
