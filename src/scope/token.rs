//! Scopes as values.

use std::borrow::Cow;
use std::fmt;
use std::panic::{Location, RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::cause::{Limit, When};
use super::node::{Context, Node};
use super::{WaitForStop, block_on, with_current};
use crate::error::Error;
use crate::primitives::Time;
use crate::watchdog::Clock;

/// A scope as a value: send it to another thread, or cancel it from one.
///
/// Clones name the same scope. Dropping a token cancels nothing.
///
/// ```
/// use hardstop::{Error, Token};
/// use std::{thread, time::Duration};
///
/// let token = Token::root();
/// let result = thread::scope(|threads| {
///     threads.spawn(|| token.cancel_with("the user left"));
///     token.run(|| hardstop::sleep(Duration::from_secs(3600)))
/// });
/// assert!(matches!(result, Err(Error::Cancelled(_))));
/// ```
#[derive(Clone)]
pub struct Token(pub(super) Arc<Node>);

// No user code runs under a node's lock, so a panic cannot leave one half changed.
impl UnwindSafe for Token {}
impl RefUnwindSafe for Token {}

impl Token {
    /// A scope with no parent and no deadline. Only a cancel stops it.
    pub fn root() -> Token {
        with_current(|current| Token(Node::without_deadline(None, current.context())))
    }

    /// A child of the current scope. It keeps that scope's deadline and ancestors after the scope
    /// has been left.
    ///
    /// ```
    /// use hardstop::Token;
    /// use std::{thread, time::Duration};
    ///
    /// let token = hardstop::with_timeout(Duration::from_millis(10), Token::inherit);
    /// let worker = thread::spawn(move || token.run(|| hardstop::sleep(Duration::MAX)));
    /// assert!(worker.join().unwrap().is_err());
    /// ```
    pub fn inherit() -> Token {
        with_current(|current| Token(Node::without_deadline(current.node(), current.context())))
    }

    /// A scope that stops when this one does, and can be cancelled by itself.
    pub fn child(&self) -> Token {
        let parent = Some(self.0.clone());
        Token(Node::without_deadline(parent, self.context_for_child()))
    }

    /// A child that also stops after `timeout`.
    #[track_caller]
    pub fn child_with_timeout(&self, timeout: Duration) -> Token {
        let parent = Some(self.0.clone());
        Token::limited(parent, self.context_for_child(), When::After(timeout))
    }

    /// A child that also stops at `deadline`.
    #[track_caller]
    pub fn child_with_deadline(&self, deadline: Instant) -> Token {
        let parent = Some(self.0.clone());
        Token::limited(parent, self.context_for_child(), When::At(deadline))
    }

    /// Runs `work` under both this token and the current scope.
    pub fn run<T>(&self, work: impl FnOnce() -> T) -> T {
        with_current(|current| {
            // The work that this thread is running is held up too, so its tag wins.
            let tag = self.0.tag().filter(|_| current.tag.borrow().is_none());
            let _tagged = tag.map(|tag| current.set_tag(tag));
            let _frame = current.enter(match current.node() {
                Some(outer) => Node::join(outer, &self.0),
                None => self.0.clone(),
            });
            work()
        })
    }

    /// Runs `work` under this token alone.
    ///
    /// Use it in rayon and other work stealers, where a thread may pick up your job while it is
    /// inside somebody else's scope.
    pub fn run_isolated<T>(&self, work: impl FnOnce() -> T) -> T {
        with_current(|current| {
            let _tagged = self.0.tag().map(|tag| current.set_tag(tag));
            let _interrupt = current.switch_interrupt(None);
            let _frame = current.isolate(Some(self.0.clone()));
            work()
        })
    }

    /// Stops this scope. On return, every check below it fails. A scope that has already stopped
    /// keeps its first cause.
    pub fn cancel(&self) {
        self.stop(Error::cancelled(None));
    }

    /// Like [`cancel`](Token::cancel), with a reason for the error to carry.
    pub fn cancel_with(&self, reason: impl Into<Cow<'static, str>>) {
        self.stop(Error::cancelled(Some(reason.into())));
    }

    /// A guard that cancels this token when it is dropped.
    ///
    /// ```
    /// let token = hardstop::Token::root();
    /// drop(token.cancel_on_drop());
    /// assert!(token.is_stopped());
    /// ```
    pub fn cancel_on_drop(&self) -> CancelGuard {
        CancelGuard(Some(self.clone()))
    }

    /// Fails once this token has stopped. The current scope plays no part.
    ///
    /// # Errors
    ///
    /// The first cause of the stop.
    #[inline]
    pub fn check(&self) -> Result<(), Error> {
        self.0.check()
    }

    /// Whether [`check`](Token::check) would fail.
    #[inline]
    pub fn is_stopped(&self) -> bool {
        self.0.is_stopped()
    }

    /// The tightest deadline of this token and its ancestors.
    pub fn deadline(&self) -> Option<Instant> {
        self.0.limit.at.instant()
    }

    /// Blocks until this token or the current scope stops, and returns the cause.
    ///
    /// ```
    /// use hardstop::{Error, Token};
    /// use std::time::Duration;
    ///
    /// let token = Token::root().child_with_timeout(Duration::from_millis(5));
    /// assert!(matches!(token.wait(), Error::Timeout(_)));
    /// ```
    pub fn wait(&self) -> Error {
        self.run(|| block_on(&Arc::default(), Time::NEVER, || false))
            .expect_err("only a stop ends this wait")
    }

    /// A future that yields the cause when this token stops. It works on any executor.
    ///
    /// ```
    /// use std::task::{Context, Waker};
    ///
    /// let token = hardstop::Token::root();
    /// let mut stopped = std::pin::pin!(token.stopped());
    /// let mut context = Context::from_waker(Waker::noop());
    /// assert!(stopped.as_mut().poll(&mut context).is_pending());
    /// token.cancel();
    /// assert!(stopped.poll(&mut context).is_ready());
    /// ```
    pub fn stopped(&self) -> WaitForStop {
        WaitForStop::new(self.clone())
    }

    pub(crate) fn root_on(clock: &Clock) -> Token {
        let (clock, tag) = (clock.clone(), super::tag());
        Token(Node::without_deadline(None, Context { clock, tag }))
    }

    /// The current scope itself, if there is one.
    pub(crate) fn current() -> Option<Token> {
        with_current(|current| current.node()).map(Token)
    }

    /// `Token::inherit().child_with_timeout(timeout)`, as one node.
    #[track_caller]
    pub(crate) fn inherit_with_timeout(timeout: Duration) -> Token {
        let location = Location::caller();
        with_current(|current| {
            let context = current.untagged_context();
            let now = context.clock.now();
            let limit = Limit::new(When::After(timeout), now, location);
            // A pending deadline that comes later could never stop this token.
            let parent = if now < limit.at && limit.at < current.deadline() {
                current.top()
            } else {
                current.node()
            };
            Token(Node::with_deadline(parent, context, limit, now))
        })
    }

    /// Like `cancel`, for a scope whose work is over. It is left out of the stats and the traces.
    #[cfg(feature = "server")]
    pub(crate) fn cancel_uncounted(&self) {
        if self.is_live() {
            self.0.with_links(|links| links.was_reported = true);
        }
        let (cause, at) = (Error::cancelled(None), self.0.clock().now());
        self.0.stop_first(super::cause::Stop { cause, at }, false);
    }

    /// How long ago it stopped, on its own clock.
    pub(crate) fn stopped_for(&self) -> Option<Duration> {
        let now = self.0.clock().now();
        self.0.expire_if_due(now);
        self.0.stop().map(|stop| now.since(stop.at))
    }

    pub(crate) fn stop(&self, cause: Error) {
        self.0.cancel(cause);
    }

    /// Like `check`, but it reads the clock and does not wait for the watchdog.
    pub(crate) fn check_now(&self) -> Result<(), Error> {
        self.0.check_now()
    }

    /// Only reads atomics, so unlike `check` it may be called under a lock.
    #[inline]
    pub(crate) fn is_live(&self) -> bool {
        self.0.is_live()
    }

    /// When a timed wait in the kernel should end. A manual clock's deadline is no such time.
    pub(crate) fn system_deadline(&self) -> Time {
        if self.0.shape.has_manual_clock() {
            return Time::NEVER;
        }
        self.0.limit.at
    }

    #[inline(always)]
    #[track_caller]
    fn limited(parent: Option<Arc<Node>>, context: Context, when: When) -> Token {
        let now = context.clock.now();
        let limit = Limit::new(when, now, Location::caller());
        Token(Node::with_deadline(parent, context, limit, now))
    }

    /// This token's manual clock wins over the thread's, and the thread's tag over this token's.
    #[inline(always)]
    fn context_for_child(&self) -> Context {
        let mut context = with_current(|current| current.context());
        if self.0.shape.has_manual_clock() {
            context.clock = self.0.clock();
        }
        context.tag = context.tag.or_else(|| self.0.tag());
        context
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token")
            .field("deadline", &self.deadline())
            .field("stopped", &self.0.stop().map(|stop| stop.cause))
            .finish()
    }
}

/// Cancels a token when it is dropped. From [`Token::cancel_on_drop`].
#[derive(Debug)]
#[must_use = "dropping the guard cancels the token at once"]
pub struct CancelGuard(Option<Token>);

impl CancelGuard {
    /// Drops the guard without cancelling.
    pub fn disarm(mut self) {
        self.0 = None;
    }
}

impl Drop for CancelGuard {
    fn drop(&mut self) {
        if let Some(token) = &self.0 {
            token.cancel();
        }
    }
}
