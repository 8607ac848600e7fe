//! Blocking on descriptors that must survive a stop.

pub(crate) mod wait;
