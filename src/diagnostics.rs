//! What the crate tells its users' logs and traces. Loggers and subscribers are user code, so
//! nothing here may be called on the watchdog or under an internal lock.

use std::fmt;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::error::Error;
use crate::panics;
use crate::primitives::now;

/// The shortest time between two warnings of one kind.
const WARNING_INTERVAL: Duration = Duration::from_secs(1);

/// One kind of warning, which is logged at a bounded rate.
#[derive(Debug)]
pub(crate) struct Warning {
    /// A `Time`, before which nothing is logged.
    quiet_until: AtomicI64,
    suppressed: AtomicU64,
}

impl Warning {
    pub(crate) const fn new() -> Warning {
        Warning {
            quiet_until: AtomicI64::new(i64::MIN),
            suppressed: AtomicU64::new(0),
        }
    }

    /// Logs `message`, unless another was logged less than a second ago. Never unwinds.
    pub(crate) fn log(&self, message: fmt::Arguments<'_>) {
        let now = now();
        let next = now.plus(WARNING_INTERVAL).0;
        let take_turn = |quiet_until: i64| (quiet_until <= now.0).then_some(next);
        let turn = self.quiet_until.fetch_update(Relaxed, Relaxed, take_turn);
        if turn.is_err() {
            self.suppressed.fetch_add(1, Relaxed);
            return;
        }
        let suppressed = self.suppressed.swap(0, Relaxed);
        panics::contain("the logger", || {
            if suppressed == 0 {
                log::warn!(target: "hardstop", "{message}");
            } else {
                log::warn!(target: "hardstop", "{message} ({suppressed} more were not logged)");
            }
        });
    }
}

/// A `tracing` span, to carry to another thread. Without that feature it is empty and does nothing.
///
/// Dropping one may call the subscriber, so it is user code too.
#[derive(Clone, Debug)]
pub(crate) struct Span {
    #[cfg(feature = "tracing")]
    span: tracing::Span,
    /// The caller's subscriber may be set for its thread alone.
    #[cfg(feature = "tracing")]
    subscriber: tracing::Dispatch,
}

impl Span {
    /// The span that the calling thread is in.
    #[inline]
    pub(crate) fn current() -> Span {
        Span {
            #[cfg(feature = "tracing")]
            span: tracing::Span::current(),
            #[cfg(feature = "tracing")]
            subscriber: tracing::dispatcher::get_default(tracing::Dispatch::clone),
        }
    }

    /// Runs `work` inside the span.
    #[inline]
    pub(crate) fn in_scope<T>(&self, work: impl FnOnce() -> T) -> T {
        #[cfg(feature = "tracing")]
        if !self.subscriber.is::<tracing::subscriber::NoSubscriber>() {
            return tracing::dispatcher::with_default(&self.subscriber, || {
                self.span.in_scope(work)
            });
        }
        work()
    }
}

/// Records a stop as a `tracing` event, in the span of the code that is the first to see it.
#[cfg(feature = "tracing")]
pub(crate) fn record_stop(cause: &Error) {
    if crate::watchdog::dispatch::may_run_user_code() {
        let record = || tracing::info!(target: "hardstop", %cause, "scope stopped");
        panics::contain("the tracing subscriber", record);
    }
}

#[cfg(not(feature = "tracing"))]
pub(crate) fn record_stop(_: &Error) {}
