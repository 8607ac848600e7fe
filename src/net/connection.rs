//! A connected socket that any thread can cut, which wakes every thread that waits on it.
//!
//! Invariants:
//! 1. The cause is recorded before anything is woken, so a woken call always finds it.
//! 2. The connection owns its descriptor, so a late cut can never reach a number that was reused.
//! 3. A thread that is about to poll publishes the wake-up descriptor and then looks for a cause. A
//!    cut records the cause and then looks for that descriptor. Both go through the lock on `wakeup`,
//!    so whichever is second sees what the first did, and no thread sleeps through a cut.
//! 4. Only a read on Linux ever blocks outside `poll`. Shutting down the reading side wakes it and
//!    sends nothing, so no cut has to give the peer an end of file in order to wake a thread.
//!
//! Locks: `Connection::wakeup` is a leaf.

use std::net::Shutdown;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;
use std::{fmt, io};

use rustix::event::PollFlags;
use rustix::fd::AsFd;
use socket2::Socket;

use crate::error::Error;
use crate::io::wait::poll;
use crate::primitives::{Mutex, Time, now};
use crate::scope::{self, Action};
use crate::sys::socket::{is_portable, reset_now, reset_on_close};
use crate::sys::wakeup::WakeupFd;

/// How often a wait looks for a cut if the process has no descriptor left to be woken through.
const STARVED_INTERVAL: Duration = Duration::from_millis(5);

pub(crate) struct Connection {
    socket: Socket,
    cause: OnceLock<Error>,
    /// Set if Linux refused the reset, which it may allow once the blocked reads have left.
    was_reset_refused: AtomicBool,
    /// Counts the reads and writes that moved bytes, on any thread. It wraps.
    transfers: AtomicU32,
    /// Open only while a thread waits on it, unless it is kept.
    wakeup: Mutex<Weak<WakeupFd>>,
    /// The portable way needs it for every wait, and it is dear to make on Windows.
    kept_wakeup: OnceLock<Arc<WakeupFd>>,
}

impl Action for Connection {
    fn stopped(&self, cause: &Error) {
        let _ = self.cut(cause);
    }
}

impl Connection {
    pub(crate) fn new(socket: Socket) -> Connection {
        Connection {
            socket,
            cause: OnceLock::new(),
            was_reset_refused: AtomicBool::new(false),
            transfers: AtomicU32::new(0),
            wakeup: Mutex::new(Weak::new()),
            kept_wakeup: OnceLock::new(),
        }
    }

    #[inline]
    pub(super) fn socket(&self) -> &Socket {
        &self.socket
    }

    pub(super) fn into_socket(self) -> Socket {
        self.socket
    }

    /// Fails with the first cause that the connection was cut for.
    #[inline]
    pub(crate) fn check(&self) -> Result<(), Error> {
        self.cause.get().cloned().map_or(Ok(()), Err)
    }

    #[inline]
    pub(super) fn count_transfer(&self) {
        self.transfers.fetch_add(1, Relaxed);
    }

    pub(super) fn transfers(&self) -> u32 {
        self.transfers.load(Relaxed)
    }

    /// Runs `work`, and cuts the connection if the current scope stops first. Fails with the first
    /// cause if it has been cut, by whichever thread.
    #[inline]
    pub(super) fn guard<T>(self: &Arc<Self>, work: impl FnOnce() -> T) -> Result<T, Error> {
        let outcome = scope::guarded(self.clone(), work);
        self.check_after_wait().and(outcome)
    }

    /// [`check`](Self::check), for a thread that may have been blocked in a read.
    #[inline]
    pub(super) fn check_after_wait(&self) -> Result<(), Error> {
        let result = self.check();
        if result.is_err() && self.was_reset_refused.load(SeqCst) {
            // If it is refused again, closing the socket does it.
            let _ = reset_now(&self.socket);
        }
        result
    }

    /// Ends the connection and wakes its waiters. It never blocks.
    #[cold]
    pub(crate) fn cut(&self, cause: &Error) -> io::Result<()> {
        self.cause.get_or_init(|| cause.clone());
        let result = self.reset();
        let wakeup = self.wakeup.lock().upgrade();
        if let Some(wakeup) = wakeup {
            wakeup.wake();
        }
        result
    }

    fn reset(&self) -> io::Result<()> {
        if is_portable() {
            return reset_on_close(&self.socket);
        }
        if reset_now(&self.socket)? {
            return Ok(());
        }
        self.was_reset_refused.store(true, SeqCst);
        // Invariant 4. It fails only if the connection has ended, which has woken the reads too.
        let _ = self.socket.shutdown(Shutdown::Read);
        reset_on_close(&self.socket)
    }

    /// Blocks until the socket may be ready or `until` has passed. Fails if it is cut.
    pub(super) fn wait(&self, interest: PollFlags, until: Time) -> io::Result<()> {
        let socket = (self.socket.as_fd(), interest);
        // On Linux every cut makes the socket readable.
        if interest == PollFlags::IN && !is_portable() {
            poll(&[socket], until)?;
        } else if let Some(wakeup) = self.subscribe()? {
            poll(&[socket, (wakeup.fd(), PollFlags::IN)], until)?;
        } else {
            poll(&[socket], until.min(now().plus(STARVED_INTERVAL)))?;
        }
        Ok(self.check()?)
    }

    /// A descriptor that any later cut makes readable, or `None` if the system refuses one. Fails if
    /// the cut has come already (invariant 3).
    pub(crate) fn subscribe(&self) -> Result<Option<Arc<WakeupFd>>, Error> {
        let mut published = self.wakeup.lock();
        let wakeup = published.upgrade().or_else(|| {
            let wakeup = Arc::new(WakeupFd::new().ok()?);
            *published = Arc::downgrade(&wakeup);
            if is_portable() {
                let _ = self.kept_wakeup.set(wakeup.clone());
            }
            Some(wakeup)
        });
        drop(published);
        self.check().map(|()| wakeup)
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("socket", &self.socket)
            .field("cause", &self.cause.get())
            .finish_non_exhaustive()
    }
}
