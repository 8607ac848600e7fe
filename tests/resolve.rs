//! Name lookups, with injected resolvers.

mod support;

use std::error::Error;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::thread;

use hardstop::net::{Resolver, ToAddresses};
use hardstop::{Token, with_timeout};
use support::*;

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

/// Names that start with `hangs` wait at the gate.
fn resolver(gate: &Gate) -> Resolver {
    let gate = gate.clone();
    Resolver::new(move |name| {
        if name.starts_with("hangs") {
            gate.pass();
        }
        Ok(vec![LOOPBACK])
    })
}

#[test]
fn ip_literals_never_reach_the_resolver() {
    let resolver = Resolver::new(|name| Err(io::Error::other(name.to_owned())));
    for (host, address) in [
        ("127.0.0.1", "127.0.0.1:80"),
        ("::1", "[::1]:80"),
        ("[::1]", "[::1]:80"),
    ] {
        let expected: [SocketAddr; 1] = [address.parse().unwrap()];
        assert_eq!(resolver.resolve(host, 80).unwrap(), expected);
        assert_eq!(address.to_addresses(&resolver).unwrap(), expected);
    }
}

#[test]
fn a_hundred_lookups_of_a_hanging_name_share_one_helper() {
    let gate = Gate::default();
    let resolver = resolver(&gate);
    thread::scope(|threads| {
        for name in ["hangs.test", "HANGS.test"].repeat(50) {
            threads.spawn(|| timeout(with_timeout(100 * MS, || resolver.resolve(name, 80))));
        }
    });
    eventually(|| gate.arrivals() == 1);
    assert_eq!(
        "other.test:81".to_addresses(&resolver).unwrap(),
        [(LOOPBACK, 81).into()]
    );
    gate.open();
}

#[test]
fn hanging_names_fill_a_bounded_pool_which_then_refuses_and_recovers() {
    let gate = Gate::default();
    let resolver = resolver(&gate);
    for number in 0.. {
        let result = with_timeout(2 * MS, || {
            resolver.resolve(&format!("hangs{number}.test"), 80)
        });
        if let hardstop::Error::Saturated(full) = cause(result) {
            assert_eq!(full.limit(), 128);
            break;
        }
        assert!(number < 10_000);
    }
    eventually(|| gate.arrivals() == 128);
    assert!(resolver.resolve("127.0.0.1", 80).is_ok());
    gate.open();
    eventually(|| resolver.resolve("other.test", 80).is_ok());
}

#[test]
fn back_to_back_lookups_on_the_last_helper_are_never_refused() {
    let gate = Gate::default();
    let resolver = resolver(&gate);
    thread::scope(|threads| {
        for number in 0..127 {
            let resolver = &resolver;
            threads.spawn(move || resolver.resolve(&format!("hangs{number}.test"), 80));
        }
        eventually(|| gate.arrivals() == 127);
        let refusal = (0..2000).find_map(|_| resolver.resolve("other.test", 80).err());
        gate.open();
        assert!(refusal.is_none(), "{refusal:?}");
    });
}

#[test]
fn one_callers_cancel_does_not_fail_the_others() {
    let (gate, token) = (Gate::default(), Token::root());
    let resolver = resolver(&gate);
    thread::scope(|threads| {
        let first = threads.spawn(|| token.run(|| resolver.resolve("hangs.test", 1)));
        eventually(|| gate.arrivals() == 1);
        let second = threads.spawn(|| resolver.resolve("hangs.test", 2));
        token.cancel();
        cancelled(first.join().unwrap());
        gate.open();
        assert_eq!(second.join().unwrap().unwrap(), [(LOOPBACK, 2).into()]);
    });
}

#[test]
fn a_failed_lookup_names_the_host_and_the_cause() {
    let resolver = Resolver::new(|name| match name {
        "empty.test" => Ok(Vec::new()),
        "panics.test" => panic!("planned"),
        _ => Err(io::Error::new(ErrorKind::HostUnreachable, "no server")),
    });
    let cases = [
        ("empty.test", ErrorKind::NotFound, "no address"),
        ("panics.test", ErrorKind::Other, "panicked"),
        ("down.test", ErrorKind::HostUnreachable, "no server"),
    ];
    for (host, kind, cause) in cases {
        let error = resolver.resolve(host, 80).unwrap_err();
        assert_eq!(error.kind(), kind);
        assert!(
            error.to_string().contains(host) && error.to_string().contains(cause),
            "{error}"
        );
        assert!(error.source().is_none(), "a report would say it twice");
    }
    assert_eq!(
        resolver.resolve(&"a".repeat(255), 80).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
}
