//! The fetcher's entry points.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use http::HeaderMap;

use super::attempt::{Attempt, Hop};
use super::batch::{self, Frontier};
use super::error::{AttemptError, Error};
use super::http_client::prepare_headers;
use super::options::CallSite;
use super::page::Page;
use super::shared::Shared;
use super::stats::FetchStats;

/// Fetches pages, each within a time budget. Clones share connections, helpers, the robots.txt
/// cache, each host's rest and the statistics.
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
pub struct Fetcher(pub(super) Arc<Shared>);

impl Fetcher {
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
        self.fetch_one(url, HeaderMap::new(), Location::caller())
    }

    /// Like [`fetch`](Fetcher::fetch), and sends `headers` too, in place of the fetcher's own of the
    /// same names. They are not sent for robots.txt, nor given to a [`Protocol`](super::Protocol).
    ///
    /// Any header may be a credential. So once a redirect leaves the origin of `url`, only these go
    /// on: `Accept`, `Accept-*`, `If-*`, `Range`, `Cache-Control`, `Pragma` and `User-Agent`.
    ///
    /// # Errors
    ///
    /// [`Error::BadOption`] for a header that would change how the request is framed, such as
    /// `Content-Length`, or that is over 16 KiB long. Otherwise as for `fetch`.
    ///
    /// ```no_run
    /// use hardstop::fetch::Fetcher;
    /// use hardstop::fetch::http::{HeaderMap, StatusCode, header::IF_NONE_MATCH};
    ///
    /// let headers = HeaderMap::from_iter([(IF_NONE_MATCH, "\"v1\"".parse()?)]);
    /// let page = Fetcher::builder().build()?.fetch_with("https://example.com/", &headers)?;
    /// println!("unchanged: {}", page.status == StatusCode::NOT_MODIFIED);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[track_caller]
    pub fn fetch_with(&self, url: &str, headers: &HeaderMap) -> Result<Page, Error> {
        self.fetch_one(url, prepare_headers(headers)?, Location::caller())
    }

    fn fetch_one(&self, url: &str, headers: HeaderMap, call_site: CallSite) -> Result<Page, Error> {
        let shared = self.0.in_this_process();
        let result = Hop::first(url).and_then(|mut hop| {
            let result = Attempt::new(shared, None).run(&mut hop, headers, call_site);
            result.map_err(|halt| match halt {
                AttemptError::Failed(error) => error,
                AttemptError::Postponed { .. } => {
                    unreachable!("only a fetch that takes turns waits")
                }
            })
        });
        shared.counters.record(&result);
        result
    }

    /// Fetches every URL, on at most [`threads`](super::FetcherBuilder::threads) threads, and calls `each`
    /// exactly once for every URL that it takes from the list, as results come in.
    ///
    /// A host has one fetch at a time, with [`host_delay`](super::FetcherBuilder::host_delay) or its own
    /// longer `Crawl-delay` or `Retry-After` between them, across all calls on this fetcher. A
    /// redirect to another host waits for that host's turn too. No such wait counts against a
    /// URL's budget. A robots.txt that fails, or a URL that is refused with `Saturated`, is tried a
    /// few more times.
    ///
    /// The list is read as threads come free, at most [`look_ahead`](super::FetcherBuilder::look_ahead)
    /// URLs ahead, so it may be of any length. `urls` and `each` both run on the calling thread,
    /// so nothing is reported while the list blocks. To add URLs as you go, use
    /// [`crawl`](Fetcher::crawl).
    ///
    /// # Errors
    ///
    /// The cause, if the current scope stops. URLs that had been taken and not finished are
    /// reported to `each` with that cause, and the rest stay in the list.
    ///
    /// # Panics
    ///
    /// A panic in `urls`, `each` or a protocol cancels the other fetches and resumes here.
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
        self.crawl(urls, |url, result, _| each(url, result))
    }

    /// Like [`fetch_all`](Fetcher::fetch_all), but `each` can add URLs to the [`Frontier`]. Every
    /// URL that is added is reported once too. The call returns when none is left.
    ///
    /// # Errors
    ///
    /// The cause, if the current scope stops. The URLs in the frontier are then reported with that
    /// cause, and so are those that `each` adds in return. Any that it adds after that are dropped,
    /// so that the call ends even if `each` retries every failure.
    ///
    /// # Panics
    ///
    /// As for `fetch_all`.
    ///
    /// ```no_run
    /// let fetcher = hardstop::fetch::Fetcher::builder().build()?;
    /// let mut number = 1;
    /// fetcher.crawl(["https://example.com/page/1".to_owned()], |_url, result, frontier| {
    ///     if result.is_ok_and(|page| page.status.is_success()) {
    ///         number += 1;
    ///         frontier.push(format!("https://example.com/page/{number}"));
    ///     }
    /// })?;
    /// # Ok::<(), hardstop::fetch::Error>(())
    /// ```
    #[track_caller]
    pub fn crawl(
        &self,
        seeds: impl IntoIterator<Item = String>,
        mut each: impl FnMut(String, Result<Page, Error>, &mut Frontier),
    ) -> Result<(), crate::Error> {
        let (shared, mut seeds) = (self.0.in_this_process(), seeds.into_iter());
        batch::run(shared, Location::caller(), &mut seeds, &mut each)
    }

    /// The gauge and the totals so far.
    ///
    /// ```
    /// let stats = hardstop::fetch::Fetcher::builder().build()?.stats();
    /// assert_eq!((stats.helpers, stats.fetched), (0, 0));
    /// # Ok::<(), hardstop::fetch::Error>(())
    /// ```
    pub fn stats(&self) -> FetchStats {
        let shared = self.0.in_this_process();
        shared.counters.read(shared.helpers.stats().threads)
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
