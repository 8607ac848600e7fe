//! The caller's `tracing` span follows its work.

use std::net::Ipv4Addr;
use std::sync::mpsc;

use hardstop::Pool;
use hardstop::net::Resolver;
use tracing::{Span, info_span, subscriber::with_default};
use tracing_subscriber::Registry;

use crate::support::*;

fn span_name() -> Option<&'static str> {
    Span::current().metadata().map(|span| span.name())
}

#[test]
fn each_job_runs_in_its_own_callers_span() {
    let (pool, gate) = (
        Pool::builder().max_threads(1).queue(2).build(),
        Gate::default(),
    );
    with_default(Registry::default(), || {
        let called = info_span!("call").in_scope(|| pool.call(HOUR, span_name));
        assert_eq!(called, Ok(Some("call")));

        pool.spawn(gate.work()).unwrap().detach();
        let queued = info_span!("queued").in_scope(|| pool.spawn(span_name));
        let outside = pool.spawn(span_name);
        gate.open();
        assert_eq!(queued.unwrap().join(), Ok(Some("queued")));
        assert_eq!(outside.unwrap().join(), Ok(None));
    });
}

#[test]
fn a_lookup_runs_in_the_span_of_the_caller_that_started_it() {
    let (sender, seen) = mpsc::channel();
    let resolver = Resolver::new(move |_| {
        sender.send(span_name()).unwrap();
        Ok(vec![Ipv4Addr::LOCALHOST.into()])
    });
    with_default(Registry::default(), || {
        let _entered = info_span!("lookup").entered();
        resolver.resolve("a.test", 80).unwrap();
    });
    assert_eq!(seen.recv(), Ok(Some("lookup")));
}
