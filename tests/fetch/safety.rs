//! Safe defaults and clear errors. Every address here is loopback.

use std::net::Ipv4Addr;
use std::time::Duration;

use hardstop::fetch::{Error, Fetcher, FetcherBuilder, is_private};
use hardstop::net::Resolver;

use crate::site::{Site, header, proxy_to};
use crate::support::timeout;
use crate::{Mock, On, local, mocked, page, redirect, text};

fn all_on_loopback() -> Resolver {
    Resolver::new(|_| Ok(vec![Ipv4Addr::LOCALHOST.into()]))
}

#[track_caller]
fn assert_private(fetcher: &Fetcher, url: &str) {
    let error = fetcher.fetch(url).unwrap_err();
    assert!(matches!(error, Error::PrivateAddress { .. }), "{error:?}");
    assert!(error.to_string().contains("allow_private_addresses"));
}

#[test]
fn loopback_is_refused_before_connecting_however_it_is_named() {
    let site = Site::new(|call| call.ok("secret"));
    for robots in [true, false] {
        let fetcher = Fetcher::builder()
            .robots(robots)
            .resolver(all_on_loopback())
            .build()
            .unwrap();
        for host in [
            "127.0.0.1",
            "0x7f.1",
            "[::ffff:127.0.0.1]",
            "localhost",
            "inner.test",
        ] {
            assert_private(&fetcher, &format!("http://{host}:{}/", site.address.port()));
        }
    }
    assert_eq!(site.connections(), 0);
}

#[test]
fn a_redirect_to_loopback_is_refused() {
    let site = Site::new(|call| call.ok("secret"));
    let inner = format!("http://inner.test:{}/", site.address.port());
    let outer = Mock(On::Caller, move |url: &_| redirect(url, &inner));
    let builder = Fetcher::builder()
        .resolver(all_on_loopback())
        .route(|url| url.scheme() == "mock", outer);
    for robots in [true, false] {
        assert_private(
            &builder.clone().robots(robots).build().unwrap(),
            "mock://outer/",
        );
    }
    assert_eq!(site.connections(), 0);
}

#[test]
fn a_proxy_may_be_private_but_its_target_may_not() {
    let site = Site::tls(|call| call.ok("tunnelled"));
    let proxy = proxy_to(site.address);
    let resolver = Resolver::new(|name| match name {
        "inner.test" => Ok(vec![Ipv4Addr::LOCALHOST.into()]),
        _ => Ok(vec![]),
    });
    let builder = Fetcher::builder().proxy(proxy.url("")).resolver(resolver);
    let fetcher = builder.clone().build().unwrap();
    assert_eq!(text(fetcher.fetch("http://outer.test/")), "forwarded");
    assert_private(&fetcher, "http://inner.test/");
    assert_private(&fetcher, &site.url("/"));
    assert_eq!(
        proxy.paths(),
        ["http://outer.test/robots.txt", "http://outer.test/"]
    );

    let trusting = builder
        .allow_private_addresses(true)
        .root_certificates(site.certificate.clone().unwrap());
    assert_eq!(
        text(trusting.build().unwrap().fetch(&site.url("/"))),
        "tunnelled"
    );
    assert_eq!(proxy.paths().last(), Some(&site.address.to_string()));
}

#[test]
fn credentials_stay_within_their_origin_and_out_of_errors() {
    let other = Site::new(|call| call.ok("other"));
    let away = other.url("/");
    let site = Site::new(move |call| match call.path() {
        "/" => call.redirect(&format!(
            "http://{}/next",
            header(&call.head, "host").unwrap()
        )),
        "/next" => call.redirect(&away),
        _ => call.close(),
    });
    let fetcher = local().build().unwrap();
    let url = format!("http://me:hunter2@{}/", site.address);
    assert_eq!(text(fetcher.fetch(&url)), "other");
    for head in site.heads() {
        assert_eq!(
            header(&head, "authorization"),
            Some("Basic bWU6aHVudGVyMg==")
        );
    }
    assert_eq!(header(&other.heads()[0], "authorization"), None);
    for failing in [
        url + "fail",
        "me:hunter2@a.test/?to=http://b".to_owned(),
        "http://me:hunter2@[bad/".to_owned(),
    ] {
        let error = fetcher.fetch(&failing).unwrap_err();
        assert!(
            !format!("{error} {error:?}").contains("hunter2"),
            "{error:?}"
        );
    }
}

#[test]
fn a_bad_url_says_what_is_wrong() {
    let fetcher = local().resolver(all_on_loopback()).build().unwrap();
    for (url, reason) in [
        ("", "no scheme"),
        ("a.test/page", "no scheme"),
        ("http://", "empty host"),
        ("http://127.0.0.1:99999/", "port"),
        ("ftp://127.0.0.1/", "no route"),
        (
            &format!("http://127.0.0.1/{}", "é".repeat(5000)),
            "bytes long",
        ),
    ] {
        let error = fetcher.fetch(url).unwrap_err();
        assert!(matches!(error, Error::BadUrl { .. }), "{error:?}");
        assert!(error.to_string().contains(reason), "{error}");
    }
}

#[test]
fn the_longest_url_is_sent_whole() {
    let site = Site::new(|call| call.echo_path());
    let path = format!("/{}", "x".repeat(16 * 1024 - site.url("/").len()));
    let fetcher = local().user_agent("a".repeat(1024)).build().unwrap();
    assert_eq!(text(fetcher.fetch(&site.url(&path))), path);
}

#[test]
fn a_redirect_loop_has_its_own_error_and_the_limit_is_exact() {
    let site = Site::new(|call| match call.path()[1..].parse::<u32>() {
        Ok(0) => call.ok("end"),
        Ok(left) => call.redirect(&(left - 1).to_string()),
        Err(_) => call.redirect("/loop"),
    });
    let fetcher = local().build().unwrap();
    assert_eq!(text(fetcher.fetch(&site.url("/10"))), "end");
    for path in ["/11", "/loop"] {
        let result = fetcher.fetch(&site.url(path));
        assert!(matches!(
            result,
            Err(Error::TooManyRedirects { limit: 10, .. })
        ));
    }
    assert_eq!(
        text(
            local()
                .max_redirects(0)
                .build()
                .unwrap()
                .fetch(&site.url("/1"))
        ),
        "moved"
    );
}

#[test]
fn a_site_cannot_redirect_into_a_scheme_of_the_users() {
    let site = Site::new(|call| call.redirect("mock://a/secret"));
    let fetcher = mocked(On::Caller, |url| page(url, "secret"))
        .build()
        .unwrap();
    assert!(matches!(
        fetcher.fetch(&site.url("/")),
        Err(Error::BadUrl { .. })
    ));
}

#[test]
fn a_certificate_failure_has_its_own_error() {
    let site = Site::tls(|call| call.ok("hello"));
    let trusting = local().root_certificates(site.certificate.clone().unwrap());
    assert_eq!(
        text(trusting.clone().build().unwrap().fetch(&site.url("/"))),
        "hello"
    );
    let misnamed = format!("https://other.test:{}/", site.address.port());
    for (builder, url) in [
        (local(), site.url("/")),
        (local().robots(true), site.url("/")),
        (trusting.resolver(all_on_loopback()), misnamed),
    ] {
        let error = builder.build().unwrap().fetch(&url).unwrap_err();
        assert!(matches!(error, Error::Certificate { .. }), "{error:?}");
    }
}

#[test]
fn a_bad_option_is_named() {
    for (builder, name) in [
        (local().user_agent("bot\r\nX-Forged: 1"), "user_agent"),
        (local().proxy("socks5://127.0.0.1:1"), "proxy"),
        (local().proxy("not a url"), "proxy"),
        (local().root_certificates("not PEM"), "root_certificates"),
    ] {
        assert!(matches!(builder.build(), Err(Error::BadOption { option, .. }) if option == name));
    }
}

#[test]
fn credentials_are_unescaped_and_stay_out_of_a_proxys_request_line() {
    let proxy = Site::new(|call| call.ok(""));
    let fetcher = local().proxy(proxy.url("")).build().unwrap();
    fetcher.fetch("http://me:p%40ss@a.test/").unwrap();
    assert_eq!(proxy.paths(), ["http://a.test/"]);
    let me_and_p_at_ss = Some("Basic bWU6cEBzcw==");
    assert_eq!(header(&proxy.heads()[0], "authorization"), me_and_p_at_ss);
}

#[test]
fn any_character_can_be_in_a_path_a_query_or_a_fragment() {
    let (site, fetcher) = (Site::new(|call| call.echo_path()), local().build().unwrap());
    for odd in (0..=255).map(char::from) {
        let url = site.url(&format!("/a{odd}b?c{odd}d#e{odd}f"));
        let page = fetcher.fetch(&url).unwrap();
        let sent = &page.url[url::Position::BeforePath..url::Position::AfterQuery];
        assert_eq!(page.body, sent.as_bytes());
    }
}

#[test]
fn every_limit_may_be_as_large_as_its_type() {
    let site = Site::new(|call| call.ok("hello"));
    let fetcher = mocked(On::Helper, |url| page(url, "hello"))
        .robots(true)
        .timeout(Duration::MAX)
        .max_timeout(Duration::MAX)
        .idle_timeout(Duration::MAX)
        .host_delay(Duration::MAX)
        .max_crawl_delay(Duration::MAX)
        .max_body(usize::MAX)
        .max_redirects(usize::MAX)
        .threads(usize::MAX)
        .look_ahead(usize::MAX)
        .build()
        .unwrap();
    let (urls, mut pages) = ([site.url("/"), "mock://a/".to_owned()], Vec::new());
    fetcher
        .fetch_all(urls, |_, result| pages.push(text(result)))
        .unwrap();
    assert_eq!(pages, ["hello"; 2]);
}

#[test]
fn a_limit_of_zero_allows_nothing() {
    let site = Site::new(|call| call.ok("hello"));
    let fetch = |builder: FetcherBuilder| builder.build().unwrap().fetch(&site.url("/"));
    timeout(fetch(local().timeout(Duration::ZERO)));
    assert_eq!(site.connections(), 0);
    assert!(matches!(
        fetch(local().max_body(0)),
        Err(Error::TooLarge { .. })
    ));
}

#[test]
fn each_private_range_ends_where_it_should() {
    let private = "0.0.0.0 0.255.0.1 10.0.0.0 10.255.255.255 100.64.0.0 100.127.255.255 \
        127.0.0.1 127.255.0.1 169.254.0.1 172.16.0.0 172.31.255.255 192.0.0.8 192.0.2.1 \
        192.168.0.1 198.18.0.0 198.19.255.255 224.0.0.1 240.0.0.1 255.255.255.255 \
        :: ::1 ::10.0.0.1 ::ffff:10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 2002:a00:1:: 2001::1 \
        2001:db8::1 3fff::1 fc00::1 fd00::1 fe80::1 fec0::1 ff02::1";
    let public = "1.0.0.0 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 128.0.0.0 \
        169.253.255.255 172.15.255.255 172.32.0.0 192.0.1.1 192.169.0.0 198.17.255.255 \
        198.20.0.0 223.255.255.255 ::ffff:1.2.3.4 64:ff9b::1.2.3.4 2002:102:304:: \
        2001:4860::1 2a00::1";
    for (list, expected) in [(private, true), (public, false)] {
        for address in list.split(' ') {
            assert_eq!(is_private(address.parse().unwrap()), expected, "{address}");
        }
    }
}

#[test]
fn every_spelling_of_loopback_is_seen_in_a_routed_url() {
    let everything = Mock(On::Caller, |url: &_| page(url, "public"));
    let fetcher = Fetcher::builder()
        .route(|_| true, everything)
        .build()
        .unwrap();
    for host in [
        "127.1",
        "0x7f000001",
        "2130706433",
        "[::1]",
        "LocalHost.",
        "a.localhost",
    ] {
        assert_private(&fetcher, &format!("http://{host}/"));
    }
    assert_private(&fetcher, "own://127.0.0.1/");
    assert_eq!(text(fetcher.fetch("http://localhost.test/")), "public");
}
