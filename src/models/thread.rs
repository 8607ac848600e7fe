//! Sub-tasks that race to decide the outcome of their group.

use std::sync::Arc;

use super::{reach, spawn_with};
use crate::thread::group::TaskGroup;

#[test]
fn one_member_decides_and_it_alone_stays_live() {
    reach([0, 1], || {
        let group = Arc::new(TaskGroup::new());
        let compete = |group: &TaskGroup<usize>, number| {
            let member = group.add_member();
            group.decide(&member, number);
            member.token
        };
        let rival = spawn_with(&group, move |group| compete(&group, 1));
        let tokens = [compete(&group, 0), rival.join().unwrap()];
        let winner = group.take_outcome().unwrap();
        assert!(!tokens[winner].is_stopped() && tokens[1 - winner].is_stopped());
        winner
    });
}

#[test]
fn an_error_that_the_cancel_caused_never_becomes_the_outcome() {
    reach([Some("first")], || {
        let group = Arc::new(TaskGroup::new());
        let loser = spawn_with(&group, |group| {
            let member = group.add_member();
            member.token.wait();
            group.decide(&member, "caused by the cancel");
        });
        group.decide(&group.add_member(), "first");
        loser.join().unwrap();
        group.take_outcome()
    });
}
