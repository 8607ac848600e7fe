//! Drives one connection from a fuzzer's bytes, with no socket, thread or real clock.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use http::Response;

use super::builder::Limits;
use super::connection::{Answer, Begin, Connection, Context, Readiness, Ticket, Work};
use super::refusal::Refusal;
use super::stats::{Counters, ServerStats};
use super::wire::Wire;
use crate::Token;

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

struct Script(Rc<RefCell<Client>>);

impl Wire for Script {
    fn receive(&mut self, buffer: &mut Vec<u8>) -> io::Result<usize> {
        let client = &mut *self.0.borrow_mut();
        assert!(buffer.len() < buffer.capacity(), "a read with no room");
        let count = client.unread.len().min(buffer.capacity() - buffer.len());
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

    fn finish(&mut self) {}

    fn reset(self) {
        self.0.borrow_mut().was_reset = true;
    }

    fn has_failed(&self) -> bool {
        true
    }
}

/// One connection, with its client, clock, queue and workers.
pub struct Harness {
    connection: Connection<Script>,
    client: Rc<RefCell<Client>>,
    context: Arc<Context>,
    now: Instant,
    queued: Option<(Ticket, Work)>,
    running: VecDeque<(Ticket, Vec<u8>)>,
}

impl Default for Harness {
    fn default() -> Harness {
        let mut limits = Limits::new();
        (limits.max_head, limits.max_body) = (LIMIT, LIMIT);
        (limits.workers, limits.queue) = (2, 0);
        let context = Arc::new(Context {
            limits,
            counters: Counters::default(),
            has_own_reply: false,
        });
        let (client, now) = (Rc::<RefCell<Client>>::default(), Instant::now());
        let peer = ([127, 0, 0, 1], 1).into();
        Harness {
            connection: Connection::new(Script(client.clone()), peer, context.clone(), now),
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
        self.notice(|event| event.failed = true);
    }

    /// The server begins to shut down.
    pub fn drain(&mut self) {
        self.connection.drain();
        self.advance();
    }

    /// Moves the clock to the connection's next timer. Returns `false` if it has none.
    pub fn wait(&mut self) -> bool {
        let due = self.connection.due();
        self.now = due.unwrap_or(self.now).max(self.now);
        self.advance();
        due.is_some()
    }

    /// A worker picks up the queued request. Returns `false` if there is none.
    pub fn pick_up(&mut self) -> bool {
        let Some((ticket, Work::Request(request, _))) = self.queued.take() else {
            return false;
        };
        assert!(request.body().len() <= LIMIT);
        let begin = Begin {
            scope: Token::root(),
            deadline: Some(self.now + Duration::from_secs(1)),
        };
        if self.connection.begin(ticket, begin, self.now) {
            let line = format!("{} {} ", request.method(), request.uri());
            let echo = [line.as_bytes(), request.body()].concat();
            self.running.push_back((ticket, echo));
        }
        self.advance();
        true
    }

    /// The oldest handler returns an echo, or fails. Returns `false` if none is running.
    pub fn finish(&mut self, succeeds: bool) -> bool {
        let Some((ticket, echo)) = self.running.pop_front() else {
            return false;
        };
        let (head, ()) = Response::new(()).into_parts();
        let answer = match succeeds {
            true => Answer::Response(&head, echo.into()),
            false => Answer::Refused(Refusal::FAILED),
        };
        self.connection.finish(ticket, answer, self.now);
        self.advance();
        true
    }

    /// Asserts that the connection has closed and given back all that it held.
    pub fn end(self) -> (Client, ServerStats) {
        assert!(self.connection.is_closed(), "open, with no timer");
        let stats = self.context.counters.read(0, 0);
        let load = self.context.counters.load.load(Relaxed);
        assert_eq!((stats.buffered, stats.stuck, load), (0, 0, 0));
        (self.client.take(), stats)
    }

    fn notice(&mut self, set: impl FnOnce(&mut Readiness)) {
        let mut event = Readiness::default();
        set(&mut event);
        self.connection.notice(event);
        self.advance();
    }

    fn advance(&mut self) {
        self.connection.advance(self.now);
        let orders = self.connection.take_orders();
        (self.queued).take_if(|(ticket, _)| Some(*ticket) == orders.withdraw);
        if let Some(work) = orders.work {
            assert!(self.queued.replace(work).is_none(), "two requests at once");
        }
    }
}
