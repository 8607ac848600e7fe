//! Which addresses are on the public internet.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use url::{Host, Url};

use super::error::Error;
use crate::net::Resolver;

/// Whether the fetcher refuses `address` by default: loopback, private, link-local, shared,
/// multicast, reserved and documentation addresses, and IPv6 forms that wrap an IPv4 one of those.
///
/// ```
/// use hardstop::fetch::is_private;
///
/// assert!(is_private("10.1.2.3".parse()?));
/// assert!(is_private("::ffff:127.0.0.1".parse()?));
/// assert!(!is_private("1.2.3.4".parse()?));
/// # Ok::<(), std::net::AddrParseError>(())
/// ```
pub fn is_private(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => is_private_v4(address),
        IpAddr::V6(address) => is_private_v6(address),
    }
}

fn is_private_v4(address: Ipv4Addr) -> bool {
    address.is_private()
        || address.is_loopback()
        || address.is_link_local()
        || address.is_documentation()
        || matches!(
            address.octets(),
            [0, ..] // this host
                | [100, 64..=127, ..] // shared by a carrier's customers
                | [192, 0, 0, _] // protocol assignments
                | [198, 18..=19, ..] // benchmarks
                | [224..=255, ..] // multicast, reserved and broadcast
        )
}

fn is_private_v6(address: Ipv6Addr) -> bool {
    match address.segments() {
        // NAT64 and 6to4 lead to the IPv4 address inside them.
        [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
            is_private_v4((u32::from(high) << 16 | u32::from(low)).into())
        }
        // Teredo, benchmarks and documentation.
        [0x2001, 0 | 2 | 0xdb8, ..] | [0x3fff, ..0x1000, ..] => true,
        // Global unicast is 2000::/3.
        [first, ..] => !(0x2000..0x4000).contains(&first),
    }
}

/// Refuses a private address that `url` spells out, or that `resolver` gives for its name.
///
/// A direct connection checks the addresses that it dials. This is for proxies and protocols.
pub(super) fn refuse_private(url: &Url, resolver: Option<&Resolver>) -> Result<(), Error> {
    let private = match (written_in(url), resolver.zip(url.host_str())) {
        (None, Some((resolver, name))) => match resolver.resolve(name, 0) {
            Ok(found) => found.iter().map(|it| it.ip()).find(|&it| is_private(it)),
            Err(error) if crate::Error::find(&error).is_some() => return Err(error.into()),
            // Behind a proxy, outside names often resolve only there.
            Err(_) => None,
        },
        (written, _) => written.filter(|&it| is_private(it)),
    };
    private.map_or(Ok(()), |address| Err(Error::private(url, address)))
}

/// The address that `url` names with no lookup, if it does.
fn written_in(url: &Url) -> Option<IpAddr> {
    match url.host()? {
        Host::Ipv4(address) => Some(address.into()),
        Host::Ipv6(address) => Some(address.into()),
        Host::Domain(name) => match name.trim_end_matches('.').rsplit('.').next()? {
            last if last.eq_ignore_ascii_case("localhost") => Some(Ipv4Addr::LOCALHOST.into()),
            // `Url` reads IPv4 addresses only under the schemes that it knows.
            _ => name.parse().ok(),
        },
    }
}
