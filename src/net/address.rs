//! The ways to name a TCP peer.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6};

use super::Resolver;

/// What [`TcpStream::connect`](super::TcpStream::connect) takes: the types of
/// [`std::net::ToSocketAddrs`], with lookups that obey the current scope.
pub trait ToAddresses {
    /// The addresses to try, in order. A name is looked up with `resolver`.
    ///
    /// # Errors
    ///
    /// `InvalidInput` for text that is not `host:port`, or the error of [`Resolver::resolve`].
    fn to_addresses(&self, resolver: &Resolver) -> io::Result<Vec<SocketAddr>>;
}

impl ToAddresses for str {
    fn to_addresses(&self, resolver: &Resolver) -> io::Result<Vec<SocketAddr>> {
        if let Ok(address) = self.parse() {
            return Ok(vec![address]);
        }
        let invalid = |problem: &str| {
            let message = format!("{self:?} is not `host:port`: {problem}");
            io::Error::new(io::ErrorKind::InvalidInput, message)
        };
        let Some((host, port)) = self.rsplit_once(':') else {
            return Err(invalid("it has no port"));
        };
        let Ok(port) = port.parse() else {
            return Err(invalid("the port is not a number up to 65535"));
        };
        resolver.resolve(host, port)
    }
}

impl ToAddresses for String {
    fn to_addresses(&self, resolver: &Resolver) -> io::Result<Vec<SocketAddr>> {
        self.as_str().to_addresses(resolver)
    }
}

impl ToAddresses for (&str, u16) {
    fn to_addresses(&self, resolver: &Resolver) -> io::Result<Vec<SocketAddr>> {
        resolver.resolve(self.0, self.1)
    }
}

impl ToAddresses for (String, u16) {
    fn to_addresses(&self, resolver: &Resolver) -> io::Result<Vec<SocketAddr>> {
        resolver.resolve(&self.0, self.1)
    }
}

impl<T: ToAddresses + ?Sized> ToAddresses for &T {
    fn to_addresses(&self, resolver: &Resolver) -> io::Result<Vec<SocketAddr>> {
        (**self).to_addresses(resolver)
    }
}

impl<const N: usize> ToAddresses for [SocketAddr; N] {
    fn to_addresses(&self, _: &Resolver) -> io::Result<Vec<SocketAddr>> {
        Ok(self.to_vec())
    }
}

/// For the types that hold no name, so that std's conversion cannot block.
macro_rules! needs_no_lookup {
    ($($type:ty),*) => {$(
        impl ToAddresses for $type {
            fn to_addresses(&self, _: &Resolver) -> io::Result<Vec<SocketAddr>> {
                Ok(std::net::ToSocketAddrs::to_socket_addrs(self)?.collect())
            }
        }
    )*};
}

needs_no_lookup!(SocketAddr, SocketAddrV4, SocketAddrV6);
needs_no_lookup!((IpAddr, u16), (Ipv4Addr, u16), (Ipv6Addr, u16));

impl ToAddresses for [SocketAddr] {
    fn to_addresses(&self, _: &Resolver) -> io::Result<Vec<SocketAddr>> {
        Ok(self.to_vec())
    }
}

impl ToAddresses for Vec<SocketAddr> {
    fn to_addresses(&self, _: &Resolver) -> io::Result<Vec<SocketAddr>> {
        Ok(self.clone())
    }
}
