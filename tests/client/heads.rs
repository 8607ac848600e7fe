//! Response heads as real servers send them.

use std::thread;

use crate::site::{Call, Site};
use crate::support::*;
use crate::{agent_for, get, plain_and_tls};

#[test]
fn a_line_that_is_no_header_is_skipped_and_repeated_headers_are_joined() {
    let links = "Link: <a>\r\n".repeat(150);
    let headers = format!("Last Modified: x\r\nSet-Cookie: a=1\r\n{links}Set-Cookie: b=2\r\n");
    let script = move |call: &mut Call| call.reply(200, &headers, "hello");
    plain_and_tls(script, |agent, site| {
        let mut response = agent.get(site.url("/")).call().unwrap();
        let headers = response.headers();
        assert_eq!(headers["link"], ["<a>"; 150].join(","));
        assert_eq!(
            Vec::from_iter(headers.get_all("set-cookie")),
            ["a=1", "b=2"]
        );
        assert_eq!(response.body_mut().read_to_string().unwrap(), "hello");
    });
}

#[test]
fn a_head_is_read_alike_in_pieces_of_any_size_and_its_body_is_left_alone() {
    let body = "C : 5\r\n 6\r\n\r\n";
    let sent = format!(
        "HTTP/1.1 103 Hints\r\nOdd line\r\n\r\nHTTP/1.1 200 OK\r\nA \t: 1\r\nB: 2\r\n\t3\n 4\r\n\
         Content-Length: 13\r\n\r\n{body}"
    );
    let site = Site::new(move |call| {
        for piece in sent.as_bytes().chunks(call.path()[1..].parse().unwrap()) {
            call.send(piece);
            thread::sleep(MS / 5);
        }
    });
    let agent = agent_for(&site);
    for size in [1, 2, 3, 5, 7, 31, 32, 33, 50, 1000] {
        let mut response = agent.get(site.url(&format!("/{size}"))).call().unwrap();
        assert_eq!(response.headers()["a"], "1");
        assert_eq!(response.headers()["b"], "2  \t3  4");
        assert_eq!(response.body_mut().read_to_string().unwrap(), body);
    }
    assert_eq!(site.connections(), 1);
}

#[test]
fn a_peer_that_does_not_speak_http_is_refused_without_waiting() {
    let site = Site::new(|call| {
        call.send("SSH-2.0-server");
        call.hang();
    });
    let result = hardstop::with_timeout(PATIENCE, || get(&agent_for(&site), &site.url("/")));
    assert!(
        matches!(result, Err(ureq::Error::Protocol(_))),
        "{result:?}"
    );
}
