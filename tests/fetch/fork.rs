//! An agent and a fetcher that a forked child inherits.

#![allow(unsafe_code)]

use std::io::Read;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use hardstop::client::{self, ureq};
use hardstop::with_timeout;

use crate::lists::all;
use crate::site::Site;
use crate::support::*;
use crate::{local, text};

fn in_forked_child(body: impl FnOnce()) {
    // SAFETY: the child runs `body` alone, and leaves by `_exit`. The parent waits for that child.
    let status = unsafe {
        let child = libc::fork();
        if child == 0 {
            let outcome = catch_unwind(AssertUnwindSafe(|| with_timeout(PATIENCE, body)));
            libc::_exit(outcome.is_err().into());
        }
        let mut status = -1;
        libc::waitpid(child, &mut status, 0);
        status
    };
    assert_eq!(status, 0);
}

#[test]
fn a_child_makes_its_own_connections_and_leaves_its_parents_alone() {
    in_own_process(|| {
        let gate = Gate::default();
        let held = gate.clone();
        let site = Site::new(move |call| {
            if call.path() == "/slow" {
                call.send("HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\n");
                held.pass();
                return call.send("body");
            }
            call.ok(call.earlier.to_string());
        });
        let agent = client::agent(ureq::Agent::config_builder().proxy(None).build());
        let get = |path| agent.get(site.url(path)).call().unwrap().into_body();
        let fetcher = local().build().unwrap();
        let both = || {
            [
                get("/").read_to_string().unwrap(),
                text(fetcher.fetch(&site.url("/"))),
            ]
        };
        let mut unread = get("/slow").into_reader();
        assert_eq!(both(), ["0", "0"]);
        in_forked_child(|| {
            assert_eq!(both(), ["0", "0"]);
            let error = unread.read(&mut [0]).unwrap_err();
            assert!(error.to_string().contains("parent"), "{error}");
        });
        assert_eq!(both(), ["1", "1"]);
        gate.open();
        assert_eq!(std::io::read_to_string(unread).unwrap(), "body");
    });
}

#[test]
fn a_child_does_not_wait_for_a_turn_or_a_lookup_that_its_parent_holds() {
    in_own_process(|| {
        let gate = Gate::default();
        let held = gate.clone();
        let site = Site::new(move |call| {
            if held.arrivals() == 0 {
                held.pass();
            }
            call.ok("hello");
        });
        let (fetcher, url) = (local().robots(true).build().unwrap(), site.url("/"));
        let fetch = || assert_eq!(text(all(&fetcher, &[&url]).remove(0).1), "hello");
        thread::scope(|threads| {
            threads.spawn(fetch);
            eventually(|| gate.arrivals() == 1);
            in_forked_child(fetch);
            gate.open();
        });
    });
}
