//! One child's tree, from before its spawn until it has been killed or released.
//!
//! ```text
//! Starting ─▶ Running ─▶ Terminating ─▶ ChildKilled ─▶ AllKilled ─▶ Over
//!                │  └──── with no grace ────▶┘                       ▲
//!                └──────────────────── released ─────────────────────┘
//! ```
//!
//! A stop, the handle's drop, a call that finds the scope stopped, and the exit of this process can
//! all want the tree ended at once. None of them relies on another: each runs the steps itself, and
//! a step that has been taken does nothing the second time.
//!
//! Invariants:
//! 1. Signalling and reaping both happen under `state`, so a pid that has been reaped, and may be
//!    somebody else's, is never signalled.
//! 2. A step records whether its signals reached anything before it releases `state`. So whoever sees
//!    a pipe close or the child exit, and then takes the lock, learns if a signal was the reason.
//! 3. The tree is listed for the exit before the last check of its scope, and until it is `Over`. So
//!    if its scope stops before the exit, then either the exit finds it or it is never started.
//!
//! Locks: `state`, then the system's table of processes. No user code runs under it, so tokens are
//! checked only while it is released.

use std::cmp::Reverse;
use std::process::ExitStatus;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{io, mem, process, thread};

use super::exit;
use crate::error::Error;
use crate::primitives::{Condvar, Mutex, Time, now};
use crate::scope::{Action, Token};
use crate::sys::child::{ExitEvent, PAUSES, Poller, ProcessTree, pause_while};
use crate::watchdog::dispatch;

/// How long killed processes get to be gone. One that is stuck in the kernel can take for ever.
const LONGEST_DEATH: Duration = Duration::from_secs(1);

pub(crate) struct Lifecycle {
    /// The scope that the child belongs to.
    scope: Option<Token>,
    /// Its length, and a token on the clock that measures it.
    grace: Option<(Duration, Token)>,
    /// Whether the child's input comes from something that a stop may end too.
    input_may_be_cut: bool,
    /// Whether its output has been given to another command.
    has_later_stage: AtomicBool,
    spawned_at: Time,
    /// The process that spawned it. A forked copy of that process must leave it alone.
    owner: u32,
    state: Mutex<State>,
    started: Condvar,
}

#[derive(Default)]
struct State {
    phase: Phase,
    /// `None` while `Starting`, and if the spawn failed.
    tree: Option<Box<dyn ProcessTree>>,
    /// Why the tree is being ended. `None` for `Child::kill`, whose caller knows.
    cause: Option<Error>,
    /// Whether the ending has cut the child's work short.
    was_cut: bool,
    /// Whether the child was seen to have exited while its scope was live.
    exited_in_time: bool,
    /// The waits to wake at `Over`.
    pollers: Vec<Weak<Poller>>,
}

#[derive(Default)]
enum Phase {
    #[default]
    Starting,
    Running,
    /// The tree has been asked to exit, and has until this token stops.
    Terminating(Token),
    ChildKilled,
    AllKilled,
    Over,
}

impl Lifecycle {
    /// Calls `spawn`, unless `scope` has stopped.
    pub(crate) fn start<T>(
        scope: Option<Token>,
        grace: Duration,
        input_may_be_cut: bool,
        spawn: impl FnOnce() -> io::Result<(Box<dyn ProcessTree>, T)>,
    ) -> io::Result<(Arc<Lifecycle>, T)> {
        let lifecycle = Arc::new(Lifecycle {
            scope,
            grace: (!grace.is_zero()).then(|| (grace, Token::root())),
            input_may_be_cut,
            has_later_stage: AtomicBool::new(false),
            spawned_at: now(),
            owner: process::id(),
            state: Mutex::default(),
            started: Condvar::default(),
        });
        exit::register(&lifecycle);
        let checked = lifecycle.check_scope().map_err(io::Error::from);
        let spawned = checked.and_then(|()| spawn());
        let mut state = lifecycle.state.lock();
        let outcome = spawned.map(|(tree, rest)| {
            state.tree = Some(tree);
            rest
        });
        state.phase = Phase::Running;
        drop(state);
        lifecycle.started.notify_all();
        if outcome.is_err() {
            lifecycle.release();
        }
        Ok((lifecycle, outcome?))
    }

    /// `false` in a forked copy of the process that spawned the child.
    pub(super) fn is_ours(&self) -> bool {
        self.owner == process::id()
    }

    pub(super) fn has_grace(&self) -> bool {
        self.grace.is_some()
    }

    pub(super) fn check_scope(&self) -> Result<(), Error> {
        self.scope.as_ref().map_or(Ok(()), Token::check_now)
    }

    /// Says whether the spawn has finished by `until`.
    pub(super) fn wait_for_start(&self, until: Time) -> bool {
        let mut state = self.state.lock();
        while matches!(state.phase, Phase::Starting) && now() < until {
            self.started.wait_until(&mut state, until);
        }
        !matches!(state.phase, Phase::Starting)
    }

    /// Whether something has begun to end the tree.
    pub(super) fn is_ending(&self) -> bool {
        !matches!(self.state.lock().phase, Phase::Starting | Phase::Running)
    }

    pub(crate) fn expect_later_stage(&self) {
        self.has_later_stage.store(true, Relaxed);
    }

    /// The first step: kills the child, or with a grace, asks the tree to exit.
    pub(super) fn signal(&self, cause: Error) {
        if self.has_later_stage.load(Relaxed) && !self.is_ending() && self.check_scope().is_err() {
            self.signal_later_stages();
        }
        if self.is_ending() {
            return;
        }
        // It is made here because making a token may stop it, which takes other locks.
        let grace = self.grace.as_ref();
        let grace = grace.map(|(length, clock)| clock.child_with_timeout(*length));
        let mut state = self.state.lock();
        if !matches!(state.phase, Phase::Running) {
            return;
        }
        state.cause = Some(cause);
        // The stop may have reached the source of its input first. The child then took that for the
        // end of the input, and its output is short although it needs no signal.
        let has_stopped = self.scope.as_ref().is_some_and(|scope| !scope.is_live());
        state.was_cut = self.input_may_be_cut && has_stopped && !state.exited_in_time;
        if let Some(grace) = grace {
            state.phase = Phase::Terminating(grace);
            state.was_cut |= state.tree.as_mut().is_some_and(|tree| tree.terminate());
        } else {
            let _ = state.kill_child();
        }
    }

    /// A pipeline is ended from its last stage. Otherwise a stage would see end of file before its own
    /// signal, and could act on half of its input. std does not say which command got which pipe, so
    /// this takes every later child that may be one, and is due to be signalled anyway.
    fn signal_later_stages(&self) {
        let mut stages =
            exit::trees_where(|it| it.input_may_be_cut && it.spawned_at > self.spawned_at);
        stages.sort_by_key(|stage| Reverse(stage.spawned_at));
        for stage in stages {
            // Its scope may have stopped only since its own later stages were passed over.
            stage.signal_if_stopped();
        }
    }

    pub(super) fn signal_if_stopped(&self) {
        if let Err(cause) = self.check_scope() {
            self.signal(cause);
        }
    }

    /// Whether the tree is still using its grace.
    pub(super) fn is_in_grace(&self) -> bool {
        let mut state = self.state.lock();
        let Phase::Terminating(grace) = &state.phase else {
            return false;
        };
        let grace = grace.clone();
        // What a handler of `SIGTERM` starts gets the rest of the grace too.
        let tree = state.tree.as_mut();
        let is_running = tree.is_some_and(|tree| tree.is_dying() || tree.find_more());
        drop(state);
        is_running && grace.check_now().is_ok()
    }

    /// Kills the child at once, grace or not. Fails if it is not ours to kill.
    pub(super) fn kill_child(&self) -> io::Result<()> {
        self.state.lock().kill_child()
    }

    /// Kills the whole tree at once, grace or not.
    pub(super) fn kill_all(&self) {
        let mut state = self.state.lock();
        let _ = state.kill_child();
        if !matches!(state.phase, Phase::ChildKilled) {
            return;
        }
        state.phase = Phase::AllKilled;
        let State { tree, was_cut, .. } = &mut *state;
        if let Some(tree) = tree {
            *was_cut |= tree.kill_rest();
            if *was_cut {
                tree.restore_terminal();
            }
        }
    }

    /// The last step: kills what is left, waits for it to be gone, and reaps the child.
    pub(super) fn finish(&self) {
        self.kill_all();
        pause_while(LONGEST_DEATH, || {
            let mut state = self.state.lock();
            matches!(state.phase, Phase::AllKilled)
                && state.tree.as_mut().is_some_and(|tree| tree.is_dying())
        });
        let mut state = self.state.lock();
        if let Some(tree) = &mut state.tree {
            let _ = tree.try_wait();
            tree.reap_orphans();
        }
        state.set_over();
        drop(state);
        exit::unregister(self);
    }

    /// Takes every step, and sleeps through the grace.
    pub(crate) fn end(&self, cause: Error) {
        self.signal(cause);
        let mut pauses = PAUSES;
        while self.is_in_grace() {
            thread::sleep(pauses.next_pause());
        }
        self.finish();
    }

    /// Ends the tree. The signal is sent before this returns, but a grace passes on another thread.
    pub(crate) fn end_without_waiting_for_grace(self: &Arc<Self>, cause: Error) {
        self.signal(cause.clone());
        if self.is_in_grace() {
            let lifecycle = self.clone();
            if dispatch::run(move || lifecycle.end(cause)) {
                return;
            }
        }
        self.finish();
    }

    /// Leaves whatever the child started running, unless the tree is already being ended.
    pub(super) fn release(&self) {
        let mut state = self.state.lock();
        if matches!(state.phase, Phase::Running) {
            if let Some(tree) = &mut state.tree {
                tree.release();
            }
            state.set_over();
            drop(state);
            exit::unregister(self);
        }
    }

    /// The child's status if it has exited. A stop that cut the child short is an error.
    pub(crate) fn try_wait(&self) -> io::Result<Option<ExitStatus>> {
        let mut state = self.state.lock();
        let status = state.tree.as_mut().map_or(Ok(None), |tree| tree.try_wait());
        let is_live = self.scope.as_ref().is_none_or(Token::is_live);
        state.exited_in_time |= is_live && !matches!(status, Ok(None));
        // A child that outlives its kill may never exit, so nobody should wait for that.
        let is_decided = !matches!(status, Ok(None)) || matches!(state.phase, Phase::Over);
        drop(state);
        if is_decided {
            self.check_not_cut()?;
        }
        status
    }

    pub(super) fn exit_event(&self) -> Option<ExitEvent> {
        self.state.lock().tree.as_ref()?.exit_event()
    }

    /// Call this on seeing the child's work end. Fails if a stop or a drop was the reason.
    pub(crate) fn check_not_cut(&self) -> Result<(), Error> {
        if !self.is_ours() {
            return Ok(());
        }
        self.signal_if_stopped();
        let mut state = self.state.lock();
        if matches!(state.phase, Phase::ChildKilled) {
            // The caller may act on the error at once, so the terminal must be restored by then.
            drop(state);
            self.kill_all();
            state = self.state.lock();
        }
        state.check_not_cut()
    }

    /// Has `poller` woken once the tree is over. Fails if it is, and a stop or a drop cut it short.
    pub(super) fn wake_when_over(&self, poller: &Arc<Poller>) -> Result<(), Error> {
        if !self.is_ours() {
            return Ok(());
        }
        let mut state = self.state.lock();
        if matches!(state.phase, Phase::Over) {
            return state.check_not_cut();
        }
        state.pollers.retain(|poller| poller.strong_count() > 0);
        state.pollers.push(Arc::downgrade(poller));
        Ok(())
    }

    pub(super) fn is_over(&self) -> bool {
        matches!(self.state.lock().phase, Phase::Over)
    }

    /// What ends the tree when its scope stops, even if nobody is in a call.
    pub(crate) fn on_stop(self: &Arc<Self>) -> Arc<dyn Action> {
        Arc::new(EndOnStop(Arc::downgrade(self)))
    }
}

impl State {
    fn check_not_cut(&self) -> Result<(), Error> {
        let cause = self.cause.clone().filter(|_| self.was_cut);
        cause.map_or(Ok(()), Err)
    }

    fn kill_child(&mut self) -> io::Result<()> {
        if !matches!(self.phase, Phase::Running | Phase::Terminating(_)) {
            return Ok(());
        }
        self.phase = Phase::ChildKilled;
        let reached = self.tree.as_mut().map_or(Ok(false), |it| it.kill_child());
        self.was_cut |= !matches!(reached, Ok(false));
        reached.map(drop)
    }

    fn set_over(&mut self) {
        self.phase = Phase::Over;
        let pollers = mem::take(&mut self.pollers);
        for poller in pollers.iter().filter_map(Weak::upgrade) {
            poller.wake();
        }
    }
}

struct EndOnStop(Weak<Lifecycle>);

impl Action for EndOnStop {
    fn stopped(&self, cause: &Error) {
        let (lifecycle, cause) = (self.0.clone(), cause.clone());
        // The search for the tree is too slow for the watchdog.
        let end = move || {
            if let Some(lifecycle) = lifecycle.upgrade().filter(|it| it.is_ours()) {
                lifecycle.end(cause);
            }
        };
        if !dispatch::run(end)
            && let Some(lifecycle) = self.0.upgrade().filter(|it| it.is_ours())
        {
            // There is no other thread, and this one is not the watchdog.
            lifecycle.signal_if_stopped();
            lifecycle.finish();
        }
    }
}
