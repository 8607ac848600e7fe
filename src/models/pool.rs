//! Callers against helpers.

use super::{MS, explore, spawn};
use crate::testing::Clock;
use crate::{Error, Pool};

#[test]
fn a_result_racing_its_timeout_has_one_outcome() {
    explore(|| {
        let (clock, pool) = (Clock::new(), Pool::new(1));
        let mover = spawn({
            let clock = clock.clone();
            move || clock.advance(MS)
        });
        let result = clock.run(|| pool.call(MS, || 7));
        mover.join().unwrap();
        let stats = pool.stats();
        match result {
            Ok(value) => assert_eq!((value, stats.completed, stats.timed_out), (7, 1, 0)),
            Err(Error::Timeout(_)) => assert_eq!((stats.completed, stats.timed_out), (0, 1)),
            Err(other) => panic!("{other}"),
        }
    });
}
