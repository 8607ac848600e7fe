//! Scopes and tokens against a tree that works out every stop at once and never forgets a node.
//!
//! The real tree is lazy, so a look changes its state. Looks are therefore operations of their own.

use std::collections::BTreeSet;
use std::pin::Pin;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};

use hardstop::testing::Clock;
use hardstop::{Error, Token, WaitForStop};

/// What to do, which token to do it to, and a number of hours.
pub(crate) type Operation = [u8; 3];

const HOUR: Duration = Duration::from_secs(3600);
/// Scopes nest on the call stack.
const MAX_OPERATIONS: usize = 250;

/// Runs the operations on a manual clock, and then on the system's. There no time passes, but a
/// deadline takes the fast path, on which it has no node.
pub(crate) fn run(operations: &[Operation]) {
    let operations = &operations[..operations.len().min(MAX_OPERATIONS)];
    let clock = Clock::new();
    clock.run(|| Machine::run(Some(&clock), operations));
    Machine::run(None, operations);
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Cause {
    Timeout(Duration),
    Cancelled(String),
}

struct Node {
    parents: Vec<usize>,
    /// The tightest in force.
    deadline: Option<Instant>,
    /// Set if that deadline is the node's own.
    budget: Option<Duration>,
    /// Empty while it is live. Where causes tie it may report any, but then always that one.
    causes: BTreeSet<Cause>,
}

/// The model. Parents come before their children.
struct Tree {
    nodes: Vec<Node>,
    now: Instant,
}

impl Tree {
    fn add(&mut self, parents: &[usize], budget: Option<Duration>) -> usize {
        let deadlines = parents.iter().filter_map(|&it| self.nodes[it].deadline);
        let inherited = deadlines.min();
        let budget = budget.filter(|&own| inherited.is_none_or(|it| self.now + own < it));
        self.nodes.push(Node {
            parents: parents.to_vec(),
            deadline: budget.map(|own| self.now + own).or(inherited),
            budget,
            causes: BTreeSet::new(),
        });
        self.spread();
        self.nodes.len() - 1
    }

    fn spread(&mut self) {
        for index in 0..self.nodes.len() {
            let (earlier, [node, ..]) = self.nodes.split_at_mut(index) else {
                unreachable!()
            };
            if node.causes.is_empty() {
                let inherited = node.parents.iter().flat_map(|&it| &earlier[it].causes);
                node.causes.extend(inherited.cloned());
            }
            if node.causes.is_empty() && node.deadline <= Some(self.now) {
                node.causes.extend(node.budget.map(Cause::Timeout));
            }
        }
    }

    fn cancel(&mut self, node: usize, reason: &str) {
        if !self.is_stopped(node) {
            self.nodes[node].causes = [Cause::Cancelled(reason.to_owned())].into();
            self.spread();
        }
    }

    fn advance(&mut self, hours: u32) {
        for _ in 0..hours {
            self.now += HOUR;
            self.spread();
        }
    }

    fn is_stopped(&self, node: usize) -> bool {
        !self.nodes[node].causes.is_empty()
    }

    #[track_caller]
    fn expect(&mut self, node: usize, seen: Result<(), Error>) {
        let causes = &mut self.nodes[node].causes;
        let cause = match seen {
            Ok(()) => return assert!(causes.is_empty(), "lost {causes:?}"),
            Err(Error::Timeout(timeout)) => Cause::Timeout(timeout.budget()),
            Err(Error::Cancelled(it)) => Cause::Cancelled(it.reason().unwrap().to_owned()),
            Err(other) => panic!("{other}"),
        };
        assert!(causes.contains(&cause), "{cause:?} is not in {causes:?}");
        *causes = [cause].into();
    }
}

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        assert!(!self.0.swap(true, Relaxed), "woken twice");
    }
}

/// Applies each operation to both trees.
struct Machine<'a> {
    clock: Option<&'a Clock>,
    operations: slice::Iter<'a, Operation>,
    tree: Tree,
    tokens: Vec<(Token, usize)>,
    futures: Vec<(WaitForStop, Arc<Woken>, usize)>,
}

impl Machine<'_> {
    fn run(clock: Option<&Clock>, operations: &[Operation]) {
        let now = clock.map_or_else(Instant::now, Clock::now);
        let mut machine = Machine {
            clock,
            operations: operations.iter(),
            tree: Tree { nodes: vec![], now },
            tokens: Vec::new(),
            futures: Vec::new(),
        };
        let outermost = machine.tree.add(&[], None);
        while machine.operations.len() > 0 {
            machine.inside(outermost);
        }
        for (token, node) in &machine.tokens {
            machine.tree.expect(*node, token.check());
        }
    }

    /// Goes on in `scope` until an operation leaves it.
    fn inside(&mut self, scope: usize) {
        while let Some(&[kind, choice, hours]) = self.operations.next() {
            let hours = u32::from(hours % 8);
            match kind % 24 {
                0..3 => return,
                3..5 => self.look(scope),
                5 => self.advance(hours % 3),
                6..8 => {
                    let inner = self.tree.add(&[scope], Some(hours * HOUR));
                    hardstop::with_deadline(self.tree.now + hours * HOUR, || self.inside(inner));
                }
                8 => {
                    let inner = self.tree.add(&[], None);
                    hardstop::shield(|| self.inside(inner));
                }
                9 => self.keep(Token::root(), &[], None),
                10..12 => self.keep(Token::inherit(), &[scope], None),
                kind => self.use_token(scope, kind, usize::from(choice), hours * HOUR),
            }
            for (_, woken, node) in &self.futures {
                assert_eq!(woken.0.load(Relaxed), self.tree.is_stopped(*node));
            }
        }
        self.look(scope);
    }

    fn use_token(&mut self, scope: usize, kind: u8, choice: usize, budget: Duration) {
        let Some(index) = choice.checked_rem(self.tokens.len()) else {
            return;
        };
        let (token, node) = self.tokens[index].clone();
        match kind {
            12..14 => self.keep(token.child(), &[node], None),
            14..16 => {
                let child = token.child_with_deadline(self.tree.now + budget);
                self.keep(child, &[node], Some(budget));
            }
            16..18 => {
                let inner = self.tree.add(&[scope, node], None);
                token.run(|| self.inside(inner));
            }
            18 => token.run_isolated(|| self.inside(node)),
            19 => {
                let reason = self.operations.len().to_string();
                self.tree.cancel(node, &reason);
                token.cancel_with(reason);
            }
            20 => {
                assert_eq!(token.is_stopped(), self.tree.is_stopped(node));
                assert_eq!(token.deadline(), self.tree.nodes[node].deadline);
                self.tree.expect(node, token.check());
            }
            21 => self.await_stop(&token, node),
            22 => drop(self.tokens.swap_remove(index)),
            _ => self.futures.retain(|&(_, _, awaited)| awaited != node),
        }
    }

    fn keep(&mut self, token: Token, parents: &[usize], budget: Option<Duration>) {
        self.tokens.push((token, self.tree.add(parents, budget)));
    }

    fn advance(&mut self, hours: u32) {
        if let Some(clock) = self.clock {
            clock.advance(hours * HOUR);
            self.tree.advance(hours);
        }
    }

    fn look(&mut self, scope: usize) {
        self.tree.expect(scope, hardstop::check());
        assert_eq!(hardstop::deadline(), self.tree.nodes[scope].deadline);
        self.tree.expect(scope, hardstop::remaining().map(drop));
    }

    fn await_stop(&mut self, token: &Token, node: usize) {
        let (mut future, woken) = (token.stopped(), Arc::<Woken>::default());
        let waker = Waker::from(woken.clone());
        let poll = Pin::new(&mut future).poll(&mut Context::from_waker(&waker));
        assert_eq!(poll.is_ready(), self.tree.is_stopped(node));
        if poll.is_pending() {
            self.futures.push((future, woken, node));
        }
    }
}
