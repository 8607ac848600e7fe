//! The limits on a response, which are the same for built-in HTTP and for a protocol.

use http::HeaderValue;
use http::header::LOCATION;

use super::error::{Error, without_credentials};
use super::page::{Page, Trimmed};

/// Which bodies a request is for, and how much of them.
pub(super) struct ResponseLimits {
    pub(super) max_body: usize,
    pub(super) max_redirects: usize,
    pub(super) reads_error_bodies: bool,
    /// The cuts that still give a page.
    pub(super) accepted_trims: &'static [Trimmed],
}

impl ResponseLimits {
    /// The redirect to follow from `page`.
    pub(super) fn location<'a>(&self, page: &'a Page) -> Option<&'a HeaderValue> {
        let is_redirect = matches!(page.status.as_u16(), 301 | 302 | 303 | 307 | 308);
        if !is_redirect || self.max_redirects == 0 {
            return None;
        }
        page.headers.get(LOCATION).filter(|it| !it.is_empty())
    }

    pub(super) fn needs_body(&self, page: &Page) -> bool {
        (self.reads_error_bodies || page.status.is_success()) && self.location(page).is_none()
    }

    /// Applies the limit, and refuses a cut that is not kept. `cause` is what cut it, if known.
    pub(super) fn apply(&self, mut page: Page, cause: Option<Error>) -> Result<Page, Error> {
        if page.body.len() > self.max_body {
            page.body.truncate(self.max_body);
            page.trimmed = Some(Trimmed::Length);
        }
        match page.trimmed {
            None => Ok(page),
            Some(cut) if self.accepted_trims.contains(&cut) => Ok(page),
            Some(Trimmed::Length) => Err(self.too_large(&page)),
            Some(_) => Err(cause.unwrap_or_else(|| Error::network(&page.url, "it was cut short"))),
        }
    }

    pub(super) fn too_large(&self, page: &Page) -> Error {
        let (url, limit) = (without_credentials(&page.url), self.max_body);
        Error::TooLarge { url, limit }
    }
}
