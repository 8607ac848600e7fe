//! One fetch, from its first hop to its last, under one budget.

use std::time::Duration;

use url::Url;

use super::wanted::Wanted;
use super::{Caller, Error, Page, Protocol, Shared, Trimmed, address, robots, urls};

/// An index into the routes, or none for built-in HTTP.
pub(super) type Way = Option<usize>;

/// A request to be made, and what the fetch has used on its way there.
#[derive(Clone)]
pub(super) struct Hop {
    pub(super) url: Url,
    redirects: usize,
    /// The time spent in earlier turns at other hosts.
    spent: Duration,
}

pub(super) enum Step {
    Page(Page),
    Redirect(Hop),
}

impl Hop {
    pub(super) fn first(url: &str) -> Result<Hop, Error> {
        urls::parse(url).map(Hop::to)
    }

    fn to(url: Url) -> Hop {
        Hop {
            url,
            redirects: 0,
            spent: Duration::ZERO,
        }
    }

    /// Takes steps until one gives a page.
    fn follow(mut self, mut take: impl FnMut(Hop) -> Result<Step, Error>) -> Result<Page, Error> {
        loop {
            match take(self)? {
                Step::Page(page) => return Ok(page),
                Step::Redirect(next) => self = next,
            }
        }
    }
}

pub(super) struct Visit<'a> {
    shared: &'a Shared,
    /// Whether the deadline in force is the fetcher's, and not a tighter one of the caller's.
    owns_deadline: bool,
    /// Whether any request was tried. If not, the host needs no rest.
    pub(super) made_contact: bool,
    /// The longest that robots.txt has asked for between fetches.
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

    pub(super) fn fetch(&mut self, hop: Hop, caller: Caller) -> Result<Page, Error> {
        self.within_budget(hop.spent, caller, |visit| hop.follow(|hop| visit.step(hop)))
    }

    /// Like `fetch`, but hands back a redirect that leaves `host`.
    pub(super) fn fetch_at(
        &mut self,
        host: &str,
        mut hop: Hop,
        caller: Caller,
    ) -> Result<Step, Error> {
        let (start, spent) = (crate::now(), hop.spent);
        self.within_budget(spent, caller, |visit| {
            loop {
                match visit.step(hop)? {
                    Step::Redirect(next) if urls::host_key(&next.url) == host => hop = next,
                    Step::Redirect(next) => {
                        let spent = spent + (crate::now() - start);
                        return Ok(Step::Redirect(Hop { spent, ..next }));
                    }
                    page => return Ok(page),
                }
            }
        })
    }

    fn within_budget<T>(
        &mut self,
        spent: Duration,
        caller: Caller,
        work: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let (options, callers_deadline) = (&self.shared.options, crate::deadline());
        let set_at = options.timeout_set_at.unwrap_or(caller);
        crate::with_timeout_from(set_at, options.timeout.saturating_sub(spent), || {
            self.owns_deadline = crate::deadline() != callers_deadline;
            work(self)
        })
    }

    /// Vets one hop of the page, and requests it.
    fn step(&mut self, hop: Hop) -> Result<Step, Error> {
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
        crate::check()?;
        let way = self.choose_way(&hop.url)?;
        if options.robots {
            self.obey_robots(&hop.url, way)?;
        }
        self.request(hop, way, &wanted)
    }

    fn request(&mut self, hop: Hop, way: Way, wanted: &Wanted) -> Result<Step, Error> {
        crate::check()?;
        let result = match way {
            None => self.shared.web.get(hop.url, wanted),
            Some(route) => self.ask_protocol(route, hop.url, wanted),
        };
        self.made_contact |= !result.as_ref().is_err_and(Error::is_saturated);
        let page = result?;
        let Some(location) = wanted.location(&page) else {
            return Ok(Step::Page(page));
        };
        let url = urls::redirect(&page.url, location)?;
        if hop.redirects == wanted.max_redirects {
            let (url, limit) = (urls::shown(&url), wanted.max_redirects);
            return Err(Error::TooManyRedirects { url, limit });
        }
        let redirects = hop.redirects + 1;
        Ok(Step::Redirect(Hop {
            url,
            redirects,
            ..hop
        }))
    }

    fn choose_way(&self, url: &Url) -> Result<Way, Error> {
        let options = &self.shared.options;
        let way = options.routes.iter().position(|route| (route.matches)(url));
        if way.is_none() && !urls::is_web(url) {
            let reason = "its scheme is not http or https, and no route takes it";
            return Err(Error::bad_url(url.as_str(), reason));
        }
        if !options.allow_private_addresses {
            let is_proxied = way.is_none() && options.proxy.is_some();
            address::vet(url, is_proxied.then_some(&options.resolver))?;
        }
        Ok(way)
    }

    fn obey_robots(&mut self, url: &Url, way: Way) -> Result<(), Error> {
        let shared = self.shared;
        let fair_share = (self.owns_deadline).then(|| shared.options.timeout / 10 * 9);
        let take = |hop: Hop| {
            // The file comes the way that the page would, whether or not the route matches its path.
            let way = match urls::is_same_origin(&hop.url, url) {
                true => way,
                false => self.choose_way(&hop.url)?,
            };
            self.request(hop, way, &robots::WANTED)
        };
        let verdict =
            (shared.robots).consult(url, way, fair_share, |file| Hop::to(file).follow(take));
        if verdict.as_ref().is_err_and(Error::is_timeout) {
            shared.counters.record_robots_timeout();
        }
        self.crawl_delay = self.crawl_delay.max(verdict?);
        Ok(())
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
