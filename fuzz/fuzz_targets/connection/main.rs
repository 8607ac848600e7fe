//! Feeds the server's connection state machine arbitrary bytes in arbitrary pieces.
//!
//! An input is a script, a NUL, and the client's bytes. Two things must hold:
//! 1. How the bytes are cut makes no difference to the responses.
//! 2. With timeouts, departures and late handlers mixed in, each request still gets one whole
//!    response, and the connection ends and gives back all that it held.

#![no_main]

mod harness;

// The state machine is private to the crate. These are the shipped files, and all that they use.
#[allow(dead_code)]
#[path = "../../../src/server"]
mod server {
    pub(crate) mod body;
    pub(crate) mod connection;
    pub(crate) mod error_reply;
    pub(crate) mod limits;
    mod timeout_reply;
}
#[allow(dead_code)]
#[path = "../../../src/primitives/time.rs"]
mod primitives;

use hardstop::Token;
use harness::Harness;

/// Bytes from 0x80 up stand for these, which a fuzzer would take long to find.
const PHRASES: [&str; 18] = [
    "GET / HTTP/1.1\r\nHost: a\r\n",
    "POST /p HTTP/1.1\r\nHost: a\r\n",
    "HEAD / HTTP/1.1\r\nHost: a\r\n",
    "PUT / HTTP/1.0\r\n",
    "Content-Length: ",
    "Content-Length: 3\r\n",
    "Transfer-Encoding: chunked\r\n",
    "Expect: 100-continue\r\n",
    "Connection: close\r\n",
    "Connection: keep-alive\r\n",
    "grpc-timeout: ",
    "grpc-timeout: 0n\r\n",
    "x-envoy-expected-rq-timeout-ms: ",
    "\r\n",
    "3\r\nabc\r\n",
    "0\r\n\r\n",
    "3;name=\"a long value of an extension\"\r\nabc\r\n",
    "0\r\nTrailer: t\r\n",
];
const PLENTY: usize = 1 << 30;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut halves = input.splitn(2, |&byte| byte == 0);
    let (script, text) = (halves.next().unwrap_or(&[]), halves.next().unwrap_or(&[]));
    let phrase = |byte: &'_ u8| PHRASES.get(usize::from(byte.wrapping_sub(0x80)));
    let expand = |byte| phrase(byte).map_or(std::slice::from_ref(byte), |it| it.as_bytes());
    let bytes: Vec<u8> = text.iter().flat_map(expand).copied().collect();
    assert_eq!(in_pieces(&bytes, &[]), in_pieces(&bytes, script));
    with_mishaps(&bytes, script);
});

fn in_pieces(mut bytes: &[u8], sizes: &[u8]) -> Vec<String> {
    let mut harness = Harness::default();
    harness.make_room(PLENTY);
    for size in sizes.iter().map(|&size| size.into()).chain([PLENTY]) {
        harness.send(take(&mut bytes, size));
        while harness.pick_up() | harness.finish(true) {}
    }
    harness.half_close();
    let (client, _) = harness.end();
    let received = String::from_utf8_lossy(&client.received);
    let lines = received.lines().filter(|line| !line.starts_with("date: "));
    // Bytes that are wrong in two ways, or also cut short, may be refused for either.
    let is_refusal = |line: &str| {
        ["400", "413", "414", "431"]
            .iter()
            .any(|code| line.contains(&format!("HTTP/1.1 {code}")))
    };
    let mut answered = Vec::new();
    for line in lines {
        if is_refusal(line) {
            answered.push("refused".to_owned());
            break;
        }
        answered.push(line.to_owned());
    }
    answered
}

fn with_mishaps(mut bytes: &[u8], script: &[u8]) {
    let mut harness = Harness::default();
    let forges_status = bytes.windows(9).any(|it| it == b"HTTP/1.1 ");
    for &step in script {
        let amount = usize::from(step >> 3);
        match step & 7 {
            0 | 1 => harness.send(take(&mut bytes, amount * amount)),
            2 => harness.make_room(amount * amount),
            3 => drop(harness.pick_up()),
            4 => drop(harness.finish(amount > 4)),
            5 => drop(harness.wait()),
            6 if amount == 1 => harness.leave(),
            6 if amount == 2 => harness.drain(),
            6 => harness.half_close(),
            _ => harness.make_room(PLENTY),
        }
    }
    harness.make_room(PLENTY);
    while harness.pick_up() || harness.finish(true) || harness.wait() {}
    let (client, requests) = harness.end();
    if client.was_reset || forges_status {
        return;
    }
    let statuses = client
        .received
        .windows(12)
        .filter_map(|it| it.strip_prefix(b"HTTP/1.1 "));
    let answers = statuses.filter(|code| matches!(*code, b"200" | b"422" | b"500" | b"503"));
    assert_eq!(answers.count() as u64, requests);
}

fn take<'a>(bytes: &mut &'a [u8], most: usize) -> &'a [u8] {
    let taken;
    (taken, *bytes) = bytes.split_at(most.min(bytes.len()));
    taken
}
