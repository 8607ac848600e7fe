//! Scopes as values.

mod support;

use std::pin::pin;
use std::sync::{Arc, Barrier, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::Duration;

use hardstop::testing::Clock;
use hardstop::{Token, check, deadline, sleep, with_timeout};
use support::*;

#[test]
fn a_cancel_reaches_everything_below_and_nothing_above() {
    let root = Token::root();
    let (branch, sibling) = (root.child(), root.child());
    let leaves = [branch.child(), branch.child_with_timeout(HOUR).child()];
    branch.cancel_with("first");
    branch.cancel_with("second");
    for token in leaves.iter().chain([&branch, &branch.child()]) {
        assert_eq!(cancelled(token.check()).unwrap(), "first");
    }
    assert_eq!((root.check(), sibling.check()), (Ok(()), Ok(())));
}

#[test]
fn a_child_keeps_its_ancestors_after_they_are_dropped() {
    let root = Token::root();
    let leaf = root.child().child().child();
    assert_eq!(leaf.check(), Ok(()));
    root.cancel();
    assert_eq!(cancelled(leaf.check()), None);
}

#[test]
fn when_cancel_returns_a_check_on_another_thread_fails() {
    let (root, gate) = (Token::root(), Barrier::new(2));
    thread::scope(|threads| {
        threads.spawn(|| {
            root.child().child().run(|| {
                assert_eq!(check(), Ok(()));
                gate.wait();
                gate.wait();
                cancelled(check());
            });
        });
        gate.wait();
        root.cancel();
        gate.wait();
    });
}

#[test]
fn a_cancel_wakes_a_sleeper_and_a_waiter() {
    let token = Token::root();
    thread::scope(|threads| {
        let sleeper = threads.spawn(|| token.run(|| sleep(HOUR)));
        let waiter = threads.spawn(|| token.child().wait());
        thread::sleep(10 * MS);
        token.cancel();
        assert_eq!(sleeper.join().unwrap(), Err(waiter.join().unwrap()));
    });
}

#[test]
fn a_wait_also_ends_with_the_current_scope_and_leaves_the_token_live() {
    let token = Token::root();
    timeout(Err::<(), _>(ends_after(5 * MS, || {
        with_timeout(5 * MS, || token.wait())
    })));
    assert_eq!(token.check(), Ok(()));
}

#[test]
fn an_inherited_token_outlives_its_scope_with_its_deadline_and_ancestors() {
    let clock = Clock::new();
    let (a, b) = clock.run(|| (Token::root(), Token::root()));
    let inherit = |a: &Token, b: &Token| a.run(|| b.run(|| with_timeout(HOUR, Token::inherit)));
    let [timed, via_a, via_b] = [(&a.child(), &b.child()), (&a, &b.child()), (&a.child(), &b)]
        .map(|(a, b)| (inherit(a, b), a.clone(), b.clone()));
    assert_eq!(timed.0.deadline(), Some(clock.now() + HOUR));

    clock.advance(HOUR - MS);
    via_a.2.cancel_with("inner");
    via_b.1.cancel_with("outer");
    assert_eq!(cancelled(via_a.0.check()).unwrap(), "inner");
    assert_eq!(cancelled(via_b.0.check()).unwrap(), "outer");
    assert_eq!(timed.0.check(), Ok(()));
    clock.advance(MS);
    assert_eq!(timeout(timed.0.check()).budget(), HOUR);
}

#[test]
fn the_watchdog_fires_a_token_that_nobody_waits_for() {
    let token = ends_after(10 * MS, || {
        let token = with_timeout(10 * MS, Token::inherit);
        eventually(|| token.is_stopped());
        token
    });
    assert_eq!(timeout(token.check()).budget(), 10 * MS);
}

#[test]
fn run_adds_a_token_and_run_isolated_replaces_the_scope() {
    let token = Token::root().child_with_timeout(HOUR);
    with_timeout(Duration::ZERO, || {
        timeout(token.run(check));
        assert_eq!(
            token.run_isolated(|| (check(), deadline())),
            (Ok(()), token.deadline())
        );
        timeout(check());
    });
    assert_eq!(token.check(), Ok(()));
    assert_eq!(
        with_timeout(2 * HOUR, || token.run(deadline)),
        token.deadline()
    );
}

#[test]
fn a_token_that_was_left_no_longer_stops_the_thread_until_it_is_entered_again() {
    let token = Token::root();
    assert_eq!(token.run(check), Ok(()));
    token.cancel();
    assert_eq!(check(), Ok(()));
    cancelled(token.run(check));
    assert_eq!(check(), Ok(()));
}

#[test]
fn a_guard_cancels_unless_it_is_disarmed() {
    let token = Token::root();
    token.cancel_on_drop().disarm();
    assert_eq!(token.check(), Ok(()));
    drop(token.cancel_on_drop());
    cancelled(token.check());
}

#[test]
fn a_chain_of_100_000_is_cancelled_and_dropped_without_recursion() {
    let small_stack = thread::Builder::new().stack_size(128 << 10);
    let run = small_stack.spawn(|| {
        let root = Token::root();
        let child = (0..100_000).fold(root.clone(), |token, _| token.child());
        let join = |token: Token, _| Token::root().run(|| token.run(Token::inherit));
        let leaf = (0..50_000).fold(child, join);
        root.cancel();
        cancelled(leaf.check());
    });
    run.unwrap().join().unwrap();
}

/// Calls a function when it is woken.
struct OnWake<F>(F);

impl<F: Fn()> Wake for OnWake<F> {
    fn wake(self: Arc<Self>) {
        self.0();
    }
}

fn waker(on_wake: impl Fn() + Send + Sync + 'static) -> Waker {
    Arc::new(OnWake(on_wake)).into()
}

#[test]
fn the_future_calls_only_its_latest_waker() {
    let (token, (sender, woken)) = (Token::root(), mpsc::channel());
    let mut future = pin!(token.stopped());
    for number in 0..3 {
        let sender = sender.clone();
        let waker = waker(move || sender.send(number).unwrap());
        assert!(
            future
                .as_mut()
                .poll(&mut Context::from_waker(&waker))
                .is_pending()
        );
    }
    token.cancel();
    assert_eq!(woken.try_iter().collect::<Vec<_>>(), [2]);
    let ready = future.poll(&mut Context::from_waker(Waker::noop()));
    assert_eq!(ready, Poll::Ready(token.wait()));
}

#[test]
fn a_waker_that_blocks_does_not_hold_up_the_watchdog() {
    let (gate, (sender, names)) = (Gate::default(), mpsc::channel());
    let waker = waker({
        let gate = gate.clone();
        move || {
            sender
                .send(thread::current().name().map(str::to_owned))
                .unwrap();
            gate.pass();
        }
    });
    // On a loaded machine a short deadline may pass before the waker is in place.
    let _future = (1..).find_map(|attempt| {
        let mut future = Box::pin(
            Token::root()
                .child_with_timeout(attempt * 10 * MS)
                .stopped(),
        );
        let poll = future.as_mut().poll(&mut Context::from_waker(&waker));
        poll.is_pending().then_some(future)
    });
    assert_ne!(names.recv().unwrap().unwrap(), "hardstop-watchdog");

    let later = Token::root().child_with_timeout(10 * MS);
    eventually(|| later.is_stopped());
    gate.open();
}

#[test]
fn a_waker_may_panic_or_use_the_token_without_harming_the_others() {
    let (token, (sender, woken)) = (Token::root(), mpsc::channel());
    let inner = token.clone();
    let wakers = [
        waker(|| panic!("planned waker panic")),
        waker(move || {
            inner.cancel();
            sender.send(inner.child().run(check)).unwrap();
        }),
    ];
    let _futures = wakers.map(|waker| {
        let mut future = Box::pin(token.stopped());
        assert!(
            future
                .as_mut()
                .poll(&mut Context::from_waker(&waker))
                .is_pending()
        );
        future
    });
    logged("");
    token.cancel();
    cancelled(woken.try_recv().unwrap());
    assert_eq!(logged("planned waker panic").len(), 1);
}

#[test]
fn a_cancel_in_the_tick_that_fires_has_one_outcome_and_is_counted_once() {
    in_own_process(|| {
        let (mut timeouts, mut cancels) = (0, 0);
        for round in 0..2000 {
            let token = Token::root().child_with_timeout(Duration::from_micros(50));
            let (child, deadline) = (token.child(), token.deadline().unwrap());
            let cancel_at = deadline - Duration::from_micros(5) + Duration::from_nanos(round * 20);
            while std::time::Instant::now() < cancel_at {}
            token.cancel();
            assert_eq!(token.check(), child.check());
            match token.wait() {
                hardstop::Error::Timeout(_) => timeouts += 1,
                _ => cancels += 1,
            }
        }
        let stats = hardstop::stats();
        assert_eq!((stats.timeouts, stats.cancels), (timeouts, cancels));
    });
}

#[test]
fn links_that_can_still_stop_a_long_chain_are_kept() {
    let extend = |token: &Token| (0..200).fold(token.clone(), |token, _| token.child());
    let clock = hardstop::testing::Clock::new();
    let start = extend(&clock.run(Token::root));

    let held = start.child();
    let below_held = extend(&held);
    let below_deadline = extend(&start.child_with_timeout(HOUR));
    let below_lease = extend(start.run(|| hardstop::Lease::new(2 * HOUR)).token());

    held.cancel();
    cancelled(below_held.check());
    clock.advance(HOUR);
    assert_eq!(timeout(below_deadline.check()).budget(), HOUR);
    assert_eq!(below_lease.check(), Ok(()));
    clock.advance(HOUR);
    assert!(timeout(below_lease.check()).is_idle());
    assert_eq!(start.check(), Ok(()));
}
