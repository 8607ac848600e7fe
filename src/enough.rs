//! Tokens for libraries that take an [`enough::Stop`].

use enough::{Stop, StopReason};

use crate::{Error, Token};

/// A timeout is `TimedOut`, and any other stop is `Cancelled`. [`Token::check`] gives the full cause.
///
/// ```
/// use enough::{Stop, StopReason};
/// use hardstop::{Token, with_timeout};
/// use std::time::Duration;
///
/// fn decode(stop: impl Stop) -> Result<(), StopReason> {
///     stop.check()
/// }
///
/// let result = with_timeout(Duration::ZERO, || decode(Token::inherit()));
/// assert_eq!(result, Err(StopReason::TimedOut));
/// ```
impl Stop for Token {
    #[inline]
    fn check(&self) -> Result<(), StopReason> {
        Token::check(self).map_err(|cause| match cause {
            Error::Timeout(_) => StopReason::TimedOut,
            Error::Cancelled(_) | Error::Saturated(_) => StopReason::Cancelled,
        })
    }
}
