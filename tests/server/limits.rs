//! Slow clients, large requests and full servers.

use std::io::{Read, Write};
use std::thread;
use std::time::Duration;

use hardstop::server::Server;

use crate::client::*;
use crate::support::*;

const POST: &str = "POST / HTTP/1.1\r\nHost: a\r\n";
/// More than loopback's buffers hold.
const HUGE: usize = 48 << 20;

fn huge_or_echo(request: hardstop::server::http::Request<Vec<u8>>) -> Outcome {
    match request.uri().path() {
        "/huge" => ok(vec![0; HUGE]),
        _ => echo(request),
    }
}

#[test]
fn read_timeout_is_a_total_and_a_slow_sender_holds_no_worker() {
    let server = serve(Server::builder().read_timeout(500 * MS), echo);
    for start in ["Name: ", "Content-Length: 100000\r\n\r\n"] {
        ends_after(500 * MS, || {
            let mut client = Client::sending(&server, [POST, start].concat());
            let mut socket = client.socket().try_clone().unwrap();
            let trickle = thread::spawn(move || {
                while socket.write(b"a").is_ok() {
                    thread::sleep(10 * MS);
                }
            });
            assert_eq!(client.reply().status, 408);
            client.half_close();
            trickle.join().unwrap();
        });
    }
    assert_eq!(server.stats().workers, 0);
}

#[test]
fn an_idle_connection_is_closed_without_a_word() {
    let server = serve(Server::builder().keep_alive_timeout(300 * MS), echo);
    ends_after(300 * MS, || Client::to(&server).assert_closed());
    ends_after(300 * MS, || {
        let mut client = Client::asking(&server, "/");
        client.reply();
        client.assert_closed();
    });
}

#[test]
fn a_keep_alive_timeout_of_zero_closes_after_each_response() {
    let server = serve(Server::builder().keep_alive_timeout(Duration::ZERO), echo);
    assert_eq!(get(&server, "/").header("connection"), Some("close"));
}

#[test]
fn an_oversized_head_gets_431_before_it_ends() {
    let server = serve(Server::builder().max_head(1000), echo);
    let padded = |size: usize| format!("{POST}A: {}\r\n\r\n", "a".repeat(size - POST.len() - 7));
    let status = |request: &str| Client::sending(&server, request).reply().status;
    assert_eq!((status(&padded(1000)), status(&padded(1001))), (200, 431));
    assert_eq!(status(&padded(2000)[..1500]), 431);
    assert_eq!(status(&(POST.to_owned() + &"A: a\r\n".repeat(130))), 431);
}

#[test]
fn an_oversized_body_gets_413_before_it_is_sent() {
    let server = serve(Server::builder().max_body(4), echo);
    for (status, rest) in [
        (200, "Content-Length: 4\r\n\r\nabcd"),
        (413, "Content-Length: 5\r\n\r\n"),
        (413, "Content-Length: 5\r\nExpect: 100-continue\r\n\r\n"),
        (
            200,
            "Transfer-Encoding: chunked\r\n\r\n4\r\nabcd\r\n0\r\n\r\n",
        ),
        (413, "Transfer-Encoding: chunked\r\n\r\n4\r\nabcd\r\n1\r\ne"),
    ] {
        let reply = Client::sending(&server, [POST, rest].concat()).reply();
        assert_eq!(reply.status, status, "{rest:?}");
    }
}

#[test]
fn a_client_that_sends_before_it_reads_still_sees_its_413() {
    let server = serve(Server::builder(), echo);
    let mut client = Client::sending(&server, format!("{POST}Content-Length: {HUGE}\r\n\r\n"));
    client.send(vec![0; HUGE]);
    assert_eq!(client.reply().status, 413);
}

#[test]
fn a_client_that_never_reads_is_reset_and_others_are_served() {
    let builder = Server::builder().workers(1).write_timeout(300 * MS);
    let server = serve(builder, huge_or_echo);
    let mut deaf = ends_after(300 * MS, || {
        let deaf = Client::asking(&server, "/huge");
        eventually(|| server.stats().requests == 1);
        assert_eq!(get(&server, "/other").text(), "/other");
        eventually(|| server.stats().connections == 0);
        deaf
    });
    deaf.assert_reset();
    assert_eq!(server.stats().buffered, 0);
}

#[test]
fn a_full_queue_gives_503_and_keeps_the_connection() {
    let (server, gate) = gated(Server::builder().workers(1).queue(1));
    let admitted = [(); 2].map(|()| Client::asking(&server, "/stuck"));
    eventually(|| server.stats().requests == 2);
    let mut client = Client::to(&server);
    let reply = client.get("/");
    assert_eq!(
        (reply.status, reply.header("retry-after")),
        (503, Some("1"))
    );
    gate.open();
    assert_eq!(admitted.map(|mut it| it.reply().status), [200; 2]);
    assert_eq!((client.get("/").status, server.stats().refusals), (200, 1));
}

#[test]
fn a_request_that_no_worker_takes_gives_503_at_queue_timeout() {
    let (server, gate) = gated(Server::builder().workers(1).queue_timeout(500 * MS));
    let _stuck = Client::asking(&server, "/stuck");
    eventually(|| gate.arrivals() == 1);
    assert_eq!(ends_after(500 * MS, || get(&server, "/")).status, 503);
    gate.open();
}

#[test]
fn back_to_back_requests_to_one_worker_are_never_refused() {
    let server = serve(Server::builder().workers(1).queue(0), echo);
    let mut clients = [Client::to(&server), Client::to(&server)];
    (0..2000).for_each(|turn| assert_eq!(clients[turn % 2].get("/").status, 200));
}

#[test]
fn connections_past_the_limit_get_503() {
    let server = serve(Server::builder().max_connections(1), echo);
    let mut first = Client::to(&server);
    assert_eq!(first.get("/").status, 200);
    // More than the server keeps open in order to refuse them.
    let others: Vec<Client> = (0..100).map(|_| Client::asking(&server, "/")).collect();
    for mut other in others {
        assert!(server.stats().connections <= 65);
        assert_eq!(other.reply().status, 503);
    }
    drop(first);
    eventually(|| server.stats().connections == 0);
    assert_eq!(get(&server, "/").status, 200);
}

#[test]
fn buffered_requests_are_bounded_in_total() {
    let server = serve(Server::builder().max_buffered(100_000), echo);
    let most = format!("{POST}Content-Length: 60001\r\n\r\n{}", "a".repeat(60_000));
    let mut first = Client::sending(&server, &most);
    eventually(|| (most.len()..most.len() + 2000).contains(&server.stats().buffered));
    assert_eq!(Client::sending(&server, &most).reply().status, 503);
    first.send("a");
    assert_eq!(first.reply().status, 200);
    eventually(|| server.stats().buffered == 0);
}

#[test]
fn unsent_responses_count_as_buffered() {
    let server = serve(Server::builder().max_buffered(100_000), huge_or_echo);
    let mut slow = Client::asking(&server, "/huge");
    eventually(|| server.stats().buffered >= HUGE);
    assert_eq!(get(&server, "/").status, 503);
    assert_eq!(slow.reply().body.len(), HUGE);
    eventually(|| server.stats().buffered == 0);
    assert_eq!(get(&server, "/").status, 200);
}

#[test]
fn slow_handlers_do_not_hold_up_quick_ones() {
    let (server, gate) = gated(Server::builder());
    let slow: Vec<Client> = (0..50).map(|_| Client::asking(&server, "/stuck")).collect();
    assert_eq!(get(&server, "/quick").text(), "/quick");
    eventually(|| gate.arrivals() == 50);
    gate.open();
    assert!(slow.into_iter().all(|mut it| it.reply().status == 200));
}

#[test]
fn idle_workers_exit_and_come_back() {
    let server = serve(Server::builder().worker_idle_timeout(10 * MS), echo);
    let mut client = Client::to(&server);
    // Wine loses a socket's event if it comes just as the thread that last polled is exiting.
    let rounds = if is_wine() { 1 } else { 3 };
    for _ in 0..rounds {
        assert_eq!(client.get("/").status, 200);
        eventually(|| server.stats().workers == 0);
    }
}

#[test]
fn an_oversized_chunk_or_endless_trailers_get_413_early() {
    let server = serve(Server::builder().max_body(1000).max_head(1000), echo);
    for chunks in [
        "3e9\r\n".to_owned(),
        "0\r\n".to_owned() + &"Name: value\r\n".repeat(100),
        "1;name=some-value\r\na\r\n".repeat(100),
    ] {
        let request = format!("{POST}Transfer-Encoding: chunked\r\n\r\n{chunks}");
        assert_eq!(Client::sending(&server, request).reply().status, 413);
    }
}

#[test]
fn a_client_that_reads_slowly_but_steadily_is_not_reset() {
    let server = serve(Server::builder().write_timeout(SECOND), huge_or_echo);
    let mut client = Client::asking(&server, "/huge");
    client.head().unwrap();
    // Too slow to free a third of the server's socket buffer in time, as a wake-up would need.
    let (pieces, mut piece) = (50, vec![0; 48 << 10]);
    for _ in 0..pieces {
        client.0.read_exact(&mut piece).unwrap();
        thread::sleep(50 * MS);
    }
    let mut rest = vec![0; HUGE - pieces * piece.len()];
    client.0.read_exact(&mut rest).unwrap();
}

#[test]
fn refused_clients_that_stay_do_not_keep_a_free_place_from_others() {
    let server = serve(Server::builder().max_connections(1), echo);
    let mut first = Client::to(&server);
    assert_eq!(first.get("/").status, 200);
    let _refused: Vec<Client> = (0..64).map(|_| Client::to(&server)).collect();
    eventually(|| server.stats().connections == 65);
    drop(first);
    eventually(|| server.stats().connections <= 64);
    let mut next = Client::to(&server);
    assert_eq!(next.get("/").status, 200);
    assert_eq!(server.stats().connections, 65);
}

#[test]
fn the_largest_value_of_each_option_is_no_limit() {
    for long in [Duration::MAX, Duration::MAX / 2, Duration::MAX / 4] {
        let builder = Server::builder()
            .processing_timeout(long)
            .grace(long)
            .on_timeout(|_| hardstop::server::timeout_reply::graphql())
            .workers(usize::MAX)
            .worker_idle_timeout(long)
            .queue(usize::MAX)
            .queue_timeout(long)
            .max_connections(usize::MAX)
            .max_streams(usize::MAX)
            .read_timeout(long)
            .write_timeout(long)
            .keep_alive_timeout(long)
            .max_head(usize::MAX)
            .max_body(usize::MAX);
        let server = serve(builder, huge_or_echo);
        let endless = format!("{POST}Content-Length: {}\r\n\r\nab", usize::MAX);
        let endless = Client::sending(&server, endless);
        assert_eq!(get(&server, "/huge").body.len(), HUGE);
        let spent = Client::sending(&server, [POST, "grpc-timeout: 0n\r\n\r\n"].concat()).reply();
        assert!(spent.json()["errors"].is_array());
        drop(endless);
        server.shutdown(long);
    }
}

#[test]
#[should_panic = "workers must be at least 1"]
fn zero_workers_is_a_panic() {
    drop(serve(Server::builder().workers(0), echo));
}

#[test]
fn an_oversized_target_gets_414() {
    for (max_head, length) in [(1000, 2000), (64 << 10, 70_000), (1 << 20, 70_000)] {
        let server = serve(Server::builder().max_head(max_head), echo);
        assert_eq!(get(&server, &"/".repeat(length)).status, 414);
    }
}

#[test]
fn parsed_headers_count_as_buffered() {
    let server = serve(Server::builder().max_buffered(100_000), echo);
    let fields: String = (0..100).map(|n| format!("a{n}:b\r\n")).collect();
    let head = format!("{POST}{fields}Content-Length: 1\r\n\r\n");
    let _clients: Vec<Client> = (0..20).map(|_| Client::sending(&server, &head)).collect();
    // As text, they would all fit.
    eventually(|| server.stats().refusals >= 10);
}

#[test]
fn a_chunked_body_may_use_all_of_max_buffered() {
    let server = serve(Server::builder().max_buffered(100_000), |_| ok(""));
    for (chunks, status) in [(90, 200), (110, 503)] {
        let body = format!("3e8\r\n{}\r\n", "a".repeat(1000)).repeat(chunks);
        let request = format!("{POST}Transfer-Encoding: chunked\r\n\r\n{body}0\r\n\r\n");
        assert_eq!(Client::sending(&server, request).reply().status, status);
    }
}

#[test]
fn the_body_that_a_stuck_handler_holds_still_counts_as_buffered() {
    let (server, gate) = gated(Server::builder().processing_timeout(30 * MS));
    let head = "POST /stuck HTTP/1.1\r\nHost: a\r\nContent-Length: 50000\r\n\r\n";
    let mut client = Client::sending(&server, head.to_owned() + &"a".repeat(50_000));
    assert_eq!(client.reply().status, 422);
    assert!(server.stats().buffered >= 50_000);
    gate.open();
    eventually(|| server.stats().buffered == 0);
}

/// A large body ends the poller's turn, and the system reports the other connections only once.
#[test]
fn large_requests_that_arrive_together_are_all_answered() {
    let server = serve(Server::builder(), echo);
    let body = vec![b'x'; 70_000];
    let head = format!("{POST}Content-Length: {}\r\n\r\n", body.len());
    let (most, last) = body.split_at(body.len() - 1);
    let start = || Client::sending(&server, [head.as_bytes(), most].concat());
    for _ in 0..10 {
        let mut clients: Vec<Client> = (0..32).map(|_| start()).collect();
        for client in &clients {
            client.socket().write_all(last).unwrap();
        }
        for client in &mut clients {
            assert_eq!(client.reply().body[1..], body);
        }
    }
}
