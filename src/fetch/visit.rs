//! One fetch, from its first hop to its last, under one budget.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use url::Url;

use super::body::Wanted;
use super::error::shown;
use super::{Caller, Error, Page, Protocol, Shared, Trimmed, address, robots, urls, web};

/// An index into the routes, or none for built-in HTTP.
pub(super) type Way = Option<usize>;

pub(super) struct Visit<'a> {
    shared: &'a Shared,
    /// Whether the deadline in force is the fetcher's, and not a tighter one of the caller's.
    owns_deadline: bool,
    /// Whether any request was tried. If not, the host needs no rest.
    pub(super) made_contact: bool,
    /// What the first URL's host asks for between fetches.
    pub(super) crawl_delay: Duration,
}

impl Visit<'_> {
    pub(super) fn new(shared: &Shared) -> Visit<'_> {
        Visit {
            shared,
            owns_deadline: false,
            made_contact: false,
            crawl_delay: Duration::ZERO,
        }
    }

    pub(super) fn fetch(&mut self, url: &str, caller: Caller) -> Result<Page, Error> {
        let (options, callers_deadline) = (&self.shared.options, crate::deadline());
        let set_at = options.timeout_set_at.unwrap_or(caller);
        let result = crate::with_timeout_from(set_at, options.timeout, || {
            self.owns_deadline = crate::deadline() != callers_deadline;
            self.fetch_in_scope(url)
        });
        self.shared.counters.record(&result);
        result
    }

    fn fetch_in_scope(&mut self, text: &str) -> Result<Page, Error> {
        let options = &self.shared.options;
        let wanted = Wanted {
            max_body: options.max_body,
            max_redirects: options.max_redirects,
            any_status: true,
            kept: match options.keep_partial {
                true => &[Trimmed::Time, Trimmed::Length, Trimmed::Disconnect],
                false => &[],
            },
        };
        let first_host = || urls::parse(text).ok().as_ref().map(urls::host_key);
        urls::parse(text).and_then(|url| {
            self.follow(url, &wanted, |visit, url| {
                let way = visit.choose_way(url)?;
                let delay = visit.obey_robots(url, way)?;
                if delay > visit.crawl_delay && first_host() == Some(urls::host_key(url)) {
                    visit.crawl_delay = delay;
                }
                Ok(way)
            })
        })
    }

    /// `admit` vets each hop, and says which way it goes.
    fn follow(
        &mut self,
        mut url: Url,
        wanted: &Wanted,
        mut admit: impl FnMut(&mut Self, &Url) -> Result<Way, Error>,
    ) -> Result<Page, Error> {
        for _ in 0..=wanted.max_redirects {
            crate::check()?;
            let way = admit(self, &url)?;
            let result = match way {
                None => self.shared.web.get(url, wanted),
                Some(route) => self.ask_protocol(route, url, wanted),
            };
            self.made_contact |= !result.as_ref().is_err_and(Error::is_saturated);
            let page = result?;
            match wanted.location(&page) {
                Some(location) => url = urls::redirect(&page.url, location)?,
                None => return Ok(page),
            }
        }
        let (url, limit) = (shown(&url), wanted.max_redirects);
        Err(Error::TooManyRedirects { url, limit })
    }

    fn choose_way(&self, url: &Url) -> Result<Way, Error> {
        let options = &self.shared.options;
        let way = options.routes.iter().position(|route| (route.matches)(url));
        if way.is_none() && !urls::is_web(url) {
            let reason = "its scheme is not http or https, and no route takes it";
            return Err(Error::bad_url(url.as_str(), reason));
        }
        if options.allow_private_addresses {
            return Ok(way);
        }
        // A direct connection checks the addresses that it dials. This is for all the others.
        let mut addresses = Vec::from_iter(address::written_in(url));
        if way.is_none() && options.proxy.is_some() && addresses.is_empty() {
            match options
                .resolver
                .resolve(url.host_str().unwrap_or_default(), 0)
            {
                Ok(found) => addresses.extend(found.iter().map(|it| it.ip())),
                Err(error) if crate::Error::find(&error).is_some() => return Err(error.into()),
                // Behind a proxy, outside names often resolve only there.
                Err(_) => {}
            }
        }
        match addresses.into_iter().find(|&it| address::is_private(it)) {
            Some(address) => Err(web::refuse(url, address)),
            None => Ok(way),
        }
    }

    /// Gives the site's crawl delay.
    fn obey_robots(&mut self, url: &Url, way: Way) -> Result<Duration, Error> {
        let shared = self.shared;
        if !shared.options.robots {
            return Ok(Duration::ZERO);
        }
        let fair_share = (self.owns_deadline).then(|| shared.options.timeout / 10 * 9);
        // The file comes the way that the page would, whether or not the route matches its path.
        let download = |file| {
            self.follow(
                file,
                &robots::WANTED,
                |visit, hop| match urls::is_same_origin(hop, url) {
                    true => Ok(way),
                    false => visit.choose_way(hop),
                },
            )
        };
        let verdict = shared.robots.consult(url, way, fair_share, download);
        if verdict.as_ref().is_err_and(Error::is_timeout) {
            shared.counters.robots_timeouts.fetch_add(1, Relaxed);
        }
        verdict
    }

    fn ask_protocol(&self, route: usize, url: Url, wanted: &Wanted) -> Result<Page, Error> {
        let protocol = &self.shared.options.routes[route].protocol;
        let page = if protocol.enforces_deadline() {
            ask_here(&**protocol, &url, wanted)?
        } else {
            let (protocol, key) = (protocol.clone(), urls::host_key(&url));
            let work = move || protocol.fetch(&url);
            self.shared
                .helpers
                .call_keyed(&key, Duration::MAX, work)??
        };
        match wanted.needs_body(&page) {
            true => wanted.judge(page, None),
            false => Ok(page),
        }
    }
}

/// Once the scope has stopped, only a page that admits to being cut by time can stand.
fn ask_here(protocol: &dyn Protocol, url: &Url, wanted: &Wanted) -> Result<Page, Error> {
    let result = protocol.fetch(url);
    match (crate::remaining(), result) {
        (Ok(_), result) => result,
        (Err(crate::Error::Timeout(_)), Ok(page))
            if page.trimmed == Some(Trimmed::Time) && wanted.kept.contains(&Trimmed::Time) =>
        {
            Ok(page)
        }
        (Err(stop), _) => Err(stop.into()),
    }
}
