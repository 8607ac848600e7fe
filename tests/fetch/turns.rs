//! When a list asks a host, and when it leaves it alone.

use std::sync::{Arc, Barrier, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use hardstop::fetch::http::StatusCode;
use hardstop::fetch::{Error, Fetcher, FetcherBuilder, Page, Url};
use hardstop::testing::Clock;
use hardstop::with_timeout;

use crate::lists::all;
use crate::support::*;
use crate::{On, mocked, page, redirect};

/// Each request's URL and time.
#[derive(Clone, Default)]
struct Requests(Arc<Mutex<Vec<(String, Instant)>>>);

impl Requests {
    /// A fetcher that notes its requests here. `script` is told how often the URL was asked before.
    fn fetcher(
        &self,
        script: impl Fn(&Url, usize) -> Result<Page, Error> + Send + Sync + 'static,
    ) -> FetcherBuilder {
        let requests = self.clone();
        mocked(On::Caller, move |url| {
            let earlier = requests.times(url.as_str()).len();
            requests
                .0
                .lock()
                .unwrap()
                .push((url.to_string(), hardstop::now()));
            script(url, earlier)
        })
    }

    fn times(&self, prefix: &str) -> Vec<Instant> {
        let requests = self.0.lock().unwrap();
        let matching = requests.iter().filter(|it| it.0.starts_with(prefix));
        matching.map(|it| it.1).collect()
    }

    fn gaps(&self, prefix: &str) -> Vec<Duration> {
        self.times(prefix)
            .windows(2)
            .map(|pair| pair[1] - pair[0])
            .collect()
    }
}

fn status(url: &Url, code: u16, headers: &[(&'static str, &str)]) -> Result<Page, Error> {
    let mut page = Page::new(url.clone(), StatusCode::from_u16(code).unwrap(), "");
    for (name, value) in headers {
        page.headers.insert(*name, value.parse().unwrap());
    }
    Ok(page)
}

/// Runs a list of one host on `clock`, which is advanced by a second at each of `rests` waits.
fn run_through(
    clock: &Clock,
    rests: u32,
    fetcher: &Fetcher,
    urls: &[&str],
) -> Vec<Result<Page, Error>> {
    let (urls, mut results) = (urls.iter().map(|it| it.to_string()), Vec::new());
    thread::scope(|threads| {
        threads.spawn(|| clock.run(|| fetcher.fetch_all(urls, |_, it| results.push(it)).unwrap()));
        for _ in 0..rests {
            with_timeout(PATIENCE, || clock.wait_for_sleepers(1)).unwrap();
            clock.advance(SECOND);
        }
    });
    results
}

#[test]
fn a_robots_txt_that_fails_once_costs_no_url() {
    let requests = Requests::default();
    let builder = requests.fetcher(|url, earlier| match (url.path(), earlier) {
        ("/robots.txt", 0) => status(url, 503, &[]),
        _ => page(url, ""),
    });
    let fetcher = builder.robots(true).build().unwrap();
    let results = run_through(&Clock::new(), 1, &fetcher, &["mock://a/page"; 100]);
    assert_eq!(results.iter().flatten().count(), 100);
    assert_eq!(requests.gaps("mock://a/robots.txt"), [SECOND]);
}

#[test]
fn after_a_few_failures_of_robots_txt_its_urls_fail_and_are_counted() {
    let scripts: [fn(&Url, usize) -> _; 3] = [
        |url, _| status(url, 503, &[]),
        |_, _| Err(Error::other("no answer")),
        |url, earlier| match url.path() {
            "/robots.txt" => redirect(url, &format!("/error/{earlier}")),
            _ => status(url, 500, &[]),
        },
    ];
    for script in scripts {
        let requests = Requests::default();
        let fetcher = requests.fetcher(script).robots(true).build().unwrap();
        let results = run_through(&Clock::new(), 7, &fetcher, &["mock://a/page"; 100]);
        assert!(
            results
                .iter()
                .all(|it| matches!(it, Err(Error::RobotsUnreachable { .. })))
        );
        assert_eq!((results.len(), fetcher.stats().failed), (100, 100));
        assert_eq!(
            requests.gaps("mock://a/robots.txt"),
            [1, 2, 4].map(|it| it * SECOND)
        );
    }
}

#[test]
fn a_robots_txt_that_hangs_once_costs_only_the_url_whose_budget_it_took() {
    let (requests, clock) = (Requests::default(), Clock::new());
    let time = clock.clone();
    let builder = requests.fetcher(move |url, earlier| {
        if (url.path(), earlier) == ("/robots.txt", 0) {
            time.advance(30 * SECOND);
        }
        page(url, "")
    });
    let fetcher = builder.robots(true).build().unwrap();
    let mut results = run_through(&clock, 2, &fetcher, &["mock://a/page"; 10]);
    timeout(results.remove(0));
    assert_eq!(results.iter().flatten().count(), 9);
}

#[test]
fn retry_after_rests_the_host_up_to_the_cap() {
    let date = ("date", "Sun, 06 Nov 1994 08:49:37 GMT");
    for (code, value, seconds) in [
        (429, "2", 2),
        (503, "Sun, 06 Nov 1994 08:49:40 GMT", 3),
        (429, "99999999999999999999999", 5),
        (429, "soon", 1),
        (200, "2", 1),
    ] {
        let requests = Requests::default();
        let builder =
            requests.fetcher(move |url, _| status(url, code, &[date, ("retry-after", value)]));
        let fetcher = builder
            .host_delay(SECOND)
            .max_crawl_delay(5 * SECOND)
            .build()
            .unwrap();
        run_through(&Clock::new(), seconds, &fetcher, &["mock://a/"; 2]);
        assert_eq!(requests.gaps("mock://a/"), [seconds * SECOND]);
    }
}

#[test]
fn a_rest_outlasts_the_call_that_began_it() {
    let (requests, clock) = (Requests::default(), Clock::new());
    let builder = requests.fetcher(|url, _| page(url, ""));
    let fetcher = builder.host_delay(2 * SECOND).build().unwrap();
    run_through(&clock, 0, &fetcher, &["mock://a/"]);
    run_through(&clock, 2, &fetcher.clone(), &["mock://a/"]);
    assert_eq!(requests.gaps("mock://a/"), [2 * SECOND]);
}

#[test]
fn simultaneous_and_nested_calls_share_a_hosts_turns() {
    let requests = Requests::default();
    let builder = requests.fetcher(|url, _| {
        thread::sleep(5 * MS);
        page(url, "")
    });
    let fetcher = builder.host_delay(20 * MS).build().unwrap();
    thread::scope(|threads| {
        threads.spawn(|| all(&fetcher, &["mock://a/"; 4]));
        let nested = |_, _| assert!(all(&fetcher, &["mock://a/"])[0].1.is_ok());
        fetcher
            .fetch_all(vec!["mock://a/".to_owned(); 2], nested)
            .unwrap();
    });
    let gaps = requests.gaps("mock://a/");
    assert!(
        gaps.len() == 7 && gaps.iter().all(|&gap| gap >= 25 * MS),
        "{gaps:?}"
    );
}

#[test]
fn robots_txt_that_redirects_to_another_host_waits_for_that_hosts_turn() {
    for (is_one_file, downloads) in [(false, 10), (true, 1)] {
        let requests = Requests::default();
        let builder = requests.fetcher(move |url, _| match (url.host_str().unwrap(), url.path()) {
            ("central", _) => page(url, "User-agent: *\nDisallow: /no"),
            (_, "/robots.txt") if is_one_file => redirect(url, "mock://central/all.txt"),
            (host, "/robots.txt") => redirect(url, &format!("mock://central/{host}.txt")),
            _ => page(url, ""),
        });
        // The waits add up to more than the budget of any one URL.
        let builder = builder.robots(true).host_delay(150 * MS).timeout(SECOND);
        let urls =
            Vec::from_iter((0..20).map(|n| format!("mock://h{}/{}", n / 2, ["no", "yes"][n % 2])));
        for (url, result) in all(
            &builder.build().unwrap(),
            &Vec::from_iter(urls.iter().map(|it| &it[..])),
        ) {
            match result {
                Ok(_) => assert!(url.ends_with("yes")),
                Err(error) => assert!(matches!(error, Error::Disallowed { .. }), "{error}"),
            }
        }
        assert_eq!(requests.times("mock://central/").len(), downloads);
        assert!(
            requests
                .gaps("mock://central/")
                .iter()
                .all(|&gap| gap >= 150 * MS)
        );
    }
}

#[test]
fn urls_without_a_host_run_at_once_and_never_rest() {
    let together = Barrier::new(4);
    let builder = mocked(On::Caller, move |url| {
        together.wait();
        page(url, "")
    });
    let fetcher = builder.threads(4).host_delay(HOUR).build().unwrap();
    assert_eq!(all(&fetcher, &["mock:///file"; 40]).len(), 40);
}

#[test]
fn a_manual_clock_ends_one_hosts_rest_while_another_is_busy() {
    let (gate, clock) = (Gate::default(), Clock::new());
    let stuck = gate.clone();
    let builder = mocked(On::Caller, move |url| {
        match url.path() {
            "/stuck" => stuck.pass(),
            "/second" => stuck.open(),
            _ => {}
        }
        page(url, "")
    });
    let fetcher = builder
        .host_delay(HOUR)
        .timeout(Duration::MAX)
        .build()
        .unwrap();
    let urls = ["mock://busy/stuck", "mock://a/first", "mock://a/second"].map(String::from);
    thread::scope(|threads| {
        threads.spawn(|| clock.run(|| fetcher.fetch_all(urls, |_, _| {})).unwrap());
        with_timeout(PATIENCE, || clock.wait_for_sleepers(1)).unwrap();
        clock.advance(HOUR);
    });
    assert_eq!(fetcher.stats().fetched, 3);
}

#[test]
fn a_host_that_is_only_a_dot_is_fetched_like_none() {
    let fetcher = mocked(On::Caller, |url| page(url, "")).build().unwrap();
    assert!(all(&fetcher, &["mock://./"])[0].1.is_ok());
}

#[test]
fn an_endless_list_of_new_hosts_waits_once_too_many_are_resting() {
    let builder = mocked(On::Caller, |url| page(url, "")).host_delay(HOUR);
    let (fetcher, token) = (builder.threads(1).build().unwrap(), hardstop::Token::root());
    let urls = (0..).map(|host| format!("mock://h{host}/"));
    let mut reports = 0;
    let each = |_, _| {
        reports += 1;
        if reports == 65_536 {
            let token = token.clone();
            thread::spawn(move || {
                thread::sleep(100 * MS);
                token.cancel();
            });
        }
    };
    cancelled(token.run(|| fetcher.fetch_all(urls, each)));
    assert_eq!(reports, 65_536);
}

#[test]
fn retry_after_holds_even_if_its_body_is_cut() {
    let site = crate::site::Site::new(|call| {
        call.send("HTTP/1.1 503 X\r\nRetry-After: 1\r\nContent-Length: 9\r\n\r\ncut");
        call.close();
    });
    let (fetcher, url) = (crate::local().build().unwrap(), site.url("/"));
    let results = ends_after(SECOND, || all(&fetcher, &[&url, &url]));
    assert!(results.iter().all(|it| it.1.is_err()));
}
