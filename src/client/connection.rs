//! The top of a connection, which ureq holds and pools. It follows each request from start to end.
//!
//! Until a response's head is complete, its bytes are held back from ureq, which then gets a clean
//! head. ureq drops a connection on any error, so one that was stopped is never reused.

use std::cell::Cell;
use std::fmt;
use std::io::{self, ErrorKind};
use std::mem::{self, ManuallyDrop};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ureq::Error;
use ureq::http::HeaderMap;
use ureq::unversioned::transport::{Buffers, ConnectionDetails, Connector, NextTimeout, Transport};

use super::dial::{Dialer, Endpoint};
use super::head::{self, Parsed};
use super::socket::{is_disconnect, with_ureq_timeout};
use crate::Token;
use crate::primitives::Generation;

/// The methods that change nothing on the server, as they start a request.
const SAFE_METHODS: [&[u8]; 4] = [b"GET ", b"HEAD ", b"OPTIONS ", b"TRACE "];
/// The most of a response that is held while the server has yet to read the request.
const MAX_EARLY_RESPONSE: usize = 16 << 20;
/// ureq reads an upload to its end before it takes a response. Of one that the server has refused,
/// this much is thrown away. Then the status is given as an error, since the upload may be endless.
const MAX_DISCARDED: usize = 256 << 20;
/// Between responses, a connection keeps room to hold one of this size.
const KEPT_CAPACITY: usize = 8 << 10;

thread_local! {
    /// Carries headers past ureq, from this thread's read to the end of the same `call`. It is
    /// empty between calls, so it needs no destructor, and works in those of other thread-locals.
    static HEADERS: Cell<Option<ManuallyDrop<HeaderMap>>> = const { Cell::new(None) };
}

/// The headers of the response that an agent for the fetcher has just given to this thread.
#[cfg(feature = "fetch")]
pub(crate) fn take_response_headers() -> Option<HeaderMap> {
    HEADERS.take().map(ManuallyDrop::into_inner)
}

pub(super) struct Connection {
    endpoint: Endpoint,
    /// The socket, under a proxy tunnel and TLS where they are needed.
    transport: Box<dyn Transport>,
    /// A forked child must leave its parent's connections alone.
    generation: Generation,
    was_just_used: bool,
    exchange: Exchange,
}

/// One request and its response.
#[derive(Default)]
struct Exchange {
    /// The whole request, for as long as it may be sent again.
    replay: Vec<u8>,
    /// What has been received and not yet given to ureq.
    held: Vec<u8>,
    /// The status with which the server cut the upload short.
    refusal: Option<u16>,
    discarded: usize,
    has_head: bool,
    /// The scope that sent the request, which bounds the body wherever that is read.
    scope: Option<Token>,
}

impl Exchange {
    /// Looks for a refusal among the bytes that are held. A server that has answered with a success
    /// may still want the rest of the upload.
    fn refusal(&mut self) -> Option<u16> {
        if self.refusal.is_none() && !self.held.is_empty() {
            self.refusal = head::final_status(&self.held).filter(|&status| status >= 300);
        }
        self.refusal
    }
}

impl Connection {
    fn send(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), Error> {
        if let Some(status) = self.exchange.refusal() {
            crate::check().map_err(io::Error::from)?;
            self.exchange.discarded += amount;
            if self.exchange.discarded > MAX_DISCARDED {
                return Err(Error::StatusCode(status));
            }
            return Ok(());
        }
        self.transport.transmit_output(amount, timeout)?;
        while self.endpoint.has_backlog.load(Relaxed) && self.exchange.refusal().is_none() {
            if !self.receive(timeout)? {
                let message = "the server closed the connection before it had read the request";
                return Err(io::Error::new(ErrorKind::BrokenPipe, message).into());
            }
            if self.exchange.held.len() > MAX_EARLY_RESPONSE {
                let message = "the server sent over 16 MiB before it had read the request";
                return Err(io::Error::other(message).into());
            }
        }
        Ok(())
    }

    /// Waits for the server, and adds whatever it sent to `held`. Gives `false` at end of file.
    fn receive(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        let result = self.transport.await_input(timeout);
        let has_closed = match &result {
            Ok(has_read) => !has_read,
            Err(Error::Io(error)) if error.kind() == ErrorKind::WouldBlock => return Ok(true),
            Err(Error::Io(error)) => is_disconnect(error),
            Err(_) => false,
        };
        let request = mem::take(&mut self.exchange.replay);
        if has_closed && !request.is_empty() {
            self.transport = self.endpoint.connect(timeout)?;
            self.transport.buffers().output()[..request.len()].copy_from_slice(&request);
            self.transport.transmit_output(request.len(), timeout)?;
            return Ok(true);
        }
        let buffers = self.transport.buffers();
        self.exchange.held.extend_from_slice(buffers.input());
        buffers.input_consume(buffers.input().len());
        result
    }

    /// Gives ureq the next head. What cannot be one goes as it is, for ureq to name the error.
    fn read_head(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        let limit = self.endpoint.config.max_response_header_size();
        let mut searched = 0;
        loop {
            match head::parse(&self.exchange.held, searched) {
                Parsed::Complete(mut head) if head.length <= limit => {
                    let (length, is_interim) = (head.length, head.is_interim());
                    if self.endpoint.is_for_fetcher() && !is_interim {
                        HEADERS.set(Some(ManuallyDrop::new(head.take_headers())));
                    }
                    let clean = head.into_clean();
                    let start = length - clean.len();
                    self.exchange.held[start..length].copy_from_slice(&clean);
                    if is_interim {
                        return Ok(self.deliver(start, length));
                    }
                    return Ok(self.start_body(start));
                }
                Parsed::Partial if self.exchange.held.len() <= limit => {
                    searched = self.exchange.held.len();
                    if self.receive(timeout)? {
                        continue;
                    }
                }
                _ => {}
            }
            return Ok(self.start_body(0));
        }
    }

    fn start_body(&mut self, head_start: usize) -> bool {
        self.exchange.has_head = true;
        // The fetcher reads each body under the scope that sent its request anyway.
        if !self.endpoint.is_for_fetcher() {
            self.exchange.scope = Token::current();
        }
        self.deliver(head_start, self.exchange.held.len())
    }

    /// Moves as much of `held[start..end]` to ureq as it has room for, and drops what came before.
    fn deliver(&mut self, start: usize, end: usize) -> bool {
        let (buffers, held) = (self.transport.buffers(), &mut self.exchange.held);
        let space = buffers.input_append_buf();
        let amount = space.len().min(end - start);
        space[..amount].copy_from_slice(&held[start..start + amount]);
        buffers.input_appended(amount);
        held.drain(..start + amount);
        if held.is_empty() {
            held.shrink_to(KEPT_CAPACITY);
        }
        amount > 0
    }

    fn read_body(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        if self.generation != Generation::current() {
            return Err(io::Error::other("the response belongs to the parent process").into());
        }
        if !self.exchange.held.is_empty() {
            return Ok(self.deliver(0, self.exchange.held.len()));
        }
        loop {
            let result = match &self.exchange.scope {
                Some(scope) => scope.run(|| self.transport.await_input(timeout)),
                None => self.transport.await_input(timeout),
            };
            // Under a body, ureq takes a reset for a clean end, and its decoders bury any error
            // that is not ureq's own. So the error travels as ureq's own, which ureq unwraps.
            let kind = match &result {
                Err(Error::Io(error)) if error.kind() == ErrorKind::WouldBlock => continue,
                Err(Error::Io(error)) if !is_disconnect(error) => error.kind(),
                Err(Error::Io(_)) => ErrorKind::Other,
                _ => return result,
            };
            return result.map_err(|error| Error::Io(io::Error::new(kind, error)));
        }
    }
}

impl Transport for Connection {
    fn buffers(&mut self) -> &mut dyn Buffers {
        self.transport.buffers()
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), Error> {
        self.was_just_used = true;
        self.exchange.replay.clear();
        if self.exchange.has_head {
            // This starts a request on a reused connection, which the server may be closing.
            // It was reused, so it holds no bytes.
            let held = mem::take(&mut self.exchange.held);
            self.exchange = Exchange {
                held,
                ..Exchange::default()
            };
            let request = &self.transport.buffers().output()[..amount];
            if SAFE_METHODS.iter().any(|it| request.starts_with(it)) {
                self.exchange.replay.extend_from_slice(request);
            }
        }
        with_ureq_timeout(timeout, || self.send(amount, timeout))
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        if self.exchange.has_head {
            self.read_body(timeout)
        } else {
            with_ureq_timeout(timeout, || self.read_head(timeout))
        }
    }

    /// ureq asks as a connection enters its pool and again as it leaves, an order that a test pins.
    /// Only the second time costs a system call, which finds all that an earlier one would.
    fn is_open(&mut self) -> bool {
        self.exchange.scope = None;
        self.generation == Generation::current()
            && self.exchange.refusal.is_none()
            && self.exchange.held.is_empty()
            && (mem::take(&mut self.was_just_used) || self.transport.is_open())
    }

    fn is_tls(&self) -> bool {
        self.transport.is_tls()
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.transport.fmt(f)
    }
}

/// How ureq gets a new [`Connection`].
#[derive(Debug)]
pub(super) struct ScopedConnector(pub(super) Arc<Dialer>);

impl Connector for ScopedConnector {
    type Out = Connection;

    fn connect(
        &self,
        details: &ConnectionDetails<'_>,
        _: Option<()>,
    ) -> Result<Option<Connection>, Error> {
        let endpoint = Endpoint::new(self.0.clone(), details);
        Ok(Some(Connection {
            transport: endpoint.connect(details.timeout)?,
            endpoint,
            generation: Generation::current(),
            was_just_used: false,
            exchange: Exchange::default(),
        }))
    }
}
