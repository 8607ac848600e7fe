//! Child processes on Windows, where a job object holds the tree together.

mod console;
mod job;
mod pipes;
mod settings;

use std::ffi::c_int;
use std::io;
use std::os::windows::io::{FromRawHandle, OwnedHandle};

use windows_sys::Win32::Foundation::{HANDLE, INVALID_HANDLE_VALUE};
use windows_sys::core::BOOL;

pub(crate) use job::spawn;
pub(crate) use pipes::{ExitEvent, PipeReader, PipeWriter, Poller};
pub(crate) use settings::stream_settings;

unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> c_int;
}

/// Runs `handler` when `main` returns. `std::process::exit` skips it here, but the trees end all the
/// same, because their jobs are closed.
pub(crate) fn at_exit(handler: extern "C" fn()) {
    atexit(handler);
}

/// The result of a call that returns zero when it fails.
fn succeeded(result: BOOL) -> io::Result<()> {
    if result == 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

/// The result of a call that opens a handle.
///
/// # Safety
///
/// Unless it is one of the two values for failure, `handle` must be open and have no other owner.
unsafe fn owned(handle: HANDLE) -> io::Result<OwnedHandle> {
    if handle.is_null() || handle == INVALID_HANDLE_VALUE {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: by the caller's contract.
    Ok(unsafe { OwnedHandle::from_raw_handle(handle) })
}
