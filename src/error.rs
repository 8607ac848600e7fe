//! Why a scope stopped or a call was refused.

use std::borrow::Cow;
use std::error::Error as StdError;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io, iter};

use ref_cast::RefCast;

/// Why a scope stopped, or why a call was refused.
///
/// Its `source()` is a marker that reads "stopped by hardstop" or "refused by hardstop". That is how
/// [`Error::find`] finds it behind a wrapper that passes on only the source of what it holds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// A deadline passed, a stream was idle for too long, or a lease was not renewed.
    Timeout(Timeout),
    /// A token was cancelled.
    Cancelled(Cancelled),
    /// A limit was reached, or the system refused a thread.
    Saturated(Saturated),
}

/// An [`Error`] as its own source. Wrappers such as `#[error(transparent)]`, `Arc` and `io::Error`
/// leave what they hold out of the chain of sources, but they do pass this on.
#[derive(Debug, RefCast)]
#[repr(transparent)]
struct Marker(Error);

impl Error {
    /// Finds the stop behind `error`, however it was wrapped.
    ///
    /// This follows `source()`, and also looks inside [`io::Error`] and `ureq::Error`. It cannot see
    /// into a wrapper that keeps only the text, or that has no `source()`.
    ///
    /// ```
    /// use hardstop::Error;
    /// use std::{io, time::Duration};
    ///
    /// fn work() -> io::Result<()> {
    ///     Ok(hardstop::check()?)
    /// }
    ///
    /// let error = hardstop::with_timeout(Duration::ZERO, work).unwrap_err();
    /// assert!(matches!(Error::find(&error), Some(Error::Timeout(_))));
    /// ```
    pub fn find<'a>(error: &'a (dyn StdError + 'static)) -> Option<&'a Error> {
        iter::successors(Some(error), |error| wrapped_by(*error)).find_map(|error| {
            let marked = error.downcast_ref::<Marker>().map(|marker| &marker.0);
            marked.or(error.downcast_ref())
        })
    }

    /// What [`interrupt`](crate::interrupt) cut in order to end the work, such as `127.0.0.1:6379`.
    /// The text is for people to read. It plays no part when errors are compared.
    pub fn waiting_on(&self) -> Option<&str> {
        let waiting_on = match self {
            Error::Timeout(timeout) => &timeout.waiting_on,
            Error::Cancelled(cancelled) => &cancelled.waiting_on,
            Error::Saturated(_) => return None,
        };
        waiting_on.0.as_deref().map(String::as_str)
    }

    pub(crate) fn while_waiting_on(mut self, what: Option<String>) -> Error {
        let what = WaitingOn(what.map(Arc::new));
        match &mut self {
            Error::Timeout(timeout) => timeout.waiting_on = what,
            Error::Cancelled(cancelled) => cancelled.waiting_on = what,
            Error::Saturated(_) => {}
        }
        self
    }

    pub(crate) fn cancelled(reason: Option<Cow<'static, str>>) -> Error {
        Error::Cancelled(Cancelled {
            reason: reason.map(Arc::new),
            waiting_on: WaitingOn(None),
        })
    }

    pub(crate) fn saturated(resource: Resource, limit: usize) -> Error {
        Error::Saturated(Saturated { resource, limit })
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Error::Timeout(timeout) => timeout.fmt(f),
            Error::Cancelled(cancelled) => cancelled.fmt(f),
            Error::Saturated(saturated) => saturated.fmt(f),
        }
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(Marker::ref_cast(self))
    }
}

/// Says nothing that the error has said, since reports print every source in turn.
impl fmt::Display for Marker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Error::Saturated(_) => f.write_str("refused by hardstop"),
            _ => f.write_str("stopped by hardstop"),
        }
    }
}

impl StdError for Marker {}

fn wrapped_by<'a>(error: &'a (dyn StdError + 'static)) -> Option<&'a (dyn StdError + 'static)> {
    if let Some(error) = error.downcast_ref::<io::Error>() {
        return error.get_ref().map(|inner| inner as _);
    }
    #[cfg(feature = "client")]
    match error.downcast_ref() {
        Some(ureq::Error::Io(inner)) => return Some(inner),
        Some(ureq::Error::Other(inner)) => return Some(inner.as_ref()),
        _ => {}
    }
    error.source()
}

/// `Timeout` becomes `TimedOut`, `Saturated` becomes `ResourceBusy` and `Cancelled` becomes `Other`.
/// None becomes `Interrupted`, `WouldBlock` or `ConnectionAborted`, which callers retry.
/// [`Error::find`] gives the original back.
impl From<Error> for io::Error {
    fn from(error: Error) -> io::Error {
        let kind = match error {
            Error::Timeout(_) => io::ErrorKind::TimedOut,
            Error::Cancelled(_) => io::ErrorKind::Other,
            Error::Saturated(_) => io::ErrorKind::ResourceBusy,
        };
        io::Error::new(kind, error)
    }
}

/// A deadline that passed: how long it allowed, and which line set it.
#[derive(Clone, PartialEq, Eq)]
pub struct Timeout {
    budget_nanos: u64,
    location: &'static Location<'static>,
    kind: TimeoutKind,
    waiting_on: WaitingOn,
}

/// A whole word, like the other fields, because copying an error is much of what a stop costs.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u64)]
enum TimeoutKind {
    Deadline,
    Idle,
}

impl Timeout {
    pub(crate) fn after(budget: Duration, location: &'static Location<'static>) -> Timeout {
        Timeout {
            budget_nanos: u64::try_from(budget.as_nanos()).unwrap_or(u64::MAX),
            location,
            kind: TimeoutKind::Deadline,
            waiting_on: WaitingOn(None),
        }
    }

    pub(crate) fn idle(budget: Duration, location: &'static Location<'static>) -> Timeout {
        Timeout {
            kind: TimeoutKind::Idle,
            ..Timeout::after(budget, location)
        }
    }

    /// The time that was allowed. For a deadline, the time that was left when it was set.
    pub fn budget(&self) -> Duration {
        Duration::from_nanos(self.budget_nanos)
    }

    /// The line that set the limit.
    pub fn location(&self) -> &'static Location<'static> {
        self.location
    }

    /// Whether the limit was on time without progress: a [`Lease`](crate::Lease), or a stream's idle
    /// timeout, which leaves the scope live.
    pub fn is_idle(&self) -> bool {
        self.kind == TimeoutKind::Idle
    }
}

impl fmt::Display for Timeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (budget, location) = (self.budget(), self.location);
        if self.is_idle() {
            write!(f, "timed out: idle for {budget:?} (set at {location})")?;
        } else {
            write!(f, "timed out after {budget:?} (set at {location})")?;
        }
        self.waiting_on.fmt(f)
    }
}

impl fmt::Debug for Timeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Timeout")
            .field("budget", &self.budget())
            .field("location", self.location)
            .field("idle", &self.is_idle())
            .field("waiting_on", &self.waiting_on.0)
            .finish()
    }
}

impl StdError for Timeout {}

/// A cancel, with the reason that was given for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cancelled {
    reason: Option<Arc<Cow<'static, str>>>,
    waiting_on: WaitingOn,
}

impl Cancelled {
    /// What was passed to [`Token::cancel_with`](crate::Token::cancel_with), if anything.
    pub fn reason(&self) -> Option<&str> {
        self.reason.as_deref().map(Cow::as_ref)
    }
}

impl fmt::Display for Cancelled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("cancelled")?;
        if let Some(reason) = self.reason() {
            write!(f, ": {}", OneLine(reason))?;
        }
        self.waiting_on.fmt(f)
    }
}

impl StdError for Cancelled {}

/// What `interrupt` cut. It is no part of the cause, so any two are equal.
#[derive(Clone, Debug, Eq)]
struct WaitingOn(Option<Arc<String>>);

impl PartialEq for WaitingOn {
    fn eq(&self, _: &WaitingOn) -> bool {
        true
    }
}

impl fmt::Display for WaitingOn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Some(what) => write!(f, " while waiting on {}", OneLine(what)),
            None => Ok(()),
        }
    }
}

/// Users' text for a message. Messages end up in logs, where a raw line break would forge a record.
pub(crate) struct OneLine<'a>(pub(crate) &'a str);

impl fmt::Display for OneLine<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for character in self.0.chars() {
            if character.is_control() {
                write!(f, "{}", character.escape_debug())?;
            } else {
                write!(f, "{character}")?;
            }
        }
        Ok(())
    }
}

/// A refusal for lack of room. A call that a pool refuses never started, so it is safe to retry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Saturated {
    resource: Resource,
    limit: usize,
}

/// Which limit was reached, from [`Saturated::resource`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Resource {
    /// A pool's [`max_threads`](crate::PoolBuilder::max_threads), and its queue if it has one.
    Helpers,
    /// A pool's [`max_per_key`](crate::PoolBuilder::max_per_key).
    CallsForKey,
    /// A pool's [`max_stuck_per_key`](crate::PoolBuilder::max_stuck_per_key).
    StuckForKey,
    /// The names that a resolver looks up at once.
    Lookups,
    /// The system refused a thread, for this reason.
    Thread(io::ErrorKind),
    /// The system refused the watchdog thread, for this reason.
    Watchdog(io::ErrorKind),
}

impl Saturated {
    /// Which limit was reached.
    ///
    /// ```
    /// use hardstop::{Error, Pool, Resource};
    ///
    /// let pool = Pool::new(1);
    /// let _busy = pool.spawn(|| hardstop::sleep(std::time::Duration::MAX))?;
    /// let Err(Error::Saturated(refusal)) = pool.spawn(|| ()) else { panic!() };
    /// assert_eq!((refusal.resource(), refusal.limit()), (Resource::Helpers, 1));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn resource(&self) -> Resource {
        self.resource
    }

    /// The limit that was reached. If the system refused a thread, the number already running
    /// for that job.
    pub fn limit(&self) -> usize {
        self.limit
    }
}

impl fmt::Display for Saturated {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let limit = self.limit;
        f.write_str("saturated: ")?;
        match self.resource {
            Resource::Helpers => write!(f, "every helper is busy (max_threads is {limit})"),
            Resource::CallsForKey => {
                write!(f, "too many calls for this key (max_per_key is {limit})")
            }
            Resource::StuckForKey => write!(
                f,
                "too many helpers are stuck on this key (max_stuck_per_key is {limit})"
            ),
            Resource::Lookups => write!(f, "{limit} other names are being looked up"),
            Resource::Thread(kind) => write!(
                f,
                "the system refused a new thread, with {limit} running ({kind})"
            ),
            Resource::Watchdog(kind) => {
                write!(f, "the system refused the watchdog thread ({kind})")
            }
        }
    }
}

impl StdError for Saturated {}
