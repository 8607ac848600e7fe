//! One attempt at a fetch: hop after hop, until it has a page, fails, or must wait for a host's turn.

use std::time::{Duration, SystemTime};

use http::header::{DATE, RETRY_AFTER};
use http::{HeaderMap, StatusCode};
use url::Url;

use super::error::{AttemptError, Error, without_credentials};
use super::http_client::for_another_origin;
use super::limits::ResponseLimits;
use super::options::{CallSite, RouteIndex};
use super::page::{Page, Protocol, Trimmed};
use super::robots::RobotsQuery;
use super::shared::Shared;
use super::{address, urls};

/// Any `Instant` can take this much more.
const LONGEST_REST: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// The URL that a fetch has come to, and what it has used on its way there.
pub(super) struct Hop {
    pub(super) url: Url,
    redirects: usize,
    /// The part of the budget that earlier attempts took.
    spent: Duration,
}

impl Hop {
    pub(super) fn first(url: &str) -> Result<Hop, Error> {
        Ok(Hop {
            url: urls::parse(url)?,
            redirects: 0,
            spent: Duration::ZERO,
        })
    }
}

pub(super) struct Attempt<'a> {
    shared: &'a Shared,
    /// The one host that may be sent requests. `None` for a lone fetch, which takes no turns.
    turn: Option<&'a str>,
    /// Whether any host was sent a request. If not, none needs a rest.
    has_made_contact: bool,
    /// The longest rest that the host has asked for.
    requested_rest: Duration,
}

impl<'a> Attempt<'a> {
    pub(super) fn new(shared: &'a Shared, turn: Option<&'a str>) -> Attempt<'a> {
        Attempt {
            shared,
            turn,
            has_made_contact: false,
            requested_rest: Duration::ZERO,
        }
    }

    /// Goes on from `hop` with what is left of its budget, and leaves it where the attempt ended.
    pub(super) fn run(
        &mut self,
        hop: &mut Hop,
        headers: HeaderMap,
        call_site: CallSite,
    ) -> Result<Page, AttemptError> {
        let options = &self.shared.options;
        let start = self.turn.map(|_| crate::now());
        let callers_deadline = crate::deadline();
        let set_at = options.timeout_set_at.unwrap_or(call_site);
        let budget = options.timeout.saturating_sub(hop.spent);
        let result = crate::with_timeout_from(set_at, budget, || {
            self.follow(hop, headers, crate::deadline() != callers_deadline)
        });
        if let (Err(AttemptError::Postponed { .. }), Some(start)) = (&result, start) {
            hop.spent += crate::now() - start;
        }
        result
    }

    /// How long the host should be left alone after this attempt.
    pub(super) fn rest(&self) -> Duration {
        let options = &self.shared.options;
        if !self.has_made_contact {
            return Duration::ZERO;
        }
        let requested = self.requested_rest.min(options.max_crawl_delay);
        requested.max(options.host_delay).min(LONGEST_REST)
    }

    /// `owns_deadline` is false if the caller's own deadline is tighter than the fetcher's.
    fn follow(
        &mut self,
        hop: &mut Hop,
        mut headers: HeaderMap,
        owns_deadline: bool,
    ) -> Result<Page, AttemptError> {
        let options = &self.shared.options;
        let limits = ResponseLimits {
            max_body: options.max_body,
            max_redirects: options.max_redirects,
            reads_error_bodies: true,
            accepted_trims: if options.keep_partial {
                &[Trimmed::Time, Trimmed::Length, Trimmed::Disconnect]
            } else {
                &[]
            },
        };
        loop {
            crate::check()?;
            let route = options.route_for(&hop.url);
            self.check_target(&hop.url, route)?;
            if options.robots {
                self.obey_robots(&hop.url, route, owns_deadline)?;
            }
            let page = self.request(&hop.url, route, &headers, &limits)?;
            let Some(location) = limits.location(&page) else {
                return Ok(page);
            };
            let next = urls::redirect(&page.url, location)?;
            if hop.redirects == limits.max_redirects {
                let (url, limit) = (without_credentials(&next), limits.max_redirects);
                return Err(Error::TooManyRedirects { url, limit }.into());
            }
            if !urls::is_same_origin(&hop.url, &next) {
                headers = for_another_origin(&headers);
            }
            hop.url = next;
            hop.redirects += 1;
            self.require_turn(&hop.url)?;
        }
    }

    fn require_turn(&self, url: &Url) -> Result<(), AttemptError> {
        if let Some(turn) = self.turn
            && let host = urls::host_key(url)
            && !host.is_empty()
            && host != turn
        {
            return Err(AttemptError::Postponed { host, until: None });
        }
        Ok(())
    }

    /// Refuses a URL that nothing can fetch, or that is known to lead to a private address.
    fn check_target(&self, url: &Url, route: RouteIndex) -> Result<(), Error> {
        let options = &self.shared.options;
        if route.is_none() && !urls::is_web(url) {
            let reason = "its scheme is not http or https, and no route takes it";
            return Err(Error::bad_url(url.as_str(), reason));
        }
        if options.allow_private_addresses {
            return Ok(());
        }
        let is_proxied = route.is_none() && options.proxy.is_some();
        address::refuse_private(url, is_proxied.then_some(&options.resolver))
    }

    fn obey_robots(
        &mut self,
        url: &Url,
        route: RouteIndex,
        owns_deadline: bool,
    ) -> Result<(), AttemptError> {
        let shared = self.shared;
        let query = RobotsQuery {
            url,
            route,
            options: &shared.options,
            owns_deadline,
            can_wait: self.turn.is_some(),
        };
        let download = |file: &Url, route, limits: &ResponseLimits| {
            self.check_target(file, route)?;
            self.request(file, route, &HeaderMap::new(), limits)
        };
        let verdict = shared.robots.rules(&query, download).and_then(|rules| {
            if self.require_turn(url).is_ok() {
                self.requested_rest = self.requested_rest.max(rules.crawl_delay);
            }
            if rules.allow(url)? {
                return Ok(());
            }
            let url = without_credentials(url);
            Err(Error::Disallowed { url }.into())
        });
        if matches!(&verdict, Err(AttemptError::Failed(error)) if error.is_timeout()) {
            shared.counters.record_robots_timeout();
        }
        verdict
    }

    fn request(
        &mut self,
        url: &Url,
        route: RouteIndex,
        headers: &HeaderMap,
        limits: &ResponseLimits,
    ) -> Result<Page, AttemptError> {
        self.require_turn(url)?;
        crate::check()?;
        let mut asked = None;
        let on_head = |page: &Page| asked = retry_after(page);
        let result = match route {
            None => self.shared.http.get(url, headers, limits, on_head),
            Some(route) => self.call_protocol(route, url, limits, on_head),
        };
        self.has_made_contact |= url.has_host() && !result.as_ref().is_err_and(Error::is_saturated);
        self.requested_rest = self.requested_rest.max(asked.unwrap_or_default());
        Ok(result?)
    }

    fn call_protocol(
        &self,
        route: usize,
        url: &Url,
        limits: &ResponseLimits,
        on_head: impl FnOnce(&Page),
    ) -> Result<Page, Error> {
        let protocol = &self.shared.options.routes[route].protocol;
        let page = if protocol.enforces_deadline() {
            call_on_this_thread(&**protocol, url, limits)?
        } else {
            let (protocol, key, url) = (protocol.clone(), urls::host_key(url), url.clone());
            let helpers = &self.shared.helpers;
            helpers.call_keyed(&key, Duration::MAX, move || protocol.fetch(&url))??
        };
        on_head(&page);
        if limits.needs_body(&page) {
            limits.apply(page, None)
        } else {
            Ok(page)
        }
    }
}

/// Once the scope has stopped, only a page that admits to being cut by time can stand.
fn call_on_this_thread(
    protocol: &dyn Protocol,
    url: &Url,
    limits: &ResponseLimits,
) -> Result<Page, Error> {
    let result = protocol.fetch(url);
    match (crate::remaining(), result) {
        (Ok(_), result) => result,
        (Err(crate::Error::Timeout(_)), Ok(page))
            if page.trimmed == Some(Trimmed::Time)
                && limits.accepted_trims.contains(&Trimmed::Time) =>
        {
            Ok(page)
        }
        (Err(stop), _) => Err(stop.into()),
    }
}

/// How long an overloaded server asks to be left alone (RFC 9110, 10.2.3).
fn retry_after(page: &Page) -> Option<Duration> {
    if ![
        StatusCode::TOO_MANY_REQUESTS,
        StatusCode::SERVICE_UNAVAILABLE,
    ]
    .contains(&page.status)
    {
        return None;
    }
    let text = |name| page.headers.get(name)?.to_str().ok();
    let date = |name| httpdate::parse_http_date(text(name)?).ok();
    if let Some(end) = date(RETRY_AFTER) {
        // The server's clock may differ from ours.
        return end
            .duration_since(date(DATE).unwrap_or_else(SystemTime::now))
            .ok();
    }
    super::rules::parse_seconds(text(RETRY_AFTER)?)
}
