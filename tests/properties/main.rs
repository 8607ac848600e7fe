//! Random sequences of operations, each checked against a simple model.
//!
//! An operation is a few bytes, so the fuzz targets feed the same `wheel` and `tree` modules.

mod pool;
#[path = "../support/mod.rs"]
mod support;
mod tree;
mod wheel;

use std::env;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// The same cases on every run, unless `PROPTEST_RNG_SEED` or `PROPTEST_CASES` is set.
fn seeded(cases: u32) -> ProptestConfig {
    let given = ProptestConfig::default();
    ProptestConfig {
        cases: env::var_os("PROPTEST_CASES").map_or(cases, |_| given.cases),
        rng_seed: match given.rng_seed {
            RngSeed::Random => RngSeed::Fixed(1),
            fixed => fixed,
        },
        failure_persistence: None,
        ..given
    }
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn the_wheel_agrees_with_a_sorted_map(operations in vec(any::<wheel::Operation>(), 0..200)) {
        wheel::run(&operations);
    }

    #[test]
    fn scopes_agree_with_an_eager_tree(operations in vec(any::<tree::Operation>(), 0..100)) {
        tree::run(&operations);
    }
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn a_pools_counters_agree_with_a_list_of_its_calls(
        limits in any::<pool::Limits>(),
        operations in vec(any::<pool::Operation>(), 0..30),
    ) {
        pool::run(limits, &operations);
    }
}

#[test]
fn the_wheel_fires_exactly_on_both_sides_of_every_level_boundary() {
    const THREE_YEARS_OF_NANOS: u64 = 3 * 365 * 24 * 3600 * 1_000_000_000;
    for start in [0, 1, 63, 64, 4095, THREE_YEARS_OF_NANOS, u64::MAX >> 1] {
        for prepares in [false, true] {
            let mut checked = wheel::Checked::new();
            checked.advance(start, usize::MAX);
            let distances = (0..64).flat_map(|bit| [0, 1, 2].map(|it| (1 << bit) - 1 + it));
            for distance in distances {
                checked.insert(start.saturating_add(distance));
            }
            while let Some(next) = checked.earliest() {
                checked.advance(next.saturating_sub(1), usize::MAX);
                while prepares && checked.prepare(2) {}
                checked.advance(next, usize::MAX);
            }
        }
    }
}

#[test]
fn a_crowd_is_moved_down_in_batches_before_any_of_it_is_due() {
    let mut checked = wheel::Checked::new();
    (0..2000).for_each(|it| checked.insert(1_000_000 + it % 10));
    let mut batches = 0;
    while let Some(wakes_at @ ..1_000_000) = checked.next_tick() {
        checked.advance(wakes_at, usize::MAX);
        while checked.prepare(100) {
            batches += 1;
        }
    }
    // From level 3 to level 0.
    assert_eq!(batches, 3 * 20);
    checked.finish();
}
