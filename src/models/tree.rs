//! Cancels against everything that changes the stop tree.

use super::{explore, reach, spawn_with, until_stopped, word, words};
use crate::{Token, check, shield};

/// Runs `work` against a cancel of `token`, which has returned by the time that this does.
fn against_cancel<T>(token: &Token, work: impl FnOnce() -> T) -> T {
    let canceller = spawn_with(token, |token| token.cancel());
    let value = work();
    canceller.join().unwrap();
    value
}

#[test]
fn a_child_made_during_a_cancel_is_stopped() {
    explore(|| {
        let root = Token::root();
        // Making the grandchild attaches the child, and so on down.
        let leaf = against_cancel(&root, || root.child().child().child());
        assert!(leaf.is_stopped());
    });
}

#[test]
fn a_leaf_that_two_threads_attach_during_a_cancel_passes_it_on() {
    explore(|| {
        let root = Token::root();
        let leaf = root.child();
        let other = spawn_with(&leaf, |leaf| {
            let child = leaf.child();
            (child.child(), child)
        });
        let below = against_cancel(&root, || leaf.child());
        assert!(below.is_stopped());
        assert!(other.join().unwrap().0.is_stopped());
    });
}

#[test]
fn a_leaf_is_not_built_on_before_it_has_caught_up_with_its_parent() {
    explore(|| {
        let root = Token::root();
        let leaf = root.child();
        root.cancel();
        let other = spawn_with(&leaf, |leaf| assert!(leaf.child().is_stopped()));
        assert!(leaf.child().is_stopped());
        other.join().unwrap();
    });
}

#[test]
fn a_thread_that_enters_during_a_cancel_sees_it() {
    reach(words(["ok", "cancelled"]), || {
        let root = Token::root();
        let canceller = spawn_with(&root, |root| root.cancel());
        root.child().run(|| {
            let early = check();
            canceller.join().unwrap();
            assert!(check().is_err());
            word(&early)
        })
    });
}

/// The second entry takes no lock, since the node still lists the thread's flag.
#[test]
fn a_thread_that_enters_again_during_a_cancel_sees_it() {
    explore(|| {
        let token = Token::root();
        assert_eq!(token.run(check), Ok(()));
        let canceller = spawn_with(&token, |token| token.cancel());
        assert_eq!(check(), Ok(()), "a token that was left stops nothing");
        token.run(|| {
            canceller.join().unwrap();
            assert!(check().is_err());
        });
    });
}

/// Leaving the shield raises the flag, so this check lowers it as the cancel raises it.
#[test]
fn a_cancel_is_not_lost_to_a_thread_that_is_lowering_its_flag() {
    explore(|| {
        let token = Token::root();
        token.run(|| {
            assert_eq!(check(), Ok(()));
            against_cancel(&token, || {
                assert_eq!(shield(check), Ok(()));
                let _ = check();
            });
            assert!(check().is_err());
        });
    });
}

#[test]
fn a_cancel_passes_by_children_that_are_being_dropped() {
    explore(|| {
        let root = Token::root();
        let (dropped, kept) = (root.child().child().child(), root.child().child());
        let newest = against_cancel(&root, || {
            drop(dropped);
            // This takes over the place of the dropped one.
            root.child().child()
        });
        assert!(kept.is_stopped() && newest.is_stopped());
    });
}

#[test]
fn two_cancels_of_one_token_leave_one_cause() {
    reach(words(["mine", "theirs"]), || {
        let root = Token::root();
        let leaf = root.child().child();
        let other = spawn_with(&(root.clone(), leaf.clone()), |(root, leaf)| {
            root.cancel_with("theirs");
            leaf.check()
        });
        root.cancel_with("mine");
        let seen = leaf.check();
        assert_eq!(other.join().unwrap(), seen);
        assert_eq!(root.check(), seen);
        word(&seen)
    });
}

#[test]
fn cancels_of_a_parent_and_its_child_leave_the_child_one_cause() {
    reach(words(["parent", "child"]), || {
        let parent = Token::root();
        let child = parent.child();
        let leaf = child.child();
        let other = spawn_with(&parent, |parent| parent.cancel_with("parent"));
        child.cancel_with("child");
        let seen = leaf.check();
        other.join().unwrap();
        assert_eq!((&child.check(), &leaf.check()), (&seen, &seen));
        assert_eq!(word(&parent.check()), "parent");
        word(&seen)
    });
}

#[test]
fn once_a_stop_is_reported_every_check_below_fails() {
    reach([false, true], || {
        let root = Token::root();
        let leaf = root.child().child().child();
        let observer = spawn_with(&(root.clone(), leaf), |(root, leaf)| {
            leaf.run(|| {
                let reported = root.is_stopped();
                assert!(!reported || (check().is_err() && leaf.is_stopped()));
                reported
            })
        });
        root.cancel();
        observer.join().unwrap()
    });
}

/// Under another scope, `run` makes a node with two parents.
#[test]
fn a_run_under_another_scope_hears_of_either_cancel() {
    for cancels_outer in [false, true] {
        explore(move || {
            let (outer, inner) = (Token::root(), Token::root());
            let (stopped, spared) = if cancels_outer {
                (&outer, &inner)
            } else {
                (&inner, &outer)
            };
            let canceller = spawn_with(stopped, |token| token.cancel());
            outer.run(|| {
                inner.run(|| {
                    let _ = check();
                    canceller.join().unwrap();
                    assert!(check().is_err());
                });
                assert_eq!(check().is_err(), cancels_outer);
            });
            assert_eq!(spared.check(), Ok(()));
        });
    }
}

#[test]
fn a_run_whose_two_scopes_are_cancelled_at_once_keeps_one_cause() {
    reach(words(["outer", "inner"]), || {
        let (outer, inner) = (Token::root(), Token::root());
        let both = outer.run(|| inner.run(Token::inherit));
        let other = spawn_with(&(inner, both.clone()), |(inner, both)| {
            inner.cancel_with("inner");
            both.check()
        });
        outer.cancel_with("outer");
        let seen = both.check();
        assert_eq!(other.join().unwrap(), seen);
        word(&seen)
    });
}

#[test]
fn a_token_that_outlives_its_scope_and_thread_keeps_its_ancestors() {
    explore(|| {
        let root = Token::root();
        let maker = spawn_with(&root, |root| root.child().run(Token::inherit));
        let canceller = spawn_with(&root, |root| root.cancel());
        until_stopped(&maker.join().unwrap());
        canceller.join().unwrap();
    });
}

/// A token whose finished ancestors are pruned when its next child is made.
fn end_of_chain(middle: &Token) -> Token {
    middle.child().child().child()
}

#[test]
fn a_cancel_reaches_a_chain_whose_finished_ancestors_are_being_pruned() {
    explore(|| {
        let middle = Token::root().child().child().child();
        let end = end_of_chain(&middle);
        let canceller = spawn_with(&(middle, end.clone()), |(middle, end)| {
            middle.cancel();
            assert!(end.is_stopped());
        });
        let newest = end.child().child();
        canceller.join().unwrap();
        assert!(newest.is_stopped());
    });
}

#[test]
fn two_threads_that_prune_one_chain_leave_it_whole() {
    explore(|| {
        let middle = Token::root().child().child().child();
        let end = end_of_chain(&middle);
        let other = spawn_with(&end, |end| end.child().child());
        let ends = [end.child().child(), other.join().unwrap()];
        drop(end);
        middle.cancel();
        assert!(ends.iter().all(Token::is_stopped));
    });
}
