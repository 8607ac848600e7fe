//! Instants as integers.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Nanoseconds from the first use of the crate. Half the size of an `Instant`, and it saturates:
/// anything more than 292 years away is [`Time::NEVER`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Time(pub(crate) i64);

impl Time {
    pub(crate) const NEVER: Time = Time(i64::MAX);

    #[inline]
    pub(crate) fn of(instant: Instant) -> Time {
        let origin = *ORIGIN;
        match instant.checked_duration_since(origin) {
            Some(since) => Time(nanos(since)),
            None => Time(-nanos(origin - instant)),
        }
    }

    /// `None` for [`Time::NEVER`].
    pub(crate) fn instant(self) -> Option<Instant> {
        let offset = Duration::from_nanos(self.0.unsigned_abs());
        match self.0 {
            i64::MAX => None,
            0.. => ORIGIN.checked_add(offset),
            _ => ORIGIN.checked_sub(offset),
        }
    }

    #[inline]
    pub(crate) fn plus(self, duration: Duration) -> Time {
        match nanos(duration) {
            i64::MAX => Time::NEVER,
            nanos => Time(self.0.saturating_add(nanos)),
        }
    }

    /// Zero if `earlier` is not earlier.
    #[inline]
    pub(crate) fn since(self, earlier: Time) -> Duration {
        Duration::from_nanos(self.nanos_since(earlier))
    }

    #[inline]
    pub(crate) fn nanos_since(self, earlier: Time) -> u64 {
        self.0.saturating_sub(earlier.0).max(0).cast_unsigned()
    }
}

#[inline]
fn nanos(duration: Duration) -> i64 {
    const SECOND: u64 = 1_000_000_000;
    if duration.as_secs() >= i64::MAX.cast_unsigned() / SECOND {
        return i64::MAX;
    }
    (duration.as_secs() * SECOND + u64::from(duration.subsec_nanos())).cast_signed()
}
