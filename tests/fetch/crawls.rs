//! `crawl`, whose callback adds URLs.

use std::collections::HashSet;

use hardstop::fetch::Frontier;
use hardstop::{Token, with_timeout};

use crate::support::*;
use crate::{On, mocked, page, text};

#[test]
fn every_url_that_is_added_is_reported_once() {
    let fetcher = mocked(On::Caller, |url| page(url, &url.path()[1..]))
        .build()
        .unwrap();
    let url_of = |number: usize| format!("mock://h{}/{number}", number % 5);
    let mut reported = HashSet::new();
    let crawl = fetcher.crawl([url_of(1)], |url, result, frontier| {
        assert!(reported.insert(url.clone()));
        if url == "nonsense" {
            return assert!(result.is_err());
        }
        match text(result).parse().unwrap() {
            parent @ ..512 => {
                frontier.push(url_of(2 * parent));
                frontier.push(url_of(2 * parent + 1));
            }
            1023 => frontier.push("nonsense"),
            _ => {}
        }
    });
    assert_eq!((crawl, reported.len()), (Ok(()), 1024));
}

#[test]
fn a_long_run_of_one_host_in_the_frontier_holds_up_neither_it_nor_the_seeds() {
    let builder = mocked(On::Caller, |url| page(url, "")).host_delay(HOUR);
    let fetcher = builder.threads(1).look_ahead(2).build().unwrap();
    let seeds = (0..20).map(|host| format!("mock://h{host}/"));
    let (token, mut pages, mut stopped) = (Token::root(), 0, 0);
    let each = |url: String, result: Result<_, _>, frontier: &mut Frontier| {
        if url == "mock://h0/" {
            (0..1000).for_each(|_| frontier.push("mock://h0/more"));
            frontier.push("mock://other/");
        }
        pages += usize::from(result.is_ok());
        stopped += usize::from(result.is_err());
        if pages == 21 {
            token.cancel();
        }
    };
    cancelled(with_timeout(PATIENCE, || {
        token.run(|| fetcher.crawl(seeds, each))
    }));
    assert_eq!((pages, stopped), (21, 1000));
}

#[test]
fn a_frontier_that_never_runs_dry_does_not_starve_the_seeds() {
    let fetcher = mocked(On::Caller, |url| page(url, ""))
        .threads(1)
        .build()
        .unwrap();
    let seeds = ["mock://first/", "mock://last/"].map(String::from);
    let mut added = 0;
    let mut has_seen_last = false;
    let each = |url: String, _, frontier: &mut Frontier| {
        has_seen_last |= url == "mock://last/";
        if !has_seen_last && added < 100 {
            added += 1;
            frontier.push(format!("mock://h{added}/"));
        }
    };
    fetcher.crawl(seeds, each).unwrap();
    assert!(added < 5, "{added}");
}

#[test]
fn a_stop_ends_a_crawl_that_retries_every_failure() {
    let fetcher = mocked(On::Caller, |url| page(url, "")).build().unwrap();
    let (token, mut results) = (Token::root(), Vec::new());
    let each = |url, result: Result<_, _>, frontier: &mut Frontier| {
        token.cancel();
        results.push(result.is_ok());
        frontier.push(url);
    };
    cancelled(token.run(|| fetcher.crawl(["mock://a/".to_owned()], each)));
    assert_eq!(results, [true, false, false]);
}

#[test]
#[cfg(feature = "tracing")]
fn workers_and_helpers_run_in_the_callers_span() {
    let span_name = |url: &_| page(url, tracing::Span::current().metadata().unwrap().name());
    for on in [On::Caller, On::Helper] {
        let fetcher = mocked(on, span_name).build().unwrap();
        let mut results = tracing::subscriber::with_default(tracing_subscriber::registry(), || {
            tracing::info_span!("job").in_scope(|| crate::lists::all(&fetcher, &["mock://a/"]))
        });
        assert_eq!(text(results.remove(0).1), "job");
    }
}
