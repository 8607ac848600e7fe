//! A blocked call that is listed in its thread's slot, against the timer and the cancel that must
//! find it there. The work waits to be woken, so a call that is missed is a deadlock.

use std::sync::Arc;
use std::time::Duration;

use loom::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{Event, MS, advance, explore, reach, spawn, spawn_with, word, words};
use crate::interrupt::cut::Outcome;
use crate::interrupt::in_place::Cutter;
use crate::process::exit;
use crate::scope::{Action, HookKind, guarded, hooked, own_wait};
use crate::{Error, Token, check, shield, with_timeout};

/// Records the cause that it was killed for.
#[derive(Default)]
struct Kill {
    done: Event,
    cause: std::sync::OnceLock<Error>,
}

impl Action for Kill {
    fn stopped(&self, cause: &Error) {
        assert!(self.cause.set(cause.clone()).is_ok(), "killed twice");
        self.done.set();
    }
}

/// Runs `meanwhile` in a guarded call, and then blocks until that call is killed.
fn blocked(meanwhile: impl FnOnce()) -> Error {
    let kill = Arc::<Kill>::default();
    let work = || {
        meanwhile();
        kill.done.wait();
    };
    let cause = guarded(kill.clone(), work).unwrap_err();
    assert_eq!(kill.cause.get(), Some(&cause));
    assert_eq!(check(), Err(cause.clone()));
    cause
}

#[track_caller]
fn assert_budget(cause: Error, budget: Duration) {
    assert!(matches!(cause, Error::Timeout(it) if it.budget() == budget));
}

/// The timer is set for half the budget, so it fires with the call not yet due.
#[test]
fn a_call_that_is_listed_as_the_early_timer_fires_is_killed_at_its_deadline() {
    explore(|| {
        let cause = with_timeout(4 * MS, || {
            advance(3 * MS);
            blocked(|| advance(2 * MS))
        });
        assert_budget(cause, 4 * MS);
    });
}

#[test]
fn a_call_is_killed_on_time_though_a_shield_inside_it_sets_a_later_timer() {
    explore(|| {
        let cause = with_timeout(4 * MS, || {
            blocked(|| {
                advance(3 * MS);
                assert_eq!(shield(|| with_timeout(1000 * MS, check)), Ok(()));
                advance(2 * MS);
            })
        });
        assert_budget(cause, 4 * MS);
    });
}

#[test]
fn nested_calls_are_each_killed_at_their_own_deadline() {
    explore(|| {
        let inner = || {
            let cause = with_timeout(MS, || blocked(|| advance(2 * MS)));
            assert_budget(cause, MS);
            advance(8 * MS);
        };
        assert_budget(with_timeout(8 * MS, || blocked(inner)), 8 * MS);
    });
}

#[test]
fn a_cancel_finds_a_call_whether_or_not_the_thread_was_listed() {
    for was_listed in [false, true] {
        explore(move || {
            let root = Token::root();
            root.child().run(|| {
                assert!(!was_listed || check().is_ok());
                let canceller = spawn_with(&root, |root| root.cancel());
                blocked(|| ());
                canceller.join().unwrap();
            });
        });
    }
}

#[test]
fn a_call_under_a_cancelled_token_is_never_killed_for_a_later_deadline() {
    explore(|| {
        let token = Token::root();
        token.cancel();
        let mover = spawn(|| advance(4 * MS));
        let cause = token.run(|| with_timeout(2 * MS, || blocked(|| ())));
        assert_eq!(word(&Err::<(), _>(cause)), "cancelled");
        mover.join().unwrap();
    });
}

/// The call may notice the stop by itself, or only be woken for it.
#[test]
fn a_cancel_that_races_a_pending_deadline_leaves_the_call_and_its_scope_one_cause() {
    for checks_itself in [false, true] {
        reach(words(["cancelled", "timeout"]), move || {
            let root = Token::root();
            let mut canceller = None;
            let race = || {
                canceller = Some(spawn_with(&root, |root| root.cancel()));
                advance(2 * MS);
                assert!(!checks_itself || crate::remaining().is_err());
            };
            let cause = root.run(|| with_timeout(MS, || blocked(race)));
            canceller.unwrap().join().unwrap();
            word(&Err::<(), _>(cause))
        });
    }
}

#[test]
fn a_call_that_returns_as_its_pending_deadline_fires_is_killed_only_if_it_fails() {
    reach(words(["ok", "timeout"]), || {
        let kill = Arc::<Kill>::default();
        let (result, mover) = with_timeout(MS, || {
            let mover = spawn(|| advance(2 * MS));
            (guarded(kill.clone(), || ()), mover)
        });
        assert_eq!(kill.cause.get(), result.as_ref().err(), "on return");
        mover.join().unwrap();
        assert_eq!(kill.cause.get(), result.as_ref().err(), "later");
        word(&result)
    });
}

/// `interrupt` with a stand-in for the cut.
fn interrupt(
    is_exposed: &Arc<AtomicBool>,
    was_cut: &Event,
    work: impl FnOnce(),
) -> Result<(), Error> {
    let reuse = |_| assert!(!was_cut.is_set(), "a cutter that has run is kept");
    hooked(|| cutter(is_exposed, was_cut), reuse, HookKind::Cuts, work)
}

/// A cutter that fails the model if it cuts while `is_exposed` is false.
fn cutter(is_exposed: &Arc<AtomicBool>, was_cut: &Event) -> Arc<Cutter> {
    let (is_exposed, was_cut) = (is_exposed.clone(), was_cut.clone());
    Cutter::new(move || {
        assert!(is_exposed.load(Relaxed), "as the look begins");
        was_cut.set();
        assert!(is_exposed.load(Relaxed), "as the cut ends");
        Outcome::Cut("a peer".to_owned())
    })
}

#[test]
fn interrupt_cuts_nothing_after_it_returns_and_never_gives_ok_after_a_cut() {
    reach([(true, false), (false, false), (false, true)], || {
        let (is_exposed, was_cut) = (Arc::new(AtomicBool::new(true)), Event::default());
        let token = Token::root();
        let canceller = spawn_with(&token, |token| token.cancel());
        let result = token.run(|| interrupt(&is_exposed, &was_cut, || ()));
        is_exposed.store(false, Relaxed);
        canceller.join().unwrap();
        (result.is_ok(), was_cut.is_set())
    });
}

#[test]
fn interrupt_cuts_nothing_under_a_shield_or_in_an_own_wait() {
    let shelters: [fn(&dyn Fn()); 2] = [|work| shield(work), |work| own_wait(work)];
    for shelter in shelters {
        reach([false, true], move || {
            let (is_exposed, was_cut) = (Arc::new(AtomicBool::new(true)), Event::default());
            let token = Token::root();
            let work = || {
                token.cancel();
                shelter(&|| {
                    is_exposed.store(false, Relaxed);
                    is_exposed.store(true, Relaxed);
                });
            };
            let result = token.run(|| interrupt(&is_exposed, &was_cut, work));
            assert!(result.is_err());
            was_cut.is_set()
        });
    }
}

#[test]
fn interrupt_reaches_blocked_work_at_a_pending_deadline_and_names_the_cut() {
    explore(|| {
        let (is_exposed, was_cut) = (Arc::new(AtomicBool::new(true)), Event::default());
        let work = || {
            advance(2 * MS);
            was_cut.wait();
        };
        let result = with_timeout(MS, || interrupt(&is_exposed, &was_cut, work));
        assert_eq!(result.unwrap_err().waiting_on(), Some("a peer"));
    });
}

/// The work stands for a thread that sees the stop and exits the process.
#[test]
fn an_exit_after_a_stop_is_held_until_interrupt_has_looked() {
    explore(|| {
        let (is_exposed, was_cut) = (Arc::new(AtomicBool::new(true)), Event::default());
        let (token, mut canceller) = (Token::root(), None);
        let work = || {
            canceller = Some(spawn_with(&token, |token| token.cancel()));
            while !token.is_stopped() || exit::is_held() {
                loom::thread::yield_now();
            }
            assert!(was_cut.is_set());
        };
        assert!(
            token
                .run(|| interrupt(&is_exposed, &was_cut, work))
                .is_err()
        );
        canceller.unwrap().join().unwrap();
    });
}

/// The cancel reaches the root before the child that the thread is under.
#[test]
fn a_sleep_under_a_pending_deadline_never_ends_early_with_ok() {
    explore(|| {
        let root = Token::root();
        let canceller = spawn_with(&root, |root| root.cancel());
        let nap = || with_timeout(2 * MS, || crate::sleep(MS));
        assert_eq!(word(&root.child().run(nap)), "cancelled");
        canceller.join().unwrap();
    });
}
