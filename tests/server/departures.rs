//! Clients that close, and clients that only half-close.

use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use hardstop::server::{Server, ServerBuilder};

use crate::client::*;
use crate::support::*;

#[test]
fn a_client_that_leaves_cancels_its_handler() {
    let (server, scopes) = watched(Server::builder());
    for (count, resets) in [(1, false), (2, true)] {
        let client = Client::asking(&server, "/");
        let scope = scopes.recv().unwrap();
        let socket = socket2::SockRef::from(client.socket());
        socket.set_linger(resets.then_some(Duration::ZERO)).unwrap();
        drop(client);
        let reason = cancelled(stop_of(&scope));
        assert_eq!(reason.as_deref(), Some("the client left"));
        assert_eq!(server.stats().clients_gone, count);
    }
    eventually(|| (server.stats().stuck, server.stats().connections) == (0, 0));
}

#[test]
fn a_client_that_half_closes_gets_every_answer() {
    let (server, gate) = gated(Server::builder());
    let mut client = Client::asking(&server, "/stuck");
    client.ask("/second");
    client.half_close();
    // The probe.
    assert_eq!(client.socket().peek(&mut [0; 8]).unwrap(), 1);
    gate.open();
    assert_eq!(client.reply().text(), "/stuck");
    assert_eq!(client.reply().text(), "/second");
    client.assert_closed();
    assert_eq!(server.stats().clients_gone, 0);
}

#[test]
fn a_request_whose_client_left_the_queue_never_starts_and_frees_its_place() {
    let (gate, (sender, paths)) = (Gate::default(), mpsc::channel());
    let held = gate.clone();
    let server = serve(Server::builder().workers(1).queue(1), move |request| {
        sender.send(request.uri().to_string())?;
        held.pass();
        echo(request)
    });
    let mut first = Client::asking(&server, "/first");
    eventually(|| gate.arrivals() == 1);
    drop(Client::asking(&server, "/left"));
    eventually(|| server.stats().clients_gone == 1);
    let mut last = Client::asking(&server, "/last");
    eventually(|| server.stats().requests == 3);
    gate.open();
    assert_eq!((first.reply().status, last.reply().status), (200, 200));
    assert_eq!(paths.try_iter().collect::<Vec<_>>(), ["/first", "/last"]);
}

#[test]
fn a_waker_that_blocks_does_not_stop_the_server() {
    struct Blocking(Gate);

    impl Wake for Blocking {
        fn wake(self: Arc<Self>) {
            self.0.pass();
        }
    }

    let (server, scopes) = watched(Server::builder());
    let (client, gate) = (Client::asking(&server, "/"), Gate::default());
    let stopped = pin!(scopes.recv().unwrap().stopped());
    let waker = Waker::from(Arc::new(Blocking(gate.clone())));
    assert!(stopped.poll(&mut Context::from_waker(&waker)).is_pending());
    drop(client);
    eventually(|| gate.arrivals() == 1);
    let hasty = "GET / HTTP/1.1\r\nHost: a\r\ngrpc-timeout: 10m\r\n\r\n";
    let reply = Client::sending(&server, hasty).try_reply();
    gate.open();
    assert_eq!(reply.unwrap().status, 422);
}

/// One worker, which a request for `/stuck` holds at the gate. Each later handler reports its body,
/// and how its scope stands.
fn reporting(builder: ServerBuilder) -> (Server, Gate, Client, mpsc::Receiver<Report>) {
    let (gate, (sender, reports)) = (Gate::default(), mpsc::channel());
    let held = gate.clone();
    let server = serve(builder.workers(1), move |request| {
        if request.uri() == "/stuck" {
            held.pass();
        } else {
            sender.send((request.body().clone(), hardstop::check()))?;
        }
        echo(request)
    });
    let stuck = Client::asking(&server, "/stuck");
    eventually(|| gate.arrivals() == 1);
    (server, gate, stuck, reports)
}

type Report = (Vec<u8>, Result<(), hardstop::Error>);

fn with_body(method: &str, body: &str) -> String {
    let length = body.len();
    format!("{method} / HTTP/1.1\r\nHost: a\r\nContent-Length: {length}\r\n\r\n{body}")
}

#[test]
fn a_whole_request_of_an_unsafe_method_reaches_its_handler_though_its_client_left() {
    let (server, gate, _stuck, reports) = reporting(Server::builder());
    let methods = ["POST", "PUT", "DELETE", "PATCH"];
    for (count, method) in (1..).zip(methods) {
        let client = Client::sending(&server, with_body(method, method));
        eventually(|| server.stats().requests == count + 1);
        let socket = socket2::SockRef::from(client.socket());
        socket
            .set_linger((count % 2 == 0).then_some(Duration::ZERO))
            .unwrap();
        drop(client);
        eventually(|| server.stats().clients_gone == count);
    }
    gate.open();
    for method in methods {
        let (body, scope) = reports.recv_timeout(PATIENCE).unwrap();
        assert_eq!(body, method.as_bytes());
        assert_eq!(cancelled(scope).as_deref(), Some("the client left"));
    }
    eventually(|| {
        let stats = server.stats();
        (stats.connections, stats.stuck, stats.buffered) == (1, 0, 0)
    });
}

#[test]
fn such_a_request_outlasts_the_queue_timeout() {
    let (server, gate, _stuck, reports) = reporting(Server::builder().queue_timeout(2 * SECOND));
    drop(Client::sending(&server, with_body("POST", "kept")));
    eventually(|| server.stats().clients_gone == 1);
    assert_eq!(get(&server, "/").status, 503);
    gate.open();
    assert_eq!(reports.recv_timeout(PATIENCE).unwrap().0, b"kept");
}

#[test]
fn of_the_requests_that_a_client_pipelined_and_left_the_whole_unsafe_ones_run_in_order() {
    let (server, gate, _stuck, reports) = reporting(Server::builder());
    let requests = [
        ("GET", "a"),
        ("POST", "b"),
        ("GET", "c"),
        ("PUT", "d"),
        ("POST", "cut"),
    ];
    let bytes = requests
        .map(|(method, body)| with_body(method, body))
        .concat();
    drop(Client::sending(&server, &bytes[..bytes.len() - 1]));
    eventually(|| server.stats().clients_gone == 2);
    gate.open();
    eventually(|| server.stats().connections == 1);
    drop(server);
    let bodies: Vec<Vec<u8>> = (0..2)
        .map(|_| reports.recv_timeout(PATIENCE).unwrap().0)
        .collect();
    assert_eq!(bodies, [b"b", b"d"]);
    assert!(reports.recv_timeout(PATIENCE).is_err());
}

/// A server whose handler waits at the gate for the body "slow", and then reports each body.
fn slow_to_report() -> (Server, Gate, mpsc::Receiver<Vec<u8>>) {
    let (gate, (sender, reports)) = (Gate::default(), mpsc::channel());
    let held = gate.clone();
    let server = serve(Server::builder(), move |request| {
        if request.body() == b"slow" {
            held.pass();
        }
        sender.send(request.body().clone())?;
        echo(request)
    });
    (server, gate, reports)
}

#[test]
fn with_workers_to_spare_a_departed_clients_posts_still_run_one_at_a_time() {
    let (server, gate, reports) = slow_to_report();
    let bytes = with_body("POST", "slow") + &with_body("POST", "next");
    drop(Client::sending(&server, bytes));
    eventually(|| server.stats().clients_gone >= 1 && gate.arrivals() == 1);
    assert!(reports.recv_timeout(200 * MS).is_err());
    gate.open();
    assert_eq!(reports.recv_timeout(PATIENCE).unwrap(), b"slow");
    assert_eq!(reports.recv_timeout(PATIENCE).unwrap(), b"next");
    eventually(|| server.stats().connections == 0);
}

#[test]
fn a_shutdown_gives_its_grace_to_a_post_whose_client_left() {
    let (server, gate, reports) = slow_to_report();
    drop(Client::sending(&server, with_body("POST", "slow")));
    eventually(|| server.stats().clients_gone == 1 && gate.arrivals() == 1);
    std::thread::spawn(move || {
        std::thread::sleep(200 * MS);
        gate.open();
    });
    server.shutdown(PATIENCE);
    assert_eq!(reports.try_recv().unwrap(), b"slow");
}
