//! A deadline that moves.
//!
//! Renewing only writes `expires_at`. The timer stays where it is, and when it fires before that
//! time it is set again.
//!
//! Invariant: `expires_at` only grows, until one exchange inverts its bits, and that exchange fails
//! if a renewal came first. So a renewal that returned `Ok` is always good for a whole period. No
//! expiry is negative, so an inverted one is overdue at any time, and still says when it was.

use std::fmt;
use std::panic::{Location, RefUnwindSafe, UnwindSafe};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::Token;
use super::cause::Stop;
use super::node::Node;
use crate::error::{Error, Timeout};
use crate::primitives::Time;
use crate::primitives::atomic::AtomicI64;
use crate::watchdog::{Clock, Fire, Key};

/// A scope that stops once a whole period passes with no renewal: "give up after a minute without
/// progress".
///
/// It is a child of the scope that it was made in. Clones name the same lease, and dropping one
/// cancels nothing.
///
/// ```
/// use hardstop::{Error, Lease, testing::Clock};
/// use std::time::Duration;
///
/// let (clock, minute) = (Clock::new(), Duration::from_secs(60));
/// let lease = clock.run(|| Lease::new(minute));
/// lease.token().run(|| {
///     for _step in 0..100 {
///         clock.advance(minute / 2); // ...one step of the work...
///         lease.renew()?;
///     }
///     clock.advance(minute); // ...a step that hangs...
///     assert!(matches!(hardstop::check(), Err(Error::Timeout(it)) if it.is_idle()));
///     Ok::<(), Error>(())
/// })?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Lease {
    token: Token,
    timer: Arc<LeaseTimer>,
}

// No user code runs while a lease changes, so a panic cannot leave one half changed.
impl UnwindSafe for Lease {}
impl RefUnwindSafe for Lease {}

/// The lease's node keeps this alive, so the token expires even if the lease has been dropped.
pub(super) struct LeaseTimer {
    node: Weak<Node>,
    clock: Clock,
    period: Duration,
    location: &'static Location<'static>,
    /// A [`Time`].
    expires_at: AtomicI64,
    key: AtomicU32,
}

impl Lease {
    /// A lease whose first period begins now. A zero period is stopped from the start, and
    /// `Duration::MAX` never stops.
    #[track_caller]
    pub fn new(period: Duration) -> Lease {
        let token = Token::inherit();
        let clock = token.0.clock();
        let timer = Arc::new(LeaseTimer {
            node: Arc::downgrade(&token.0),
            period,
            location: Location::caller(),
            expires_at: AtomicI64::new(clock.now().plus(period).0),
            key: AtomicU32::new(Key::NONE.0),
            clock,
        });
        if timer.expires_at() != Time::NEVER {
            let kept = Some(timer.clone());
            token.0.with_links(|links| links.extras().lease = kept);
            timer.expire_or_wait();
        }
        Lease { token, timer }
    }

    /// Begins a new period. It takes no lock, so call it at every sign of progress.
    ///
    /// # Errors
    ///
    /// The cause, if the lease has stopped or its period has run out. It then stays stopped.
    #[inline]
    pub fn renew(&self) -> Result<(), Error> {
        let timer = &self.timer;
        let now = timer.clock.now();
        let renewed = now.plus(timer.period).0;
        let extend = |expiry: i64| (now.0 < expiry).then_some(expiry.max(renewed));
        if timer
            .expires_at
            .fetch_update(Relaxed, Relaxed, extend)
            .is_err()
        {
            timer.try_expire(now);
        }
        self.token.0.expire_if_due(now);
        self.token.check()
    }

    /// The lease as a scope, to [`run`](Token::run) work under or to cancel. Its
    /// [`deadline`](Token::deadline) leaves the lease out, since that can move.
    pub fn token(&self) -> &Token {
        &self.token
    }
}

impl LeaseTimer {
    fn expires_at(&self) -> Time {
        Time(self.expires_at.load(Relaxed))
    }

    /// Stops the lease if its period has run out, and otherwise sets the timer for that moment.
    pub(super) fn expire_or_wait(self: &Arc<Self>) {
        let Some(node) = self.node.upgrade().filter(|node| node.is_live()) else {
            return;
        };
        let Some(expiry) = self.try_expire(self.clock.now()) else {
            return;
        };
        match self.clock.schedule(expiry, Arc::<Self>::downgrade(self)) {
            Ok(key) => self.key.store(key.0, Relaxed),
            Err(no_watchdog) => node.cancel(no_watchdog),
        }
    }

    /// Stops the lease if it is overdue at `now`. If it is not, returns when it will be.
    #[cold]
    fn try_expire(&self, now: Time) -> Option<Time> {
        match self.lapse(now) {
            Ok(stop) => {
                // Even if another thread is stopping it, this one must not go on before that is done.
                self.node.upgrade()?.stop_first(stop, true);
                None
            }
            Err(expiry) => Some(expiry),
        }
    }

    /// The lease's own stop, if that came before `time`. This takes no lock.
    #[cold]
    pub(super) fn stop_before(&self, time: Time) -> Option<Stop> {
        self.lapse(time).ok().filter(|stop| stop.at < time)
    }

    /// The lease's stop if it is overdue at `time`, after which it cannot be renewed. Otherwise its
    /// expiry.
    fn lapse(&self, time: Time) -> Result<Stop, Time> {
        let invert = |expiry: i64| (0..=time.0).contains(&expiry).then_some(!expiry);
        let (Ok(seen) | Err(seen)) = self.expires_at.fetch_update(Relaxed, Relaxed, invert);
        if seen >= 0 && time.0 < seen {
            return Err(Time(seen));
        }
        let at = Time(seen.max(!seen));
        let cause = Error::Timeout(Timeout::idle(self.period, self.location));
        Ok(Stop { cause, at })
    }
}

impl Fire for LeaseTimer {
    fn fire(self: Arc<Self>) {
        self.expire_or_wait();
    }
}

impl Drop for LeaseTimer {
    fn drop(&mut self) {
        let key = Key(*self.key.get_mut());
        // If the key was reused by another dead timer, removing that one does no harm.
        self.clock.unschedule(key, |it| it.strong_count() == 0);
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease")
            .field("period", &self.timer.period)
            .field("token", &self.token)
            .finish()
    }
}
