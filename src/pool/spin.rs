//! Staying awake for a moment before sleeping, for as long as that pays.
//!
//! A hand-off between threads that are both awake saves two trips through the futex. The waiter
//! yields and never spins blindly: on a shared core that lets the other thread run, and among many
//! callers it keeps one pair from holding the cores for a whole time slice.
//!
//! It stops paying in two ways. If calls are slow or far apart, spins come up empty, and [`Spinner`]
//! skips ever more of them. If unrelated threads keep the cores busy, a yield gives away a whole
//! time slice, and [`Contention`] stops the pool from spinning for a while. But the slice may have gone
//! to the pool's own work, such as a caller that submits job after job. That is no loss, since a
//! helper that slept instead would be woken for each one.
//!
//! All of this state is a hint, so an update that is lost to a race does no harm.

use std::sync::atomic::{AtomicI64, AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use crate::primitives::{Time, now, tuning};

const SPIN: Duration = tuning(Duration::from_micros(20));
/// On a crowded core, one yield can outlast `SPIN` without the other thread having had its turn.
const MIN_YIELDS: u32 = 4;
const MAX_SKIPS: u32 = 256;

/// A spin that took this long gave a time slice away.
const LOST_SLICE: Duration = Duration::from_micros(500);
/// Spinning pauses for this many times as long as the time that it lost.
const PAUSE_FACTOR: u32 = 32;
const MAX_PAUSE: Duration = Duration::from_secs(1);
/// This much of a pause is waived, so that one hiccup on an idle machine does not cause one.
const WAIVED_PAUSE: Duration = Duration::from_millis(200);

/// Whether this many of a pool's helpers may spin at once. There is room for one on each core, and
/// one that is still searching while those run jobs. More would only take turns with the callers.
pub(super) fn has_room_for(searchers: usize) -> bool {
    searchers <= 2 || searchers <= cores() + 1
}

fn cores() -> usize {
    // Not a `LazyLock`, which a fork in the middle of its first use would leave locked for good.
    static CORES: AtomicUsize = AtomicUsize::new(0);
    if CORES.load(Relaxed) == 0 {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        CORES.store(cores, Relaxed);
    }
    CORES.load(Relaxed)
}

#[derive(Default)]
pub(super) struct Spinner {
    /// How many of the next spins are skipped.
    skips_left: AtomicU32,
    /// How many will be skipped if the next one comes up empty.
    penalty: AtomicU32,
}

impl Spinner {
    /// Says whether `ready` came to hold. `progress` counts the jobs, since about the start, that make
    /// up for a lost time slice.
    pub(super) fn spin(
        &self,
        contention: &Contention,
        ready: impl Fn() -> bool,
        progress: impl Fn() -> u64,
    ) -> bool {
        if SPIN.is_zero() {
            return false;
        }
        if let Some(skips) = self.skips_left.load(Relaxed).checked_sub(1) {
            self.skips_left.store(skips, Relaxed);
            return false;
        }
        let start = now();
        if contention.is_paused(start) {
            return false;
        }
        let mut yields = 0;
        while !ready() {
            thread::yield_now();
            yields += 1;
            let now = now();
            if now.since(start) >= LOST_SLICE {
                if SPIN.as_nanos() * u128::from(progress()) < now.since(start).as_nanos() {
                    contention.record(start, now);
                }
                return ready();
            }
            if now.since(start) >= SPIN && yields >= MIN_YIELDS && !ready() {
                let penalty = self.penalty.load(Relaxed);
                self.skips_left.store(penalty, Relaxed);
                self.penalty
                    .store((penalty * 2 + 1).min(MAX_SKIPS), Relaxed);
                return false;
            }
        }
        if let penalty @ 1.. = self.penalty.load(Relaxed) {
            self.penalty.store(penalty / 2, Relaxed);
        }
        true
    }
}

/// Shared by a whole pool, because threads that yield among threads that sleep are starved by them.
#[derive(Default)]
pub(super) struct Contention {
    pause_ends: AtomicI64,
    last_stall_ended: AtomicI64,
}

impl Contention {
    fn is_paused(&self, now: Time) -> bool {
        now.plus(WAIVED_PAUSE) < Time(self.pause_ends.load(Relaxed))
    }

    fn record(&self, from: Time, to: Time) {
        // One stall holds up every spinner, and counts once.
        let from = from.max(Time(self.last_stall_ended.fetch_max(to.0, Relaxed)));
        let pause = to.since(from).saturating_mul(PAUSE_FACTOR);
        let pause_ends = Time(self.pause_ends.load(Relaxed)).max(to).plus(pause);
        self.pause_ends
            .store(pause_ends.min(to.plus(MAX_PAUSE)).0, Relaxed);
    }
}
