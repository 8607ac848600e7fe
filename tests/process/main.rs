//! Child processes. `portable` runs on every system, and the rest need Linux's `/proc` and tools.

#[path = "../support/mod.rs"]
mod support;
#[cfg(target_os = "linux")]
#[path = "../terminal/mod.rs"]
mod terminal;

#[cfg(target_os = "linux")]
mod linux;
mod portable;
