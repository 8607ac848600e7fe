//! Finds what another thread is blocked on, and cuts it where that can harm nobody else.

use crate::sys::threads::ThreadId;

/// What came of one look at a thread. The text follows the words "waiting on".
pub(super) enum Outcome {
    Cut(String),
    /// It waits on something that must be, or can only be, left alone.
    Spared(String),
    /// It is running, or it moved on during the look.
    Running,
}

/// Why the system gives no view of what threads wait on, if it gives none.
pub(super) fn why_blind() -> Option<String> {
    Some("this system does not show it".to_owned())
}

/// Looks at `thread` once, and cuts what it waits on if the rules allow.
pub(super) fn cut(_thread: ThreadId) -> Outcome {
    Outcome::Running
}

/// What `thread` waits on, without touching it.
pub(crate) fn waiting_on(_thread: ThreadId) -> Option<String> {
    None
}
