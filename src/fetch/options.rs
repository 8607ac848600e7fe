//! A fetcher's options and their defaults. The builder documents each of them.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use url::Url;

use super::page::Protocol;
use crate::net::Resolver;

/// A line of the user's code, for a timeout to name.
pub(super) type CallSite = &'static Location<'static>;

/// An index into the routes, or `None` for built-in HTTP.
pub(super) type RouteIndex = Option<usize>;

#[derive(Clone)]
pub(super) struct Options {
    pub(super) user_agent: String,
    pub(super) timeout: Duration,
    /// The default timeout is set by no line, so it names the fetch.
    pub(super) timeout_set_at: Option<CallSite>,
    pub(super) max_timeout: Option<(Duration, CallSite)>,
    pub(super) idle_timeout: Option<(Duration, CallSite)>,
    pub(super) keep_partial: bool,
    pub(super) max_body: usize,
    pub(super) max_redirects: usize,
    pub(super) robots: bool,
    pub(super) allow_private_addresses: bool,
    pub(super) proxy: Option<String>,
    pub(super) root_certificates: Option<Vec<u8>>,
    pub(super) resolver: Resolver,
    pub(super) threads: usize,
    pub(super) helpers: Option<usize>,
    pub(super) host_delay: Duration,
    pub(super) max_crawl_delay: Duration,
    pub(super) look_ahead: usize,
    pub(super) routes: Vec<Route>,
}

#[derive(Clone)]
pub(super) struct Route {
    pub(super) matches: Arc<dyn Fn(&Url) -> bool + Send + Sync>,
    pub(super) protocol: Arc<dyn Protocol>,
}

impl Default for Options {
    fn default() -> Options {
        Options {
            user_agent: concat!("hardstop/", env!("CARGO_PKG_VERSION")).to_owned(),
            timeout: Duration::from_secs(30),
            timeout_set_at: None,
            max_timeout: None,
            idle_timeout: None,
            keep_partial: false,
            max_body: 64 << 20,
            max_redirects: 10,
            robots: true,
            allow_private_addresses: false,
            proxy: None,
            root_certificates: None,
            resolver: Resolver::system(),
            threads: 32,
            helpers: None,
            host_delay: Duration::from_secs(1),
            max_crawl_delay: Duration::from_secs(60),
            look_ahead: 16_384,
            routes: Vec::new(),
        }
    }
}

impl Options {
    pub(super) fn route_for(&self, url: &Url) -> RouteIndex {
        self.routes.iter().position(|route| (route.matches)(url))
    }
}

/// The proxy is left out, since its URL may hold a password.
impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options")
            .field("user_agent", &self.user_agent)
            .field("timeout", &self.timeout)
            .field("threads", &self.threads)
            .finish_non_exhaustive()
    }
}
