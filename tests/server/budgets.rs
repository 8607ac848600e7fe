//! Budgets that arrive in headers.

use std::time::Duration;

use hardstop::server::Server;

use crate::client::*;
use crate::support::*;

fn ask_with(server: &Server, path: &str, headers: &str) -> Reply {
    let request = format!("GET {path} HTTP/1.1\r\nHost: a\r\n{headers}\r\n\r\n");
    Client::sending(server, request).reply()
}

#[test]
fn a_header_can_only_shorten_the_deadline() {
    let server = serve(Server::builder().processing_timeout(2 * HOUR), |_| {
        ok(hardstop::remaining()?.unwrap().as_millis().to_string())
    });
    const ENVOY: &str = "x-envoy-expected-rq-timeout-ms";
    let grpc = |value| format!("grpc-timeout: {value}");
    let shortening = [
        (grpc("1H"), 3600),
        (grpc("2M"), 120),
        (grpc("50S"), 50),
        (grpc("70000m"), 70),
        (grpc("90000000u"), 90),
        (format!("{ENVOY}: 40000"), 40),
        (format!("{ENVOY}: 40000\r\n{}", grpc("20S")), 20),
        (format!("{ENVOY}: 40000\r\n{}", grpc("soon")), 40),
        (format!("{}\r\n{}", grpc("1H"), grpc("30S")), 30),
    ];
    let ignored = [
        "3H",
        "99999999H",
        "",
        "S",
        "5",
        "5s",
        "+5S",
        "-5S",
        "5 S",
        "000000005S",
        "é",
    ];
    let ignored = ignored.map(grpc).into_iter().chain(
        [
            "0",
            "-1",
            "1.5",
            "99999999999999999999999",
            "18446744073709551615",
        ]
        .map(|value| format!("{ENVOY}: {value}")),
    );
    for (headers, seconds) in shortening.into_iter().chain(ignored.map(|it| (it, 7200))) {
        let left = Duration::from_millis(ask_with(&server, "/", &headers).text().parse().unwrap());
        let budget = seconds * SECOND;
        assert!(
            left <= budget && left > budget - PATIENCE,
            "{headers:?}: {left:?}"
        );
    }
}

#[test]
fn a_header_gives_the_timeout_reply_with_no_timeout_set() {
    let server = serve(Server::builder(), until_stopped);
    let reply = ends_after(30 * MS, || {
        ask_with(&server, "/", "grpc-timeout: 30000000n")
    });
    assert_eq!(reply.status, 422);
}

#[test]
fn a_request_whose_caller_has_given_up_never_starts() {
    let (server, gate) = gated(Server::builder().workers(1));
    assert_eq!(ask_with(&server, "/stuck", "grpc-timeout: 0m").status, 422);
    let mut stuck = Client::asking(&server, "/stuck");
    eventually(|| gate.arrivals() == 1);
    let queued = ends_after(30 * MS, || ask_with(&server, "/stuck", "grpc-timeout: 30m"));
    gate.open();
    assert_eq!((queued.status, stuck.get("/").status), (422, 200));
    assert_eq!(gate.arrivals(), 1);
}

#[cfg(feature = "client")]
#[test]
fn a_chain_of_three_servers_stops_at_the_first_ones_deadline() {
    use std::sync::mpsc;
    use std::time::Instant;

    use hardstop::client::{agent, send_grpc_timeout, ureq::config::Config};

    let (sender, ends) = mpsc::channel();
    let link = |timeout, next: Option<&Server>| {
        let next = next.map(|server| format!("http://{}/", server.local_addr()));
        let config = Config::builder().proxy(None).middleware(send_grpc_timeout);
        let (agent, sender) = (agent(config.build()), sender.clone());
        serve(
            Server::builder().processing_timeout(timeout),
            move |request| {
                let left = hardstop::remaining()?;
                let outcome = match &next {
                    Some(url) => agent.get(url).call().map_err(Into::into),
                    None => until_stopped(request).map(|_| unreachable!()),
                };
                sender.send((left, Instant::now()))?;
                outcome.and_then(|_| ok("too soon"))
            },
        )
    };
    let third = link(HOUR, None);
    let second = link(HOUR, Some(&third));
    let first = link(SECOND, Some(&second));
    let start = Instant::now();
    assert_eq!(ends_after(SECOND, || get(&first, "/")).status, 422);
    for _ in 0..3 {
        let (left, ended) = ends.recv_timeout(PATIENCE).unwrap();
        // The header did it, and not just the closed connections.
        assert!(left.unwrap() <= SECOND);
        // Each hop rounds the budget down to a microsecond.
        assert!(ended >= start + SECOND - Duration::from_micros(2));
    }
}
