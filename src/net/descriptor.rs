//! Conversions between streams or listeners and bare descriptors (`OwnedFd`, or `OwnedSocket` on
//! Windows).

use std::io;

use rustix::fd::OwnedFd;
use socket2::{SockRef, Type};

/// What kind of address a socket has.
#[derive(Clone, Copy)]
pub(super) enum Family {
    Ip,
    #[cfg(unix)]
    Unix,
}

/// Fails unless `fd` is a stream socket of that family.
pub(super) fn require_stream_socket(fd: &OwnedFd, family: Family) -> io::Result<()> {
    let socket = SockRef::from(fd);
    let address = socket.local_addr()?;
    let (is_of_family, message) = match family {
        Family::Ip => (address.as_socket().is_some(), "not a TCP socket"),
        #[cfg(unix)]
        Family::Unix => (address.is_unix(), "not a Unix-domain stream socket"),
    };
    if is_of_family && socket.r#type()? == Type::STREAM {
        Ok(())
    } else {
        Err(io::Error::new(io::ErrorKind::InvalidInput, message))
    }
}

/// Implements both conversions for a type that has `from_std` and `into_std`.
macro_rules! convert_descriptor {
    ($name:ident, $family:expr) => {
        /// As `from_std`. It also fails if the descriptor is not a socket of the right kind.
        impl TryFrom<rustix::fd::OwnedFd> for $name {
            type Error = std::io::Error;

            fn try_from(fd: rustix::fd::OwnedFd) -> std::io::Result<$name> {
                super::descriptor::require_stream_socket(&fd, $family)?;
                $name::from_std(fd.into())
            }
        }

        /// As `into_std`.
        impl TryFrom<$name> for rustix::fd::OwnedFd {
            type Error = std::io::Error;

            fn try_from(socket: $name) -> std::io::Result<rustix::fd::OwnedFd> {
                socket.into_std().map(Into::into)
            }
        }
    };
}
pub(super) use convert_descriptor;
