//! A user's crate, which checks its own use of hardstop under loom.
//!
//! ```sh
//! RUSTFLAGS="--cfg loom --cfg hardstop_loom" cargo test   # the models
//! RUSTFLAGS="--cfg loom" cargo test                       # hardstop stays as it is
//! ```

#[cfg(all(test, loom, hardstop_loom))]
mod models;

#[cfg(loom)]
use loom::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::Arc;
#[cfg(not(loom))]
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use hardstop::{Error, Pool};

/// A balance that is charged on a helper.
#[derive(Clone, Default)]
pub struct Account(Arc<AtomicU32>);

impl Account {
    pub fn charges(&self) -> u32 {
        self.0.load(Relaxed)
    }

    /// Has a planted race: a call that timed out may still have had its effect.
    pub fn charge_and_retry(&self, pool: &Pool, timeout: Duration) -> Result<(), Error> {
        let attempt = |timeout| {
            let charges = self.0.clone();
            pool.call(timeout, move || _ = charges.fetch_add(1, Relaxed))
        };
        attempt(timeout).or_else(|_| attempt(Duration::MAX))
    }

    /// The cure: a second attempt changes nothing.
    pub fn charge_once(&self, pool: &Pool, timeout: Duration) -> Result<(), Error> {
        let attempt = |timeout| {
            let charges = self.0.clone();
            pool.call(timeout, move || _ = charges.fetch_max(1, Relaxed))
        };
        attempt(timeout).or_else(|_| attempt(Duration::MAX))
    }
}

/// Outside a model, loom's primitives would panic.
#[cfg(not(hardstop_loom))]
#[test]
fn without_its_own_flag_hardstop_uses_real_threads_and_real_time() {
    let nap = || hardstop::sleep(Duration::MAX);
    let result = Pool::new(1).call(Duration::from_millis(5), nap);
    assert!(matches!(result, Err(Error::Timeout(_))));
}
