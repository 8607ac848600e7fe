//! Why a scope stopped or a call was refused.

use std::borrow::Cow;
use std::error::Error as StdError;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io, iter};

/// Why a scope stopped, or why a call was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A deadline passed, or a stream was idle for too long.
    #[error(transparent)]
    Timeout(Timeout),
    /// A token was cancelled.
    #[error(transparent)]
    Cancelled(Cancelled),
    /// A limit was reached, or the system refused a thread.
    #[error(transparent)]
    Saturated(Saturated),
}

impl Error {
    /// Finds the stop behind `error`, however it was wrapped.
    ///
    /// This follows `source()`, and also looks inside [`io::Error`] and `ureq::Error`, which keep
    /// what they wrap out of that chain.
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
            error
                .downcast_ref()
                .or(error.downcast_ref().map(Box::as_ref))
        })
    }

    pub(crate) fn cancelled(reason: Option<Cow<'static, str>>) -> Error {
        Error::Cancelled(Cancelled {
            reason: reason.map(Arc::new),
        })
    }

    pub(crate) fn saturated(resource: Resource, limit: usize) -> Error {
        Error::Saturated(Saturated { resource, limit })
    }
}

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
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Timeout {
    pub(crate) budget: Duration,
    pub(crate) location: &'static Location<'static>,
    pub(crate) idle: bool,
}

impl Timeout {
    /// The time that was allowed. For a deadline, the time that was left when it was set.
    pub fn budget(&self) -> Duration {
        self.budget
    }

    /// The line that set the limit.
    pub fn location(&self) -> &'static Location<'static> {
        self.location
    }

    /// Whether this was a stream's idle timeout, which leaves the scope live.
    pub fn is_idle(&self) -> bool {
        self.idle
    }
}

impl fmt::Display for Timeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (budget, location) = (self.budget, self.location);
        if self.idle {
            write!(f, "timed out: idle for {budget:?} (set at {location})")
        } else {
            write!(f, "timed out after {budget:?} (set at {location})")
        }
    }
}

impl StdError for Timeout {}

/// A cancel, with the reason that was given for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cancelled {
    reason: Option<Arc<Cow<'static, str>>>,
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
        let Some(reason) = self.reason() else {
            return Ok(());
        };
        f.write_str(": ")?;
        // The message ends up in logs, where a raw line break would forge a record.
        reason.chars().try_for_each(|c| match c.is_control() {
            true => write!(f, "{}", c.escape_debug()),
            false => write!(f, "{c}"),
        })
    }
}

impl StdError for Cancelled {}

/// A refusal for lack of room. A call that a pool refuses never started, so it is safe to retry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Saturated {
    resource: Resource,
    limit: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Resource {
    Helpers,
    CallsForKey,
    StuckForKey,
    Lookups,
    Thread(io::ErrorKind),
    Watchdog(io::ErrorKind),
}

impl Saturated {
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
