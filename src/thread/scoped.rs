//! std's scoped threads, with the current scope handed down.

use std::thread::{self, ScopedJoinHandle};

use crate::scope::Token;

/// Like [`std::thread::scope`], but each thread runs under the scope that it was spawned in.
///
/// # Panics
///
/// If a thread panicked and was not joined, as in std. If `body` panics, the threads are cancelled,
/// and the panic resumes once they have ended.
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
    thread::scope(|threads| {
        let on_panic = token.cancel_on_drop();
        let value = token.run(|| body(Scope(threads)));
        on_panic.disarm();
        value
    })
}

/// Spawns threads in a [`scope`]. It is `Copy`: move it into a thread to spawn from there.
#[derive(Clone, Copy, Debug)]
pub struct Scope<'scope, 'env: 'scope>(&'scope thread::Scope<'scope, 'env>);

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
        let token = Token::inherit();
        self.0.spawn(move || token.run_isolated(work))
    }
}
