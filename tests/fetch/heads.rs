//! Odd response heads, and the caller's own request headers.

use hardstop::fetch::http::HeaderMap;
use hardstop::fetch::{Error, Page};

use crate::site::{Site, header};
use crate::{local, text};

const CHUNKS: &str = "5\r\nhello\r\n0\r\n\r\n";

/// Fetches twice from a site that always sends `response`, so the first must end where it should.
fn fetch(response: String) -> Result<Page, Error> {
    let site = Site::new(move |call| call.send(&response));
    let fetcher = local().build().unwrap();
    fetcher.fetch(&site.url("/"))?;
    assert_eq!(site.connections(), 1);
    fetcher.fetch(&site.url("/"))
}

fn fetch_ok(headers: &str, body: &str) -> Result<Page, Error> {
    fetch(format!("HTTP/1.1 200 OK\r\n{headers}\r\n\r\n{body}"))
}

#[test]
fn a_head_that_a_browser_reads_gives_the_page() {
    for (headers, body) in [
        ("Last Modified: x\r\nContent-Length: 5", "hello"),
        (
            "no colon\r\n: no name\r\nX: \x01\r\nContent-Length: 5",
            "hello",
        ),
        (" Content-Length: 5", "hello"),
        ("Content-Length: 5\r\nContent-Length : 5", "hello"),
        ("Transfer-Encoding: identity\r\nContent-Length: 5", "hello"),
        (
            "Transfer-Encoding: chunked\r\nTransfer-Encoding: Chunked",
            CHUNKS,
        ),
        ("Transfer-Encoding: chunked, chunked", CHUNKS),
    ] {
        assert_eq!(text(fetch_ok(headers, body)), "hello", "{headers}");
    }
    for start in [
        "\r\nHTTP/1.1 200 OK\r\n",
        "HTTP/1.1  200  OK\n",
        "HTTP/1.1 200\n",
    ] {
        assert_eq!(
            text(fetch(format!("{start}Content-Length:5\n\nhello"))),
            "hello"
        );
    }
}

#[test]
fn only_its_size_limits_a_head() {
    let headers = |count| {
        let lines = (0..count).map(|n| format!("Link: <{n}>\r\nX-{n}: 1\r\nSet-Cookie: a\r\n"));
        String::from_iter(lines) + "Content-Length: 5"
    };
    let page = fetch_ok(&headers(1000), "hello").unwrap();
    assert_eq!((page.headers.len(), &page.body[..]), (3001, &b"hello"[..]));
    assert_eq!(
        page.headers.get_all("link").iter().nth(999).unwrap(),
        "<999>"
    );
    let result = fetch_ok(&headers(2000), "hello");
    assert!(matches!(result, Err(Error::Network { .. })), "{result:?}");
}

#[test]
fn ambiguous_framing_is_an_error() {
    for headers in [
        "Content-Length: 5\r\nContent-Length: 6",
        "Content-Length: five",
        "Transfer-Encoding: gzip, chunked",
        "Transfer-Encoding: chunked\r\nTransfer-Encoding: gzip",
        "Transfer-Encoding: chunked\x01\r\nContent-Length: 5",
    ] {
        let result = fetch_ok(headers, CHUNKS);
        assert!(
            matches!(result, Err(Error::Network { .. })),
            "{headers}: {result:?}"
        );
    }
}

fn headers(pairs: &[(&'static str, &str)]) -> HeaderMap {
    let pairs = pairs.iter();
    pairs
        .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
        .collect()
}

#[test]
fn a_conditional_request_gets_its_304_and_replaces_the_fetchers_own_headers() {
    let site = Site::new(|call| match header(&call.head, "if-none-match") {
        Some("\"v1\"") => call.send("HTTP/1.1 304 Same\r\nContent-Encoding: gzip\r\n\r\n"),
        _ => call.ok(""),
    });
    let fetcher = local().robots(true).build().unwrap();
    let own = headers(&[
        ("if-none-match", "\"v1\""),
        ("accept", "text/html"),
        ("range", "bytes=5-"),
    ]);
    assert_eq!(
        fetcher.fetch_with(&site.url("/"), &own).unwrap().status,
        304
    );
    let heads = site.heads();
    assert_eq!(header(&heads[0], "accept"), Some("*/*"), "robots.txt");
    assert_eq!(header(&heads[1], "accept"), Some("text/html"));
    assert_eq!(header(&heads[1], "accept-encoding"), Some("identity"));
    assert!(!heads[1].contains("*/*"));
}

#[test]
fn what_may_be_a_credential_never_follows_a_redirect_out_of_its_origin() {
    let other = Site::new(|call| {
        let back = call.path()["/?".len()..].to_owned();
        call.redirect(&back);
    });
    let away = other.url("/?");
    let site = Site::new(move |call| match call.path() {
        "/" => call.redirect("/next"),
        "/next" => call.redirect(&format!(
            "{away}http://{}/back",
            call.socket.local_addr().unwrap()
        )),
        _ => call.ok("end"),
    });
    let own = headers(&[
        ("authorization", "secret"),
        ("cookie", "secret"),
        ("x-api-key", "secret"),
        ("accept-language", "fr"),
    ]);
    assert_eq!(
        text(local().build().unwrap().fetch_with(&site.url("/"), &own)),
        "end"
    );
    let heads = [site.heads(), other.heads()].concat();
    let secrets = heads.iter().map(|head| head.matches("secret").count());
    assert_eq!(Vec::from_iter(secrets), [3, 3, 0, 0]);
    assert!(
        heads
            .iter()
            .all(|head| header(head, "accept-language") == Some("fr"))
    );
}

#[test]
fn a_header_cannot_break_the_framing() {
    let (site, fetcher) = (Site::new(|call| call.ok("")), local().build().unwrap());
    let long = "x".repeat(16 * 1024);
    for pair in [
        ("content-length", "5"),
        ("transfer-encoding", "chunked"),
        ("upgrade", "websocket"),
        ("expect", "100-continue"),
        ("cookie", &long),
    ] {
        let error = fetcher
            .fetch_with(&site.url("/"), &headers(&[pair]))
            .unwrap_err();
        assert!(matches!(error, Error::BadOption { .. }), "{error:?}");
        assert!(error.to_string().contains(pair.0), "{error}");
    }
    assert_eq!(site.connections(), 0);
    let large = headers(&[("a", &long[10..]), ("b", &long[10..])]);
    fetcher.fetch_with(&site.url("/"), &large).unwrap();
    assert_eq!(header(&site.heads()[0], "b"), Some(&long[10..]));
}

#[test]
fn a_redirect_to_nowhere_is_the_page() {
    let site = Site::new(|call| call.redirect(""));
    assert_eq!(
        text(local().build().unwrap().fetch(&site.url("/"))),
        "moved"
    );
}
