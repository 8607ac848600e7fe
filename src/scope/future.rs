//! A stop as a future.

use std::pin::Pin;
use std::task::{Context, Poll};

use super::Token;
use super::watchers::{Place, Watcher};
use crate::error::Error;

/// Yields the cause when a token stops. From [`Token::stopped`].
///
/// A cancel calls the waker on the cancelling thread. A deadline calls it on a thread that all
/// wakers share, or on one of yours that notices the deadline first, and never on the watchdog.
#[derive(Debug)]
#[must_use = "futures do nothing unless polled"]
pub struct WaitForStop {
    token: Token,
    place: Option<Place>,
}

impl WaitForStop {
    pub(super) fn new(token: Token) -> WaitForStop {
        WaitForStop { token, place: None }
    }
}

impl Future for WaitForStop {
    type Output = Error;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Error> {
        let mut watcher = Watcher::Waker(Some(context.waker().clone()));
        match self.place {
            Some(place) => self.token.0.swap_watcher(place, &mut watcher),
            None => self.place = self.token.0.watch(watcher),
        }
        // After registering: a stop that refused the waker is visible, and a later one calls it.
        self.token.check().err().map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for WaitForStop {
    fn drop(&mut self) {
        if let Some(place) = self.place {
            self.token.0.unwatch(place);
        }
    }
}
