//! robots.txt, by RFC 9309: what each answer means, and how long it is kept.

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use url::{Position, Url};

use super::cache::{Cache, Keep};
use super::rules::{self, Rules};
use super::urls::shown;
use super::visit::Way;
use super::wanted::Wanted;
use super::{Cause, Error, Page, Trimmed};

const PATH: &str = "/robots.txt";
/// The longest that the RFC allows.
const KEEP_RULES: Duration = Duration::from_secs(24 * 60 * 60);
const KEEP_FAILURE: Duration = Duration::from_secs(60);
const CACHE_BYTES: usize = 32 << 20;
/// What each site counts for before its rules, so that the cache holds at most 16,384.
const SITE_BYTES: usize = 2048;

/// The parser reads the RFC's 500 KiB, and drops a line that runs past it.
pub(super) const WANTED: Wanted = Wanted {
    max_body: 512 * 1024,
    max_redirects: 10,
    any_status: false,
    kept: &[Trimmed::Length],
};

type Answer = Result<Rules, Error>;

pub(super) struct Sites {
    name: String,
    cache: Cache<Arc<Answer>>,
}

impl Sites {
    pub(super) fn new(user_agent: &str) -> Sites {
        Sites {
            name: rules::name_in(user_agent).to_owned(),
            cache: Cache::new(CACHE_BYTES),
        }
    }

    /// Fails unless `url` may be fetched, and gives its site's crawl delay.
    ///
    /// Running out of time is the site's own failure only if the download had `fair_share` left as
    /// it began. With none, the deadline is the caller's.
    pub(super) fn consult(
        &self,
        url: &Url,
        way: Way,
        fair_share: Option<Duration>,
        download: impl FnOnce(Url) -> Result<Page, Error>,
    ) -> Result<Duration, Error> {
        if !url.has_host() || url.path() == PATH {
            return Ok(Duration::ZERO);
        }
        let host = &url[Position::BeforeHost..Position::AfterPort];
        // Each way has its own entry, so that a stuck browser does not shut plain HTTP out.
        let route = way.map(|route| route.to_string()).unwrap_or_default();
        let key = [&route, url.scheme(), "://", host].concat();
        let answer = self.cache.get_or_look_up(&key, crate::now(), || {
            let left = crate::remaining().ok().flatten();
            let was_fair = fair_share.is_some_and(|share| left >= Some(share));
            let mut file = shown(url);
            file.set_path(PATH);
            file.set_query(None);
            file.set_fragment(None);
            let answer = self.interpret(download(file.clone()), file);
            let keep = lifetime(&answer, was_fair).map(|lifetime| Keep {
                until: crate::now() + lifetime,
                bytes: SITE_BYTES
                    + key.len()
                    + answer
                        .as_ref()
                        .map_or_else(|error| error.to_string().len(), Rules::bytes),
            });
            (Arc::new(answer), keep)
        })?;
        let rules = answer.as_ref().as_ref().map_err(Error::clone)?;
        match rules.allow(url)? {
            true => Ok(rules.crawl_delay),
            false => Err(Error::Disallowed { url: shown(url) }),
        }
    }

    fn interpret(&self, download: Result<Page, Error>, url: Url) -> Answer {
        let cause = match download {
            Ok(page) if page.status.is_success() => {
                return Ok(Rules::parse(page.body, &self.name));
            }
            Ok(page) if is_unavailable(page.status) => return Ok(Rules::none()),
            Err(Error::TooManyRedirects { .. }) => return Ok(Rules::none()),
            Ok(page) => Cause::new(format!("its status is {}", page.status)),
            // These say more by themselves.
            Err(
                error @ (Error::Stopped(_)
                | Error::PrivateAddress { .. }
                | Error::Certificate { .. }),
            ) => {
                return Err(error);
            }
            Err(Error::Network { cause, .. }) => cause,
            Err(error) => Cause::new(error),
        };
        Err(Error::RobotsUnreachable { url, cause })
    }
}

/// Whether `status` says that the site has no file for us, and so no rules.
fn is_unavailable(status: StatusCode) -> bool {
    status.is_redirection() || status.is_client_error() && status != StatusCode::TOO_MANY_REQUESTS
}

/// How long `answer` holds for others. A stop that is the caller's own affair is not kept.
fn lifetime(answer: &Answer, was_fair: bool) -> Option<Duration> {
    match answer {
        Ok(_) => Some(KEEP_RULES),
        // In a live scope, it was the idle timeout or a protocol's own.
        Err(error) if error.is_timeout() && (was_fair || crate::remaining().is_ok()) => {
            Some(KEEP_FAILURE)
        }
        Err(Error::Stopped(_)) => None,
        Err(_) => Some(KEEP_FAILURE),
    }
}
