//! Statuses, encodings, limits and cut bodies.

use std::io::{Read, Write};

use flate2::Compression;
use flate2::read::{DeflateEncoder, ZlibEncoder};
use flate2::write::GzEncoder;
use hardstop::fetch::{Error, Page, Trimmed};

use crate::site::{Call, Site, header};
use crate::support::*;
use crate::{local, text};

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn brotli(bytes: &[u8]) -> Vec<u8> {
    let mut packed = Vec::new();
    brotli::CompressorReader::new(bytes, 4096, 1, 22)
        .read_to_end(&mut packed)
        .unwrap();
    packed
}

fn encoded(encoding: &str, body: Vec<u8>) -> Site {
    let headers = format!("Content-Encoding: {encoding}\r\n");
    Site::new(move |call| call.reply(200, &headers, &body))
}

/// What `site` gives with partial pages refused, and with them kept.
fn refused_and_kept(site: &Site, builder: hardstop::fetch::FetcherBuilder) -> (Error, Page) {
    let fetch = |keep| {
        builder
            .clone()
            .keep_partial(keep)
            .build()
            .unwrap()
            .fetch(&site.url("/"))
    };
    (fetch(false).unwrap_err(), fetch(true).unwrap())
}

#[test]
fn every_status_is_a_page_and_all_share_one_connection() {
    let site = Site::new(|call| call.reply(call.path()[1..].parse().unwrap(), "", "body"));
    let fetcher = local().build().unwrap();
    for status in [200, 300, 302, 404, 429, 500] {
        let page = fetcher
            .fetch(&site.url(&format!("/{status}#part")))
            .unwrap();
        assert_eq!(
            (page.status.as_u16(), &page.body[..], page.trimmed),
            (status, &b"body"[..], None)
        );
    }
    let stats = fetcher.stats();
    assert_eq!((stats.fetched, stats.bytes, site.connections()), (6, 24, 1));
}

#[test]
fn headers_and_bytes_arrive_as_they_were_sent() {
    let headers = "Content-Type: text/plain; charset=latin1\r\nSet-Cookie: a=1\r\nSet-Cookie: b=2\r\n\
                   Spaced : yes\r\nFolded: a\r\n b\r\n";
    let site = Site::new(|call| call.reply(200, headers, b"caf\xe9"));
    let fetcher = local().user_agent("testbot/1").build().unwrap();
    fetcher.fetch(&site.url("/")).unwrap();
    let page = fetcher.fetch(&site.url("/")).unwrap();
    assert_eq!(page.body, b"caf\xe9");
    assert_eq!(page.headers["content-type"], "text/plain; charset=latin1");
    assert_eq!(
        Vec::from_iter(page.headers.get_all("set-cookie")),
        ["a=1", "b=2"]
    );
    assert_eq!(
        (&page.headers["spaced"], page.headers.len()),
        (&"yes".parse().unwrap(), 6)
    );
    let sent = ["user-agent", "accept-encoding", "cookie"]
        .map(|it| header(&site.heads()[1], it).map(str::to_owned));
    assert_eq!(
        sent,
        [Some("testbot/1".into()), Some("gzip, br".into()), None]
    );
}

#[test]
fn gzip_and_brotli_are_decoded_in_any_order_and_keep_their_connection() {
    for (encoding, body) in [
        ("identity", b"hello".to_vec()),
        ("gzip", gzip(b"hello")),
        ("X-GZIP", [gzip(b"hel"), gzip(b"lo")].concat()),
        ("br", brotli(b"hello")),
        ("gzip, br", brotli(&gzip(b"hello"))),
        ("gzip\r\nContent-Encoding: gzip", gzip(&gzip(b"hello"))),
    ] {
        let (site, fetcher) = (encoded(encoding, body), local().build().unwrap());
        assert_eq!(text(fetcher.fetch(&site.url("/"))), "hello", "{encoding}");
        let headers = fetcher.fetch(&site.url("/")).unwrap().headers;
        assert_eq!(headers.is_empty(), encoding != "identity");
        assert_eq!(site.connections(), 1, "{encoding}");
    }
    let empty = encoded("gzip", Vec::new());
    assert_eq!(text(local().build().unwrap().fetch(&empty.url("/"))), "");
}

#[test]
fn undecoded_bytes_are_never_a_page() {
    let mut bad_checksum = gzip(b"hello");
    *bad_checksum.iter_mut().nth_back(5).unwrap() ^= 1;
    for (encoding, body, reason) in [
        ("zstd", b"whatever".to_vec(), "\"zstd\" is not supported"),
        (
            "gzip",
            b"this is plain text".to_vec(),
            "invalid gzip header",
        ),
        ("gzip", bad_checksum, "checksum"),
        ("br", b"this is plain text".to_vec(), "Invalid Data"),
        ("br", vec![0x11, 0x1e, 0x03], "large window"),
        ("br,br,br,br", brotli(b"hello"), "layers"),
    ] {
        let site = encoded(encoding, body);
        let error = local()
            .keep_partial(true)
            .build()
            .unwrap()
            .fetch(&site.url("/"))
            .unwrap_err();
        assert!(matches!(error, Error::Encoding { .. }), "{error:?}");
        assert!(error.to_string().contains(reason), "{error}");
    }
}

#[test]
fn max_body_counts_decoded_bytes() {
    let (exact, large) = (vec![b'x'; 10_000], vec![b'x'; 4 << 20]);
    let packers = [
        ("identity", <[u8]>::to_vec as fn(&[u8]) -> Vec<u8>),
        ("gzip", gzip),
        ("br", brotli),
    ];
    for (encoding, pack) in packers {
        let limited = local().max_body(exact.len());
        let (error, page) = refused_and_kept(&encoded(encoding, pack(&large)), limited.clone());
        assert!(
            matches!(error, Error::TooLarge { limit: 10_000, .. }),
            "{error:?}"
        );
        assert!(page.body == exact && page.trimmed == Some(Trimmed::Length));

        let site = encoded(encoding, pack(&exact));
        assert_eq!(
            limited.build().unwrap().fetch(&site.url("/")).unwrap().body,
            exact
        );
    }
}

#[test]
fn a_stated_length_over_the_limit_is_refused_without_waiting() {
    let site = Site::new(|call| {
        call.send("HTTP/1.1 200 OK\r\nContent-Length: 99999999999999\r\n\r\n");
        call.hang();
    });
    let result = local().build().unwrap().fetch(&site.url("/"));
    assert!(matches!(result, Err(Error::TooLarge { .. })));
}

/// The starts of responses whose bodies begin with `half`, in each framing.
fn halves() -> [Vec<u8>; 4] {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(b"half").unwrap();
    encoder.flush().unwrap();
    let rests: [&[u8]; 4] = [
        b"Content-Length: 8\r\n\r\nhalf",
        b"Transfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n",
        &[b"Content-Encoding: gzip\r\n\r\n", &encoder.get_ref()[..]].concat(),
        b"\r\nhalf",
    ];
    rests.map(|rest| [b"HTTP/1.1 200 OK\r\n", rest].concat())
}

fn cut_by(half: &[u8], cut: fn(&mut Call)) -> Site {
    let half = half.to_vec();
    Site::new(move |call| {
        call.send(&half);
        cut(call);
    })
}

#[test]
fn a_body_cut_by_time_is_refused_or_kept_and_flagged() {
    std::thread::scope(|threads| {
        for half in halves() {
            threads.spawn(move || {
                let site = cut_by(&half, Call::hang);
                let (error, page) = refused_and_kept(&site, local().timeout(2 * SECOND));
                assert_eq!(timeout(Err::<(), _>(error)).budget(), 2 * SECOND);
                assert_eq!(
                    (&page.body[..], page.trimmed),
                    (&b"half"[..], Some(Trimmed::Time))
                );
            });
        }
    });
}

#[test]
fn a_body_cut_by_a_disconnect_is_refused_or_kept_and_flagged() {
    let halves = halves();
    // A clean close is the proper end of the last framing.
    let closed = halves[..3].iter().map(|half| cut_by(half, Call::close));
    let reset = halves.iter().filter(|_| close_can_reset());
    for site in closed.chain(reset.map(|half| cut_by(half, Call::reset))) {
        let (error, page) = refused_and_kept(&site, local());
        assert!(matches!(error, Error::Network { .. }), "{error:?}");
        assert_eq!(
            (&page.body[..], page.trimmed),
            (&b"half"[..], Some(Trimmed::Disconnect))
        );
    }
}

/// `text` in the two formats that servers call `deflate`.
fn deflated(text: &[u8]) -> [Vec<u8>; 2] {
    let (mut zlib, mut bare, level) = (Vec::new(), Vec::new(), Compression::fast());
    ZlibEncoder::new(text, level)
        .read_to_end(&mut zlib)
        .unwrap();
    DeflateEncoder::new(text, level)
        .read_to_end(&mut bare)
        .unwrap();
    [zlib, bare]
}

#[test]
fn a_body_is_decoded_as_a_browser_decodes_it() {
    let [zlib, bare] = deflated(b"hello");
    let fetcher = local().build().unwrap();
    for (encoding, body) in [
        ("deflate", zlib),
        ("Deflate", bare),
        ("gzip", gzip(b"hello")),
        ("UTF-8, gzip", gzip(b"hello")),
        ("br", brotli(b"hello")),
    ] {
        for tail in [&b""[..], b"\r\n", b"\0\0\0\0", b"<!-- served in 3 ms -->"] {
            let site = encoded(encoding, [&body, tail].concat());
            assert_eq!(text(fetcher.fetch(&site.url("/"))), "hello", "{encoding}");
        }
    }
    for label in ["none", "utf-8", "binary", ""] {
        let site = encoded(label, b"hello".to_vec());
        assert_eq!(text(fetcher.fetch(&site.url("/"))), "hello", "{label}");
    }
}

#[test]
fn a_stream_that_is_cut_anywhere_is_an_error() {
    let [zlib, bare] = deflated(b"hello, world");
    let (member, fetcher) = (gzip(b"hello"), local().build().unwrap());
    for (encoding, whole, rest) in [
        ("deflate", &[][..], zlib),
        ("deflate", &[], bare),
        ("br", &[], brotli(b"hello")),
        ("gzip", &[], member.clone()),
        ("gzip", &member, member.clone()),
    ] {
        for length in 1..rest.len() {
            let site = encoded(encoding, [whole, &rest[..length]].concat());
            assert!(
                fetcher.fetch(&site.url("/")).is_err(),
                "{encoding}, {length} bytes"
            );
        }
    }
}
