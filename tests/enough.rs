//! Tokens as `enough::Stop`.

#![cfg(feature = "enough")]

use std::time::Duration;

use enough::{Stop, StopReason};
use hardstop::Token;

#[test]
fn a_token_tells_a_timeout_from_a_cancel() {
    let token = Token::root();
    let (live, expired): (&dyn Stop, &dyn Stop) =
        (&token, &token.child_with_timeout(Duration::ZERO));
    assert_eq!(live.check(), Ok(()));
    token.cancel();
    assert_eq!(live.check(), Err(StopReason::Cancelled));
    assert_eq!(expired.check(), Err(StopReason::TimedOut));
}
