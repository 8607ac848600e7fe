//! `interrupt`: after a stop, a hook thread cuts whatever the caller waits on, until it returns.
//!
//! Invariant: the hook thread holds `Cutter::state` from the start of a look to the end of its cut,
//! and looks only in the phase `Exposed`. The caller changes the phase under that lock. So once it
//! has paused the cutter, or ended it, no cut is under way and none begins.
//!
//! Locks: `Cutter::state` is taken before those that ending a process tree needs. The logger is
//! called with it released.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use super::cut::{self, Outcome};
use super::repeat_elsewhere;
use crate::backoff::Backoff;
use crate::diagnostics::Warning;
use crate::error::{Error, OneLine};
use crate::primitives::{
    Condvar, Global, Mutex, MutexGuard, PerProcess, Time, now, per_thread, tuning,
};
use crate::process::exit::{self, Hold};
use crate::scope::{self, Hook, HookKind};
use crate::sys::threads::ThreadId;

/// The pauses between looks. They start again after each cut, since libraries reconnect at once.
const PAUSES: Backoff = Backoff::new(Duration::from_micros(100), Duration::from_millis(2));
/// After this long with nothing to cut, the user is warned, and the looks become rarer.
const PATIENCE: Duration = Duration::from_millis(500);
const LATER_PAUSES: Backoff = Backoff::new(Duration::from_millis(2), Duration::from_millis(50));

static UNCUT_WARNING: Warning = Warning::new();
static BLIND_WARNING: Warning = Warning::new();
static HAS_TESTED_VIEW: Global<Mutex<bool>> = Global::new(Mutex::default);

per_thread! {
    /// The cutters of this thread's earlier calls, one for each level of nesting, so that the next
    /// needs no allocation and no system call. In a forked child they would look at the wrong thread.
    static SPARES: PerProcess<RefCell<Vec<Arc<dyn Hook>>>> = const { PerProcess::empty() };
}

/// Runs foreign blocking code on this thread. When the current scope stops, cuts whatever it is
/// waiting on, so that it returns.
///
/// The code needs no change and no kill switch, and it may borrow. Until a stop this costs no system
/// call and no thread. After one, another thread asks Linux what this one is blocked in, again and
/// again until `work` returns. No signal is used.
///
/// | `work` is waiting on | At a stop |
/// |---|---|
/// | a TCP connection, or an attempt at one | it is reset |
/// | a Unix stream whose peer has a name | it is shut down |
/// | a poll, select or epoll set with one such connection | that and any attempts are cut |
/// | a child of this process, or a pipe to one | its tree is killed |
/// | a set with several connections, which may serve others | left alone |
/// | a listener, a datagram socket, a socket pair, stdin, stdout or stderr | left alone |
/// | a lock, another thread, a sleep or a file | left alone |
/// | anything under [`shield`](crate::shield) or [`run_isolated`](crate::Token::run_isolated), or in one of this crate's own waits | left alone |
///
/// What cannot be cut runs on, and is named in a warning after half a second. Where the caller must
/// leave on time whatever happens, use a pool with [`interrupt`](crate::PoolBuilder::interrupt) on.
/// On other systems, under gVisor, and in a process that is not dumpable, nothing can be cut, and the
/// first call logs that.
///
/// The scope that counts is the one around this call, so put `with_timeout` outside it. Once it has
/// returned, nothing more is cut.
///
/// # Errors
///
/// The cause, if the scope stopped before `work` returned, with [what was cut](Error::waiting_on).
/// The value of `work` is then dropped, and the work may have had its effect. If the scope had
/// already stopped, `work` does not run.
///
/// ```
/// # #[cfg(target_os = "linux")] {
/// use hardstop::{interrupt, with_timeout};
/// use std::{io::Read, net, time::Duration};
///
/// let silent = net::TcpListener::bind("127.0.0.1:0")?;
/// let mut foreign = net::TcpStream::connect(silent.local_addr()?)?;
///
/// let read = || interrupt(|| foreign.read(&mut [0; 64]));
/// let error = with_timeout(Duration::from_millis(10), read).unwrap_err();
/// println!("{error}"); // timed out after 10ms (set at src/main.rs:9:13) while waiting on 127.0.0.1:40523
/// # }
/// # Ok::<(), std::io::Error>(())
/// ```
#[inline]
pub fn interrupt<T>(work: impl FnOnce() -> T) -> Result<T, Error> {
    if !scope::may_stop() {
        return Ok(work());
    }
    scope::hooked(spare_or_new_cutter, keep_spare, HookKind::Cuts, work)
}

#[inline]
fn spare_or_new_cutter() -> Arc<dyn Hook> {
    match SPARES.try_with(|spares| spares.get_or_init(RefCell::default).borrow_mut().pop()) {
        Ok(Some(cutter)) => cutter,
        _ => Cutter::for_this_thread(),
    }
}

#[inline]
fn keep_spare(cutter: Arc<dyn Hook>) {
    let _ = SPARES.try_with(|spares| {
        spares
            .get_or_init(RefCell::default)
            .borrow_mut()
            .push(cutter)
    });
}

/// Cuts what one thread waits on, for one call.
pub(crate) struct Cutter {
    /// Looks at the thread once.
    cut: Box<dyn Fn() -> Outcome + Send + Sync>,
    state: Mutex<State>,
    ended: Condvar,
}

struct State {
    phase: CutterPhase,
    cause: Option<Error>,
    first_cut: Option<String>,
    /// From the stop until the first look, which may have a child to kill before this process exits.
    exit_hold: Option<Hold>,
}

#[derive(Clone, Copy, PartialEq)]
enum CutterPhase {
    Exposed,
    Paused,
    Ended,
}

impl Cutter {
    #[cold]
    fn for_this_thread() -> Arc<Cutter> {
        if cfg!(hardstop_loom) {
            // A model's threads are not the system's.
            return Cutter::new(|| Outcome::Running);
        }
        let is_first_use = !std::mem::replace(&mut *HAS_TESTED_VIEW.get().lock(), true);
        if is_first_use && let Some(why) = cut::why_blind() {
            BLIND_WARNING.log(format_args!(
                "`interrupt` cannot see what a thread waits on, and will cut nothing: {why}. Use \
                 `hardstop::call` where the caller must leave on time"
            ));
        }
        if is_first_use {
            exit::install_handler();
        }
        let thread = ThreadId::current();
        Cutter::new(move || cut::cut(thread))
    }

    pub(crate) fn new(cut: impl Fn() -> Outcome + Send + Sync + 'static) -> Arc<Cutter> {
        Arc::new(Cutter {
            cut: Box::new(cut),
            state: Mutex::new(State {
                phase: CutterPhase::Exposed,
                cause: None,
                first_cut: None,
                exit_hold: None,
            }),
            ended: Condvar::default(),
        })
    }

    /// Looks and cuts until the work returns or `until` has passed.
    fn repeat(&self, until: Time) {
        let (mut pauses, mut warn_at) = (PAUSES, now().plus(PATIENCE));
        let mut spared: Option<String> = None;
        let mut state = self.state.lock();
        while state.phase != CutterPhase::Ended && now() < until {
            let outcome = (state.phase == CutterPhase::Exposed).then(&self.cut);
            state.exit_hold = None;
            match outcome {
                Some(Outcome::Cut(what)) => {
                    state.first_cut.get_or_insert(what);
                    (pauses, warn_at, spared) = (PAUSES, now().plus(PATIENCE), None);
                }
                // Shielded work has a budget of its own.
                None if warn_at != Time::NEVER => warn_at = now().plus(PATIENCE),
                // It names the look before, since this one may have found the caller leaving.
                Some(_) if warn_at <= now() => {
                    (pauses, warn_at) = (LATER_PAUSES, Time::NEVER);
                    let cause = state.cause.clone();
                    MutexGuard::unlocked(&mut state, || warn(cause, spared.take()));
                }
                Some(Outcome::Spared(what)) => spared = Some(what),
                Some(Outcome::Running) | None => {}
            }
            // No time passes by itself in a model, which gets one look.
            let next = match tuning(pauses.next_pause()) {
                Duration::ZERO => until,
                pause => now().plus(pause).min(until),
            };
            while state.phase != CutterPhase::Ended && now() < next {
                self.ended.wait_until(&mut state, next);
            }
        }
    }
}

fn warn(cause: Option<Error>, spared: Option<String>) {
    let Some(cause) = cause else { return };
    let doing = match &spared {
        Some(what) => format!("waiting on {}", OneLine(what)),
        None => "running".to_owned(),
    };
    UNCUT_WARNING.log(format_args!(
        "`interrupt` cannot cut work that is still {doing}, {PATIENCE:?} after its scope stopped \
         ({cause}). A pool with `.interrupt(true)` would let the caller leave on time"
    ));
}

impl Hook for Cutter {
    fn trigger(self: Arc<Self>, cause: &Error) {
        // No hook thread has this cutter yet, so nobody holds the lock for long.
        let mut state = self.state.lock();
        if state.phase != CutterPhase::Ended {
            state.cause = Some(cause.clone());
            state.exit_hold = Some(Hold::new());
            drop(state);
            repeat_elsewhere(self, Cutter::repeat);
        }
    }

    fn end(&self) -> Option<String> {
        let mut state = self.state.lock();
        state.phase = CutterPhase::Ended;
        state.exit_hold = None;
        self.ended.notify_all();
        state.first_cut.take()
    }

    fn set_paused(&self, is_paused: bool) {
        self.state.lock().phase = if is_paused {
            CutterPhase::Paused
        } else {
            CutterPhase::Exposed
        };
    }
}
