//! The values of the header fields that the server itself reads.

use std::net::Ipv6Addr;
use std::time::Duration;

use http::{HeaderMap, HeaderName};

/// The elements of a comma-separated list, over all the lines of the field `name`.
pub(super) fn list(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let lines = headers.get_all(name).into_iter();
    let elements = lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b','));
    elements.map(<[u8]>::trim_ascii)
}

pub(super) fn list_has(headers: &HeaderMap, name: HeaderName, word: &str) -> bool {
    list(headers, name).any(|element| element.eq_ignore_ascii_case(word.as_bytes()))
}

/// HTTP's numbers have no sign, which `parse` would take.
pub(super) fn decimal(digits: &[u8]) -> Option<u64> {
    let text = str::from_utf8(digits).ok()?;
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

/// A host with an optional port, or nothing (RFC 9112, section 3.2).
pub(super) fn is_host(value: &str) -> bool {
    let host = match value.rsplit_once(':') {
        Some((host, port)) if port.bytes().all(|byte| byte.is_ascii_digit()) => host,
        _ => value,
    };
    if let Some(literal) = host.strip_prefix('[').and_then(|it| it.strip_suffix(']')) {
        let (address, zone) = literal.split_once('%').unwrap_or((literal, ""));
        return address.parse::<Ipv6Addr>().is_ok() && is_host_name(zone);
    }
    is_host_name(host) && host.is_empty() == value.is_empty()
}

fn is_host_name(name: &str) -> bool {
    name.bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"-._~!$&'()*+,;=".contains(&byte))
}

/// How long the caller says that it will wait: the shortest budget that is well formed.
pub(super) fn caller_budget(headers: &HeaderMap) -> Option<Duration> {
    // Comparing each name's length is quicker than hashing these two.
    let budgets = headers
        .iter()
        .filter_map(|(name, value)| match name.as_str() {
            "grpc-timeout" => grpc_timeout(value.as_bytes()),
            // To Envoy, a timeout of zero is none.
            "x-envoy-expected-rq-timeout-ms" => decimal(value.as_bytes())
                .filter(|&millis| millis > 0)
                .map(Duration::from_millis),
            _ => None,
        });
    budgets.min()
}

/// At most eight digits, then a unit.
fn grpc_timeout(value: &[u8]) -> Option<Duration> {
    let (unit, digits) = value.split_last().filter(|(_, digits)| digits.len() <= 8)?;
    let count = decimal(digits)?;
    match unit {
        b'H' => Some(Duration::from_secs(count * 3600)),
        b'M' => Some(Duration::from_secs(count * 60)),
        b'S' => Some(Duration::from_secs(count)),
        b'm' => Some(Duration::from_millis(count)),
        b'u' => Some(Duration::from_micros(count)),
        b'n' => Some(Duration::from_nanos(count)),
        _ => None,
    }
}
