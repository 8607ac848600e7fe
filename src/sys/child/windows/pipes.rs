//! This process's ends of a child's pipes.
//!
//! std opens them for overlapped I/O, so a wait on one can be cancelled. Windows reports completion
//! and not readiness. A read of no bytes stands in for readiness, since it completes once there is
//! something to read and takes nothing. A write is simply started, and cancelled if the wait ends.

use std::os::windows::io::{AsRawHandle, OwnedHandle};
use std::process::{ChildStdin, ChildStdout, Stdio};
use std::sync::Arc;
use std::time::Duration;
use std::{io, ptr};

use windows_sys::Win32::Foundation::{
    ERROR_IO_PENDING, ERROR_OPERATION_ABORTED, HANDLE, WAIT_FAILED,
};
use windows_sys::Win32::Storage::FileSystem::{ReadFile, WriteFile};
use windows_sys::Win32::System::IO::{CancelIoEx, GetOverlappedResult, OVERLAPPED};
use windows_sys::Win32::System::Pipes::PeekNamedPipe;
use windows_sys::Win32::System::Threading::{
    CreateEventW, INFINITE, SetEvent, WaitForMultipleObjects,
};
use windows_sys::core::BOOL;

use super::{owned, succeeded};

/// A write that is cancelled does not say how much of it the child has read, so each is kept small.
const LONGEST_WRITE: usize = 4096;

/// The child's handle, which is signalled once it has exited.
pub(crate) type ExitEvent = Arc<OwnedHandle>;

pub(crate) struct PipeReader(OwnedHandle);

pub(crate) struct PipeWriter(ChildStdin);

impl PipeReader {
    pub(super) fn new(pipe: impl Into<OwnedHandle>) -> PipeReader {
        PipeReader(pipe.into())
    }

    /// A pipe here keeps the size that it was made with.
    pub(crate) fn enlarge(&self) {}

    /// Fails with `WouldBlock` if the pipe is empty and still has a writer.
    pub(crate) fn try_read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = match self.peek() {
            Ok(0) => return Err(io::ErrorKind::WouldBlock.into()),
            Ok(available) => available.min(buffer.len()),
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(0),
            Err(error) => return Err(error),
        };
        if wanted == 0 {
            return Ok(0);
        }
        // The bytes are there, and nobody else reads them, so this does not wait.
        self.start_read(&mut buffer[..wanted])?.result()
    }

    /// Like `try_read`, into the spare capacity of `bytes`.
    pub(crate) fn try_append(&self, bytes: &mut Vec<u8>) -> io::Result<usize> {
        let before = bytes.len();
        let room = self.available().max(1).min(bytes.capacity() - before);
        bytes.resize(before + room, 0);
        let result = self.try_read(&mut bytes[before..]);
        bytes.truncate(before + result.as_ref().unwrap_or(&0));
        result
    }

    /// How many bytes the pipe holds.
    pub(crate) fn available(&self) -> usize {
        self.peek().unwrap_or(0)
    }

    /// A child cannot use an overlapped handle, so std relays the bytes through a thread.
    pub(crate) fn into_stdio(self) -> Stdio {
        ChildStdout::from(self.0).into()
    }

    fn peek(&self) -> io::Result<usize> {
        let (pipe, mut available) = (self.0.as_raw_handle(), 0);
        let (no_buffer, unwanted) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the handle is open, and the one pointer that is not null is to a local.
        succeeded(unsafe {
            PeekNamedPipe(pipe, no_buffer, 0, unwanted, &mut available, unwanted)
        })?;
        Ok(available as usize)
    }

    fn start_read<'a>(&'a self, buffer: &'a mut [u8]) -> io::Result<Operation<'a>> {
        let length = u32::try_from(buffer.len()).unwrap_or(u32::MAX);
        // SAFETY: the operation borrows the buffer, and does not let go until it has ended.
        Operation::start(&self.0, |pipe, overlapped| unsafe {
            ReadFile(
                pipe,
                buffer.as_mut_ptr(),
                length,
                ptr::null_mut(),
                overlapped,
            )
        })
    }
}

impl PipeWriter {
    pub(super) fn new(pipe: ChildStdin) -> PipeWriter {
        PipeWriter(pipe)
    }

    /// Nothing tells whether a write would block, so any that has bytes is left to a [`Poller`].
    pub(crate) fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
        if bytes.is_empty() {
            return Ok(0);
        }
        Err(io::ErrorKind::WouldBlock.into())
    }

    pub(crate) fn into_stdio(self) -> Stdio {
        self.0.into()
    }
}

/// An overlapped read or write. Dropping it cancels it and waits until the system has let go of it,
/// so it must never be leaked.
struct Operation<'a> {
    pipe: &'a dyn AsRawHandle,
    /// From a `Box`. The system writes to it while the operation is under way.
    overlapped: *mut OVERLAPPED,
    event: OwnedHandle,
    is_under_way: bool,
}

impl<'a> Operation<'a> {
    fn start(
        pipe: &'a dyn AsRawHandle,
        call: impl FnOnce(HANDLE, *mut OVERLAPPED) -> BOOL,
    ) -> io::Result<Operation<'a>> {
        let event = new_event()?;
        let overlapped = Box::into_raw(Box::new(OVERLAPPED {
            hEvent: event.as_raw_handle(),
            ..Default::default()
        }));
        let mut operation = Operation {
            pipe,
            overlapped,
            event,
            is_under_way: false,
        };
        match succeeded(call(pipe.as_raw_handle(), overlapped)) {
            Err(error) if !has_code(&error, ERROR_IO_PENDING) => return Err(error),
            _ => operation.is_under_way = true,
        }
        Ok(operation)
    }

    /// Does nothing if it has completed.
    fn cancel(&self) {
        // SAFETY: the handle is open, and the structure is this operation's.
        unsafe { CancelIoEx(self.pipe.as_raw_handle(), self.overlapped) };
    }

    /// Waits for its end, and gives the number of bytes that it moved.
    fn result(&mut self) -> io::Result<usize> {
        let (pipe, mut length) = (self.pipe.as_raw_handle(), 0);
        // SAFETY: the handle is open, and the structure is this operation's.
        let result = unsafe { GetOverlappedResult(pipe, self.overlapped, &mut length, 1) };
        self.is_under_way = false;
        match succeeded(result) {
            Err(error) if length == 0 => Err(error),
            _ => Ok(length as usize),
        }
    }
}

impl Drop for Operation<'_> {
    fn drop(&mut self) {
        if self.is_under_way {
            self.cancel();
            let _ = self.result();
        }
        // SAFETY: it came from a `Box`, and the system has finished with it.
        drop(unsafe { Box::from_raw(self.overlapped) });
    }
}

fn has_code(error: &io::Error, code: u32) -> bool {
    error.raw_os_error() == Some(code.cast_signed())
}

/// An event that stays set once it has been set.
fn new_event() -> io::Result<OwnedHandle> {
    // SAFETY: both pointers may be null, and the call returns a new handle.
    unsafe { owned(CreateEventW(ptr::null(), 1, 0, ptr::null())) }
}

/// Each wait ends when what it waits for is ready, at its timeout, or once `wake` has been called.
/// It may also end for no reason.
pub(crate) struct Poller(OwnedHandle);

impl Poller {
    pub(crate) fn new() -> io::Result<Poller> {
        new_event().map(Poller)
    }

    /// Ends the current wait and every later one.
    pub(crate) fn wake(&self) {
        // SAFETY: the handle is open.
        unsafe { SetEvent(self.0.as_raw_handle()) };
    }

    /// Waits until one of `readers` has bytes or has ended, or until `exit` has happened.
    pub(crate) fn wait(
        &self,
        readers: &[&PipeReader],
        exit: Option<&ExitEvent>,
        timeout: Option<Duration>,
    ) -> io::Result<()> {
        let reads = readers.iter().map(|reader| reader.start_read(&mut []));
        let reads: Vec<Operation<'_>> = match reads.collect() {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
            reads => reads?,
        };
        let events = reads.iter().map(|read| &read.event);
        self.wait_for_any(events.chain(exit.map(Arc::as_ref)), timeout)
    }

    /// Waits for room and writes. Fails with `WouldBlock` if the wait ended without any.
    pub(crate) fn write(
        &self,
        writer: &PipeWriter,
        bytes: &[u8],
        timeout: Option<Duration>,
    ) -> io::Result<usize> {
        let length = bytes.len().min(LONGEST_WRITE) as u32;
        // SAFETY: the operation ends before this function does, so `bytes` outlives it.
        let mut write = Operation::start(&writer.0, |pipe, overlapped| unsafe {
            WriteFile(pipe, bytes.as_ptr(), length, ptr::null_mut(), overlapped)
        })?;
        self.wait_for_any([&write.event], timeout)?;
        write.cancel();
        match write.result() {
            Err(error) if has_code(&error, ERROR_OPERATION_ABORTED) => {
                Err(io::ErrorKind::WouldBlock.into())
            }
            result => result,
        }
    }

    fn wait_for_any<'a>(
        &'a self,
        objects: impl IntoIterator<Item = &'a OwnedHandle>,
        timeout: Option<Duration>,
    ) -> io::Result<()> {
        let objects = objects.into_iter().chain([&self.0]);
        let handles: Vec<HANDLE> = objects.map(AsRawHandle::as_raw_handle).collect();
        let millis = timeout.map_or(INFINITE, |timeout| {
            let rounded_up = timeout.as_nanos().div_ceil(1_000_000);
            rounded_up.min(u128::from(INFINITE - 1)) as u32
        });
        // SAFETY: there are that many handles, and all are open.
        let result =
            unsafe { WaitForMultipleObjects(handles.len() as u32, handles.as_ptr(), 0, millis) };
        if result == WAIT_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(())
    }
}
