//! Arming, disarming and firing.

use std::sync::Arc;

use loom::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{MS, advance, explore};
use crate::scope::guarded;
use crate::{Error, Token, with_timeout};

#[test]
fn a_deadline_armed_as_the_watchdog_goes_to_sleep_fires() {
    explore(|| {
        let _far = Token::root().child_with_timeout(50 * MS);
        let near = Token::root().child_with_timeout(MS);
        advance(2 * MS);
        // The future never reads the clock, so only the watchdog can end this wait.
        assert!(matches!(block_on(near.stopped()), Error::Timeout(_)));
    });
}

#[test]
fn a_guard_that_returns_as_its_deadline_fires_is_killed_only_if_it_fails() {
    explore(|| {
        let killed = Arc::new(AtomicBool::new(false));
        let kill = killed.clone();
        let token = Token::root().child_with_timeout(MS);
        let mover = super::spawn(|| advance(2 * MS));
        let result = token.run(|| guarded(move |_| kill.store(true, Relaxed), || ()));
        assert_eq!(killed.load(Relaxed), result.is_err());
        mover.join().unwrap();
        block_on(token.stopped());
        assert_eq!(killed.load(Relaxed), result.is_err());
    });
}

#[test]
fn a_scope_that_was_left_does_not_stop_the_next() {
    explore(|| {
        with_timeout(MS, || ());
        advance(2 * MS);
        assert_eq!(with_timeout(50 * MS, crate::check), Ok(()));
    });
}

fn block_on(future: crate::WaitForStop) -> Error {
    use crate::primitives::{Signal, Time};
    use std::task::{Context, Poll, Wake};

    struct Woken(AtomicBool, Signal);
    impl Wake for Woken {
        fn wake(self: Arc<Self>) {
            // Not `store`, which loom does not order against a concurrent `swap`.
            self.0.swap(true, Relaxed);
            self.1.notify();
        }
    }
    let woken = Arc::new(Woken(AtomicBool::new(false), Signal::default()));
    let waker = woken.clone().into();
    let mut future = std::pin::pin!(future);
    loop {
        if let Poll::Ready(cause) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return cause;
        }
        woken
            .1
            .wait_until(Time::NEVER, || woken.0.swap(false, Relaxed));
    }
}
