//! What a fetch gives, and the trait for other ways to get it.

use http::{HeaderMap, StatusCode};
use url::Url;

use super::error::Error;

/// A response, of any status.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Page {
    /// Where it came from, after redirects.
    pub url: Url,
    /// The status.
    pub status: StatusCode,
    /// The headers. A body that was decoded loses `Content-Encoding` and `Content-Length`.
    pub headers: HeaderMap,
    /// The body, decompressed, in the character set that the server chose.
    pub body: Vec<u8>,
    /// Why the body is not whole. Only [`keep_partial`](super::FetcherBuilder::keep_partial) lets
    /// such a page through.
    pub trimmed: Option<Trimmed>,
}

impl Page {
    /// A whole page with no headers, for a [`Protocol`] to return.
    pub fn new(url: Url, status: StatusCode, body: impl Into<Vec<u8>>) -> Page {
        Page {
            url,
            status,
            headers: HeaderMap::new(),
            body: body.into(),
            trimmed: None,
        }
    }
}

/// What cut a body short.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Trimmed {
    /// A deadline or the idle timeout.
    Time,
    /// [`max_body`](super::FetcherBuilder::max_body).
    Length,
    /// The connection ended first.
    Disconnect,
}

/// Another way to fetch, such as a browser or a scheme of your own. Add one with
/// [`route`](super::FetcherBuilder::route).
///
/// The fetcher still applies the budget, robots.txt, `max_body` and `keep_partial`, and follows any
/// redirect that the protocol returns. It refuses a private address that is written in the URL, but
/// cannot see what the protocol connects to: for that, there is [`is_private`](super::is_private).
///
/// ```
/// use hardstop::fetch::{Error, Fetcher, Page, Protocol, Url, http::StatusCode};
///
/// struct Files;
/// impl Protocol for Files {
///     fn fetch(&self, url: &Url) -> Result<Page, Error> {
///         let path = url.to_file_path().map_err(|()| Error::other("not a local path"))?;
///         Ok(Page::new(url.clone(), StatusCode::OK, std::fs::read(path)?))
///     }
/// }
///
/// let fetcher = Fetcher::builder().route(|url| url.scheme() == "file", Files).build()?;
/// let manifest = Url::from_file_path(std::path::absolute("Cargo.toml")?).unwrap();
/// assert!(fetcher.fetch(manifest.as_str())?.body.starts_with(b"[package]"));
/// # Ok::<(), Error>(())
/// ```
pub trait Protocol: Send + Sync + 'static {
    /// Gets one URL, with its body decoded. It runs under the fetch's scope, and is also asked for
    /// the `/robots.txt` of its hosts, where a 404 allows everything.
    ///
    /// # Errors
    ///
    /// Any: see [`Error::other`].
    fn fetch(&self, url: &Url) -> Result<Page, Error>;

    /// Whether `fetch` returns promptly once the current scope stops. If so it runs on the calling
    /// thread, and otherwise on a helper that the caller can leave behind.
    fn enforces_deadline(&self) -> bool {
        false
    }
}
