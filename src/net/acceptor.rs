//! Accepting connections under a scope: all that TCP and Unix listeners share.
//!
//! `shutdown` would wake a blocked `accept`, but it kills the listener. So this waits for readiness,
//! and accepts without blocking. That is all that a non-blocking listener needs.
//!
//! A blocking listener that was made elsewhere keeps its mode, which other code may rely on. Such code
//! can take a connection that we have seen, and our `accept` call then blocks until the next. So a
//! caller that can be stopped has a helper make that call.
//!
//! Invariants, for a blocking listener:
//! 1. It has at most one call on a helper. If the caller leaves, the call stays in `pending`, and the
//!    next caller takes its result. So a stop loses no connection.
//! 2. Callers wait holding `pending`, one at a time, so none polls the socket for a connection that
//!    the helper has taken.
//! 3. The call is made under an [`AcceptLock`], just after the socket was seen to be ready. So it
//!    blocks only if code outside this crate has taken the connection.

use std::collections::BTreeSet;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io, iter, thread};

use rustix::event::PollFlags;
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};

use crate::io::{must_wait, require_ready, retry, wait};
use crate::pool::{Pool, Task};
use crate::primitives::{Global, Mutex, Time};
use crate::scope::{self, Token};
use crate::{Error, sync, sys};

const MAX_HELPERS: usize = 256;

static HELPERS: Global<Pool> = Global::new(|| {
    let pool = Pool::builder()
        .name("hardstop-accept")
        .max_threads(MAX_HELPERS);
    pool.idle_timeout(Duration::from_secs(1)).build()
});

/// The listeners that some thread holds an [`AcceptLock`] on.
static LOCKED: Global<Mutex<BTreeSet<u64>>> = Global::new(Mutex::default);

/// A std listener `L`, whose `accept` gives a `C`.
pub(crate) struct Acceptor<L, C> {
    listener: Arc<L>,
    accept: fn(&L) -> io::Result<C>,
    mode: Mode<C>,
}

enum Mode<C> {
    /// Bound here, and made non-blocking.
    Own,
    NonBlocking,
    Blocking {
        id: u64,
        /// A panic leaves this either empty or holding a call, and both are in order.
        pending: AssertUnwindSafe<sync::Mutex<Option<Task<io::Result<C>>>>>,
    },
}

impl<L, C> Acceptor<L, C>
where
    L: AsFd + From<OwnedFd> + Send + Sync + 'static,
    C: Send + 'static,
{
    /// For a non-blocking listener that was bound here.
    pub(super) fn new(listener: L, accept: fn(&L) -> io::Result<C>) -> Self {
        Acceptor {
            listener: Arc::new(listener),
            accept,
            mode: Mode::Own,
        }
    }

    /// For a listener that was made elsewhere.
    pub(crate) fn adopt(listener: L, accept: fn(&L) -> io::Result<C>) -> io::Result<Self> {
        let mode = if sys::socket::may_block(listener.as_fd())? {
            Mode::Blocking {
                id: sys::socket::listener_id(listener.as_fd())?,
                pending: AssertUnwindSafe(sync::Mutex::new(None)),
            }
        } else {
            Mode::NonBlocking
        };
        Ok(Acceptor {
            mode,
            ..Acceptor::new(listener, accept)
        })
    }

    pub(super) fn listener(&self) -> &L {
        &self.listener
    }

    pub(super) fn fd(&self) -> BorrowedFd<'_> {
        L::as_fd(&self.listener)
    }

    /// The listener, in the mode that std or its maker would have given it.
    pub(super) fn into_listener(self) -> io::Result<L> {
        if matches!(self.mode, Mode::Own) {
            rustix::io::ioctl_fionbio(self.fd(), false)?;
        }
        // It is shared only while a call is on a helper.
        Arc::try_unwrap(self.listener)
            .or_else(|shared| Ok(L::as_fd(&shared).try_clone_to_owned()?.into()))
    }

    pub(crate) fn accept(&self) -> io::Result<C> {
        let Mode::Blocking { id, pending } = &self.mode else {
            return retry(self.fd(), PollFlags::IN, || (self.accept)(&self.listener));
        };
        scope::check()?;
        let mut pending = pending.lock()?;
        loop {
            let result = if let Some(call) = pending.as_ref() {
                call.wait()?;
                let call = pending.take().expect("it was just waited for");
                scope::shield(|| call.join())?
            } else {
                wait::for_any(&[(self.fd(), PollFlags::IN)], Time::NEVER)?;
                if scope::may_stop() {
                    *pending = Some(self.accept_on_helper(*id)?);
                    continue;
                }
                accept_if_ready(*id, &*self.listener, self.accept)
            };
            if !must_wait(&result) {
                return result;
            }
        }
    }

    fn accept_on_helper(&self, id: u64) -> Result<Task<io::Result<C>>, Error> {
        let (listener, accept, caller) = (self.listener.clone(), self.accept, Token::inherit());
        let call = move || {
            if caller.is_stopped() {
                // The connection is best left where any process can take it.
                return Err(io::ErrorKind::WouldBlock.into());
            }
            accept_if_ready(id, &*listener, accept)
        };
        // The call outlives the caller's scope (invariant 1).
        scope::shield(|| HELPERS.leak().spawn(call))
    }
}

fn accept_if_ready<L: AsFd, C>(
    id: u64,
    listener: &L,
    accept: fn(&L) -> io::Result<C>,
) -> io::Result<C> {
    let _lock = AcceptLock::try_take(id)?;
    require_ready(listener.as_fd(), PollFlags::IN)?;
    accept(listener)
}

impl<L: fmt::Debug, C> fmt::Debug for Acceptor<L, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.listener.fmt(f)
    }
}

/// The results of `accept`, up to and including the first stop.
pub(super) fn until_stopped<S>(
    mut accept: impl FnMut() -> io::Result<S>,
) -> impl Iterator<Item = io::Result<S>> {
    let mut has_stopped = false;
    iter::from_fn(move || {
        if has_stopped {
            return None;
        }
        let accepted = accept();
        has_stopped = matches!(&accepted, Err(error) if Error::find(error).is_some());
        Some(accepted)
    })
}

/// Held from seeing a connection on a blocking listener to taking it, so that no thread takes it in
/// between through a duplicate of the descriptor.
struct AcceptLock(u64);

impl AcceptLock {
    /// Fails with `WouldBlock` if it is held. The holder is about to take the connection, so the
    /// caller goes back to waiting for the next.
    fn try_take(id: u64) -> io::Result<AcceptLock> {
        if LOCKED.get().lock().insert(id) {
            return Ok(AcceptLock(id));
        }
        thread::yield_now();
        Err(io::ErrorKind::WouldBlock.into())
    }
}

impl Drop for AcceptLock {
    fn drop(&mut self) {
        LOCKED.get().lock().remove(&self.0);
    }
}
