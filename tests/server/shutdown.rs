//! Stopping a server.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::{Arc, OnceLock, Weak};
use std::thread;
use std::time::Duration;

use hardstop::server::{Body, Server};

use crate::client::*;
use crate::support::*;

#[test]
fn shutdown_closes_idle_connections_and_lets_requests_finish() {
    // In a shared process, another test could take the port, or a fork keep it open.
    in_own_process(|| {
        let (server, gate) = gated(Server::builder());
        let (mut idle, mut busy) = (Client::to(&server), Client::asking(&server, "/stuck"));
        let mut arriving = Client::sending(&server, "GET /late HTTP/1.1\r\n");
        eventually(|| gate.arrivals() == 1);
        thread::scope(|threads| {
            threads.spawn(|| ends_after(Duration::ZERO, || server.shutdown(HOUR)));
            idle.assert_closed();
            // Wine closes a listener a moment late.
            let is_refused = || TcpStream::connect(server.local_addr()).is_err();
            if is_wine() {
                eventually(is_refused);
            }
            assert!(is_refused());
            eventually(|| server.stats().connections == 2);
            arriving.send("Host: a\r\n\r\n");
            assert_eq!(arriving.reply().text(), "/late");
            gate.open();
            assert_eq!(busy.reply().text(), "/stuck");
            busy.assert_closed();
            server.wait();
        });
    });
}

#[test]
fn shutdown_cancels_after_the_grace() {
    let (server, scopes) = watched(Server::builder().workers(1));
    let clients = [(); 2].map(|()| Client::asking(&server, "/"));
    let scope = scopes.recv().unwrap();
    ends_after(50 * MS, || server.shutdown(50 * MS));
    let reason = cancelled(scope.check());
    assert_eq!(reason.as_deref(), Some("the server shut down"));
    assert_eq!(clients.map(|mut it| it.reply().status), [503; 2]);
}

#[test]
fn neither_shutdown_nor_drop_waits_for_a_stuck_handler() {
    let (server, gate) = gated(Server::builder());
    let mut client = Client::asking(&server, "/stuck");
    eventually(|| gate.arrivals() == 1);
    ends_after(20 * MS, || server.shutdown(20 * MS));
    assert_eq!((client.reply().status, server.stats().stuck), (503, 1));
    ends_after(Duration::ZERO, || drop(server));
    gate.open();
}

#[test]
fn shutdown_under_steady_traffic_ends_within_the_grace() {
    let server = serve(Server::builder(), echo);
    let clients: Vec<Client> = (0..8).map(|_| Client::to(&server)).collect();
    thread::scope(|threads| {
        for mut client in clients {
            threads.spawn(move || {
                let request = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n";
                while client.socket().write_all(request).is_ok()
                    && let Ok(reply) = client.try_reply()
                {
                    assert_eq!(reply.status, 200);
                }
            });
        }
        eventually(|| server.stats().requests > 500);
        ends_after(Duration::ZERO, || server.shutdown(HOUR));
    });
    assert_eq!(server.stats().connections, 0);
}

#[test]
fn wait_ends_with_the_current_scope_and_leaves_the_server_running() {
    let server = serve(Server::builder(), echo);
    ends_after(20 * MS, || {
        hardstop::with_timeout(20 * MS, || server.wait())
    });
    assert_eq!(get(&server, "/").status, 200);
}

#[test]
fn a_handler_can_shut_its_server_down_and_still_answer() {
    let own = Arc::new(OnceLock::<Weak<Server>>::new());
    let known = own.clone();
    let server = Arc::new(serve(Server::builder(), move |request| {
        known.wait().upgrade().unwrap().shutdown(HOUR);
        echo(request)
    }));
    own.set(Arc::downgrade(&server)).unwrap();
    let reply = get(&server, "/quit");
    assert_eq!(reply.text(), "/quit");
    assert_eq!(reply.header("connection"), Some("close"));
    let wait = || hardstop::with_timeout(2 * PATIENCE, || server.wait());
    ends_after(Duration::ZERO, wait);
}

#[test]
fn shutdown_does_not_wait_for_a_stream_to_be_dropped() {
    let gate = Gate::default();
    let held = gate.clone();
    let server = serve(Server::builder().workers(1), move |request| {
        if request.uri() == "/stuck" {
            held.pass();
        }
        let held = held.clone();
        let endless = io::repeat(0).chain(OnDrop(move || held.pass()));
        ok(Body::from_reader(endless))
    });
    let _deaf = Client::asking(&server, "/");
    eventually(|| server.stats().requests == 1);
    let _stuck = Client::asking(&server, "/stuck");
    eventually(|| gate.arrivals() == 1);
    let outcome = hardstop::call(PATIENCE, move || {
        server.shutdown(Duration::ZERO);
        server
    });
    gate.open();
    let _server = outcome.unwrap();
    // The worker drops it, once it is free.
    eventually(|| gate.arrivals() >= 3);
}

#[test]
fn a_client_that_keeps_pipelining_gets_its_last_response_whole() {
    // More than a client's socket takes unread, and less than the server's.
    const SIZE: usize = 1 << 20;
    let gate = Gate::default();
    let held = gate.clone();
    let server = serve(Server::builder(), move |_| {
        held.pass();
        ok(vec![0; SIZE])
    });
    let (mut idle, mut client) = (Client::to(&server), Client::asking(&server, "/"));
    eventually(|| gate.arrivals() == 1);
    client.ask("/ahead");
    thread::scope(|threads| {
        threads.spawn(|| server.shutdown(HOUR));
        idle.assert_closed();
        gate.open();
        client.socket().peek(&mut [0]).unwrap();
        thread::sleep(100 * MS);
        client.ask("/too-late");
        assert_eq!(client.reply().body.len(), SIZE);
        drop(client);
    });
}

#[test]
fn wait_for_shutdown_says_why_it_returned() {
    let server = serve(Server::builder(), echo);
    timeout(hardstop::with_timeout(MS, || server.wait_for_shutdown()));
    thread::scope(|threads| {
        threads.spawn(|| server.shutdown(HOUR));
        let wait = || server.wait_for_shutdown();
        assert_eq!(hardstop::with_timeout(PATIENCE, wait), Ok(()));
    });
}

#[test]
fn a_client_that_has_pipelined_keeps_its_responses_if_it_sends_again_after_the_shutdown() {
    const SIZE: usize = 1 << 20;
    let server = serve(Server::builder(), |_| ok(vec![0; SIZE]));
    let mut client = Client::sending(&server, "GET / HTTP/1.1\r\nHost: a\r\n\r\n".repeat(2));
    assert_eq!(client.reply().body.len(), SIZE);
    client.socket().peek(&mut [0]).unwrap();
    thread::sleep(50 * MS);
    thread::scope(|threads| {
        threads.spawn(|| server.shutdown(HOUR));
        thread::sleep(100 * MS);
        client.ask("/too-late");
        assert_eq!(client.reply().body.len(), SIZE);
        drop(client);
    });
}
