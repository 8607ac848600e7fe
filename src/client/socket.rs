//! The bottom of a connection: a TCP stream that obeys the current scope, as a ureq transport.
//!
//! A server may answer an upload early and then stop reading, or close. So a write that cannot go on
//! neither waits past the server's answer nor fails. It leaves its bytes in a *backlog*, and the
//! layer on top then reads, through TLS if there is any, to learn what happened. Each read first
//! tries to send the backlog.

use std::io::{self, ErrorKind, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ureq::unversioned::transport::{
    Buffers, ConnectionDetails, LazyBuffers, NextTimeout, ShutdownHandle, Transport,
};
use ureq::{Error, Timeout};

use crate::net::TcpStream;

/// Tells the top of a connection, past the layers between, whether its socket has a backlog.
pub(super) type BacklogFlag = Arc<AtomicBool>;

#[derive(Debug)]
pub(super) struct SocketTransport {
    stream: Arc<SharedStream>,
    buffers: LazyBuffers,
    backlog: Vec<u8>,
    has_backlog: BacklogFlag,
    /// The kernel reports a reset once, and after that what looks like a clean end of file.
    os_error: Option<i32>,
}

/// What `Agent::shutdown` holds, to end a request in progress.
#[derive(Debug)]
struct SharedStream(TcpStream);

impl ShutdownHandle for SharedStream {
    fn shutdown(&self) {
        // This fails only if the connection has gone already.
        let _ = self.0.abort();
    }
}

impl SocketTransport {
    pub(super) fn new(
        stream: TcpStream,
        details: &ConnectionDetails<'_>,
        has_backlog: BacklogFlag,
    ) -> Result<SocketTransport, Error> {
        let (stream, config) = (Arc::new(SharedStream(stream)), details.config);
        (details.register_shutdown)(Arc::<SharedStream>::downgrade(&stream))?;
        Ok(SocketTransport {
            stream,
            buffers: LazyBuffers::new(config.input_buffer_size(), config.output_buffer_size()),
            backlog: Vec::new(),
            has_backlog,
            os_error: None,
        })
    }

    /// Succeeds if the next step is to read. Fails with `WouldBlock` once the backlog has all gone,
    /// because the server may well be waiting for the rest of the request.
    fn send_backlog(&mut self, timeout: NextTimeout) -> Result<(), Error> {
        let mut unsent = &self.backlog[..];
        let result = write(&self.stream.0, &mut unsent, timeout);
        self.backlog.drain(..self.backlog.len() - unsent.len());
        self.has_backlog.store(!self.backlog.is_empty(), Relaxed);
        match result {
            Ok(()) if self.backlog.is_empty() => Err(Error::Io(ErrorKind::WouldBlock.into())),
            Err(Error::Io(error)) if is_disconnect(&error) => {
                self.os_error = self.os_error.or(error.raw_os_error());
                Ok(())
            }
            result => result,
        }
    }

    fn read(&mut self, timeout: NextTimeout) -> io::Result<usize> {
        let (mut stream, space) = (&self.stream.0, self.buffers.input_append_buf());
        let result = if timeout.reason == Timeout::Await100 {
            // The request goes on after this timeout, so it must not reset the connection.
            crate::io::wait_readable(stream)?;
            crate::shield(|| stream.read(space))
        } else {
            stream.read(space)
        };
        match (&result, self.os_error) {
            (Ok(0), Some(code)) => return Err(io::Error::from_raw_os_error(code)),
            (Err(error), None) => self.os_error = error.raw_os_error(),
            _ => {}
        }
        result
    }
}

impl Transport for SocketTransport {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), Error> {
        let mut unsent = &self.buffers.output()[..amount];
        if self.backlog.is_empty() {
            match write(&self.stream.0, &mut unsent, timeout) {
                // The next read meets this error again. ureq's TLS layer passes a read's error on
                // whole, where it would keep only the kind of a write's.
                Err(Error::Io(error)) => self.os_error = error.raw_os_error(),
                result => result?,
            }
        }
        self.backlog.extend_from_slice(unsent);
        self.has_backlog.store(!self.backlog.is_empty(), Relaxed);
        Ok(())
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        if !self.backlog.is_empty() {
            self.send_backlog(timeout)?;
        }
        let timeout = timeout.for_read();
        let amount = with_ureq_timeout(timeout, || Ok(self.read(timeout)?))?;
        self.buffers.input_appended(amount);
        Ok(amount > 0)
    }

    /// An idle connection has nothing to read: no bytes, no end of file and no error.
    fn is_open(&mut self) -> bool {
        self.buffers.input().is_empty() && self.stream.0.is_quiet()
    }
}

/// Writes `bytes` until they have all gone, or the socket is full and has something to read. What
/// was not written stays in `bytes`.
fn write(stream: &TcpStream, bytes: &mut &[u8], timeout: NextTimeout) -> Result<(), Error> {
    with_ureq_timeout(timeout.for_write(), || {
        while !bytes.is_empty()
            && let Some(written) = stream.write_unless_readable(bytes)?
        {
            *bytes = &bytes[written..];
        }
        Ok(())
    })
}

/// Applies one of ureq's own timeouts, and reports it as ureq would.
#[inline]
pub(super) fn with_ureq_timeout<T>(
    timeout: NextTimeout,
    work: impl FnOnce() -> Result<T, Error>,
) -> Result<T, Error> {
    if timeout.after.is_not_happening() {
        return work();
    }
    crate::with_timeout(*timeout.after, work).map_err(|error| match crate::Error::find(&error) {
        Some(crate::Error::Timeout(it)) if !it.is_idle() && crate::remaining().is_ok() => {
            Error::Timeout(timeout.reason)
        }
        _ => error,
    })
}

pub(super) fn is_disconnect(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    matches!(
        error.kind(),
        BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof
    )
}
