//! Spinning before sleeping, for as long as it pays.
//!
//! A spin saves two trips through the kernel when the other thread is running on another core. When
//! it is not, the spin only keeps it waiting. Cores can be taken away at any time, so each failed
//! spin doubles the number of waits that go straight to sleep.

use std::num::NonZero;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;
use std::{hint, thread};

use crate::primitives::{now, tuning};

const SPIN: Duration = tuning(Duration::from_micros(20));
const SPINS_PER_CLOCK_READ: usize = 16;
const MAX_SKIPS: u32 = 256;

static CORES: LazyLock<usize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get));

/// The counts are hints, so an update that is lost to a race does no harm.
#[derive(Default)]
pub(super) struct Spinner {
    skips_left: AtomicU32,
    penalty: AtomicU32,
}

impl Spinner {
    pub(super) fn has_cores_for(threads: usize) -> bool {
        threads <= *CORES
    }

    /// Says whether `ready` came to hold.
    #[inline]
    pub(super) fn spin(&self, ready: impl Fn() -> bool) -> bool {
        if SPIN.is_zero() {
            return false;
        }
        if let Some(skips) = self.skips_left.load(Relaxed).checked_sub(1) {
            self.skips_left.store(skips, Relaxed);
            return false;
        }
        let penalty = self.penalty.load(Relaxed);
        let mut until = None;
        loop {
            for _ in 0..SPINS_PER_CLOCK_READ {
                if ready() {
                    if penalty > 0 {
                        self.penalty.store(penalty / 2, Relaxed);
                    }
                    return true;
                }
                hint::spin_loop();
            }
            let now = now();
            if now >= *until.get_or_insert(now.plus(SPIN)) {
                self.skips_left.store(penalty, Relaxed);
                self.penalty
                    .store((penalty * 2 + 1).min(MAX_SKIPS), Relaxed);
                return false;
            }
        }
    }
}
