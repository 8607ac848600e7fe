//! Tells the server how much time is left.

use std::io;
use std::time::Duration;

use ureq::http::{HeaderValue, Request, Response};
use ureq::middleware::MiddlewareNext;
use ureq::{Body, SendBody};

/// The header's units, finest first, in nanoseconds.
const UNITS: [(char, u128); 6] = [
    ('n', 1),
    ('u', 1_000),
    ('m', 1_000_000),
    ('S', 1_000_000_000),
    ('M', 60_000_000_000),
    ('H', 3_600_000_000_000),
];
/// The header holds at most eight digits.
const MAX_COUNT: u128 = 99_999_999;

/// A ureq middleware that sends the time left in the current scope as `grpc-timeout`, so that the
/// server can stop when its caller does. With no deadline, it changes nothing.
///
/// The time is taken as the request starts, and replaces any value that the request had. Redirects
/// carry it on, so use it for services that you trust.
///
/// # Errors
///
/// The cause, if the scope has stopped. Otherwise the request's own error.
///
/// ```
/// use hardstop::client::{self, ureq::config::Config};
///
/// let agent = client::agent(Config::builder().middleware(client::send_grpc_timeout).build());
/// ```
pub fn send_grpc_timeout(
    mut request: Request<SendBody<'_>>,
    next: MiddlewareNext<'_>,
) -> Result<Response<Body>, ureq::Error> {
    if let Some(left) = crate::remaining().map_err(io::Error::from)? {
        request.headers_mut().insert("grpc-timeout", encode(left));
    }
    next.handle(request)
}

/// Rounds down, so that a budget never grows on its way.
fn encode(left: Duration) -> HeaderValue {
    let (count, unit) = UNITS
        .iter()
        .map(|&(unit, nanos)| (left.as_nanos() / nanos, unit))
        .find(|&(count, _)| count <= MAX_COUNT)
        .unwrap_or((MAX_COUNT, 'H'));
    HeaderValue::try_from(format!("{count}{unit}")).expect("digits and a letter")
}
