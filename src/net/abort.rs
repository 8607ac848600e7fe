//! Resets a socket that other code blocks on, when a scope stops.
//!
//! Invariants:
//! 1. The cause is recorded before the reset, so a call that the reset wakes always finds it.
//! 2. The handle owns its descriptor, so a reset can never reach a number that was reused.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;
use std::{fmt, io, thread};

use socket2::Socket;

use crate::backoff::Backoff;
use crate::error::Error;
use crate::scope;
use crate::sys::socket::{reset_now, stop_reads_first, stop_writes};
use crate::watchdog::dispatch;

/// The pauses between tries at a reset that was refused. Together they last about 60 ms.
const RETRY_PAUSES: Backoff = Backoff::new(Duration::from_millis(1), Duration::from_millis(32));
const RETRIES: usize = 6;

/// Puts a deadline on a connected socket that another library owns.
///
/// The handle holds a duplicate of the descriptor, so the connection stays open until the handle
/// and its clones are dropped too.
///
/// On Linux a TCP peer sees the reset at once. Other systems, gVisor among them, can reset only when
/// the last descriptor is closed. There a blocked read is woken without a word to the peer, but a
/// write can be stopped only by a shutdown, which the peer may read as end of file before the reset.
///
/// ```
/// use hardstop::{net::AbortHandle, with_timeout};
/// use std::{io::Read, net, time::Duration};
///
/// let silent = net::TcpListener::bind("127.0.0.1:0")?;
/// let mut foreign = net::TcpStream::connect(silent.local_addr()?)?;
///
/// let handle = AbortHandle::new(&foreign)?;
/// let read = || handle.guard(|| foreign.read(&mut [0; 64]));
/// assert!(with_timeout(Duration::from_millis(10), read).is_err());
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone)]
pub struct AbortHandle(Arc<ForeignSocket>);

struct ForeignSocket {
    me: Weak<ForeignSocket>,
    socket: Socket,
    cause: OnceLock<Error>,
    /// Set when guarded work returns after a cut, so that nothing is left to wake.
    work_has_returned: AtomicBool,
}

impl AbortHandle {
    /// A handle for `socket`.
    ///
    /// # Errors
    ///
    /// If it is not a socket, or the process has no descriptor left.
    pub fn new(socket: &impl AsFd) -> io::Result<AbortHandle> {
        let socket = Socket::from(socket.as_fd().try_clone_to_owned()?);
        socket.r#type()?;
        Ok(AbortHandle(Arc::new_cyclic(|me| ForeignSocket {
            me: me.clone(),
            socket,
            cause: OnceLock::new(),
            work_has_returned: AtomicBool::new(false),
        })))
    }

    /// Runs `work`, and resets the socket if the current scope stops first.
    ///
    /// Once this has returned `Ok`, the scope can no longer touch the socket.
    ///
    /// # Errors
    ///
    /// The cause, if the scope stopped before `work` returned, or the socket was reset for any
    /// other. The socket is then of no further use. If that was so on entry, `work` does not run.
    pub fn guard<T>(&self, work: impl FnOnce() -> T) -> Result<T, Error> {
        self.0.check()?;
        let outcome = scope::guarded(self.0.clone(), work);
        if let Err(cause) = self.0.check() {
            self.0.work_has_returned.store(true, Relaxed);
            // A kernel that refused while the work was blocked allows it now.
            let _ = reset_now(&self.0.socket);
            return Err(cause);
        }
        outcome
    }

    /// Resets the socket now. Calls that are blocked on it wake, and fail with `Cancelled`.
    ///
    /// # Errors
    ///
    /// If the system refuses to shut the socket down.
    pub fn abort(&self) -> io::Result<()> {
        self.0.cut(&super::aborted())
    }
}

impl scope::Action for ForeignSocket {
    fn stopped(&self, cause: &Error) {
        let _ = self.cut(cause);
    }
}

impl ForeignSocket {
    /// Fails with the first cause that the socket was reset for.
    #[inline]
    fn check(&self) -> Result<(), Error> {
        self.cause.get().cloned().map_or(Ok(()), Err)
    }

    #[cold]
    fn cut(&self, cause: &Error) -> io::Result<()> {
        self.cause.get_or_init(|| cause.clone());
        if reset_now(&self.socket)? {
            return Ok(());
        }
        stop_reads_first(&self.socket)?;
        let socket = self.me.clone();
        if dispatch::run(move || finish_cut(&socket)) {
            Ok(())
        } else {
            stop_writes(&self.socket)
        }
    }
}

/// Follows a cut that could stop only the reads. Work that goes on may yet block in a write, so if it
/// neither returns soon nor can be reset, its writes are stopped too, whatever the peer then sees.
fn finish_cut(socket: &Weak<ForeignSocket>) {
    let in_use = || {
        socket
            .upgrade()
            .filter(|it| !it.work_has_returned.load(Relaxed))
    };
    let mut backoff = RETRY_PAUSES;
    for _ in 0..RETRIES {
        thread::sleep(backoff.next_pause());
        if in_use().is_none_or(|it| reset_now(&it.socket).unwrap_or(false)) {
            return;
        }
    }
    if let Some(it) = in_use() {
        let _ = stop_writes(&it.socket);
    }
}

impl fmt::Debug for AbortHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AbortHandle")
            .field("socket", &self.0.socket)
            .field("cause", &self.0.cause.get())
            .finish()
    }
}
