//! Response bodies that come from a reader.

use std::io::{self, Read, Write};
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::Duration;

use hardstop::server::http::Response;
use hardstop::server::{Body, Server, ServerBuilder};

use crate::client::*;
use crate::support::*;

struct ReadFn<F>(F);

impl<F: FnMut() -> io::Result<usize>> Read for ReadFn<F> {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        self.0()
    }
}

/// Answers one request with `reader`.
fn streaming(builder: ServerBuilder, reader: impl Read + Send + 'static) -> Server {
    let body = Mutex::new(Some(Body::from_reader(reader)));
    serve(builder, move |request| match body.lock().unwrap().take() {
        Some(body) => ok(body),
        None => echo(request),
    })
}

/// Sends a few bytes, and then calls `next` for more.
fn then(next: impl FnMut() -> io::Result<usize> + Send) -> impl Read + Send {
    b"start".chain(ReadFn(next))
}

#[test]
fn a_stream_is_sent_as_it_is_read() {
    let (reader, mut writer) = io::pipe().unwrap();
    let server = streaming(Server::builder(), reader);
    let mut client = Client::asking(&server, "/");
    assert_eq!(
        client.head().unwrap().header("transfer-encoding"),
        Some("chunked")
    );
    for piece in [b"one", b"two"] {
        writer.write_all(piece).unwrap();
        assert_eq!(client.chunk().unwrap(), piece);
    }
    drop(writer);
    assert_eq!(client.chunk().unwrap(), b"");
    assert_eq!(client.get("/next").text(), "/next");
}

#[test]
fn a_slow_reader_holds_no_worker_and_loses_nothing() {
    let mut bytes = vec![0; 30 << 20];
    fastrand::fill(&mut bytes);
    let server = streaming(Server::builder().workers(1), io::Cursor::new(bytes.clone()));
    let mut slow = Client::asking(&server, "/");
    eventually(|| server.stats().requests == 1);
    assert_eq!(get(&server, "/other").text(), "/other");
    assert!(server.stats().buffered < 1 << 20);
    assert!(slow.reply().body == bytes);
}

#[test]
fn http_10_gets_no_chunks_and_head_gets_no_stream() {
    let server = serve(Server::builder(), |_| ok(Body::from_reader(&b"hello"[..])));
    let mut client = Client::sending(&server, "HEAD / HTTP/1.1\r\nHost: a\r\n\r\n");
    assert_eq!(client.head().unwrap().status, 200);
    client.send("GET / HTTP/1.0\r\nConnection: keep-alive\r\n\r\n");
    let reply = client.reply();
    assert_eq!(
        (reply.text(), reply.header("connection")),
        ("hello", Some("close"))
    );
}

#[test]
fn a_stream_must_match_its_stated_length() {
    let server = serve(Server::builder(), |request| {
        let response = Response::builder().header("content-length", &request.uri().path()[1..]);
        Ok(response.body(Body::from_reader(b"he".chain(&b"llo"[..])))?)
    });
    let mut client = Client::to(&server);
    assert_eq!(
        (client.get("/5").text(), client.get("/5").status),
        ("hello", 200)
    );
    for path in ["/2", "/4", "/6"] {
        let cut = Client::asking(&server, path).try_reply().unwrap_err();
        if close_can_reset() {
            assert_eq!(cut.kind(), io::ErrorKind::ConnectionReset);
        }
    }
}

#[test]
fn a_stream_that_fails_or_panics_ends_in_a_reset() {
    let failures: [fn() -> io::Result<usize>; 3] = [
        || Err(io::Error::other("broken")),
        || panic!("broken"),
        || Ok(usize::MAX),
    ];
    for failure in failures {
        for request in [
            "GET / HTTP/1.0\r\n\r\n",
            "GET / HTTP/1.1\r\nHost: a\r\n\r\n",
        ] {
            let server = streaming(Server::builder(), then(failure));
            Client::sending(&server, request).assert_reset();
            assert_eq!(get(&server, "/next").text(), "/next");
        }
    }
}

#[test]
fn a_stream_that_ends_because_of_the_deadline_ends_in_a_reset() {
    let quiet_end = || Ok(hardstop::sleep(Duration::MAX).map_or(0, |()| 1));
    let builder = Server::builder().processing_timeout(300 * MS).grace(HOUR);
    let server = streaming(builder, then(quiet_end));
    ends_after(300 * MS, || Client::asking(&server, "/").assert_reset());
    assert_eq!(server.stats().timeouts, 1);
}

#[test]
fn a_stuck_stream_is_reset_after_the_grace() {
    let (reader, writer) = io::pipe().unwrap();
    let server = streaming(Server::builder().processing_timeout(300 * MS), reader);
    ends_after(325 * MS, || Client::asking(&server, "/").assert_reset());
    assert_eq!((server.stats().timeouts, server.stats().stuck), (1, 1));
    drop(writer);
    eventually(|| server.stats().stuck == 0);
}

#[test]
fn a_stream_that_begins_in_the_grace_needs_a_length() {
    let builder = Server::builder().processing_timeout(200 * MS).grace(HOUR);
    let server = serve(builder, |request| {
        let mut response = Response::builder();
        if request.uri() == "/length" {
            response = response.header("content-length", 4);
        }
        until_stopped(request).or_else(|_| Ok(response.body(Body::from_reader(&b"part"[..]))?))
    });
    assert_eq!(get(&server, "/length").text(), "part");
    assert_eq!(get(&server, "/none").status, 422);
}

#[test]
fn a_client_that_leaves_cancels_a_waiting_stream() {
    let (sender, stops) = mpsc::channel();
    let wait = move || {
        sender.send(hardstop::sleep(Duration::MAX)).unwrap();
        Ok(0)
    };
    let server = streaming(Server::builder(), then(wait));
    let mut client = Client::asking(&server, "/");
    client.head().and_then(|_| client.chunk()).unwrap();
    drop(client);
    let reason = cancelled(stops.recv_timeout(PATIENCE).unwrap());
    assert_eq!(reason.as_deref(), Some("the client left"));
}

#[test]
fn a_client_that_half_closes_gets_the_whole_stream() {
    let server = serve(Server::builder(), |_| {
        let pause = || {
            thread::sleep(20 * MS);
            Ok(0)
        };
        ok(Body::from_reader(then(pause).chain(then(pause))))
    });
    let mut client = Client::asking(&server, "/");
    client.half_close();
    assert_eq!(client.reply().text(), "startstart");
    client.assert_closed();
}

#[test]
fn a_stream_that_is_never_read_is_reset_and_dropped() {
    let (alive, dropped) = mpsc::channel::<()>();
    let endless = io::repeat(0).chain(ReadFn(move || Ok(alive.send(()).map_or(0, |()| 0))));
    let server = streaming(Server::builder().write_timeout(100 * MS), endless);
    let mut client = Client::asking(&server, "/");
    let end = dropped.recv_timeout(PATIENCE);
    assert_eq!(end, Err(mpsc::RecvTimeoutError::Disconnected));
    client.assert_reset();
    assert_eq!((server.stats().stuck, server.stats().buffered), (0, 0));
}

/// Answers `/events` with a stream that stays quiet, and reports how each one is stopped.
fn quiet_events(builder: ServerBuilder) -> (Server, mpsc::Receiver<Result<(), hardstop::Error>>) {
    let (sender, stops) = mpsc::channel();
    let server = serve(builder, move |request| {
        if request.uri().path() != "/events" {
            return echo(request);
        }
        let sender = sender.clone();
        let wait = move || {
            Ok(sender
                .send(hardstop::sleep(Duration::MAX))
                .map_or(0, |()| 0))
        };
        let mut response = Response::builder();
        if let Some(length) = request.uri().query() {
            response = response.header("content-length", length);
        }
        Ok(response.body(Body::from_reader(then(wait)))?)
    });
    (server, stops)
}

fn subscriber(server: &Server) -> Client {
    let mut client = Client::asking(server, "/events");
    assert_eq!(client.head().unwrap().status, 200);
    assert_eq!(client.chunk().unwrap(), b"start");
    client
}

#[test]
fn quiet_streams_take_no_worker() {
    let (server, _stops) = quiet_events(Server::builder());
    let _subscribers: Vec<Client> = (0..300).map(|_| subscriber(&server)).collect();
    assert_eq!(get(&server, "/other").text(), "/other");
    assert_eq!((server.stats().streams, server.stats().refusals), (300, 0));
}

#[test]
fn streams_past_their_limit_get_503() {
    let (server, _stops) = quiet_events(Server::builder().workers(1).max_streams(2));
    let (first, _second) = (subscriber(&server), subscriber(&server));
    let mut refused = Client::to(&server);
    assert_eq!(refused.get("/events").status, 503);
    assert_eq!(refused.get("/other").text(), "/other");
    refused.send("HEAD /events HTTP/1.1\r\nHost: a\r\n\r\n");
    assert_eq!(refused.head().unwrap().status, 200);
    drop(first);
    eventually(|| server.stats().streams == 1);
    subscriber(&server);
}

#[test]
fn streams_that_follow_each_other_need_only_one_place() {
    let builder = Server::builder().workers(1).max_streams(1);
    let server = serve(builder, |_| ok(Body::from_reader(&b"hello"[..])));
    let mut client = Client::to(&server);
    (0..500).for_each(|_| assert_eq!(client.get("/").text(), "hello"));
}

#[test]
fn a_stream_that_waited_for_its_client_goes_on_though_the_limit_has_been_reached() {
    const SIZE: u64 = 48 << 20;
    let server = serve(Server::builder().max_streams(1), |request| {
        ok(match request.uri().path() {
            "/events" => Body::from_reader(then(|| Ok(hardstop::sleep(HOUR).map(|()| 0)?))),
            _ => Body::from_reader(io::repeat(0).take(SIZE)),
        })
    });
    let mut slow = Client::asking(&server, "/large");
    slow.socket().peek(&mut [0]).unwrap();
    let mut quiet = Client::to(&server);
    eventually(|| {
        quiet = Client::asking(&server, "/events");
        quiet.head().unwrap().status == 200
    });
    assert_eq!(slow.reply().body.len() as u64, SIZE);
}

#[test]
fn a_client_that_leaves_a_quiet_stream_without_chunks_cancels_it() {
    let (server, stops) = quiet_events(Server::builder());
    for (count, request) in [
        (1, "GET /events HTTP/1.0\r\n\r\n"),
        (2, "GET /events?100 HTTP/1.1\r\nHost: a\r\n\r\n"),
    ] {
        let mut client = Client::sending(&server, request);
        client.head().unwrap();
        client.0.read_exact(&mut [0; 5]).unwrap();
        thread::sleep(200 * MS);
        drop(client);
        let reason = cancelled(stops.recv_timeout(PATIENCE).unwrap());
        assert_eq!(reason.as_deref(), Some("the client left"));
        assert_eq!(server.stats().clients_gone, count);
    }
    eventually(|| (server.stats().streams, server.stats().connections) == (0, 0));
}

#[test]
fn an_http_10_client_that_half_closes_behind_its_request_gets_all_of_a_quiet_stream() {
    let gate = Gate::default();
    let held = gate.clone();
    let server = serve(Server::builder(), move |_| {
        held.pass();
        let pause = || {
            thread::sleep(SECOND);
            Ok(0)
        };
        ok(Body::from_reader(then(pause).chain(&b"end"[..])))
    });
    let mut client = Client::sending(&server, "GET / HTTP/1.0\r\n\r\n");
    client.half_close();
    client.socket().peek(&mut [0]).unwrap();
    gate.open();
    assert_eq!(client.reply().text(), "startend");
}
