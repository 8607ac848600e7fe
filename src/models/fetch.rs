//! Fetches that share one robots.txt lookup.

#![cfg(feature = "fetch")]

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use super::{MS, explore, spawn};
use crate::fetch::cache::{Cache, Keep};
use crate::{Error, Token};

/// A cache with one key, whose value is the number of the lookup that found it.
struct Site {
    cache: Cache<usize>,
    lookups: AtomicUsize,
    now: Instant,
}

impl Site {
    fn new() -> Arc<Site> {
        Arc::new(Site {
            cache: Cache::new(1),
            lookups: AtomicUsize::new(0),
            now: Instant::now(),
        })
    }

    fn get(&self, is_kept: bool) -> Result<usize, Error> {
        let keep = is_kept.then_some(Keep {
            until: self.now + MS,
            bytes: 1,
        });
        let look_up = || (self.lookups.fetch_add(1, SeqCst) + 1, keep);
        self.cache.get_or_look_up("site", self.now, look_up)
    }

    fn get_elsewhere(self: &Arc<Site>, is_kept: bool) -> impl FnOnce() -> usize + use<> {
        let site = self.clone();
        let thread = spawn(move || site.get(is_kept).unwrap());
        || thread.join().unwrap()
    }
}

#[test]
fn simultaneous_callers_share_one_lookup() {
    explore(|| {
        let site = Site::new();
        let others = [site.get_elsewhere(true), site.get_elsewhere(true)];
        assert_eq!(site.get(true), Ok(1));
        assert_eq!(others.map(|join| join()), [1, 1]);
    });
}

#[test]
fn a_waiter_takes_over_from_a_leader_that_keeps_nothing() {
    explore(|| {
        let site = Site::new();
        let other = site.get_elsewhere(false);
        assert_eq!(site.get(false).unwrap() + other(), 1 + 2);
    });
}

#[test]
fn a_cancelled_waiter_leaves_and_disturbs_nobody() {
    explore(|| {
        let (site, token) = (Site::new(), Token::root());
        let keep = Some(Keep {
            until: site.now + MS,
            bytes: 1,
        });
        let look_up = || {
            let (site, scope) = (site.clone(), token.clone());
            let waiter = spawn(move || scope.run(|| site.get(true)));
            token.cancel();
            assert!(matches!(waiter.join().unwrap(), Err(Error::Cancelled(_))));
            (7, keep)
        };
        assert_eq!(site.cache.get_or_look_up("site", site.now, look_up), Ok(7));
        assert_eq!(site.get(true), Ok(7));
    });
}
