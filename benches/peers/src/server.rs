//! The server under wrk, with a processing timeout set.

mod ceiling;
mod contenders;
mod wrk;

use std::net::SocketAddr;

use crate::report::{Group, Target, compare_all, metric, versioned};

pub(crate) const GROUPS: &[Group] = &[
    ("server-64-axum", few_connections),
    ("server-64-tiny", few_connections_tiny),
    ("server-64-ceiling", few_connections_ceiling),
    ("server-64-choice", few_connections_choosing),
    ("server-1000", many_connections),
    ("server-download", download),
    ("server-upload", upload),
    ("server-sleep", sleepers),
];

/// Many short pairs, since a shared machine changes speed from one second to the next.
const PAIRS: usize = 9;

/// One kind of traffic.
struct Load {
    name: &'static str,
    path: &'static str,
    connections: usize,
}

impl Load {
    /// Gives a row each for the rate and the p99.
    fn compare(&self, peer_name: &str, peer: SocketAddr, [rate, p99]: [Target; 2]) {
        let Load {
            name,
            path,
            connections,
        } = *self;
        let ours = contenders::hardstop();
        let run = |server| {
            let outcome = wrk::run(server, path, connections);
            let unanswered = outcome.unanswered;
            assert!(server != ours || unanswered == 0, "{unanswered} unanswered");
            if unanswered > 0 {
                eprintln!("{peer_name} never answered {unanswered} of {connections} connections");
            }
            [outcome.thousands_a_second, outcome.p99_millis]
        };
        let work = format!("Server, {name}, {connections} connections");
        let tail = format!("{work}, p99");
        let rows = [metric(&work, "k/s", rate), metric(&tail, "ms", p99)];
        compare_all(rows, peer_name, PAIRS, || run(ours), || run(peer));
    }

    fn against_axum(&self, targets: [Target; 2]) {
        self.compare(&versioned("axum"), contenders::axum(), targets);
    }
}

fn load(name: &'static str, path: &'static str, connections: usize) -> Load {
    Load {
        name,
        path,
        connections,
    }
}

fn few_connections() {
    load("short replies", "/", 64).against_axum([Target::None; 2]);
}

fn few_connections_tiny() {
    let (peer, targets) = (contenders::tiny_http(2), [Target::None; 2]);
    load("short replies", "/", 64).compare(&versioned("tiny_http"), peer, targets);
}

fn few_connections_ceiling() {
    let name = "an epoll loop that does no work";
    let targets = [Target::Times(0.95), Target::None];
    load("short replies", "/", 64).compare(name, ceiling::start(), targets);
}

fn few_connections_choosing() {
    let (name, peer) = (
        "the same with `processing_timeout_for`",
        contenders::hardstop_choosing_timeouts(),
    );
    load("short replies", "/", 64).compare(name, peer, [Target::None; 2]);
}

fn many_connections() {
    load("short replies", "/", 1000).against_axum([Target::Times(1.15), Target::Times(1.0)]);
}

fn download() {
    load("1 MiB responses", "/download", 16).against_axum([Target::None; 2]);
}

fn upload() {
    load("1 MiB requests", "/upload", 16).against_axum([Target::None; 2]);
}

fn sleepers() {
    load("handlers that block for 10 ms", "/sleep", 200).against_axum([Target::None; 2]);
}
