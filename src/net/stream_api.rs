//! The public methods and traits that TCP and Unix streams have in common.

/// Gives them to `$name`, which wraps a `Stream` and stands for the standard library's `$std`.
macro_rules! stream_api {
    ($name:ident, $std:ty) => {
        use std::io::{IoSlice, Read, Write};
        use std::net::Shutdown;

        use rustix::net::RecvFlags;

        impl $name {
            /// Takes over a std stream, and clears its timeouts.
            ///
            /// It also sets the socket's mode, which duplicates of the descriptor share: blocking on
            /// Linux, and non-blocking elsewhere.
            ///
            /// # Errors
            ///
            /// If the system refuses those changes.
            pub fn from_std(stream: $std) -> io::Result<$name> {
                Stream::adopt(stream.into()).map($name)
            }

            /// Gives the connection back as a blocking std stream, which no scope bounds. Nothing is
            /// buffered here, so nothing is lost.
            ///
            /// # Errors
            ///
            /// The cause, if the connection has been reset. On systems other than Linux,
            /// `ResourceBusy` if a clone of the stream still exists.
            pub fn into_std(self) -> io::Result<$std> {
                self.0.into_socket().map(Into::into)
            }

            /// Fails a read or write that waits this long with no byte moving in either direction,
            /// and resets the connection. What clones and other threads read or write counts. The
            /// scope stays live, and its deadline still applies. `None`, the default, turns it off.
            ///
            /// On Linux and macOS, the peer taking bytes that were written earlier counts too, so a
            /// slow upload survives. On Linux, a TCP peer on loopback is seen to take each byte. Any
            /// other shows only when it has freed a good part of its buffer, often tens of kilobytes,
            /// so allow it the time for that. Windows and gVisor show only that a write has found room.
            ///
            /// # Errors
            ///
            /// The cause, if the connection has been reset.
            #[track_caller]
            pub fn set_idle_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
                self.set_idle_timeout_from(std::panic::Location::caller(), timeout)
            }

            /// Like [`set_idle_timeout`](Self::set_idle_timeout), for a library whose user chose
            /// the timeout earlier. The error names `location`.
            ///
            /// # Errors
            ///
            /// The cause, if the connection has been reset.
            pub fn set_idle_timeout_from(
                &self,
                location: &'static std::panic::Location<'static>,
                timeout: Option<Duration>,
            ) -> io::Result<()> {
                self.0.set_idle_timeout(location, timeout)
            }

            /// Reads without consuming.
            ///
            /// # Errors
            ///
            /// As for a read.
            pub fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
                self.0.receive(buffer, RecvFlags::PEEK)
            }

            /// Ends one direction, or both, cleanly.
            ///
            /// # Errors
            ///
            /// The cause, if the connection has been reset, or the system's error.
            pub fn shutdown(&self, how: Shutdown) -> io::Result<()> {
                crate::sys::socket::shutdown(self.0.socket()?, how)
            }

            /// Resets the connection. Calls that are blocked on it wake, and fail with `Cancelled`.
            ///
            /// # Errors
            ///
            /// If the system refuses to shut the socket down.
            pub fn abort(&self) -> io::Result<()> {
                self.0.abort()
            }

            /// Another handle to this connection, with a copy of its idle timeout.
            ///
            /// # Errors
            ///
            /// The cause, if the connection has been reset.
            pub fn try_clone(&self) -> io::Result<$name> {
                self.0.try_clone().map($name)
            }
        }

        crate::sys::socket::lend_descriptor!($name);
        stream_api!(@io $name);
        stream_api!(@io &$name);
    };
    (@io $type:ty) => {
        impl Read for $type {
            fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
                self.0.receive(buffer, RecvFlags::empty())
            }
        }

        impl Write for $type {
            fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
                self.0.send(bytes)
            }

            fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
                self.0.send_vectored(slices)
            }

            fn flush(&mut self) -> io::Result<()> {
                self.0.socket().map(drop)
            }
        }
    };
}
pub(super) use stream_api;
