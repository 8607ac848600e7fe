//! Clients that close, and clients that only half-close.

use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use hardstop::server::Server;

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
