//! Routes, and the helpers behind them.

use std::thread;

use hardstop::fetch::http::StatusCode;
use hardstop::fetch::{Error, Page, Trimmed};

use crate::site::Site;
use crate::support::*;
use crate::{Mock, On, mocked, page, text};

#[test]
fn only_a_protocol_that_cannot_keep_a_deadline_gets_a_helper() {
    let site = Site::new(|call| call.ok("http"));
    let thread_name = |url: &_| page(url, thread::current().name().unwrap());
    let fetcher = mocked(On::Helper, thread_name)
        .route(|url| url.path() == "/inline", Mock(On::Caller, thread_name))
        .robots(true)
        .build()
        .unwrap();
    assert_eq!(text(fetcher.fetch(&site.url("/"))), "http");
    assert_eq!(
        text(fetcher.fetch(&site.url("/inline"))),
        thread::current().name().unwrap()
    );
    assert_eq!(fetcher.stats().helpers, 0);
    assert_eq!(text(fetcher.fetch("mock://a/inline")), "hardstop-fetch");
    assert_eq!(fetcher.stats().helpers, 1);
}

fn stuck_at(gate: &Gate) -> hardstop::fetch::FetcherBuilder {
    let gate = gate.clone();
    let builder = mocked(On::Helper, move |url| {
        if url.path() == "/stuck" {
            gate.pass();
        }
        page(url, "quick")
    });
    builder.timeout(SECOND)
}

#[test]
fn on_one_thread_a_stuck_fetch_does_not_hold_up_the_next_two() {
    let gate = Gate::default();
    let fetcher = stuck_at(&gate).threads(1).build().unwrap();
    let mut results = Vec::new();
    let urls = ["mock://a/stuck", "mock://a/1", "mock://a/2"].map(String::from);
    ends_after(SECOND, || {
        fetcher.fetch_all(urls, |_, result| results.push(result))
    })
    .unwrap();
    assert_eq!(timeout(results.remove(0)).budget(), SECOND);
    assert_eq!(
        Vec::from_iter(results.into_iter().map(text)),
        ["quick", "quick"]
    );
    let stats = fetcher.stats();
    assert_eq!((stats.timeouts, stats.fetched, stats.helpers), (1, 2, 2));
    gate.open();
}

#[test]
fn a_full_pool_refuses_at_once_and_plain_http_still_works() {
    let (gate, site) = (Gate::default(), Site::new(|call| call.ok("http")));
    let fetcher = stuck_at(&gate).helpers(1).build().unwrap();
    timeout(fetcher.fetch("mock://a/stuck"));
    assert_eq!(saturated(fetcher.fetch("mock://b/")), 1);
    assert_eq!(fetcher.stats().rejected, 1);
    assert_eq!(text(fetcher.fetch(&site.url("/"))), "http");
    gate.open();
    eventually(|| fetcher.fetch("mock://b/").is_ok());
}

#[test]
fn one_dead_host_cannot_take_every_helper() {
    let gate = Gate::default();
    let fetcher = stuck_at(&gate).helpers(8).build().unwrap();
    for _ in 0..2 {
        timeout(fetcher.fetch("mock://dead/stuck"));
    }
    assert_eq!(saturated(fetcher.fetch("mock://dead/stuck")), 2);
    assert_eq!(text(fetcher.fetch("mock://live/")), "quick");
    gate.open();
}

#[test]
fn a_protocols_page_obeys_max_body_and_its_redirect_is_followed() {
    let site = Site::new(|call| call.ok("http"));
    let target = site.url("/");
    let builder = mocked(On::Helper, move |url| {
        let mut page = Page::new(url.clone(), StatusCode::OK, "too long");
        if url.path() == "/moved" {
            page.status = StatusCode::FOUND;
            page.headers.insert("location", target.parse().unwrap());
        }
        Ok(page)
    });
    let strict = builder.clone().max_body(4).build().unwrap();
    assert!(matches!(
        strict.fetch("mock://a/"),
        Err(Error::TooLarge { .. })
    ));
    assert_eq!(text(strict.fetch("mock://a/moved")), "http");
    let lenient = builder.max_body(3).keep_partial(true).build().unwrap();
    assert_eq!(text(lenient.fetch("mock://a/")), "too");
}

#[test]
fn after_the_deadline_only_a_page_flagged_as_cut_can_stand() {
    let builder = mocked(On::Caller, |url| {
        let _ = hardstop::sleep(HOUR);
        let mut page = page(url, "half")?;
        page.trimmed = (url.path() == "/flagged").then_some(Trimmed::Time);
        Ok(page)
    });
    let fetch = |keep, url| {
        builder
            .clone()
            .timeout(300 * MS)
            .keep_partial(keep)
            .build()
            .unwrap()
            .fetch(url)
    };
    assert_eq!(
        fetch(true, "mock://a/flagged").unwrap().trimmed,
        Some(Trimmed::Time)
    );
    timeout(fetch(false, "mock://a/flagged"));
    timeout(fetch(true, "mock://a/"));
}

#[test]
fn a_protocols_error_keeps_its_cause() {
    let fetcher = mocked(On::Helper, |_| Err(Error::other(std::fmt::Error)))
        .build()
        .unwrap();
    let error = fetcher.fetch("mock://a/").unwrap_err();
    assert!(matches!(error, Error::Other(cause) if cause.is::<std::fmt::Error>()));

    let stop = hardstop::with_timeout(std::time::Duration::ZERO, hardstop::check).unwrap_err();
    assert!(matches!(
        std::io::Error::from(stop).into(),
        Error::Stopped(_)
    ));
}

#[test]
fn an_error_says_why_and_a_report_of_its_sources_does_not_say_so_again() {
    let closing = Site::new(|call| call.close());
    let corrupt =
        Site::new(|call| call.reply(200, "Content-Encoding: gzip\r\n", "this is plain text"));
    let untrusted = Site::tls(|call| call.ok(""));
    let builder = mocked(On::Caller, |_| Err(Error::other("it broke")));
    for (builder, url, cause) in [
        (builder.clone(), "mock://a/".to_owned(), "it broke"),
        (
            builder.clone().robots(true),
            "mock://a/".to_owned(),
            "it broke",
        ),
        (
            builder.clone().timeout(std::time::Duration::ZERO),
            "mock://a/".to_owned(),
            "timed out",
        ),
        (builder.clone(), closing.url("/"), "disconnected"),
        (builder.clone(), corrupt.url("/"), "invalid gzip header"),
        (builder, untrusted.url("/"), "invalid peer certificate"),
    ] {
        let error = builder.build().unwrap().fetch(&url).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        let chain = std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source());
        let report = String::from_iter(chain.map(ToString::to_string));
        assert_eq!(report.matches(cause).count(), 1, "{report}");
    }
}
