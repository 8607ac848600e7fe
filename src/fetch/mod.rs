//! A polite web fetcher that always ends on time.
//!
//! One budget covers a fetch's robots.txt lookup, every redirect and the body. Built-in HTTP runs on
//! the calling thread. Only a [`Protocol`] that cannot keep a deadline is given a helper.

mod address;
mod batch;
mod body;
mod builder;
pub(crate) mod cache;
mod crew;
mod error;
mod page;
mod robots;
mod rules;
mod schedule;
mod stats;
mod urls;
mod visit;
mod wanted;
mod web;

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

pub use http;
pub use url::Url;

use crate::Pool;
pub use address::is_private;
pub use builder::FetcherBuilder;
pub use error::{Cause, Error};
pub use page::{Page, Protocol, Trimmed};
use stats::Counters;
pub use stats::FetchStats;
use visit::{Hop, Visit};

/// Fetches pages, each within a time budget. Clones share connections, helpers, the robots.txt
/// cache and the statistics.
///
/// ```no_run
/// use hardstop::fetch::Fetcher;
/// use std::time::Duration;
///
/// let fetcher = Fetcher::builder()
///     .user_agent("examplebot/1.0 (+https://example.com/bot)")
///     .timeout(Duration::from_secs(10))
///     .build()?;
/// let page = fetcher.fetch("https://example.com/")?;
/// println!("{}: {} bytes", page.status, page.body.len());
/// # Ok::<(), hardstop::fetch::Error>(())
/// ```
#[derive(Clone)]
pub struct Fetcher(Arc<Shared>);

/// A line of the user's code, for a timeout to name.
type Caller = &'static Location<'static>;

struct Shared {
    options: FetcherBuilder,
    web: web::Web,
    robots: robots::Sites,
    helpers: Pool,
    counters: Counters,
}

impl Fetcher {
    /// Starts from the defaults.
    pub fn builder() -> FetcherBuilder {
        FetcherBuilder::default()
    }

    /// Fetches `url`, following redirects, within the fetcher's timeout and the current scope.
    ///
    /// Every HTTP status is a [`Page`]. There is no pause between calls: for that, use
    /// [`fetch_all`](Fetcher::fetch_all).
    ///
    /// # Errors
    ///
    /// [`Error::Stopped`] for a timeout, a cancel or a full pool of helpers. See [`Error`] for the
    /// rest.
    ///
    /// ```
    /// use hardstop::fetch::{Error, Fetcher};
    /// use std::time::Duration;
    ///
    /// let silent = std::net::TcpListener::bind("127.0.0.1:0")?;
    /// let fetcher = Fetcher::builder()
    ///     .timeout(Duration::from_millis(20))
    ///     .allow_private_addresses(true)
    ///     .build()?;
    /// let result = fetcher.fetch(&format!("http://{}/", silent.local_addr()?));
    /// assert!(matches!(result, Err(Error::Stopped(hardstop::Error::Timeout(_)))));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[track_caller]
    pub fn fetch(&self, url: &str) -> Result<Page, Error> {
        let result = Visit::new(&self.0).fetch(Hop::first(url)?, Location::caller());
        self.0.counters.record(&result);
        result
    }

    /// Fetches every URL, on at most [`threads`](FetcherBuilder::threads) threads, and calls `each`
    /// exactly once for every URL that it takes from the list, as results come in.
    ///
    /// A host has one fetch at a time, with [`host_delay`](FetcherBuilder::host_delay) or its own
    /// longer crawl delay between them. A redirect to another host waits for that host's turn
    /// too. No such wait counts against a URL's budget. One that is refused with
    /// `Saturated` is tried up to four more times.
    ///
    /// The list is read as threads come free, at most [`look_ahead`](FetcherBuilder::look_ahead)
    /// URLs ahead, so it may be of any length. `urls` and `each` both run on the calling thread,
    /// so the list must not wait for a result.
    ///
    /// # Errors
    ///
    /// The cause, if the current scope stops. URLs that had been taken and not finished are
    /// reported to `each` with that cause, and the rest stay in the list.
    ///
    /// # Panics
    ///
    /// A panic in `urls`, `each` or a [`Protocol`] cancels the other fetches and resumes here.
    ///
    /// ```
    /// use hardstop::fetch::{Error, Fetcher, Page, Protocol, Url, http::StatusCode};
    ///
    /// struct Echo;
    /// impl Protocol for Echo {
    ///     fn fetch(&self, url: &Url) -> Result<Page, Error> {
    ///         Ok(Page::new(url.clone(), StatusCode::OK, url.path()))
    ///     }
    /// }
    ///
    /// let fetcher = Fetcher::builder().route(|url| url.scheme() == "echo", Echo).build()?;
    /// let urls = (0..100).map(|host| format!("echo://host{host}/hello"));
    /// let mut pages = 0;
    /// fetcher.fetch_all(urls, |_url, result| pages += usize::from(result.is_ok()))?;
    /// assert_eq!(pages, 100);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn fetch_all(
        &self,
        urls: impl IntoIterator<Item = String>,
        mut each: impl FnMut(String, Result<Page, Error>),
    ) -> Result<(), crate::Error> {
        batch::run(
            &self.0,
            Location::caller(),
            &mut urls.into_iter(),
            &mut each,
        )
    }

    /// The gauge and the totals so far.
    ///
    /// ```
    /// let stats = hardstop::fetch::Fetcher::builder().build()?.stats();
    /// assert_eq!((stats.helpers, stats.fetched), (0, 0));
    /// # Ok::<(), hardstop::fetch::Error>(())
    /// ```
    pub fn stats(&self) -> FetchStats {
        self.0.counters.read(self.0.helpers.stats().threads)
    }
}

impl fmt::Debug for Fetcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fetcher")
            .field("options", &self.0.options)
            .field("stats", &self.stats())
            .finish()
    }
}
