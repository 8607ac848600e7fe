//! Why a fetch gave no page.

use std::error::Error as StdError;
use std::net::IpAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Instant;
use std::{fmt, io};

use url::Url;

type AnyError = dyn StdError + Send + Sync + 'static;

/// Why a fetch gave no page. Each `url` is that of the hop that failed, without its credentials.
///
/// The message includes the cause. So `source` skips that cause, and a report prints it once.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Error {
    /// A timeout, a cancel, or no helper to spare.
    Stopped(crate::Error),
    /// The URL, or the target of a redirect, cannot be fetched.
    #[non_exhaustive]
    BadUrl {
        /// The start of its text.
        url: String,
        /// What is wrong with it.
        reason: String,
    },
    /// The site's robots.txt forbids the URL.
    #[non_exhaustive]
    Disallowed {
        /// What was not fetched.
        url: Url,
    },
    /// The site's robots.txt gave 429, a 5xx status or a network error, so nothing may be fetched.
    #[non_exhaustive]
    RobotsUnreachable {
        /// The robots.txt.
        url: Url,
        /// What happened.
        cause: Cause,
    },
    /// The host is not on the public internet. See [`is_private`](super::is_private).
    #[non_exhaustive]
    PrivateAddress {
        /// What was not fetched.
        url: Url,
        /// The address that was refused.
        address: IpAddr,
    },
    /// The decoded body is over [`max_body`](super::FetcherBuilder::max_body).
    #[non_exhaustive]
    TooLarge {
        /// The page.
        url: Url,
        /// The limit, in bytes.
        limit: usize,
    },
    /// A redirect loop, or a chain over [`max_redirects`](super::FetcherBuilder::max_redirects).
    #[non_exhaustive]
    TooManyRedirects {
        /// The hop that was not followed.
        url: Url,
        /// The limit.
        limit: usize,
    },
    /// The server's TLS certificate is not trusted, has expired or names another host.
    #[non_exhaustive]
    Certificate {
        /// What was asked for.
        url: Url,
        /// The verifier's reason.
        cause: Cause,
    },
    /// The body is corrupt, or is compressed with something other than gzip, deflate and brotli.
    #[non_exhaustive]
    Encoding {
        /// The page.
        url: Url,
        /// The decoder's reason.
        cause: Cause,
    },
    /// The name lookup or the connection failed, or the response was cut short or is not HTTP.
    #[non_exhaustive]
    Network {
        /// What was asked for.
        url: Url,
        /// What happened.
        cause: Cause,
    },
    /// [`build`](super::FetcherBuilder::build) was given an option that cannot be used, or
    /// [`fetch_with`](super::Fetcher::fetch_with) such a header.
    #[non_exhaustive]
    BadOption {
        /// The builder's method, or `headers`.
        option: &'static str,
        /// What is wrong with its value.
        reason: String,
    },
    /// A [`Protocol`](super::Protocol)'s own error.
    Other(Cause),
}

impl Error {
    /// Wraps a protocol's own error or message. One that was caused by a stop becomes `Stopped`.
    pub fn other(error: impl Into<Box<dyn StdError + Send + Sync>>) -> Error {
        Error::unless_stopped(error, Error::Other)
    }

    pub(super) fn network(url: &Url, error: impl Into<Box<AnyError>>) -> Error {
        let url = without_credentials(url);
        Error::unless_stopped(error, |cause| Error::Network { url, cause })
    }

    pub(super) fn private(url: &Url, address: IpAddr) -> Error {
        let url = without_credentials(url);
        Error::PrivateAddress { url, address }
    }

    fn unless_stopped(error: impl Into<Box<AnyError>>, wrap: impl FnOnce(Cause) -> Error) -> Error {
        let cause = Cause::new(error);
        crate::Error::find(&*cause)
            .cloned()
            .map_or_else(|| wrap(cause), Error::Stopped)
    }

    pub(super) fn bad_url(text: &str, reason: impl fmt::Display) -> Error {
        // Text that does not parse may still hold a password.
        let scheme = text.split_once("://").map(|(scheme, _)| scheme);
        let scheme = scheme.filter(|it| !it.contains([':', '@']));
        let (start, rest) = text.split_at(scheme.map_or(0, |it| it.len() + "://".len()));
        let rest = rest.rsplit('@').next().unwrap_or(rest);
        Error::BadUrl {
            url: start.chars().chain(rest.chars()).take(200).collect(),
            reason: reason.to_string(),
        }
    }

    pub(super) fn is_timeout(&self) -> bool {
        matches!(self, Error::Stopped(crate::Error::Timeout(_)))
    }

    pub(super) fn is_saturated(&self) -> bool {
        matches!(self, Error::Stopped(crate::Error::Saturated(_)))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Error::Stopped(stop) => stop.fmt(f),
            Error::BadUrl { url, reason } => write!(f, "bad URL {url:?}: {reason}"),
            Error::Disallowed { url } => write!(f, "robots.txt disallows {url}"),
            Error::RobotsUnreachable { url, cause } => write!(
                f,
                "{url} is unreachable, so the page was not fetched: {cause}"
            ),
            Error::PrivateAddress { url, address } => write!(
                f,
                "{url} is at the private address {address}; set allow_private_addresses to fetch it"
            ),
            Error::TooLarge { url, limit } => write!(
                f,
                "the body of {url} is too large (max_body is {limit} bytes)"
            ),
            Error::TooManyRedirects { url, limit } => write!(
                f,
                "a redirect loop or too many redirects at {url} (max_redirects is {limit})"
            ),
            Error::Certificate { url, cause } => {
                write!(f, "the TLS certificate of {url} was refused: {cause}")
            }
            Error::Encoding { url, cause } => {
                write!(f, "could not decode the content encoding of {url}: {cause}")
            }
            Error::Network { url, cause } => write!(f, "could not fetch {url}: {cause}"),
            Error::BadOption { option, reason } => write!(f, "bad {option}: {reason}"),
            Error::Other(cause) => cause.fmt(f),
        }
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        match self {
            Error::Stopped(stop) => stop.source(),
            Error::RobotsUnreachable { cause, .. }
            | Error::Certificate { cause, .. }
            | Error::Encoding { cause, .. }
            | Error::Network { cause, .. }
            | Error::Other(cause) => cause.source(),
            _ => None,
        }
    }
}

impl From<crate::Error> for Error {
    fn from(stop: crate::Error) -> Error {
        Error::Stopped(stop)
    }
}

/// As [`Error::other`].
impl From<io::Error> for Error {
    fn from(error: io::Error) -> Error {
        Error::other(error)
    }
}

/// The error behind a [`fetch::Error`](Error). It derefs to that error, for `downcast_ref`.
#[derive(Clone, Debug)]
pub struct Cause(Arc<AnyError>);

impl Cause {
    pub(super) fn new(error: impl Into<Box<AnyError>>) -> Cause {
        Cause(error.into().into())
    }
}

impl Deref for Cause {
    type Target = dyn StdError + Send + Sync + 'static;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Why an attempt at a fetch gave no page.
pub(super) enum AttemptError {
    Failed(Error),
    /// The fetch can go on in a turn at `host`, and not before `until` if that is set.
    Postponed {
        host: String,
        until: Option<Instant>,
    },
}

impl<E: Into<Error>> From<E> for AttemptError {
    fn from(error: E) -> AttemptError {
        AttemptError::Failed(error.into())
    }
}

pub(super) fn without_credentials(url: &Url) -> Url {
    let mut url = url.clone();
    // These fail only for a URL that cannot have any.
    let _ = url.set_password(None);
    let _ = url.set_username("");
    url
}
