//! Finds what another thread is blocked on, and cuts it where that can harm nobody else.
//!
//! Only Linux shows that. Elsewhere nothing is seen, and nothing is cut.

#[cfg(all(target_os = "linux", not(hardstop_loom), not(miri)))]
mod linux;

#[cfg(all(target_os = "linux", not(hardstop_loom), not(miri)))]
pub(crate) use linux::{cut, waiting_on, why_blind};
#[cfg(not(all(target_os = "linux", not(hardstop_loom), not(miri))))]
pub(crate) use unsupported::{cut, waiting_on, why_blind};

/// What came of one look at a thread. The text follows the words "waiting on".
#[cfg_attr(
    not(all(target_os = "linux", not(hardstop_loom), not(miri))),
    allow(dead_code)
)]
pub(crate) enum Outcome {
    Cut(String),
    /// It waits on something that must be, or can only be, left alone.
    Spared(String),
    /// It is running, or it moved on during the look.
    Running,
}

#[cfg(not(all(target_os = "linux", not(hardstop_loom), not(miri))))]
mod unsupported {
    use super::Outcome;
    use crate::sys::threads::ThreadId;

    pub(crate) fn why_blind() -> Option<String> {
        Some("this system does not show it".to_owned())
    }

    pub(crate) fn cut(_: ThreadId) -> Outcome {
        Outcome::Spared("something that this system does not show".to_owned())
    }

    pub(crate) fn waiting_on(_: ThreadId) -> Option<String> {
        None
    }
}
