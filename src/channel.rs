//! Sending and receiving under the current scope, on crossbeam's channels and std's.
//!
//! A stop loses nothing: a stopped receive takes no message, and a stopped send hands its value back.
//! A stop is never taken for the end of a channel, even if it is what made the other side leave.
//!
//! crossbeam's channels are woken by the stop. std's cannot be, so a receive under a token, and a
//! send to a full `sync_channel` in any scope, look again every 5 ms.

use std::error::Error as StdError;
use std::fmt;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use crossbeam_channel::{self as crossbeam, Select, SelectedOperation};

use crate::backoff::Backoff;
use crate::error::Error;
use crate::primitives::Mutex;
use crate::scope::{self, Action, Token};

const FIRST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(5);

/// Waits for a message.
///
/// # Errors
///
/// `Stopped` if the scope stops first, or had stopped: a message that is waiting then stays in the
/// channel. `Disconnected` once the channel is empty and has no sender.
///
/// ```
/// use hardstop::{channel, with_timeout};
/// use std::{sync::mpsc, time::Duration};
///
/// let (sender, receiver) = mpsc::channel();
/// let wait = || with_timeout(Duration::from_millis(10), || channel::recv(&receiver));
/// assert!(matches!(wait(), Err(channel::RecvError::Stopped(_))));
/// sender.send(7)?;
/// assert_eq!(channel::recv(&receiver), Ok(7));
/// # Ok::<(), mpsc::SendError<i32>>(())
/// ```
#[inline]
pub fn recv<T>(receiver: &impl Receiver<T>) -> Result<T, RecvError> {
    scope::check()?;
    let result = receiver.recv_in_scope();
    if matches!(result, Err(RecvError::Disconnected)) {
        // The sender may have left because of a stop that has yet to wake this thread.
        scope::check_now()?;
    }
    result
}

/// Waits for room, and sends `value`.
///
/// On std's `sync_channel(0)`, a send in a scope is seen only by a receiver that waits, as `recv`,
/// `recv_timeout` and [`recv`] do. One that only polls with `try_recv` never finds it, because std
/// has no way to offer a value and take it back. `crossbeam_channel::bounded(0)` has no such limit.
///
/// # Errors
///
/// `Stopped` if the scope stops first, or had stopped. `Disconnected` if the channel has no
/// receiver. Both hold the value.
///
/// ```
/// use hardstop::{channel, with_timeout};
/// use std::time::Duration;
///
/// let (sender, _receiver) = crossbeam_channel::bounded(0);
/// let sent = with_timeout(Duration::from_millis(10), || channel::send(&sender, "parcel"));
/// assert_eq!(sent.unwrap_err().into_inner(), "parcel");
/// ```
#[inline]
pub fn send<T>(sender: &impl Sender<T>, value: T) -> Result<(), SendError<T>> {
    if let Err(cause) = scope::check() {
        return Err(SendError::Stopped(value, cause));
    }
    match sender.send_in_scope(value) {
        // The receiver may have left because of a stop that has yet to wake this thread.
        Err(SendError::Disconnected(value)) => Err(match scope::check_now() {
            Ok(()) => SendError::Disconnected(value),
            Err(cause) => SendError::Stopped(value, cause),
        }),
        result => result,
    }
}

/// Why [`recv`] gave no message.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RecvError {
    /// The scope stopped.
    Stopped(Error),
    /// The channel is empty, and every sender is gone.
    Disconnected,
}

impl From<Error> for RecvError {
    fn from(cause: Error) -> RecvError {
        RecvError::Stopped(cause)
    }
}

impl fmt::Display for RecvError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            RecvError::Stopped(cause) => write!(f, "receiving was stopped: {cause}"),
            RecvError::Disconnected => f.write_str("the channel is empty and has no sender"),
        }
    }
}

/// The message has the cause in it, so the chain skips that. [`Error::find`] still gives it.
impl StdError for RecvError {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        match self {
            RecvError::Stopped(cause) => cause.source(),
            RecvError::Disconnected => None,
        }
    }
}

/// Why [`send`] did not send, with the value.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum SendError<T> {
    /// The scope stopped.
    Stopped(T, Error),
    /// Every receiver is gone.
    Disconnected(T),
}

impl<T> SendError<T> {
    /// The value that was not sent.
    pub fn into_inner(self) -> T {
        match self {
            SendError::Stopped(value, _) | SendError::Disconnected(value) => value,
        }
    }
}

/// Leaves the value out, so that it need not be `Debug`.
impl<T> fmt::Debug for SendError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            SendError::Stopped(_, cause) => write!(f, "Stopped(.., {cause:?})"),
            SendError::Disconnected(_) => f.write_str("Disconnected(..)"),
        }
    }
}

impl<T> fmt::Display for SendError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            SendError::Stopped(_, cause) => write!(f, "sending was stopped: {cause}"),
            SendError::Disconnected(_) => f.write_str("the channel has no receiver"),
        }
    }
}

/// The message has the cause in it, so the chain skips that. [`Error::find`] still gives it.
impl<T> StdError for SendError<T> {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        match self {
            SendError::Stopped(_, cause) => cause.source(),
            SendError::Disconnected(_) => None,
        }
    }
}

/// What [`recv`] takes: the `Receiver` of `crossbeam_channel` or of `std::sync::mpsc`.
pub trait Receiver<T>: sealed::Receiver<T> {}

/// What [`send`] takes: the `Sender` of `crossbeam_channel`, or the `Sender` or `SyncSender` of
/// `std::sync::mpsc`.
pub trait Sender<T>: sealed::Sender<T> {}

impl<T> Receiver<T> for crossbeam::Receiver<T> {}
impl<T> Receiver<T> for mpsc::Receiver<T> {}
impl<T, R: Receiver<T>> Receiver<T> for &R {}
impl<T> Sender<T> for crossbeam::Sender<T> {}
impl<T> Sender<T> for mpsc::Sender<T> {}
impl<T> Sender<T> for mpsc::SyncSender<T> {}
impl<T, S: Sender<T>> Sender<T> for &S {}

mod sealed {
    pub trait Receiver<T> {
        fn recv_in_scope(&self) -> Result<T, super::RecvError>;
    }

    pub trait Sender<T> {
        fn send_in_scope(&self, value: T) -> Result<(), super::SendError<T>>;
    }
}

impl<T, R: Receiver<T>> sealed::Receiver<T> for &R {
    #[inline]
    fn recv_in_scope(&self) -> Result<T, RecvError> {
        (**self).recv_in_scope()
    }
}

impl<T, S: Sender<T>> sealed::Sender<T> for &S {
    #[inline]
    fn send_in_scope(&self, value: T) -> Result<(), SendError<T>> {
        (**self).send_in_scope(value)
    }
}

impl<T> sealed::Receiver<T> for crossbeam::Receiver<T> {
    #[inline]
    fn recv_in_scope(&self) -> Result<T, RecvError> {
        self.try_recv().or_else(|_| wait_on_crossbeam(self))
    }
}

#[cold]
fn wait_on_crossbeam<T>(receiver: &crossbeam::Receiver<T>) -> Result<T, RecvError> {
    let received = match Token::current() {
        None => receiver.recv(),
        Some(token) => {
            let stop = StopChannel::new(token)?;
            let mut select = stop.select();
            select.recv(receiver);
            stop.wait(select)?.recv(receiver)
        }
    };
    received.map_err(|_| RecvError::Disconnected)
}

impl<T> sealed::Sender<T> for crossbeam::Sender<T> {
    #[inline]
    fn send_in_scope(&self, value: T) -> Result<(), SendError<T>> {
        self.try_send(value)
            .or_else(|refused| wait_for_room(self, refused.into_inner()))
    }
}

#[cold]
fn wait_for_room<T>(sender: &crossbeam::Sender<T>, value: T) -> Result<(), SendError<T>> {
    let sent = match Token::current().map(StopChannel::new) {
        None => sender.send(value),
        Some(Err(cause)) => return Err(SendError::Stopped(value, cause)),
        Some(Ok(stop)) => {
            let mut select = stop.select();
            select.send(sender);
            match stop.wait(select) {
                Ok(operation) => operation.send(sender, value),
                Err(cause) => return Err(SendError::Stopped(value, cause)),
            }
        }
    };
    sent.map_err(|refused| SendError::Disconnected(refused.0))
}

/// A channel that disconnects when the scope stops. crossbeam's `select` then picks either it or
/// the user's operation, never both.
struct StopChannel {
    watch: scope::Watch,
    receiver: crossbeam::Receiver<()>,
}

/// The only sender of a [`StopChannel`].
struct DisconnectOnStop(Mutex<Option<crossbeam::Sender<()>>>);

impl Action for DisconnectOnStop {
    fn stopped(&self, _: &Error) {
        self.0.lock().take();
    }
}

impl StopChannel {
    fn new(token: Token) -> Result<StopChannel, Error> {
        let (sender, receiver) = crossbeam::bounded(0);
        let watch = token.watch(Arc::new(DisconnectOnStop(Mutex::new(Some(sender)))))?;
        Ok(StopChannel { watch, receiver })
    }

    /// A selection with this channel as operation 0, which wins if both are ready.
    fn select(&self) -> Select<'_> {
        let mut select = Select::new_biased();
        select.recv(&self.receiver);
        select
    }

    /// Waits until the user's operation is selected, or the scope stops.
    fn wait<'a>(&self, mut select: Select<'a>) -> Result<SelectedOperation<'a>, Error> {
        let token = self.watch.token();
        loop {
            // Waking itself at the deadline is quicker than being woken by the watchdog.
            let selected = match token.system_deadline().instant() {
                Some(deadline) => select.select_deadline(deadline).ok(),
                None => Some(select.select()),
            };
            match selected {
                Some(operation) if operation.index() > 0 => return Ok(operation),
                // crossbeam insists that a selected operation is completed.
                Some(stop) => drop(stop.recv(&self.receiver)),
                None => {}
            }
            token.check_now()?;
        }
    }
}

impl<T> sealed::Receiver<T> for mpsc::Receiver<T> {
    #[inline]
    fn recv_in_scope(&self) -> Result<T, RecvError> {
        self.try_recv().or_else(|_| wait_on_std(self))
    }
}

#[cold]
fn wait_on_std<T>(receiver: &mpsc::Receiver<T>) -> Result<T, RecvError> {
    // Only a token can stop the scope before its deadline. A manual clock's scope is under one too.
    let longest = if scope::is_under_token() {
        LONGEST_PAUSE
    } else {
        Duration::MAX
    };
    loop {
        let left = scope::remaining()?.unwrap_or(Duration::MAX);
        match receiver.recv_timeout(left.min(longest)) {
            Ok(value) => return Ok(value),
            Err(mpsc::RecvTimeoutError::Timeout) => {}
            Err(mpsc::RecvTimeoutError::Disconnected) => return Err(RecvError::Disconnected),
        }
    }
}

impl<T> sealed::Sender<T> for mpsc::Sender<T> {
    #[inline]
    fn send_in_scope(&self, value: T) -> Result<(), SendError<T>> {
        self.send(value)
            .map_err(|refused| SendError::Disconnected(refused.0))
    }
}

impl<T> sealed::Sender<T> for mpsc::SyncSender<T> {
    fn send_in_scope(&self, mut value: T) -> Result<(), SendError<T>> {
        if !scope::may_stop() {
            let sent = self.send(value);
            return sent.map_err(|refused| SendError::Disconnected(refused.0));
        }
        // std has no stable timed send, and nothing takes a value back out of a blocking one.
        let mut backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
        loop {
            value = match self.try_send(value) {
                Ok(()) => return Ok(()),
                Err(mpsc::TrySendError::Full(value)) => value,
                Err(mpsc::TrySendError::Disconnected(value)) => {
                    return Err(SendError::Disconnected(value));
                }
            };
            if let Err(cause) = backoff.sleep() {
                return Err(SendError::Stopped(value, cause));
            }
        }
    }
}
