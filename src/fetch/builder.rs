//! Building a fetcher.

use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use url::Url;

use super::error::Error;
use super::fetcher::Fetcher;
use super::options::{Options, Route};
use super::page::Protocol;
use super::shared::Shared;
use crate::net::Resolver;

/// Options for a [`Fetcher`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct FetcherBuilder(Options);

impl Fetcher {
    /// Starts from the defaults.
    pub fn builder() -> FetcherBuilder {
        FetcherBuilder::default()
    }
}

impl FetcherBuilder {
    /// The `User-Agent` header. The default is `hardstop/` and the version.
    ///
    /// robots.txt knows the fetcher by the first word: `examplebot` for `examplebot/1.0`. A
    /// browser's words are skipped, as in `Mozilla/5.0 (X11; Linux x86_64) examplebot/1.0`.
    pub fn user_agent(mut self, user_agent: impl Into<String>) -> FetcherBuilder {
        self.0.user_agent = user_agent.into();
        self
    }

    /// The budget of one fetch: robots.txt, every redirect and the body. The default is 30 s.
    #[track_caller]
    pub fn timeout(mut self, timeout: Duration) -> FetcherBuilder {
        (self.0.timeout, self.0.timeout_set_at) = (timeout, Some(Location::caller()));
        self
    }

    /// A ceiling on [`timeout`](Self::timeout), for one that comes from a job's own settings. A
    /// longer one is clamped, with one logged warning. The default is no ceiling.
    #[track_caller]
    pub fn max_timeout(mut self, timeout: Duration) -> FetcherBuilder {
        self.0.max_timeout = Some((timeout, Location::caller()));
        self
    }

    /// Ends an HTTP fetch once its connection has waited this long with no byte moving. It is off by
    /// default.
    #[track_caller]
    pub fn idle_timeout(mut self, timeout: Duration) -> FetcherBuilder {
        self.0.idle_timeout = Some((timeout, Location::caller()));
        self
    }

    /// Whether a body cut by time, size or a disconnect is returned, with
    /// [`Page::trimmed`](super::Page::trimmed) set. By default it is an error. A cancel always is.
    pub fn keep_partial(mut self, keep: bool) -> FetcherBuilder {
        self.0.keep_partial = keep;
        self
    }

    /// The most bytes that a body may have once decoded. The default is 64 MiB.
    pub fn max_body(mut self, bytes: usize) -> FetcherBuilder {
        self.0.max_body = bytes;
        self
    }

    /// How many redirects a fetch may follow. With zero, the redirect itself is the page. The
    /// default is 10.
    pub fn max_redirects(mut self, redirects: usize) -> FetcherBuilder {
        self.0.max_redirects = redirects;
        self
    }

    /// Whether robots.txt is obeyed. By default it is.
    pub fn robots(mut self, obey: bool) -> FetcherBuilder {
        self.0.robots = obey;
        self
    }

    /// Whether [private addresses](super::is_private) may be fetched. By default they may not, so
    /// that a stranger's link or redirect cannot reach your own network.
    pub fn allow_private_addresses(mut self, allow: bool) -> FetcherBuilder {
        self.0.allow_private_addresses = allow;
        self
    }

    /// Sends HTTP through the proxy at this `http://` or `https://` URL. The default is none,
    /// whatever the environment says.
    ///
    /// The proxy may be at a private address. A target that resolves here to one is still refused,
    /// but the proxy looks each name up for itself, so it needs a rule of its own.
    pub fn proxy(mut self, url: impl Into<String>) -> FetcherBuilder {
        self.0.proxy = Some(url.into());
        self
    }

    /// Trusts the certificates in this PEM text in place of the platform's.
    pub fn root_certificates(mut self, pem: impl Into<Vec<u8>>) -> FetcherBuilder {
        self.0.root_certificates = Some(pem.into());
        self
    }

    /// How names are looked up. The default is the system's resolver.
    pub fn resolver(mut self, resolver: Resolver) -> FetcherBuilder {
        self.0.resolver = resolver;
        self
    }

    /// The most fetches that [`fetch_all`](Fetcher::fetch_all) or [`crawl`](Fetcher::crawl) runs at
    /// once. The default is 32.
    pub fn threads(mut self, threads: usize) -> FetcherBuilder {
        self.0.threads = threads;
        self
    }

    /// The most helpers for protocols that cannot keep a deadline, stuck ones included. They start
    /// on demand and exit after a minute idle. The default is twice [`threads`](Self::threads).
    ///
    /// One host may leave an eighth of them stuck, and at least two, before it is refused.
    pub fn helpers(mut self, helpers: usize) -> FetcherBuilder {
        self.0.helpers = Some(helpers);
        self
    }

    /// How long [`fetch_all`](Fetcher::fetch_all) and [`crawl`](Fetcher::crawl) wait between the end of
    /// one fetch from a host and the start of the next. The default is 1 s.
    pub fn host_delay(mut self, delay: Duration) -> FetcherBuilder {
        self.0.host_delay = delay;
        self
    }

    /// The longest rest that a site can impose, by `Crawl-delay` or `Retry-After`. The default is
    /// 60 s.
    pub fn max_crawl_delay(mut self, delay: Duration) -> FetcherBuilder {
        self.0.max_crawl_delay = delay;
        self
    }

    /// How many URLs [`fetch_all`](Fetcher::fetch_all) may hold for busy hosts while it reads on to
    /// find others. The default is 16,384.
    pub fn look_ahead(mut self, urls: usize) -> FetcherBuilder {
        self.0.look_ahead = urls;
        self
    }

    /// Gives `protocol` the URLs that `matches` accepts. Routes are tried in the order that they
    /// were added, for every hop, and then built-in HTTP.
    pub fn route(
        mut self,
        matches: impl Fn(&Url) -> bool + Send + Sync + 'static,
        protocol: impl Protocol,
    ) -> FetcherBuilder {
        let (matches, protocol) = (Arc::new(matches), Arc::new(protocol));
        self.0.routes.push(Route { matches, protocol });
        self
    }

    /// Makes the fetcher. It starts no thread yet.
    ///
    /// # Errors
    ///
    /// [`Error::BadOption`] for a user agent that is not plain text on one line, a proxy that is
    /// not an HTTP or HTTPS one, or root certificates that cannot be read.
    ///
    /// # Panics
    ///
    /// If `threads`, `helpers` or `look_ahead` is zero.
    #[track_caller]
    pub fn build(self) -> Result<Fetcher, Error> {
        let mut options = self.0;
        assert!(options.threads > 0, "threads must be at least 1");
        assert!(options.helpers != Some(0), "helpers must be at least 1");
        assert!(options.look_ahead > 0, "look_ahead must be at least 1");
        let timeout = options.timeout;
        if let Some((ceiling, set_at)) = options.max_timeout
            && timeout > ceiling
        {
            log::warn!("the fetch timeout of {timeout:?} is clamped to max_timeout, {ceiling:?}");
            (options.timeout, options.timeout_set_at) = (ceiling, Some(set_at));
        }
        Ok(Fetcher(Arc::new(Shared::new(options)?)))
    }
}
