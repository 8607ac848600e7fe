//! Guarded calls, sleeps and wakers, against the stop that ends them.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use loom::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{Event, MS, advance, explore, reach, spawn, spawn_with, until_stopped, word, words};
use crate::scope::{Action, guarded};
use crate::{Error, Token, WaitForStop, sleep};

struct Kill<F>(F);

impl<F: Fn() + Send + Sync> Action for Kill<F> {
    fn stopped(&self, _: &Error) {
        self.0();
    }
}

fn kill_with(kill: impl Fn() + Send + Sync + 'static) -> Arc<dyn Action> {
    Arc::new(Kill(kill))
}

/// Runs a guarded call under `token`. Once `afterwards` has returned, the stop is over.
fn guard_against(token: &Token, afterwards: impl FnOnce()) -> String {
    let killed = Arc::new(AtomicBool::new(false));
    let kill = killed.clone();
    let result = token.run(|| guarded(kill_with(move || kill.store(true, Relaxed)), || ()));
    assert_eq!(killed.load(Relaxed), result.is_err(), "on return");
    afterwards();
    assert_eq!(killed.load(Relaxed), result.is_err(), "later");
    word(&result)
}

#[test]
fn a_guard_that_returns_as_it_is_cancelled_is_killed_only_if_it_fails() {
    reach(words(["ok", "cancelled"]), || {
        let token = Token::root();
        let canceller = spawn_with(&token, |token| token.cancel());
        guard_against(&token, || canceller.join().unwrap())
    });
}

#[test]
fn a_guard_that_returns_as_its_deadline_fires_is_killed_only_if_it_fails() {
    reach(words(["ok", "timeout"]), || {
        let token = Token::root().child_with_timeout(MS);
        let mover = spawn(|| advance(2 * MS));
        guard_against(&token, || {
            mover.join().unwrap();
            until_stopped(&token);
        })
    });
}

#[test]
fn the_watchdog_kills_a_guarded_call_that_is_blocked() {
    explore(|| {
        let token = Token::root().child_with_timeout(MS);
        let killed = Event::default();
        let switch = killed.clone();
        advance(2 * MS);
        let result = token.run(|| guarded(kill_with(move || switch.set()), || killed.wait()));
        assert_eq!(word(&result), "timeout");
    });
}

#[test]
fn a_cancel_ends_a_sleep_that_is_beginning() {
    explore(|| {
        let root = Token::root();
        let canceller = spawn_with(&root, |root| root.cancel());
        assert_eq!(word(&root.child().run(|| sleep(MS))), "cancelled");
        canceller.join().unwrap();
    });
}

#[test]
fn two_waiters_both_hear_of_a_cancel() {
    explore(|| {
        let token = Token::root();
        let waiters = [(); 2].map(|()| spawn_with(&token, |token| token.wait()));
        token.cancel();
        for waiter in waiters {
            assert_eq!(Err(waiter.join().unwrap()), token.check());
        }
    });
}

struct Alarm(Event);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        let thread = loom::thread::current();
        assert_ne!(thread.name(), Some("hardstop-watchdog"));
        self.0.set();
    }
}

/// Polls with a new waker. If the future is pending, gives the event that this waker sets.
fn poll(future: &mut WaitForStop) -> Result<Error, Event> {
    let woken = Event::default();
    let waker = Waker::from(Arc::new(Alarm(woken.clone())));
    match Pin::new(future).poll(&mut Context::from_waker(&waker)) {
        Poll::Ready(cause) => Ok(cause),
        Poll::Pending => Err(woken),
    }
}

/// Says whether the future had to be woken.
fn finish(mut future: WaitForStop) -> bool {
    let Err(woken) = poll(&mut future) else {
        return false;
    };
    woken.wait();
    assert!(poll(&mut future).is_ok(), "woken before the stop");
    true
}

#[test]
fn a_waker_registered_during_a_cancel_is_called() {
    reach([false, true], || {
        let root = Token::root();
        let canceller = spawn_with(&root, |root| root.cancel());
        let was_woken = finish(root.child().stopped());
        canceller.join().unwrap();
        was_woken
    });
}

#[test]
fn a_waker_replaced_during_a_cancel_is_the_one_called() {
    reach([false, true], || {
        let token = Token::root();
        let mut future = token.stopped();
        assert!(poll(&mut future).is_err());
        let canceller = spawn_with(&token, |token| token.cancel());
        let was_woken = finish(future);
        canceller.join().unwrap();
        was_woken
    });
}

/// The second waker may be queued just as the thread that calls them runs out of work.
#[test]
fn deadlines_call_their_wakers_off_the_watchdog() {
    explore(|| {
        let mut futures = [MS, 2 * MS].map(|it| Token::root().child_with_timeout(it).stopped());
        let woken = futures.each_mut().map(|future| poll(future).unwrap_err());
        advance(3 * MS);
        woken.iter().for_each(Event::wait);
    });
}
