//! Several threads, of which the first to decide cancels the others.
//!
//! Invariants:
//! 1. The outcome is recorded before anyone is cancelled, so an error that the cancel induces never
//!    takes its place.
//! 2. Once it is recorded, every entrant but the winner is cancelled, however late it enters.
//!
//! Locks: `Contest::state` is a leaf. Tokens are cancelled, and outcomes dropped, with it released.

use std::mem;

use crate::primitives::Mutex;
use crate::scope::Token;

const REASON: &str = "another sub-task has decided the outcome";

pub(crate) struct Contest<T> {
    parent: Token,
    state: Mutex<State<T>>,
}

struct State<T> {
    outcome: Option<T>,
    entrants: Vec<Token>,
}

/// Each has a token of its own, because the winner's must stay live.
pub(crate) struct Entrant {
    pub(crate) token: Token,
    place: usize,
}

impl<T> Contest<T> {
    /// A contest under the current scope.
    pub(crate) fn new() -> Contest<T> {
        Contest {
            parent: Token::inherit(),
            state: Mutex::new(State {
                outcome: None,
                entrants: Vec::new(),
            }),
        }
    }

    pub(crate) fn enter(&self) -> Entrant {
        let token = self.parent.child();
        let mut state = self.state.lock();
        let (place, is_late) = (state.entrants.len(), state.outcome.is_some());
        state.entrants.push(token.clone());
        drop(state);
        if is_late {
            token.cancel_with(REASON);
        }
        Entrant { token, place }
    }

    /// Records `outcome` and cancels the others, unless one of them came first.
    pub(crate) fn decide(&self, winner: &Entrant, outcome: T) {
        let mut state = self.state.lock();
        if state.outcome.is_some() {
            return drop(state);
        }
        state.outcome = Some(outcome);
        let mut losers = mem::take(&mut state.entrants);
        drop(state);
        losers.swap_remove(winner.place);
        losers.iter().for_each(|loser| loser.cancel_with(REASON));
    }

    /// Cancels every entrant, present and future.
    pub(crate) fn abandon(&self) {
        self.parent.cancel_with("another sub-task has panicked");
    }

    pub(crate) fn take_outcome(&self) -> Option<T> {
        self.state.lock().outcome.take()
    }
}
