//! Child processes on Unix, where nothing holds a tree together, so it must be searched for.

mod mark;
mod members;
mod pipes;
mod settings;
mod table;
mod terminal;
mod tree;

pub(crate) use pipes::{ExitEvent, PipeReader, PipeWriter, Poller};
pub(crate) use settings::stream_settings;
#[cfg(target_os = "linux")]
pub(crate) use tree::adopt;
pub(crate) use tree::spawn;

/// Runs `handler` when `main` returns or `exit` is called, here and in forked children.
pub(crate) fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the handler is a function of this program. The call fails only for lack of memory.
    unsafe { libc::atexit(handler) };
}
