//! Drives one connection from a fuzzer's bytes, with no socket, thread or real clock.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::Response;

use crate::Token;
use crate::primitives::Time;
use crate::server::connection::ServerConnection;
use crate::server::connection::effects::{QueuedRequest, RequestId};
use crate::server::connection::exchange::HandlerOutcome;
use crate::server::connection::socket::{ClientSocket, SocketEvents};
use crate::server::limits::{Limits, Reservation, ServerContext, ServerCounters};

/// The longest head, and the longest body, that the connection takes.
pub const LIMIT: usize = 200;

/// What the client has seen.
#[derive(Default)]
pub struct Client {
    /// All that the server has sent.
    pub received: Vec<u8>,
    /// Whether the server ended with a reset.
    pub was_reset: bool,
    unread: VecDeque<u8>,
    half_closed: bool,
    room: usize,
}

struct FakeSocket(Rc<RefCell<Client>>);

impl ClientSocket for FakeSocket {
    fn receive(&mut self, buffer: &mut Vec<u8>, most: usize) -> io::Result<usize> {
        let client = &mut *self.0.borrow_mut();
        assert!((1..=buffer.capacity() - buffer.len()).contains(&most));
        let count = client.unread.len().min(most);
        if count == 0 && !client.half_closed {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        buffer.extend(client.unread.drain(..count));
        Ok(count)
    }

    fn send(&mut self, front: &[u8], back: &[u8]) -> io::Result<usize> {
        let bytes = [front, back].concat();
        let client = &mut *self.0.borrow_mut();
        let count = bytes.len().min(client.room);
        if count == 0 {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        client.room -= count;
        client.received.extend(&bytes[..count]);
        Ok(count)
    }

    fn reset_on_close(&mut self) {
        self.0.borrow_mut().was_reset = true;
    }
}

/// One connection, with its client, clock, queue and workers.
pub struct Harness {
    connection: ServerConnection<FakeSocket>,
    client: Rc<RefCell<Client>>,
    context: Arc<ServerContext>,
    now: Time,
    queued: Option<Box<QueuedRequest>>,
    running: VecDeque<(RequestId, Vec<u8>, Reservation)>,
}

impl Default for Harness {
    fn default() -> Harness {
        let mut limits = Limits::new();
        (limits.max_head, limits.max_body) = (LIMIT, LIMIT);
        (limits.workers, limits.queue) = (2, 0);
        let context = Arc::new(ServerContext {
            limits,
            counters: ServerCounters::default(),
            has_on_timeout: false,
        });
        let (client, now) = (Rc::<RefCell<Client>>::default(), Time(0));
        let peer = ([127, 0, 0, 1], 1).into();
        Harness {
            connection: ServerConnection::new(
                FakeSocket(client.clone()),
                peer,
                context.clone(),
                now,
            ),
            client,
            context,
            now,
            queued: None,
            running: VecDeque::new(),
        }
    }
}

impl Harness {
    /// The client sends `bytes`, unless it has half-closed.
    pub fn send(&mut self, bytes: &[u8]) {
        if !self.client.borrow().half_closed {
            self.client.borrow_mut().unread.extend(bytes);
            self.notice(|event| event.readable = true);
        }
    }

    /// The client makes room for more bytes.
    pub fn make_room(&mut self, bytes: usize) {
        self.client.borrow_mut().room += bytes;
        self.notice(|event| event.writable = true);
    }

    /// The client sends an end of file.
    pub fn half_close(&mut self) {
        self.client.borrow_mut().half_closed = true;
        self.notice(|event| event.read_closed = true);
    }

    /// The client resets the connection.
    pub fn leave(&mut self) {
        self.notice(|event| event.write_closed = true);
    }

    /// The server begins to shut down.
    pub fn drain(&mut self) {
        self.connection.drain();
        self.advance();
    }

    /// Moves the clock to the connection's next timer. Returns `false` if it has none.
    pub fn wait(&mut self) -> bool {
        let due = self.connection.next_expiration();
        if due == Time::NEVER {
            return false;
        }
        self.now = due.max(self.now);
        self.advance();
        true
    }

    /// A worker picks up the queued request. Returns `false` if there is none.
    pub fn pick_up(&mut self) -> bool {
        let Some(request) = self.queued.take() else {
            return false;
        };
        assert!(request.body.len() <= LIMIT);
        let deadline = self.now.plus(Duration::from_secs(1));
        if self
            .connection
            .begin(request.id, Token::root(), deadline, self.now)
        {
            let line = format!("{} {} ", request.head.method, request.head.uri);
            let echo = [line.as_bytes(), &request.body].concat();
            self.running
                .push_back((request.id, echo, request.reservation));
        }
        self.advance();
        true
    }

    /// The oldest handler returns an echo, or gives up. Returns `false` if none is running.
    pub fn finish(&mut self, succeeds: bool) -> bool {
        let Some((id, echo, reservation)) = self.running.pop_front() else {
            return false;
        };
        let (head, ()) = Response::new(()).into_parts();
        let outcome = if succeeds {
            HandlerOutcome::Response(&head, echo.into())
        } else {
            HandlerOutcome::TimedOut
        };
        drop(reservation);
        self.connection.finish(id, outcome, false, self.now);
        self.advance();
        true
    }

    /// Asserts that the connection has closed and given back all that it held. Gives the number of
    /// requests too.
    pub fn end(self) -> (Client, u64) {
        assert!(self.connection.is_closed(), "open, with no timer");
        let counters = &self.context.counters;
        let gauges = [&counters.buffered, &counters.stuck, &counters.admitted];
        assert_eq!(gauges.map(|gauge| gauge.load(Relaxed)), [0; 3]);
        (self.client.take(), counters.requests.load(Relaxed))
    }

    fn notice(&mut self, set: impl FnOnce(&mut SocketEvents)) {
        let mut event = SocketEvents::default();
        set(&mut event);
        self.connection.note_events(event, self.now);
        self.advance();
    }

    fn advance(&mut self) {
        self.connection.advance(self.now);
        let effects = self.connection.take_effects();
        self.queued
            .take_if(|request| Some(request.id) == effects.dequeue);
        if let Some(request) = effects.enqueue {
            assert!(
                self.queued.replace(request).is_none(),
                "two requests at once"
            );
        }
    }
}
