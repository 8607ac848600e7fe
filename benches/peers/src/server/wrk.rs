//! Runs wrk, and counts the connections that it would not report as unanswered.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::process::{self, Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use super::contenders::LARGE;

const SECONDS: u64 = 1;
/// It has no `request` or `response` function, either of which would slow wrk down.
const REPORT: &str = r#"
function done(summary, latency)
    local e = summary.errors
    io.write(string.format("\n%f %f %d\n", summary.requests / summary.duration * 1e3,
        latency:percentile(99) / 1e3, e.connect + e.read + e.write + e.status))
end
"#;

pub(super) struct Outcome {
    pub(super) thousands_a_second: f64,
    pub(super) p99_millis: f64,
    /// Connections that had received nothing by three quarters of the way through.
    pub(super) unanswered: usize,
}

/// `/upload` is sent a large body.
pub(super) fn run(server: SocketAddr, path: &str, connections: usize) -> Outcome {
    let script = env::temp_dir().join(format!("hardstop-peers-{}.lua", process::id()));
    let request = match path {
        "/upload" => format!("wrk.method = 'POST'\nwrk.body = string.rep('x', {LARGE})"),
        _ => String::new(),
    };
    fs::write(&script, request + REPORT).unwrap();
    let wrk = Command::new("wrk")
        .args(["-t1", &format!("-c{connections}"), &format!("-d{SECONDS}")])
        .arg("-s")
        .arg(&script)
        .arg(format!("http://{server}{path}"))
        .stdout(Stdio::piped())
        .spawn()
        .expect("wrk is installed");
    thread::sleep(Duration::from_secs(SECONDS) * 3 / 4);
    let unanswered = connections.saturating_sub(answered(server));
    let output = String::from_utf8(wrk.wait_with_output().unwrap().stdout).unwrap();
    fs::remove_file(script).unwrap();
    let figures = output.lines().last().unwrap_or("").split(' ');
    let figures: Vec<f64> = figures.flat_map(str::parse).collect();
    let [thousands_a_second, p99_millis, 0.0] = figures[..] else {
        panic!("wrk met errors:\n{output}")
    };
    Outcome {
        thousands_a_second,
        p99_millis,
        unanswered,
    }
}

/// How many open connections to `server` have received a byte. ss leaves out counts of zero.
fn answered(server: SocketAddr) -> usize {
    let filter = format!("-tinHO state established dst {server}");
    let output = Command::new("ss").args(filter.split(' ')).output();
    let sockets = String::from_utf8(output.expect("ss is installed").stdout).unwrap();
    let answered = sockets.lines().filter(|it| it.contains("bytes_received:"));
    let clients = answered.filter_map(|line| line.split_whitespace().nth(2));
    clients.collect::<HashSet<_>>().len()
}
