//! Callers that share one name lookup.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use super::{reach_within, spawn_with};
use crate::net::Resolver;
use crate::{Error, Token};

/// Each lookup answers with its own number, as the last byte of the address.
fn numbering_resolver() -> Resolver {
    let lookups = Arc::new(AtomicU8::new(0));
    Resolver::new(move |_| {
        crate::check()?;
        let number = lookups.fetch_add(1, Relaxed);
        Ok(vec![Ipv4Addr::new(127, 0, 0, number).into()])
    })
}

fn lookup_number(resolver: &Resolver) -> io::Result<u8> {
    match resolver.resolve("name.test", 80)?[..] {
        [SocketAddr::V4(address)] => Ok(address.ip().octets()[3]),
        ref other => panic!("{other:?}"),
    }
}

#[test]
fn a_caller_who_arrives_as_a_lookup_ends_shares_it_or_starts_another() {
    reach_within(2, [false, true], || {
        let resolver = numbering_resolver();
        let other = spawn_with(&resolver, |resolver| lookup_number(&resolver).unwrap());
        lookup_number(&resolver).unwrap() == other.join().unwrap()
    });
}

#[test]
fn an_answer_is_never_cached() {
    reach_within(2, [[0, 1]], || {
        let resolver = numbering_resolver();
        [(); 2].map(|()| lookup_number(&resolver).unwrap())
    });
}

#[test]
fn one_callers_stop_does_not_fail_a_lookup_that_another_shares() {
    reach_within(2, [false, true], || {
        let (resolver, token) = (numbering_resolver(), Token::root());
        let other = spawn_with(&(resolver.clone(), token.clone()), |(resolver, token)| {
            token.cancel();
            lookup_number(&resolver).unwrap();
        });
        let mine = token.run(|| lookup_number(&resolver));
        other.join().unwrap();
        if let Err(error) = &mine {
            assert_eq!(Error::find(error), token.check().err().as_ref());
        }
        mine.is_ok()
    });
}
