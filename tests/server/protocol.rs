//! HTTP/1.1 as clients and proxies speak it.

use std::net::SocketAddr;

use hardstop::server::http::Response;
use hardstop::server::{Body, Server};

use crate::client::*;

const POST: &str = "POST / HTTP/1.1\r\nHost: a\r\n";

fn echoing() -> Server {
    serve(Server::builder(), echo)
}

#[test]
fn a_connection_serves_many_requests_with_a_date() {
    let server = echoing();
    let mut client = Client::to(&server);
    for path in ["/a", "/b"] {
        let reply = client.get(path);
        assert_eq!((reply.text(), reply.header("connection")), (path, None));
        let date = httpdate::parse_http_date(reply.header("date").unwrap()).unwrap();
        assert!(date.elapsed().unwrap().as_secs() < 60);
    }
}

#[test]
fn pipelined_requests_are_answered_in_order_however_they_are_cut() {
    let server = echoing();
    let requests = format!(
        "GET /a HTTP/1.1\r\nHost: a\r\n\r\n\
         {POST}Content-Length: 3\r\n\r\nabc\r\n\
         {POST}Transfer-Encoding: chunked\r\n\r\n2;x=y\r\nde\r\n1\r\nf\r\n0\r\nTrailer: t\r\n\r\n\
         GET /z HTTP/1.1\r\nHost: a\r\nConnection: Close\r\n\r\n"
    );
    for size in [1, 2, 7, 50, requests.len()] {
        let mut client = Client::to(&server);
        client.send_in_pieces(&requests, size);
        for expected in ["/a", "/abc", "/def", "/z"] {
            assert_eq!(client.reply().text(), expected);
        }
        client.assert_closed();
    }
}

#[test]
fn large_bodies_arrive_whole_in_both_framings() {
    let server = echoing();
    let mut body = vec![0; 9_000_001];
    fastrand::fill(&mut body);
    let mut client = Client::to(&server);
    client.send(format!("{POST}Content-Length: {}\r\n\r\n", body.len()));
    client.send([&body, POST.as_bytes()].concat());
    assert!(client.reply().body[1..] == body);
    client.send("Transfer-Encoding: chunked\r\n\r\n");
    for chunk in body.chunks(100_003).chain([&[][..]]) {
        client.send([format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
    }
    assert!(client.reply().body[1..] == body);
}

#[test]
fn a_client_that_expects_100_gets_it_before_it_sends() {
    let server = echoing();
    let head = format!("{POST}Expect: 100-continue\r\nContent-Length: 2\r\n\r\n");
    let mut client = Client::sending(&server, head);
    assert_eq!(client.head().unwrap().status, 100);
    client.send("ab");
    assert_eq!(client.reply().text(), "/ab");
}

#[test]
fn head_gets_the_length_and_no_body() {
    let server = echoing();
    let smuggled = "GET /smuggled HTTP/1.1\r\nHost: a\r\n\r\n";
    let length = smuggled.len();
    let request = format!("HEAD / HTTP/1.1\r\nHost: a\r\nContent-Length: {length}\r\n\r\n");
    let mut client = Client::sending(&server, request + smuggled);
    let reply = client.head().unwrap();
    assert_eq!(
        reply.header("content-length"),
        Some(&*(length + 1).to_string())
    );
    assert_eq!(client.get("/next").text(), "/next");
}

#[test]
fn http_10_closes_unless_it_asks_to_stay_and_gets_no_100() {
    let server = echoing();
    let mut client = Client::sending(&server, "GET /a HTTP/1.0\r\nConnection: keep-alive\r\n\r\n");
    assert_eq!(client.reply().header("connection"), Some("keep-alive"));
    client.send("POST /b HTTP/1.0\r\nExpect: 100-continue\r\nContent-Length: 1\r\n\r\nc");
    assert_eq!(client.reply().text(), "/bc");
    client.assert_closed();
}

#[test]
fn the_handler_learns_the_peers_address() {
    let server = serve(Server::builder(), |request| {
        ok(request
            .extensions()
            .get::<SocketAddr>()
            .unwrap()
            .to_string())
    });
    let mut client = Client::to(&server);
    let address = client.socket().local_addr().unwrap();
    assert_eq!(client.get("/").text(), address.to_string());
}

#[test]
fn a_handlers_headers_cannot_break_the_framing() {
    let server = serve(Server::builder(), |request| {
        let response = Response::builder();
        let response = match request.uri().path() {
            "/length" => response.header("content-length", 2).header("date", "own"),
            "/chunked" => response.header("transfer-encoding", "chunked"),
            "/close" => response.header("connection", "close"),
            status => response.status(&status[1..]),
        };
        Ok(response.body(Body::from("hello"))?)
    });
    let mut client = Client::to(&server);
    let reply = client.get("/length");
    assert_eq!((reply.text(), reply.header("date")), ("hello", Some("own")));
    assert_eq!(client.get("/chunked").header("transfer-encoding"), None);
    for path in ["/204", "/304"] {
        client.ask(path);
        assert_eq!(client.head().unwrap().header("content-length"), None);
    }
    assert_eq!(client.get("/close").header("connection"), Some("close"));
    client.assert_closed();
}

#[test]
fn a_bad_request_is_refused_with_its_cause_and_ends_the_connection() {
    let server = echoing();
    let post = |rest: &str| format!("{POST}{rest}");
    let chunks = |rest: &str| post(&format!("Transfer-Encoding: chunked\r\n\r\n{rest}"));
    let both = "Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n";
    let old_chunks = "POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n";
    let cases = [
        (400, "Host", "GET / HTTP/1.1\r\n\r\n".to_owned()),
        (400, "Host", post("Host: a\r\n\r\n")),
        (400, "Host", "GET / HTTP/1.1\r\nHost: a b\r\n\r\n".into()),
        (400, "Host", "GET / HTTP/1.1\r\nHost: u@a\r\n\r\n".into()),
        (400, "malformed", post("Name : value\r\n\r\n")),
        (400, "malformed", post("Name: one\r\n two\r\n\r\n")),
        (400, "malformed", "\x16\x03\x01".into()),
        (400, "ambiguous", post(both)),
        (400, "ambiguous", old_chunks.into()),
        (400, "ambiguous", post("Content-Length: 1, 2\r\n\r\nab")),
        (400, "ambiguous", post("Content-Length: +1\r\n\r\na")),
        (400, "ambiguous", post("Transfer-Encoding: gzip\r\n\r\n")),
        (400, "chunk", chunks("z\r\n")),
        (400, "chunk", chunks("1\r\nab\r\n")),
        (400, "chunk", chunks(&"0".repeat(10_000))),
        (
            501,
            "coding",
            post("Transfer-Encoding: gzip, chunked\r\n\r\n"),
        ),
        (
            501,
            "CONNECT",
            "CONNECT a:1 HTTP/1.1\r\nHost: a:1\r\n\r\n".into(),
        ),
    ];
    for (status, cause, request) in cases {
        let mut client = Client::sending(&server, &request);
        let reply = client.reply();
        let as_expected = reply.status == status && reply.text().contains(cause);
        assert!(as_expected, "{request:?}: {}", reply.text());
        client.assert_closed();
    }
    assert_eq!(server.stats().requests, 0);
}

#[test]
fn a_request_that_is_cut_short_never_reaches_the_handler() {
    let server = echoing();
    let mut client = Client::sending(&server, format!("{POST}Content-Length: 5\r\n\r\nab"));
    client.half_close();
    assert_eq!((client.reply().status, server.stats().requests), (400, 0));
}

#[test]
fn chunk_extensions_leading_zeros_and_trailers_are_skipped() {
    let server = echoing();
    let (signature, zeros) = ("f".repeat(64), "0".repeat(30));
    let request = format!(
        "{POST}Transfer-Encoding: chunked\r\n\r\n\
         2;chunk-signature={signature}\r\nab\r\n\
         {zeros}1 \t; name = \"a;\\\"b\" ;flag\r\nc\r\n\
         {zeros};chunk-signature={signature}\r\nOne: 1\r\nTwo:\r\n\r\n"
    );
    let mut client = Client::to(&server);
    for size in [1, 3, request.len()] {
        client.send_in_pieces(&request, size);
        assert_eq!(client.reply().text(), "/abc");
    }
}

#[test]
fn chunks_that_a_proxy_could_read_another_way_are_refused() {
    let server = echoing();
    for chunks in [
        "0\r\n\nGET /next HTTP/1.1\r\nHost: a\r\n\r\n",
        "0\r\nName: value\n\r\nGET /next HTTP/1.1\r\nHost: a\r\n\r\n",
        "0\r\nGET http://a/ HTTP/1.1\r\n\r\n",
        "0\r\nName: one\r\n two\r\n\r\n",
        "0\r\nName: one\rtwo\r\n\r\n",
        "1;name=\"open\r\na\r\n0\r\n\r\n",
        "1;name\0\r\na\r\n0\r\n\r\n",
        "1;name\na\r\n0\r\n\r\n",
        "1\r\na\n0\n\n",
        "1 \r\na\r\n0\r\n\r\n",
        "0x1\r\na\r\n0\r\n\r\n",
        "+1\r\na\r\n0\r\n\r\n",
        ";name\r\n\r\n",
        "10000000000000001\r\na\r\n0\r\n\r\n",
    ] {
        let request = format!("{POST}Transfer-Encoding: chunked\r\n\r\n{chunks}");
        let mut client = Client::sending(&server, request);
        assert_eq!(client.reply().status, 400, "{chunks:?}");
        client.assert_closed();
    }
    assert_eq!(server.stats().requests, 0);
}

#[test]
fn each_form_of_target_is_taken_only_where_it_is_allowed() {
    let server = serve(Server::builder(), |request| {
        let host = request.headers()["host"].to_str()?;
        ok(format!(
            "{} {host} {}",
            request.method(),
            request.uri().path()
        ))
    });
    let ask =
        |line| Client::sending(&server, format!("{line} HTTP/1.1\r\nHost: a\r\n\r\n")).reply();
    assert_eq!(ask("OPTIONS *").text(), "OPTIONS a *");
    assert_eq!(ask("!#$%&'*+-.^_`|~ /").text(), "!#$%&'*+-.^_`|~ a /");
    // A proxy in front has gone by the target's host.
    assert_eq!(ask("GET http://b:1/path").text(), "GET b:1 /path");
    for line in ["GET *", "GET path", "GET b:1", "GET http://user@b/"] {
        assert_eq!(ask(line).status, 400, "{line}");
    }
}

#[test]
fn an_empty_reply_to_head_has_only_the_length_that_it_states() {
    let server = serve(Server::builder(), |request| match request.uri().path() {
        "/stated" => Ok(Response::builder()
            .header("content-length", 7)
            .body(Body::empty())?),
        _ => ok(""),
    });
    let mut client = Client::to(&server);
    for (path, length) in [("/", None), ("/stated", Some("7"))] {
        client.send(format!("HEAD {path} HTTP/1.1\r\nHost: a\r\n\r\n"));
        let reply = client.head().unwrap();
        assert_eq!(reply.header("content-length"), length);
        assert_eq!(reply.header("transfer-encoding"), None);
    }
    assert_eq!(client.get("/").header("content-length"), Some("0"));
}

#[test]
fn a_205_has_no_body() {
    let server = serve(Server::builder(), |request| {
        let body = match request.uri().path() {
            "/stream" => Body::from_reader(&b"hello"[..]),
            _ => Body::from("hello"),
        };
        Ok(Response::builder().status(205).body(body)?)
    });
    let mut client = Client::to(&server);
    for path in ["/bytes", "/stream", "/bytes"] {
        let reply = client.get(path);
        assert_eq!(
            (reply.status, reply.header("content-length")),
            (205, Some("0"))
        );
    }
    client.half_close();
    client.assert_closed();
}

#[test]
fn a_host_is_a_name_or_an_address_with_a_numeric_port() {
    let server = echoing();
    let status = |target: &str, host: &str| {
        let request = format!("GET {target} HTTP/1.1\r\nHost: {host}\r\n\r\n");
        Client::sending(&server, request).reply().status
    };
    for host in [
        "",
        "a",
        "a:",
        "a_b.c-d:80",
        "127.0.0.1:1",
        "[::1]",
        "[::1]:80",
    ] {
        assert_eq!(status("/", host), 200, "{host}");
    }
    for host in [
        "a:b", "a:8o", "a:-1", "a:1:2", ":80", "::1", "[::1]a", "[a]", "a/b", "é",
    ] {
        assert_eq!(status("/", host), 400, "{host}");
    }
    assert_eq!(status("http://a:b/", "a"), 400);
}

#[test]
fn bytes_that_a_client_should_have_escaped_reach_the_handler_escaped() {
    let server = serve(Server::builder(), |request| ok(request.uri().to_string()));
    let ask = |target: &[u8]| {
        let request = [b"GET ", target, b" HTTP/1.1\r\nHost: a\r\n\r\n"].concat();
        Client::sending(&server, request).reply()
    };
    assert_eq!(ask(br#"/?q={"a":1}"#).text(), "/?q={%22a%22:1}");
    assert_eq!(ask(b"/<a>`?b=<c>%20").text(), "/%3Ca%3E%60?b=%3Cc%3E%20");
    assert_eq!(ask(b"/caf\xe9?\xff").text(), "/caf%E9?%FF");
    assert_eq!(ask("/café?a=|^[]\\".as_bytes()).text(), "/café?a=|^[]\\");
    for target in [&b"/a b"[..], b"/a\tb", b"/?\"\0", b"/\x7f", b"/#\r", b""] {
        assert_eq!(ask(target).status, 400, "{target:?}");
    }
}

#[test]
fn framing_headers_are_taken_only_if_they_can_mean_one_thing() {
    let server = echoing();
    for (status, fields) in [
        (200, "Content-Length: 5, 5\r\nContent-Length: 05"),
        (200, "Transfer-Encoding: , CHUNKED"),
        (400, "Content-Length: 5\r\nContent-Length: 6"),
        (400, "Content-Length: 5,"),
        (400, "Content-Length:"),
        (400, "Content-Length: 99999999999999999999"),
        (400, "Transfer-Encoding:"),
        (
            400,
            "Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked",
        ),
        (400, "Transfer-Encoding: chunked, gzip"),
        (400, "Transfer-Encoding: chunked;a=b"),
        (400, "Transfer-Encoding: \x0cchunked"),
        (400, "Transfer-Encoding: chunked\r\nContent-Length: x"),
    ] {
        let reply = Client::sending(&server, format!("{POST}{fields}\r\n\r\n0\r\n\r\n")).reply();
        assert_eq!(reply.status, status, "{fields:?}");
    }
}
