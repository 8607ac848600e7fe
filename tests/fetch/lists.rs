//! `fetch_all`.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use hardstop::fetch::{Error, Fetcher, FetcherBuilder, Page, Url};
use hardstop::testing::Clock;
use hardstop::{Token, with_timeout};

use crate::site::{Call, Site};
use crate::support::*;
use crate::{On, local, mocked, page, redirect, text};

pub(crate) fn all(fetcher: &Fetcher, urls: &[&str]) -> Vec<(String, Result<Page, Error>)> {
    let (urls, mut results) = (urls.iter().map(|it| it.to_string()), Vec::new());
    with_timeout(PATIENCE, || {
        fetcher.fetch_all(urls, |url, result| results.push((url, result)))
    })
    .unwrap();
    results
}

#[test]
fn each_url_is_reported_once_by_bounded_threads_one_per_host() {
    let seen = Arc::new(Mutex::new((HashSet::new(), HashSet::new())));
    let state = seen.clone();
    let builder = mocked(On::Caller, move |url| {
        let host = url.host_str().unwrap().to_owned();
        assert!(state.lock().unwrap().0.insert(host.clone()), "two at once");
        thread::yield_now();
        let (hosts, threads) = &mut *state.lock().unwrap();
        hosts.remove(&host);
        threads.insert(thread::current().id());
        page(url, url.as_str())
    });
    let urls = (0..3000).map(|n| format!("mock://h{}/{n}", n / 3 % 7));
    let bad_and_repeated = ["nonsense", "mock://h0/0"].map(String::from);
    let mut reports: HashMap<String, usize> = HashMap::new();
    let each = |url: String, result: Result<Page, Error>| {
        assert_eq!(
            result.ok().map(|it| it.body),
            (url != "nonsense").then(|| url.clone().into())
        );
        *reports.entry(url).or_default() += 1;
    };
    builder
        .threads(4)
        .build()
        .unwrap()
        .fetch_all(urls.chain(bad_and_repeated), each)
        .unwrap();
    assert_eq!(
        (reports.len(), reports.values().sum::<usize>()),
        (3001, 3002)
    );
    assert!(seen.lock().unwrap().1.len() <= 4);
}

#[test]
fn a_slow_host_at_the_head_of_the_list_holds_nobody_up() {
    let gate = Gate::default();
    let stuck = gate.clone();
    let builder = mocked(On::Caller, move |url| {
        if url.host_str() == Some("slow") {
            stuck.pass();
        }
        page(url, "")
    });
    let urls = (0..1100).map(|n| format!("mock://{}/", if n < 1000 { "slow" } else { "quick" }));
    let mut reports = 0;
    let each = |url: String, _| {
        reports += 1;
        assert_eq!(url.contains("quick"), reports <= 100);
        if reports == 100 {
            gate.open();
        }
    };
    builder
        .threads(2)
        .build()
        .unwrap()
        .fetch_all(urls, each)
        .unwrap();
    assert_eq!(reports, 1100);
}

/// The pauses between three fetches from a host with this robots.txt.
fn pauses(robots: &'static str, configure: fn(FetcherBuilder) -> FetcherBuilder) -> [Duration; 2] {
    let times = Arc::new(Mutex::new(Vec::new()));
    let log = times.clone();
    let builder = mocked(On::Caller, move |url| {
        if url.path() != "/robots.txt" {
            log.lock().unwrap().push(Instant::now());
        }
        page(url, robots)
    });
    all(
        &configure(builder.robots(true)).build().unwrap(),
        &["mock://a/"; 3],
    );
    let times = times.lock().unwrap();
    [times[1] - times[0], times[2] - times[1]]
}

#[test]
fn a_host_rests_for_the_longer_of_our_delay_and_its_own_up_to_a_cap() {
    for pauses in [
        pauses("User-agent: *\nCrawl-delay: 0.01", |it| {
            it.host_delay(100 * MS)
        }),
        pauses("User-agent: *\nCrawl-delay: 0.1", |it| it.host_delay(MS)),
        pauses("User-agent: *\nCrawl-delay: 0.1s", |it| it.host_delay(MS)),
        pauses("User-agent: *\nCrawl-delay: 1e18", |it| {
            it.max_crawl_delay(100 * MS)
        }),
    ] {
        assert!(pauses.iter().all(|&pause| pause >= 100 * MS), "{pauses:?}");
    }
}

#[test]
fn the_budget_starts_after_the_wait_and_a_timeout_names_the_users_line() {
    let site = Site::new(|call| {
        if call.path() == "/" {
            call.ok("")
        } else {
            call.hang()
        }
    });
    let fetcher = local().timeout(SECOND).host_delay(SECOND).build().unwrap();
    let urls = [&site.url("/")[..], &site.url("/hang")];
    let mut results = ends_after(2 * SECOND, || all(&fetcher, &urls));
    let timeout = timeout(results.pop().unwrap().1);
    assert_eq!(
        (timeout.budget(), timeout.location().file()),
        (SECOND, file!())
    );
    assert!(results[0].1.is_ok());
}

#[test]
fn urls_that_make_no_request_cost_their_host_no_rest() {
    let builder = mocked(On::Caller, |url| page(url, "User-agent: *\nDisallow: /no"));
    let fetcher = builder
        .robots(true)
        .host_delay(Duration::MAX)
        .build()
        .unwrap();
    fetcher.fetch("mock://a/").unwrap();
    let results = all(&fetcher, &["mock://a/no", "mock://a/no", "mock://a/yes"]);
    assert_eq!(
        Vec::from_iter(results.iter().map(|it| it.1.is_ok())),
        [false, false, true]
    );
}

#[test]
fn a_refused_url_is_retried_a_few_times() {
    let gate = Gate::default();
    let stuck = gate.clone();
    let builder = mocked(On::Helper, move |url| {
        stuck.pass();
        page(url, "")
    });
    let fetcher = builder.helpers(1).build().unwrap();
    thread::scope(|threads| {
        threads.spawn(|| fetcher.fetch("mock://stuck/"));
        eventually(|| gate.arrivals() == 1);
        let mut results = ends_after(1500 * MS, || all(&fetcher, &["mock://a/"]));
        assert_eq!(saturated(results.pop().unwrap().1), 1);
        assert_eq!((results.len(), fetcher.stats().rejected), (0, 5));

        let retried = threads.spawn(|| all(&fetcher, &["mock://a/"]));
        eventually(|| fetcher.stats().rejected > 5);
        gate.open();
        assert!(matches!(retried.join().unwrap()[..], [(_, Ok(_))]));
    });
}

#[test]
fn an_endless_list_is_read_lazily_and_a_cancel_reports_all_that_was_taken() {
    let fetcher = mocked(On::Caller, |url| page(url, ""))
        .threads(4)
        .look_ahead(50)
        .build()
        .unwrap();
    let (token, taken, mut reported) = (Token::root(), Cell::new(0), HashSet::new());
    let urls = (0..).map(|n| {
        taken.set(n + 1);
        format!("mock://h{}/{n}", n % 2)
    });
    let each = |url, result: Result<Page, Error>| {
        assert!(taken.get() - reported.len() <= 50 + 4);
        assert!(reported.insert(url));
        if result.is_err() {
            cancelled(result);
        } else if reported.len() == 2000 {
            token.cancel();
        }
    };
    cancelled(token.run(|| fetcher.fetch_all(urls, each)));
    assert_eq!(reported.len(), taken.get());
}

#[test]
fn a_deadline_ends_both_a_fetch_in_flight_and_a_hosts_rest() {
    for script in [Call::hang, |call: &mut Call| call.ok("")] {
        let site = Site::new(script);
        let fetcher = local().host_delay(HOUR).build().unwrap();
        let (urls, mut results) = (vec![site.url("/"); 3], Vec::new());
        let run = || fetcher.fetch_all(urls, |_, result| results.push(result));
        timeout(ends_after(300 * MS, || with_timeout(300 * MS, run)));
        assert_eq!(results.len(), 3);
        assert_eq!(timeout(results.pop().unwrap()).budget(), 300 * MS);
    }
}

#[test]
fn a_panic_cancels_the_other_fetches_and_resumes_in_the_caller() {
    let builder = mocked(On::Caller, |url| {
        assert_ne!(url.host_str(), Some("broken"), "the protocol broke");
        hardstop::sleep(HOUR)?;
        page(url, "")
    });
    let fetcher = builder.timeout(HOUR).build().unwrap();
    let urls = ["mock://slow/", "mock://broken/"].map(String::from);
    let run = AssertUnwindSafe(|| fetcher.fetch_all(urls, |_, _| {}));
    let payload = catch_unwind(run).unwrap_err();
    assert!(
        payload
            .downcast_ref::<String>()
            .unwrap()
            .contains("the protocol broke")
    );
}

/// Every host but `target` redirects there, after `work`.
fn funnel(work: impl Fn(&Url) + Send + Sync + 'static) -> FetcherBuilder {
    mocked(On::Caller, move |url| {
        work(url);
        match url.host_str() {
            Some("target") => page(url, "end"),
            _ => redirect(url, "mock://target/"),
        }
    })
}

#[test]
fn a_redirect_waits_for_the_turn_of_the_host_that_it_leads_to() {
    let times = Arc::new(Mutex::new(Vec::new()));
    let log = times.clone();
    let builder = funnel(move |url| {
        if url.host_str() == Some("target") {
            log.lock().unwrap().push(Instant::now());
        }
    });
    let fetcher = builder.host_delay(100 * MS).build().unwrap();
    let urls = ["mock://a/", "mock://b/", "mock://c/", "mock://target/"];
    let mut results = Vec::from_iter(all(&fetcher, &urls).into_iter().map(|(url, result)| {
        assert_eq!(text(result), "end");
        url
    }));
    results.sort();
    assert_eq!(results, urls);
    assert_eq!(fetcher.stats().fetched, 4);
    let times = times.lock().unwrap();
    assert!(times.windows(2).all(|pair| pair[1] - pair[0] >= 100 * MS));
}

#[test]
fn a_redirect_to_another_host_keeps_its_budget_and_its_count() {
    let clock = Clock::new();
    let time = clock.clone();
    let builder = funnel(move |_| time.advance(SECOND));
    let fetch = |budget| {
        let fetcher = builder.clone().timeout(budget).build().unwrap();
        clock.run(|| all(&fetcher, &["mock://a/"])).remove(0).1
    };
    assert_eq!(text(fetch(2 * SECOND + MS)), "end");
    timeout(fetch(2 * SECOND));

    let builder = mocked(On::Caller, |url| match url.host_str() {
        Some("a") => redirect(url, "mock://b/"),
        _ => redirect(url, "mock://a/"),
    });
    let results = all(&builder.build().unwrap(), &["mock://a/"]);
    assert!(matches!(
        results[..],
        [(_, Err(Error::TooManyRedirects { .. }))]
    ));
}

#[test]
fn a_cancel_reports_the_redirects_that_were_waiting_for_a_turn() {
    let fetcher = funnel(|_| {}).host_delay(HOUR).build().unwrap();
    let (token, mut results) = (Token::root(), Vec::new());
    let urls = Vec::from_iter((0..10).map(|n| format!("mock://h{n}/")));
    let each = |url, result: Result<Page, Error>| {
        token.cancel();
        results.push((url, result.is_ok()));
    };
    let mut list = urls.clone().into_iter();
    cancelled(token.run(|| fetcher.fetch_all(&mut list, each)));
    assert_eq!(results.iter().filter(|it| it.1).count(), 1);
    let mut reported = Vec::from_iter(results.into_iter().map(|it| it.0));
    reported.sort();
    reported.extend(list);
    assert_eq!(reported, urls);
}
