//! The fetcher, against scripted servers and protocols.

#![cfg(feature = "fetch")]

mod bodies;
mod budgets;
mod crawls;
#[cfg(unix)]
mod fork;
mod heads;
mod lists;
mod protocols;
mod robots;
mod safety;
#[path = "../client/site.rs"]
mod site;
#[path = "../support/mod.rs"]
mod support;
mod turns;

use std::time::Duration;

use hardstop::fetch::http::StatusCode;
use hardstop::fetch::{Error, Fetcher, FetcherBuilder, Page, Protocol, Url};

/// A fetcher for loopback, with no robots.txt and no delay.
fn local() -> FetcherBuilder {
    Fetcher::builder()
        .allow_private_addresses(true)
        .robots(false)
        .host_delay(Duration::ZERO)
}

fn text(result: Result<Page, Error>) -> String {
    String::from_utf8(result.unwrap().body).unwrap()
}

fn page(url: &Url, body: &str) -> Result<Page, Error> {
    Ok(Page::new(url.clone(), StatusCode::OK, body))
}

fn redirect(url: &Url, location: &str) -> Result<Page, Error> {
    let mut page = Page::new(url.clone(), StatusCode::FOUND, "");
    page.headers.insert("location", location.parse().unwrap());
    Ok(page)
}

/// Where a [`Mock`] runs.
#[derive(Clone, Copy, PartialEq)]
enum On {
    Caller,
    Helper,
}

struct Mock<F>(On, F);

impl<F: Fn(&Url) -> Result<Page, Error> + Send + Sync + 'static> Protocol for Mock<F> {
    fn fetch(&self, url: &Url) -> Result<Page, Error> {
        self.1(url)
    }

    fn enforces_deadline(&self) -> bool {
        self.0 == On::Caller
    }
}

/// [`local`], with `script` behind the scheme `mock`.
fn mocked(
    on: On,
    script: impl Fn(&Url) -> Result<Page, Error> + Send + Sync + 'static,
) -> FetcherBuilder {
    local().route(|url| url.scheme() == "mock", Mock(on, script))
}
