//! The headers by which a caller says how long it will wait.

use std::time::Duration;

use http::HeaderMap;

/// The shortest budget that is well formed.
pub(super) fn of_caller(headers: &HeaderMap) -> Option<Duration> {
    // Comparing each name's length is quicker than hashing these two.
    let budgets = (headers.iter()).filter_map(|(name, value)| match name.as_str() {
        "grpc-timeout" => grpc(value.as_bytes()),
        "x-envoy-expected-rq-timeout-ms" => envoy(value.as_bytes()),
        _ => None,
    });
    budgets.min()
}

/// At most eight digits, then a unit.
fn grpc(value: &[u8]) -> Option<Duration> {
    let (unit, digits) = value.split_last().filter(|(_, digits)| digits.len() <= 8)?;
    let count = decimal(digits)?;
    match unit {
        b'H' => Some(Duration::from_hours(count)),
        b'M' => Some(Duration::from_mins(count)),
        b'S' => Some(Duration::from_secs(count)),
        b'm' => Some(Duration::from_millis(count)),
        b'u' => Some(Duration::from_micros(count)),
        b'n' => Some(Duration::from_nanos(count)),
        _ => None,
    }
}

/// To Envoy, a timeout of zero is none.
fn envoy(value: &[u8]) -> Option<Duration> {
    let millis = decimal(value).filter(|&millis| millis > 0);
    millis.map(Duration::from_millis)
}

/// HTTP's numbers have no sign, which `parse` would take.
pub(super) fn decimal(digits: &[u8]) -> Option<u64> {
    let text = str::from_utf8(digits).ok()?;
    text.parse().ok().filter(|_| !text.starts_with('+'))
}
