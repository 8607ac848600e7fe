//! robots.txt: its rules, its failures and its cache.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use hardstop::fetch::{Error, Fetcher};
use hardstop::testing::Clock;
use hardstop::{Token, with_timeout};

use crate::site::{Call, Site};
use crate::support::*;
use crate::{On, local, mocked, page, text};

fn polite() -> Fetcher {
    local()
        .robots(true)
        .user_agent("TestBot/1.0 (+about)")
        .build()
        .unwrap()
}

fn with_robots(script: impl Fn(&mut Call) + Send + Sync + 'static) -> Site {
    Site::new(move |call| match call.path() {
        "/robots.txt" => script(call),
        _ => call.ok("page"),
    })
}

fn is_allowed(fetcher: &Fetcher, url: &str) -> bool {
    match fetcher.fetch(url) {
        Err(Error::Disallowed { .. }) => false,
        other => text(other) == "page",
    }
}

#[test]
fn rules_are_read_as_the_rfc_says() {
    let all = "User-agent: *\nDisallow: /\n";
    for (file, path, allowed) in [
        (all, "/a", false),
        ("\u{feff}User-agent: *\r\nDisallow: /a\r\n", "/a", false),
        ("<html><body>Not found</body></html>", "/a", true),
        (
            "User-agent: testbot\nSitemap: http://a.test/s\nUser-agent: b\nDisallow: /",
            "/a",
            false,
        ),
        (
            "User-agent: *\nDisallow: /\n\nUser-agent: TESTBOT\nDisallow: /b",
            "/a",
            true,
        ),
        ("User-agent: test\nDisallow: /", "/a", true),
        ("User-agent: *\nDisallow: /a\nAllow: /a/b", "/a/b/c", true),
        ("User-agent: *\nDisallow: /*.pdf$", "/a/b.pdf", false),
        ("User-agent: *\nDisallow: /*?sort", "/a?sort=1", false),
        ("User-agent: *\nDisallow: /café", "/caf%c3%a9", false),
    ] {
        let site = with_robots(move |call| call.ok(file));
        assert_eq!(is_allowed(&polite(), &site.url(path)), allowed, "{file:?}");
        assert_eq!(site.heads().len(), 1 + usize::from(allowed));
    }
    let site = with_robots(move |call| call.ok(all));
    assert_eq!(text(polite().fetch(&site.url("/robots.txt"))), all);
}

#[test]
fn a_browser_like_user_agent_goes_by_its_own_name() {
    let site = with_robots(|call| call.ok("User-agent: testbot\nDisallow: /"));
    let fetcher = local()
        .robots(true)
        .user_agent("Mozilla/5.0 (compatible; TestBot/2; +about)");
    assert!(!is_allowed(&fetcher.build().unwrap(), &site.url("/")));
}

#[test]
fn a_4xx_or_an_endless_redirect_allows_everything() {
    for status in [400, 401, 403, 404, 410] {
        let site = with_robots(move |call| call.reply(status, "", "User-agent: *\nDisallow: /"));
        assert!(is_allowed(&polite(), &site.url("/")));
        assert_eq!(site.heads().len(), 2);
    }
    let site = with_robots(|call| call.redirect("/robots.txt"));
    assert!(is_allowed(&polite(), &site.url("/")));
}

#[test]
fn a_429_a_5xx_or_a_network_error_forbids_the_page_for_a_short_time() {
    let scripts: [fn(&mut Call); 5] = [
        |call| call.reply(429, "", ""),
        |call| call.reply(500, "", ""),
        |call| call.reply(503, "", ""),
        Call::reset,
        |call| {
            call.send("HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nUser-agent: *\n");
            call.close();
        },
    ];
    for script in scripts {
        let (site, clock) = (with_robots(script), Clock::new());
        let fetcher = local().robots(true).keep_partial(true).build().unwrap();
        for (wait, lookups) in [(0, 1), (59, 1), (1, 2)] {
            clock.advance(wait * SECOND);
            let error = clock.run(|| fetcher.fetch(&site.url("/"))).unwrap_err();
            assert!(
                matches!(error, Error::RobotsUnreachable { .. }),
                "{error:?}"
            );
            assert_eq!(site.paths(), vec!["/robots.txt"; lookups]);
        }
    }
}

#[test]
fn rules_are_kept_for_a_day() {
    let site = with_robots(|call| call.ok("User-agent: *\nDisallow: /"));
    let (fetcher, clock) = (polite(), Clock::new());
    for (wait, lookups) in [(0, 1), (23, 1), (1, 2)] {
        clock.advance(wait * HOUR);
        assert!(!clock.run(|| is_allowed(&fetcher, &site.url("/"))));
        assert_eq!(site.heads().len(), lookups);
    }
}

#[test]
fn a_hanging_robots_txt_is_reported_at_the_deadline_on_both_paths() {
    let (gate, site) = (Gate::default(), with_robots(Call::hang));
    let stuck = gate.clone();
    let builder = mocked(On::Helper, move |url| {
        assert_eq!(url.path(), "/robots.txt");
        stuck.pass();
        page(url, "")
    });
    let fetcher = builder.robots(true).timeout(SECOND).build().unwrap();
    for url in [site.url("/"), "mock://a/".to_owned()] {
        assert_eq!(
            timeout(ends_after(SECOND, || fetcher.fetch(&url))).budget(),
            SECOND
        );
    }
    assert_eq!(
        (site.paths(), gate.arrivals()),
        (vec!["/robots.txt".to_owned()], 1)
    );
    let stats = fetcher.stats();
    assert_eq!((stats.robots_timeouts, stats.timeouts), (2, 2));
    gate.open();
}

#[test]
fn only_the_fetchers_own_deadline_is_kept_as_the_hosts_failure() {
    let (clock, token, lookups) = (Clock::new(), Token::root(), Gate::default());
    lookups.open();
    let (time, canceller, count) = (clock.clone(), token.clone(), lookups.clone());
    let builder = mocked(On::Caller, move |url| {
        count.pass();
        canceller.cancel();
        let _ = hardstop::check().map(|()| time.advance(10 * SECOND));
        page(url, "")
    });
    let fetcher = builder.robots(true).timeout(10 * SECOND).build().unwrap();
    let fetch = || fetcher.fetch("mock://a/");
    clock.run(|| {
        cancelled(token.run(fetch));
        timeout(with_timeout(10 * SECOND - MS, fetch));
        timeout(fetch());
        assert_eq!(lookups.arrivals(), 3);
        timeout(fetch());
        assert_eq!(lookups.arrivals(), 3);
    });
}

#[test]
fn simultaneous_fetches_share_one_lookup_that_a_waiter_can_leave() {
    let gate = Gate::default();
    let slow = gate.clone();
    let site = with_robots(move |call| {
        slow.pass();
        call.ok("");
    });
    let (fetcher, url) = (polite(), site.url("/"));
    thread::scope(|threads| {
        for _ in 0..8 {
            threads.spawn(|| assert!(is_allowed(&fetcher, &url)));
        }
        eventually(|| gate.arrivals() == 1);
        timeout(ends_after(50 * MS, || {
            with_timeout(50 * MS, || fetcher.fetch(&url))
        }));
        gate.open();
    });
    assert_eq!(gate.arrivals(), 1);
}

#[test]
fn every_hop_is_checked_and_a_redirected_file_rules_the_first_site() {
    let rules = Site::new(|call| call.ok("User-agent: *\nDisallow: /private"));
    let moved = rules.url("/rules.txt");
    let target = with_robots(move |call| call.redirect(&moved));
    let private = target.url("/private");
    let start = Site::new(move |call| match call.path() {
        "/robots.txt" => call.reply(404, "", ""),
        _ => call.redirect(&private),
    });
    assert!(!is_allowed(&polite(), &start.url("/")));
    assert_eq!(target.paths(), ["/robots.txt"]);
}

#[test]
fn an_endless_file_is_cut_and_its_start_still_applies() {
    let site = with_robots(|call| {
        let padding = "# padding\n".repeat(49_000);
        call.send(format!(
            "HTTP/1.1 200 OK\r\n\r\nUser-agent: *\n{padding}Disallow: /early\n"
        ));
        call.send(format!("{}Disallow: /late\n", &padding[..35_000]));
        call.hang();
    });
    let fetcher = local().robots(true).max_body(4).build().unwrap();
    assert!(!is_allowed(&fetcher, &site.url("/early")));
    assert!(is_allowed(&fetcher, &site.url("/late")));
}

#[test]
fn a_crawl_delay_does_not_end_a_group_of_agents() {
    let file = "User-agent: testbot\nCrawl-delay: 5\nUser-agent: other\nDisallow: /";
    let site = with_robots(move |call| call.ok(file));
    assert!(!is_allowed(&polite(), &site.url("/")));
}

#[test]
fn a_group_is_named_by_its_first_word() {
    for (line, is_ours) in [
        ("User-agent: TestBot/1.0", true),
        ("\n\u{feff}\u{feff}User-agent: testbot*", true),
        ("\u{feff}user-agent :\ttestbot (+about) # hello", true),
        ("User-agent: testbot-news/1.0", false),
        ("User-agent: other/testbot", false),
    ] {
        let site = with_robots(move |call| call.ok(format!("{line}\rDisallow: /")));
        assert_eq!(is_allowed(&polite(), &site.url("/")), !is_ours, "{line}");
    }
}

#[test]
fn costly_patterns_cannot_outlast_the_deadline() {
    let file = format!("User-agent: *\n{}", "Disallow:*aaab\n".repeat(34_000));
    let builder = mocked(On::Caller, move |url| page(url, &file));
    let fetcher = builder.robots(true).build().unwrap();
    fetcher.fetch("mock://a/").unwrap();
    let url = format!("mock://a/{}", "a".repeat(16_000));
    // On a loaded machine, the first budgets can end before the rules are reached.
    eventually(|| {
        timeout(with_timeout(10 * MS, || fetcher.fetch(&url)));
        fetcher.stats().robots_timeouts == 1
    });
}

#[test]
fn the_longest_match_decides_among_many_rules_for_a_long_url() {
    let padding = "Disallow: /other\n".repeat(100);
    let file = format!("User-agent: *\n{padding}Disallow: /a\nAllow: /a/b\nDisallow: /a/b/c");
    let (site, fetcher) = (with_robots(move |call| call.ok(&file)), polite());
    for (start, allowed) in [
        ("/a", false),
        ("/a/b", true),
        ("/a/b/c", false),
        ("/z", true),
    ] {
        let url = site.url(start) + &"x".repeat(10_000);
        assert_eq!(is_allowed(&fetcher, &url), allowed, "{start}");
    }
}

/// Whether `file` lets `user_agent` fetch `path`.
fn allows(file: String, user_agent: &str, path: &str) -> bool {
    let builder = mocked(On::Caller, move |url| {
        page(
            url,
            if url.path() == "/robots.txt" {
                &file
            } else {
                "page"
            },
        )
    });
    let fetcher = builder.robots(true).user_agent(user_agent).build().unwrap();
    is_allowed(&fetcher, &format!("mock://a{path}"))
}

#[test]
fn a_pattern_matches_every_spelling_of_its_url_and_no_other_url() {
    for (pattern, path, is_match) in [
        ("*/admin", "/admin", true),
        ("*/admin", "/a/admin/b", true),
        ("/a-%2A", "/a-*", true),
        ("/a-%2a", "/a-b", false),
        ("/a-%24", "/a-$", true),
        ("/a-%24", "/a-", false),
        ("/a$b", "/a%24b", true),
        ("/a^b", "/a^b", true),
        ("/a|b", "/a%7cb", true),
        ("/a b", "/a%20b", true),
        ("/%7Eme", "/~me", true),
        ("/s?u=https://x", "/s?u=https%3A%2F%2Fx", true),
        ("/s?u=https%3A%2F%2Fx", "/s?u=https://x", true),
        ("/*u=https%3A%2F", "/s?u=https%3a%2f", true),
        ("/a/b", "/a%2Fb", false),
        ("/*?", "/a%3Fb", false),
        ("/a%2520", "/a%20", false),
        ("/a*b*a$", "/aba", true),
        ("/ab*ba$", "/aba", false),
        ("/*$", "/", true),
    ] {
        let forbidding = format!("User-agent: *\nDisallow: {pattern}");
        assert_eq!(
            allows(forbidding, "bot", path),
            !is_match,
            "{pattern} {path}"
        );
        let allowing = format!("User-agent: *\nDisallow: /\nAllow: {pattern}");
        assert_eq!(allows(allowing, "bot", path), is_match, "{pattern} {path}");
    }
}

#[test]
fn a_crawlers_name_is_found_anywhere_among_a_browsers_words() {
    let chrome = "AppleWebKit/537.36 (KHTML, like Gecko) Chrome/120.0 Safari/537.36";
    for user_agent in [
        "Mozilla/5.0 (X11; Linux x86_64) examplebot/1.0",
        "Mozilla/5.0 (X11; examplebot/1.0; +https://a.test/bot)",
        "Mozilla/5.0 examplebot",
        "Mozilla/5.0 (X11) examplebot (+https://a.test/bot)",
        "Mozilla/5.0 (compatible; Linux x86_64; examplebot/2.0)",
        "Mozilla/5.0 (compatible;) [examplebot/1.0]",
        "Opera/9.80 Presto/2.12 Ubuntu/10.10 examplebot",
        "Mozilla/4.0 (compatible; MSIE 8.0; Trident/4.0) examplebot/1.0 (like otherbot)",
        "Mozilla/5.0 (compatible; examplebot; like otherbot/2)",
        &format!("Mozilla/5.0 (X11) {chrome} ExampleBot/1.0"),
        "examplebot/1.0 otherbot/2",
    ] {
        let file = "User-agent: otherbot\nAllow: /a\n\nUser-agent: examplebot\nDisallow: /";
        assert!(!allows(file.to_owned(), user_agent, "/a"), "{user_agent}");
    }
}

#[test]
fn the_words_that_describe_a_crawler_are_not_its_name() {
    for user_agent in [
        "Mozilla/5.0 (compatible; examplebot/1.0; a research crawler)",
        "Mozilla/5.0 (compatible; examplebot; crawler)",
        "Mozilla/5.0 (X11) examplebot/1.0 (crawler)",
    ] {
        let file = "User-agent: *\nDisallow: /\n\nUser-agent: crawler\nAllow: /";
        assert!(!allows(file.to_owned(), user_agent, "/a"), "{user_agent}");
    }
}

#[test]
fn a_file_saved_as_utf16_is_obeyed() {
    for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
        let units = "\u{feff}User-agent: *\r\nDisallow: /é".encode_utf16();
        let file = Vec::from_iter(units.flat_map(to_bytes));
        let site = with_robots(move |call| call.ok(&file));
        assert!(!is_allowed(&polite(), &site.url("/é")));
        assert!(is_allowed(&polite(), &site.url("/e")));
    }
}

#[test]
fn a_line_that_runs_past_the_size_limit_is_dropped_whole() {
    let start = "User-agent: *\nDisallow: /\n";
    let padding = "\n".repeat(500 * 1024 - start.len() - "Allow: /a".len());
    assert!(allows(format!("{start}{padding}Allow: /a\n"), "bot", "/a"));
    assert!(!allows(
        format!("{start}{padding}Allow: /a/b\n"),
        "bot",
        "/a"
    ));
}

#[test]
fn a_passing_redirect_to_an_error_page_is_kept_no_longer_than_the_error() {
    let requests = AtomicUsize::new(0);
    let site = Site::new(move |call| match call.path() {
        "/robots.txt" if requests.fetch_add(1, SeqCst) == 0 => call.redirect("/maintenance"),
        "/maintenance" => call.reply(503, "", ""),
        _ => call.ok("page"),
    });
    let (fetcher, clock) = (polite(), Clock::new());
    clock.run(|| fetcher.fetch(&site.url("/"))).unwrap_err();
    clock.advance(60 * SECOND);
    assert!(clock.run(|| is_allowed(&fetcher, &site.url("/"))));
}

/// The downloads of a robots.txt of this size, in three rounds over this many hosts.
fn downloads(hosts: usize, file: String) -> usize {
    let count = Arc::new(AtomicUsize::new(0));
    let counter = count.clone();
    let builder = mocked(On::Caller, move |url| {
        let is_file = url.path() == "/robots.txt";
        counter.fetch_add(is_file.into(), SeqCst);
        page(url, if is_file { &file } else { "" })
    });
    let fetcher = builder.robots(true).build().unwrap();
    for host in (0..hosts).cycle().take(3 * hosts) {
        fetcher.fetch(&format!("mock://h{host}/")).unwrap();
    }
    count.load(SeqCst)
}

#[test]
fn thousands_of_sites_fit_in_the_cache_and_a_few_too_many_cost_only_a_few_downloads() {
    let rules = "Disallow: /some/private/area\n".repeat(50);
    assert_eq!(downloads(5000, format!("User-agent: *\n{rules}")), 5000);
    let downloads = downloads(30_000, String::new());
    assert!((30_001..45_000).contains(&downloads), "{downloads}");
}
