//! std's scoped threads, with the current scope handed down.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::{self, ScopedJoinHandle};

use super::group::PANICKED;
use crate::diagnostics::Span;
use crate::primitives::{Global, Mutex};
use crate::scope::Token;

/// The token of each running call of [`scope`], for a thread that panics to cancel.
///
/// A [`Scope`] holds only its key. It is `Copy`, so it cannot own a token, and std's signature lets
/// it borrow only what outlives the whole call.
static TOKENS: Global<Mutex<BTreeMap<usize, Token>>> = Global::new(Mutex::default);
static NEXT_KEY: AtomicUsize = AtomicUsize::new(0);

/// Like [`std::thread::scope`], but each thread runs under the scope that it was spawned in.
///
/// A panic in `body` or in any of the threads cancels `body` and all the threads, so that none waits
/// for ever on the one that died. The enclosing scope stays live. To let the others carry on, catch
/// the panic inside its thread.
///
/// # Panics
///
/// As in std, once every thread has ended: if `body` panicked, or if a thread panicked and was not
/// joined. `join` returns a thread's panic as an `Err`, and `scope` then returns normally.
///
/// ```
/// use hardstop::{sleep, thread, with_timeout};
/// use std::time::Duration;
///
/// let hour = Duration::from_secs(3600);
/// with_timeout(Duration::from_millis(10), || thread::scope(|threads| {
///     let napper = threads.spawn(|| sleep(hour));
///     assert!(napper.join().unwrap().is_err());
/// }));
/// ```
pub fn scope<'env, T>(body: impl for<'scope> FnOnce(Scope<'scope, 'env>) -> T) -> T {
    let token = Token::inherit();
    let registration = Registration::new(token.clone());
    let key = registration.key;
    thread::scope(|threads| {
        let scope = Scope { threads, key };
        cancel_on_panic(key, || token.run(|| body(scope)))
    })
}

/// Spawns threads in a [`scope`]. It is `Copy`: move it into a thread to spawn from there.
#[derive(Clone, Copy, Debug)]
pub struct Scope<'scope, 'env: 'scope> {
    threads: &'scope thread::Scope<'scope, 'env>,
    key: usize,
}

impl<'scope> Scope<'scope, '_> {
    /// Runs `work` on a new thread, under the scope that is current here.
    ///
    /// # Panics
    ///
    /// If the system refuses a thread, as in std.
    pub fn spawn<T: Send + 'scope>(
        &self,
        work: impl FnOnce() -> T + Send + 'scope,
    ) -> ScopedJoinHandle<'scope, T> {
        let (key, token, span) = (self.key, Token::inherit(), Span::current());
        let run = move || span.in_scope(|| token.run_isolated(work));
        self.threads.spawn(move || cancel_on_panic(key, run))
    }
}

/// Keeps a token in [`TOKENS`].
struct Registration {
    key: usize,
}

impl Registration {
    fn new(token: Token) -> Registration {
        let key = NEXT_KEY.fetch_add(1, Relaxed);
        TOKENS.get().lock().insert(key, token);
        Registration { key }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let _dropped_unlocked = TOKENS.get().lock().remove(&self.key);
    }
}

fn cancel_on_panic<T>(key: usize, work: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| {
        let token = TOKENS.get().lock().get(&key).cloned();
        if let Some(token) = token {
            token.cancel_with(PANICKED);
        }
        resume_unwind(payload)
    })
}
