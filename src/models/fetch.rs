//! The fetcher's protocols: a shared robots.txt lookup, a host's turns, and the workers of a list.

#![cfg(feature = "fetch")]

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::{MS, explore, reach, reach_within, spawn, spawn_with, word, words};
use crate::fetch::cache::{Cache, Cached};
use crate::fetch::turns::Turns;
use crate::fetch::workers::Workers;
use crate::{Error, Token};

impl Cached for usize {
    fn bytes(&self) -> usize {
        1
    }
}

/// A cache with one key, whose value is the number of the lookup that found it.
struct Site {
    cache: Cache<usize>,
    lookups: AtomicUsize,
}

impl Site {
    fn new() -> Arc<Site> {
        Arc::new(Site {
            cache: Cache::new(100),
            lookups: AtomicUsize::new(0),
        })
    }

    fn get(&self) -> Result<usize, Error> {
        self.get_by(|| Ok(self.lookups.fetch_add(1, SeqCst) + 1))
    }

    fn get_by(&self, look_up: impl FnOnce() -> Result<usize, Error>) -> Result<usize, Error> {
        self.cache.get_or_look_up("site", |_| true, |_| look_up())
    }
}

#[test]
fn simultaneous_callers_share_one_lookup() {
    explore(|| {
        let site = Site::new();
        let others = [(); 2].map(|()| spawn_with(&site, |site| site.get()));
        assert_eq!(site.get(), Ok(1));
        assert_eq!(others.map(|other| other.join().unwrap()), [Ok(1), Ok(1)]);
    });
}

#[test]
fn a_waiter_takes_over_from_a_leader_that_fails() {
    reach(words(["ok", "cancelled"]), || {
        let site = Site::new();
        let other = spawn_with(&site, |site| site.get());
        let own = site.get_by(|| Err(Error::cancelled(None)));
        assert_eq!(other.join().unwrap(), Ok(1));
        word(&own)
    });
}

#[test]
fn a_cancelled_waiter_leaves_and_disturbs_nobody() {
    explore(|| {
        let (site, token) = (Site::new(), Token::root());
        let look_up = || {
            let (site, scope) = (site.clone(), token.clone());
            let waiter = spawn(move || scope.run(|| site.get()));
            token.cancel();
            assert!(matches!(waiter.join().unwrap(), Err(Error::Cancelled(_))));
            Ok(7)
        };
        assert_eq!(site.get_by(look_up), Ok(7));
        assert_eq!(site.get(), Ok(7));
    });
}

/// No time passes, so the call that comes second finds the host either busy or resting.
#[test]
fn of_two_calls_one_gets_the_turn_and_the_other_is_told_when_to_ask() {
    reach([10, 1000], || {
        let (turns, now) = (Turns::default(), crate::now());
        let fetch = move |turns: Turns| turns.take(&"a".into(), now).map(|it| it.end(1000 * MS));
        let other = spawn_with(&turns, fetch);
        match (fetch(turns), other.join().unwrap()) {
            (Ok(()), Err(until)) | (Err(until), Ok(())) => (until - now).as_millis(),
            outcomes => panic!("{outcomes:?}"),
        }
    });
}

#[test]
fn a_job_wakes_an_idle_worker_and_its_result_wakes_the_caller() {
    reach_within(2, [[Some(1), Some(2)]], || {
        let mut workers = Workers::new(1);
        [1, 2].map(|number| {
            workers.start(move || number);
            workers.wait(None);
            workers.take_result().map(Result::unwrap)
        })
    });
}

#[test]
fn a_job_gives_its_result_whenever_the_scope_stops() {
    reach_within(2, words(["ok", "cancelled"]), || {
        let token = Token::root();
        let canceller = spawn_with(&token, |token| token.cancel());
        let result = token.run(|| {
            let mut workers = Workers::new(1);
            workers.start(crate::check);
            workers.join_next()
        });
        canceller.join().unwrap();
        word(&result.unwrap().unwrap())
    });
}
