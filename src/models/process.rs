//! A child's lifecycle, over a tree that stands in for the system's.

use std::io;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use super::{Event, MS, advance, reach, reach_within, spawn, spawn_with, word, words};
use crate::primitives::{Mutex, Time};
use crate::process::exit::end_due_trees;
use crate::process::lifecycle::Lifecycle;
use crate::sys::child::{ExitEvent, ProcessTree};
use crate::{Error, Token};

/// What the kernel would know of a child with one daemon.
#[derive(Default)]
struct Processes {
    is_spawned: bool,
    has_exited: bool,
    was_killed: bool,
    is_reaped: bool,
    daemon_was_killed: bool,
}

#[derive(Clone, Default)]
struct Tree {
    processes: Arc<Mutex<Processes>>,
    /// The child's pipe closes.
    closed: Event,
}

impl Tree {
    fn start(&self, scope: &Token, input_may_be_cut: bool) -> io::Result<Arc<Lifecycle>> {
        let spawn = || {
            self.processes.lock().is_spawned = true;
            Ok((Box::new(self.clone()) as Box<dyn ProcessTree>, ()))
        };
        Lifecycle::start(Some(scope.clone()), Duration::ZERO, input_may_be_cut, spawn)
            .map(|it| it.0)
    }

    fn exit(&self) {
        self.processes.lock().has_exited = true;
        self.closed.set();
    }

    #[track_caller]
    fn assert_gone(&self) {
        let processes = self.processes.lock();
        assert!(processes.has_exited && processes.is_reaped && processes.daemon_was_killed);
    }
}

impl ProcessTree for Tree {
    fn try_wait(&mut self) -> io::Result<Option<ExitStatus>> {
        let mut processes = self.processes.lock();
        processes.is_reaped = processes.has_exited;
        Ok(processes.is_reaped.then(ExitStatus::default))
    }

    fn exit_event(&self) -> Option<ExitEvent> {
        None
    }

    fn terminate(&mut self) -> bool {
        unreachable!("these models have no grace")
    }

    fn kill_child(&mut self) -> io::Result<bool> {
        if self.processes.lock().has_exited {
            return Ok(false);
        }
        let mut processes = self.processes.lock();
        assert!(!processes.is_reaped, "the pid may be another process's");
        assert!(!processes.was_killed, "it was signalled twice");
        processes.was_killed = true;
        drop(processes);
        self.exit();
        Ok(true)
    }

    fn kill_rest(&mut self) -> bool {
        let mut processes = self.processes.lock();
        assert!(processes.has_exited, "the child dies first");
        processes.daemon_was_killed = true;
        false
    }

    fn is_dying(&mut self) -> bool {
        false
    }

    fn find_more(&mut self) -> bool {
        false
    }

    fn restore_terminal(&mut self) {}
}

fn dropped() -> Error {
    Error::cancelled(Some("dropped".into()))
}

#[test]
fn a_stop_and_a_drop_kill_once_and_the_reader_learns_why() {
    reach_within(2, words(["stop", "dropped"]), || {
        let (tree, scope) = (Tree::default(), Token::root());
        let lifecycle = tree.start(&scope, false).unwrap();
        let _watch = scope.clone().watch(lifecycle.on_stop()).unwrap();
        let stopper = spawn_with(&scope, |scope| scope.cancel_with("stop"));
        let dropper = spawn_with(&(lifecycle.clone(), tree.clone()), |(lifecycle, tree)| {
            lifecycle.end_without_waiting_for_grace(dropped());
            tree.assert_gone();
        });
        tree.closed.wait();
        let verdict = word(&lifecycle.check_not_cut());
        stopper.join().unwrap();
        dropper.join().unwrap();
        verdict
    });
}

#[test]
fn a_child_that_exits_as_its_scope_stops_is_a_success_only_if_it_was_not_killed() {
    reach([false, true], || {
        let (tree, scope) = (Tree::default(), Token::root());
        let lifecycle = tree.start(&scope, false).unwrap();
        let stopper = spawn_with(&(scope, lifecycle.clone()), |(scope, lifecycle)| {
            scope.cancel();
            lifecycle.end(scope.check().unwrap_err());
        });
        tree.exit();
        let succeeded = lifecycle.try_wait().is_ok();
        stopper.join().unwrap();
        tree.assert_gone();
        assert_eq!(succeeded, !tree.processes.lock().was_killed);
        succeeded
    });
}

#[test]
fn the_end_of_a_pipeline_is_no_success_when_a_stop_has_killed_its_source() {
    reach(words(["cancelled"]), || {
        let (source, sink, scope) = (Tree::default(), Tree::default(), Token::root());
        let upstream = source.start(&scope, false).unwrap();
        let downstream = sink.start(&scope, true).unwrap();
        let stopper = spawn(move || {
            scope.cancel();
            upstream.end(scope.check().unwrap_err());
        });
        source.closed.wait();
        // The kernel orders memory between a kill and its effects, as this lock does.
        assert!(source.processes.lock().was_killed);
        sink.exit();
        let status = downstream.try_wait();
        stopper.join().unwrap();
        word(&status.map_err(|error| error.downcast().unwrap()))
    });
}

#[test]
fn the_stop_of_one_pipeline_keeps_the_order_of_another_that_stops_meanwhile() {
    reach_within(2, [false, true], || {
        let (own_scope, scope) = (Token::root(), Token::root());
        let unrelated = Tree::default().start(&own_scope, false).unwrap();
        unrelated.expect_later_stage();
        let (middle, sink) = (Tree::default(), Tree::default());
        advance(MS);
        let upstream = middle.start(&scope, true).unwrap();
        upstream.expect_later_stage();
        advance(MS);
        let downstream = sink.start(&scope, true).unwrap();
        own_scope.cancel();
        let other = spawn(move || unrelated.end(own_scope.check().unwrap_err()));
        scope.cancel();
        other.join().unwrap();
        let was_killed = middle.processes.lock().was_killed;
        assert!(!was_killed || sink.processes.lock().was_killed);
        downstream.end(dropped());
        upstream.end(dropped());
        was_killed
    });
}

#[test]
fn a_later_stage_is_killed_before_it_can_see_the_end_of_its_input() {
    reach_within(2, [()], || {
        let (source, sink, scope) = (Tree::default(), Tree::default(), Token::root());
        let upstream = source.start(&scope, false).unwrap();
        upstream.expect_later_stage();
        advance(MS);
        let downstream = sink.start(&scope, true).unwrap();
        scope.cancel();
        let cause = scope.check().unwrap_err();
        let enders =
            [upstream, downstream].map(|stage| spawn_with(&cause, move |it| stage.end(it)));
        source.closed.wait();
        assert!(sink.processes.lock().was_killed);
        for ender in enders {
            ender.join().unwrap();
        }
    });
}

#[test]
fn no_child_of_a_stopped_scope_outlives_the_exit() {
    reach([false, true], || {
        let (tree, scope) = (Tree::default(), Token::root());
        let helper = spawn_with(&(tree.clone(), scope.clone()), |(tree, scope)| {
            if let Ok(lifecycle) = tree.start(&scope, false)
                && let Err(cause) = scope.check()
            {
                lifecycle.end(cause);
            }
        });
        scope.cancel();
        end_due_trees(Time::NEVER);
        let was_spawned = tree.processes.lock().is_spawned;
        if was_spawned {
            tree.assert_gone();
        }
        helper.join().unwrap();
        assert_eq!(tree.processes.lock().is_spawned, was_spawned);
        was_spawned
    });
}
