//! Getting a site's robots.txt, by RFC 9309: what each answer means, and how long it is kept.
//!
//! The cache holds the answer to each single request, and that may be a redirect. So a fetch can
//! leave a chain of redirects to wait for the next host's turn and pick it up later, and sites that
//! lead to one file share one download of it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::StatusCode;
use url::{Position, Url};

use super::cache::{Cache, Cached};
use super::error::{AttemptError, Cause, Error, without_credentials};
use super::limits::ResponseLimits;
use super::options::{Options, RouteIndex};
use super::page::{Page, Trimmed};
use super::rules::{self, Rules};
use super::schedule::nth_pause;
use super::urls;
use crate::backoff::Backoff;

const PATH: &str = "/robots.txt";
/// The longest that the RFC allows.
const KEEP_RULES: Duration = Duration::from_secs(24 * 60 * 60);
const KEEP_FAILURE: Duration = Duration::from_secs(60);
/// How many requests in a row may fail before a list gives up on the site's URLs.
const MAX_FAILURES: u32 = 4;
const RETRY_PAUSES: Backoff = Backoff::new(Duration::from_secs(1), Duration::MAX);
const CACHE_BYTES: usize = 64 << 20;
/// The least that an entry counts for, which bounds their number.
const MIN_ENTRY_BYTES: usize = 2560;

const LIMITS: ResponseLimits = ResponseLimits {
    // A little more than is parsed, so that a line which runs past that limit can be told.
    max_body: 512 * 1024,
    max_redirects: 10,
    reads_error_bodies: false,
    accepted_trims: &[Trimmed::Length],
};

/// A fetch that needs its site's rules.
pub(super) struct RobotsQuery<'a> {
    pub(super) url: &'a Url,
    pub(super) route: RouteIndex,
    pub(super) options: &'a Options,
    /// Whether the deadline in force is the fetcher's, and not a tighter one of the caller's.
    pub(super) owns_deadline: bool,
    /// Whether the fetch can be postponed until a failed request is tried again.
    pub(super) can_wait: bool,
}

#[derive(Clone)]
enum Answer {
    Rules(Arc<Rules>),
    Redirect(Arc<Url>),
    Failure(Arc<Error>),
}

#[derive(Clone)]
struct CachedAnswer {
    answer: Answer,
    received: Instant,
    /// How many requests in a row have failed.
    failures: u32,
}

impl CachedAnswer {
    /// When to ask again, if this is a failure that may pass.
    fn retry_at(&self) -> Option<Instant> {
        if !matches!(self.answer, Answer::Failure(_)) || self.failures >= MAX_FAILURES {
            return None;
        }
        Some(self.received + nth_pause(RETRY_PAUSES, self.failures - 1))
    }

    fn is_fresh(&self, now: Instant, can_wait: bool) -> bool {
        let expiry = match (&self.answer, self.retry_at()) {
            (_, Some(retry_at)) if can_wait => retry_at,
            (Answer::Failure(_), _) => self.received + KEEP_FAILURE,
            _ => self.received + KEEP_RULES,
        };
        now < expiry
    }
}

impl Cached for CachedAnswer {
    fn bytes(&self) -> usize {
        let bytes = match &self.answer {
            Answer::Rules(rules) => rules.bytes(),
            Answer::Redirect(url) => url.as_str().len(),
            // Its URL is about as long as the key, which the cache counts.
            Answer::Failure(_) => 0,
        };
        bytes.max(MIN_ENTRY_BYTES)
    }
}

pub(super) struct Robots {
    names: Vec<String>,
    no_rules: Arc<Rules>,
    cache: Cache<CachedAnswer>,
}

impl Robots {
    pub(super) fn new(user_agent: &str) -> Robots {
        Robots {
            names: rules::names_in(user_agent),
            no_rules: Arc::default(),
            cache: Cache::new(CACHE_BYTES),
        }
    }

    /// The rules of the query's site. `download` makes one request, and follows no redirect.
    pub(super) fn rules(
        &self,
        query: &RobotsQuery<'_>,
        download: impl FnMut(&Url, RouteIndex, &ResponseLimits) -> Result<Page, AttemptError>,
    ) -> Result<Arc<Rules>, AttemptError> {
        if !query.url.has_host() || query.url.path() == PATH {
            return Ok(self.no_rules.clone());
        }
        let entry = self.follow(query, download)?;
        match (entry.retry_at(), entry.answer) {
            (_, Answer::Rules(rules)) => Ok(rules),
            // A fetch that has spent its budget cannot go on, but the site's next one will ask.
            (until @ Some(_), _) if query.can_wait && crate::remaining().is_ok() => {
                let host = urls::host_key(query.url);
                Err(AttemptError::Postponed { host, until })
            }
            (_, Answer::Failure(error)) => Err(Error::clone(&error).into()),
            // The RFC takes too many redirects to mean that there is no file.
            (_, Answer::Redirect(_)) => Ok(self.no_rules.clone()),
        }
    }

    /// The entry at the end of the site's redirects, or after too many of them.
    fn follow(
        &self,
        query: &RobotsQuery<'_>,
        mut download: impl FnMut(&Url, RouteIndex, &ResponseLimits) -> Result<Page, AttemptError>,
    ) -> Result<CachedAnswer, AttemptError> {
        let mut redirects: Vec<(String, u32)> = Vec::new();
        let mut target: Option<Arc<Url>> = None;
        let mut entry = loop {
            // The file comes the way that the page would, whether or not the route matches its path.
            let route = match &target {
                Some(url) if !urls::is_same_origin(url, query.url) => query.options.route_for(url),
                _ => query.route,
            };
            let key = match &target {
                Some(url) => {
                    cache_key(route, url, &url[Position::BeforePath..Position::AfterQuery])
                }
                None => cache_key(route, query.url, PATH),
            };
            let now = crate::now();
            let is_fresh = |entry: &CachedAnswer| entry.is_fresh(now, query.can_wait);
            let entry = self.cache.get_or_look_up(&key, is_fresh, |stale| {
                let file = target
                    .as_deref()
                    .cloned()
                    .unwrap_or_else(|| file_for(query.url));
                self.look_up(query, &file, stale, || download(&file, route, &LIMITS))
            })?;
            let Answer::Redirect(next) = &entry.answer else {
                break entry;
            };
            if redirects.len() == LIMITS.max_redirects {
                return Ok(entry);
            }
            target = Some(next.clone());
            redirects.push((key, entry.failures));
        };
        // Each redirect gives way to what it led to, and expires with it. Otherwise a passing
        // redirect to an error page would shut the site for a day.
        for (key, failures) in redirects.into_iter().rev() {
            if matches!(entry.answer, Answer::Failure(_)) {
                entry.failures = entry.failures.max(failures + 1);
            }
            self.cache.insert(&key, entry.clone());
        }
        Ok(entry)
    }

    /// Makes one request. Fails if what happened says nothing about the site.
    fn look_up(
        &self,
        query: &RobotsQuery<'_>,
        file: &Url,
        stale: Option<CachedAnswer>,
        download: impl FnOnce() -> Result<Page, AttemptError>,
    ) -> Result<CachedAnswer, AttemptError> {
        let left = crate::remaining()?;
        let had_full_budget = query.owns_deadline && left >= Some(query.options.timeout / 10 * 9);
        let earlier = stale.map_or(0, |entry| entry.failures);
        let earlier = if earlier < MAX_FAILURES { earlier } else { 0 };
        let answer = match download() {
            Ok(page) => self.interpret(page, file),
            Err(AttemptError::Failed(error)) => Err(error),
            Err(postponed) => return Err(postponed),
        };
        let failed = |error, count| (Answer::Failure(Arc::new(error)), earlier + count);
        let (answer, failures) = match answer {
            Ok(redirect @ Answer::Redirect(_)) => (redirect, earlier),
            Ok(rules) => (rules, 0),
            // In a live scope, it was the idle timeout or a protocol's own. A timeout takes so long
            // that it counts twice.
            Err(error) if error.is_timeout() && (had_full_budget || crate::remaining().is_ok()) => {
                failed(error, 2)
            }
            Err(stop @ Error::Stopped(_)) => return Err(stop.into()),
            Err(error @ (Error::PrivateAddress { .. } | Error::Certificate { .. })) => {
                failed(error, MAX_FAILURES)
            }
            Err(error @ Error::RobotsUnreachable { .. }) => failed(error, 1),
            Err(Error::Network { cause, .. }) => failed(unreachable(file, cause), 1),
            Err(error) => failed(unreachable(file, Cause::new(error)), 1),
        };
        let received = crate::now();
        Ok(CachedAnswer {
            answer,
            received,
            failures,
        })
    }

    fn interpret(&self, page: Page, file: &Url) -> Result<Answer, Error> {
        let status = page.status;
        if let Some(location) = LIMITS.location(&page) {
            // Other sites may share the target's entry, so this one must not choose its credentials.
            let target = without_credentials(&urls::redirect(&page.url, location)?);
            Ok(Answer::Redirect(Arc::new(target)))
        } else if status.is_success() {
            Ok(Answer::Rules(Arc::new(Rules::parse(
                &page.body,
                &self.names,
            ))))
        } else if status.is_redirection()
            || (status.is_client_error() && status != StatusCode::TOO_MANY_REQUESTS)
        {
            Ok(Answer::Rules(self.no_rules.clone()))
        } else {
            let cause = Cause::new(format!("its status is {status}"));
            Err(unreachable(file, cause))
        }
    }
}

fn unreachable(file: &Url, cause: Cause) -> Error {
    let url = file.clone();
    Error::RobotsUnreachable { url, cause }
}

/// The robots.txt of the site that `page` is on.
fn file_for(page: &Url) -> Url {
    let mut file = without_credentials(page);
    file.set_path(PATH);
    file.set_query(None);
    file.set_fragment(None);
    file
}

/// Each route has entries of its own, so that a stuck browser does not shut plain HTTP out.
fn cache_key(route: RouteIndex, site: &Url, path: &str) -> String {
    let route = route.map(|route| route.to_string()).unwrap_or_default();
    let host = &site[Position::BeforeHost..Position::AfterPort];
    [&route, site.scheme(), "://", host, path].concat()
}
