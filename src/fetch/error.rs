//! Why a fetch gave no page.

use std::error::Error as StdError;
use std::net::IpAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::{fmt, io};

use url::Url;

use super::urls::shown;

type AnyError = dyn StdError + Send + Sync + 'static;

/// Why a fetch gave no page. Each `url` is that of the hop that failed, without its credentials.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A timeout, a cancel, or no helper to spare.
    #[error("{0}")]
    Stopped(#[from] crate::Error),
    /// The URL, or the target of a redirect, cannot be fetched.
    #[error("bad URL {url:?}: {reason}")]
    #[non_exhaustive]
    BadUrl {
        /// The start of its text.
        url: String,
        /// What is wrong with it.
        reason: String,
    },
    /// The site's robots.txt forbids the URL.
    #[error("robots.txt disallows {url}")]
    #[non_exhaustive]
    Disallowed {
        /// What was not fetched.
        url: Url,
    },
    /// The site's robots.txt gave 429, a 5xx status or a network error, so nothing may be fetched.
    #[error("{url} is unreachable, so the page was not fetched: {cause}")]
    #[non_exhaustive]
    RobotsUnreachable {
        /// The robots.txt.
        url: Url,
        /// What happened.
        #[source]
        cause: Cause,
    },
    /// The host is not on the public internet. See [`is_private`](super::is_private).
    #[error("{url} is at the private address {address}; set allow_private_addresses to fetch it")]
    #[non_exhaustive]
    PrivateAddress {
        /// What was not fetched.
        url: Url,
        /// The address that was refused.
        address: IpAddr,
    },
    /// The decoded body is over [`max_body`](super::FetcherBuilder::max_body).
    #[error("the body of {url} is too large (max_body is {limit} bytes)")]
    #[non_exhaustive]
    TooLarge {
        /// The page.
        url: Url,
        /// The limit, in bytes.
        limit: usize,
    },
    /// A redirect loop, or a chain over [`max_redirects`](super::FetcherBuilder::max_redirects).
    #[error("a redirect loop or too many redirects at {url} (max_redirects is {limit})")]
    #[non_exhaustive]
    TooManyRedirects {
        /// The hop that was not followed.
        url: Url,
        /// The limit.
        limit: usize,
    },
    /// The server's TLS certificate is not trusted, has expired or names another host.
    #[error("the TLS certificate of {url} was refused: {cause}")]
    #[non_exhaustive]
    Certificate {
        /// What was asked for.
        url: Url,
        /// The verifier's reason.
        #[source]
        cause: Cause,
    },
    /// The body is corrupt, or has a `Content-Encoding` other than gzip and brotli.
    #[error("could not decode the content encoding of {url}: {cause}")]
    #[non_exhaustive]
    Encoding {
        /// The page.
        url: Url,
        /// The decoder's reason.
        #[source]
        cause: Cause,
    },
    /// The name lookup or the connection failed, or the response was cut short or is not HTTP.
    #[error("could not fetch {url}: {cause}")]
    #[non_exhaustive]
    Network {
        /// What was asked for.
        url: Url,
        /// What happened.
        #[source]
        cause: Cause,
    },
    /// [`build`](super::FetcherBuilder::build) was given an option that cannot be used.
    #[error("bad {option}: {reason}")]
    #[non_exhaustive]
    BadOption {
        /// The builder's method.
        option: &'static str,
        /// What is wrong with its value.
        reason: String,
    },
    /// A [`Protocol`](super::Protocol)'s own error.
    #[error("{0}")]
    Other(#[source] Cause),
}

impl Error {
    /// Wraps a protocol's own error or message. One that was caused by a stop becomes `Stopped`.
    pub fn other(error: impl Into<Box<dyn StdError + Send + Sync>>) -> Error {
        Error::unless_stopped(error, Error::Other)
    }

    pub(super) fn network(url: &Url, error: impl Into<Box<AnyError>>) -> Error {
        let url = shown(url);
        Error::unless_stopped(error, |cause| Error::Network { url, cause })
    }

    pub(super) fn private(url: &Url, address: IpAddr) -> Error {
        let url = shown(url);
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
        let (start, rest) = text.split_at(text.find("//").map_or(0, |at| at + 2));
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
