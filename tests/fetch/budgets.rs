//! One budget for a whole fetch.

use std::thread;

use hardstop::{Token, with_timeout};

use crate::local;
use crate::site::{Call, Site};
use crate::support::*;

fn slow_site() -> Site {
    Site::new(|call| {
        thread::sleep(5 * SECOND);
        call.ok("late");
    })
}

#[test]
fn a_five_second_reply_ends_at_a_one_second_deadline_that_names_the_users_line() {
    let (site, fetcher) = (slow_site(), local().timeout(SECOND).build().unwrap());
    let timeout = timeout(ends_after(SECOND, || fetcher.fetch(&site.url("/"))));
    assert_eq!(
        (timeout.budget(), timeout.location().file()),
        (SECOND, file!())
    );
    let stats = fetcher.stats();
    assert_eq!((stats.timeouts, stats.fetched, stats.helpers), (1, 0, 0));
}

#[test]
fn a_long_timeout_is_clamped_with_one_warning() {
    assert!(logged("clamped").is_empty());
    let fetcher = local()
        .timeout(60 * SECOND)
        .max_timeout(SECOND)
        .build()
        .unwrap();
    let site = slow_site();
    let result = ends_after(SECOND, || fetcher.fetch(&site.url("/")));
    assert_eq!(timeout(result).budget(), SECOND);
    local().timeout(SECOND).max_timeout(SECOND).build().unwrap();
    assert_eq!(
        logged("clamped"),
        ["the fetch timeout of 60s is clamped to max_timeout, 1s"]
    );
}

#[test]
fn an_outer_scope_tightens_the_budget_and_never_extends_it() {
    let site = Site::new(Call::hang);
    for (outer, own) in [(50 * MS, HOUR), (HOUR, 50 * MS)] {
        let fetcher = local().timeout(own).build().unwrap();
        let result = ends_after(50 * MS, || {
            with_timeout(outer, || fetcher.fetch(&site.url("/")))
        });
        assert_eq!(timeout(result).budget(), 50 * MS);
    }
}

#[test]
fn robots_redirects_and_the_body_share_one_budget() {
    let clock = hardstop::testing::Clock::new();
    let server_clock = clock.clone();
    let site = Site::new(move |call| {
        server_clock.advance(SECOND);
        match call.path() {
            "/" => call.redirect("/page"),
            _ => call.ok(""),
        }
    });
    let fetch = |budget| {
        let fetcher = local().robots(true).timeout(budget).build().unwrap();
        clock.run(|| fetcher.fetch(&site.url("/")))
    };
    assert_eq!(fetch(3 * SECOND + MS).unwrap().url.path(), "/page");
    assert_eq!(timeout(fetch(3 * SECOND)).budget(), 3 * SECOND);
}

#[test]
fn a_redirect_whose_body_never_ends_is_still_followed() {
    let site = Site::new(|call| match call.path() {
        "/" => {
            call.send("HTTP/1.1 302 Found\r\nLocation: /page\r\n\r\n");
            call.hang();
        }
        _ => call.ok("hello"),
    });
    assert_eq!(
        crate::text(local().build().unwrap().fetch(&site.url("/"))),
        "hello"
    );
}

#[test]
fn an_idle_host_is_left_before_the_budget_ends() {
    let site = Site::new(Call::hang);
    let fetcher = local().timeout(HOUR).idle_timeout(50 * MS).build().unwrap();
    let timeout = timeout(ends_after(50 * MS, || fetcher.fetch(&site.url("/"))));
    assert_eq!(
        (timeout.is_idle(), timeout.location().file()),
        (true, file!())
    );
}

#[test]
fn a_cancel_is_an_error_even_where_partial_pages_are_kept() {
    let token = Token::root();
    let canceller = token.clone();
    let site = Site::new(move |call| {
        call.send("HTTP/1.1 200 OK\r\n\r\n");
        // More than the kernel can buffer, so the client is in the body by the end.
        call.send(vec![b'x'; 32 << 20]);
        canceller.cancel();
        call.hang();
    });
    let fetcher = local().keep_partial(true).build().unwrap();
    assert_eq!(cancelled(token.run(|| fetcher.fetch(&site.url("/")))), None);
}
