//! A group of threads, in which the first to decide the outcome cancels the others.
//!
//! Invariants:
//! 1. The outcome is recorded before anyone is cancelled. So an error that the cancel causes finds
//!    the outcome taken, and never replaces it.
//! 2. Once it is recorded, every member but the one that decided is cancelled. A member that is
//!    added later sees the outcome under the same lock, and cancels itself.
//!
//! Locks: `TaskGroup::state` is a leaf. Tokens are cancelled, and outcomes dropped, with it released.

use std::mem;

use crate::primitives::Mutex;
use crate::scope::Token;

const DECIDED: &str = "another sub-task has decided the outcome";
pub(super) const PANICKED: &str = "another sub-task has panicked";

pub(crate) struct TaskGroup<T> {
    parent: Token,
    state: Mutex<State<T>>,
}

struct State<T> {
    outcome: Option<T>,
    members: Vec<Token>,
}

/// One thread of a group. Each has a token of its own, because the one that decides must stay live.
pub(crate) struct Member {
    pub(crate) token: Token,
    index: usize,
}

impl<T> TaskGroup<T> {
    /// An empty group under the current scope.
    pub(crate) fn new() -> TaskGroup<T> {
        TaskGroup {
            parent: Token::inherit(),
            state: Mutex::new(State {
                outcome: None,
                members: Vec::new(),
            }),
        }
    }

    pub(crate) fn add_member(&self) -> Member {
        let token = self.parent.child();
        let mut state = self.state.lock();
        let index = state.members.len();
        let is_decided = state.outcome.is_some();
        state.members.push(token.clone());
        drop(state);
        if is_decided {
            token.cancel_with(DECIDED);
        }
        Member { token, index }
    }

    /// Records `outcome` and cancels the other members, unless one of them came first.
    pub(crate) fn decide(&self, member: &Member, outcome: T) {
        let mut state = self.state.lock();
        if state.outcome.is_some() {
            return;
        }
        state.outcome = Some(outcome);
        let mut others = mem::take(&mut state.members);
        drop(state);
        others.swap_remove(member.index);
        for other in others {
            other.cancel_with(DECIDED);
        }
    }

    /// Cancels every member, present and future.
    pub(crate) fn cancel_after_panic(&self) {
        self.parent.cancel_with(PANICKED);
    }

    pub(crate) fn take_outcome(&self) -> Option<T> {
        self.state.lock().outcome.take()
    }
}
