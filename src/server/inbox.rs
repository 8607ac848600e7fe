//! Turns the bytes of one connection into requests. ureq-proto parses; the limits are applied here.

use std::cell::Cell;
use std::{io, mem};

use http::header::HOST;
use http::uri::Authority;
use http::{Method, Request, Version, request};
use ureq_proto::server::state::RecvBody;
use ureq_proto::server::{RecvRequestResult, Reply};

use super::builder::Limits;
use super::outbox::Terms;
use super::refusal::Refusal;
use super::wire::Wire;

const HEAD_READ: usize = 16 << 10;
const CHUNKS_READ: usize = 64 << 10;
/// An announced length gets this much room on trust. After that, room grows with what has come.
const FIRST_BODY_ROOM: usize = 1 << 20;
/// The longest chunk header or trailer.
const MAX_LINE: usize = 8 << 10;

thread_local! {
    /// Lent to one connection after another. Most requests are parsed before it has to go back.
    static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// Holds no memory between requests.
#[derive(Default)]
pub(super) struct Inbox {
    unparsed: Vec<u8>,
    /// How much of `unparsed` is known to be less than a head.
    searched: usize,
    /// What the last head took up. It stands for the memory of the parsed headers.
    head_size: usize,
    partial: Option<Box<Partial>>,
}

/// A request whose body is arriving.
struct Partial {
    head: request::Parts,
    framing: Reply<RecvBody>,
    body: Vec<u8>,
}

pub(super) enum Parsed {
    NeedsBytes,
    /// The client waits for `100 Continue`.
    NeedsGoAhead,
    /// With its size in bytes.
    Request(Box<Request<Vec<u8>>>, usize),
}

impl Inbox {
    pub(super) fn is_empty(&self) -> bool {
        self.unparsed.is_empty() && self.partial.is_none()
    }

    pub(super) fn held(&self) -> usize {
        let partial = self.partial.as_ref();
        self.unparsed.len() + partial.map_or(0, |it| self.head_size + it.body.len())
    }

    /// Reads once. Gives the count, and whether it filled the room that it had.
    pub(super) fn fill(&mut self, wire: &mut impl Wire) -> io::Result<(usize, bool)> {
        let Some(Partial { framing, body, .. }) = self.partial.as_deref_mut() else {
            if self.unparsed.capacity() == 0 {
                self.unparsed = SPARE.try_with(Cell::take).unwrap_or_default();
            }
            return read(wire, &mut self.unparsed, HEAD_READ);
        };
        let Some(left) = framing.remaining() else {
            return read(wire, &mut self.unparsed, CHUNKS_READ);
        };
        let left = usize::try_from(left).unwrap_or(usize::MAX);
        if body.len() == body.capacity() {
            body.reserve_exact(left.min(body.len().max(FIRST_BODY_ROOM)));
        }
        if body.capacity() - body.len() > left {
            // Reading in place could take in the next request.
            return read(wire, &mut self.unparsed, HEAD_READ);
        }
        let (count, filled) = read(wire, body, 0)?;
        let consumed = framing.consume_direct_read(count);
        consumed.expect("the room was within the length");
        Ok((count, filled))
    }

    /// Gives back spare room, before a wait.
    pub(super) fn trim(&mut self) {
        if self.unparsed.is_empty() && self.unparsed.capacity() == HEAD_READ {
            let _ = SPARE.try_with(|spare| spare.set(mem::take(&mut self.unparsed)));
        } else if self.unparsed.capacity() > 2 * self.unparsed.len() {
            self.unparsed.shrink_to_fit();
        }
    }

    /// Sets `terms` as soon as a head has arrived, since a refusal follows them too.
    pub(super) fn parse(&mut self, limits: &Limits, terms: &mut Terms) -> Result<Parsed, Refusal> {
        let mut partial = match self.partial.take() {
            Some(partial) => partial,
            None => {
                let Some((head, next)) = self.parse_head(limits, terms)? else {
                    return Ok(Parsed::NeedsBytes);
                };
                let (framing, waits) = match next {
                    RecvRequestResult::ProvideResponse(_) => {
                        return Ok(self.whole(head, Vec::new()));
                    }
                    RecvRequestResult::RecvBody(framing) => (framing, false),
                    // The outbox has its own copy of the line. HTTP/1.0 has no interim responses.
                    RecvRequestResult::Send100(it) => (it.accept(&mut [0; 32])?.1, !terms.http10),
                };
                if framing.remaining().unwrap_or(0) > limits.max_body as u64 {
                    return Err(Refusal::BODY_TOO_LARGE);
                }
                let body = Vec::new();
                let partial = Box::new(Partial {
                    head,
                    framing,
                    body,
                });
                if waits {
                    self.partial = Some(partial);
                    return Ok(Parsed::NeedsGoAhead);
                }
                partial
            }
        };
        self.parse_body(&mut partial, limits)?;
        if partial.framing.is_ended() {
            return Ok(self.whole(partial.head, partial.body));
        }
        self.partial = Some(partial);
        Ok(Parsed::NeedsBytes)
    }

    fn whole(&self, head: request::Parts, body: Vec<u8>) -> Parsed {
        let size = self.head_size + body.len();
        Parsed::Request(Box::new(Request::from_parts(head, body)), size)
    }

    fn parse_head(
        &mut self,
        limits: &Limits,
        terms: &mut Terms,
    ) -> Result<Option<(request::Parts, RecvRequestResult)>, Refusal> {
        // Some clients end a body with a line break, which starts no request.
        let breaks = (self.unparsed.iter()).take_while(|byte| matches!(byte, b'\r' | b'\n'));
        self.unparsed.drain(..breaks.count());
        let allowed = &self.unparsed[..self.unparsed.len().min(limits.max_head)];
        let searched = mem::replace(&mut self.searched, allowed.len());
        // The parser starts over each time, so a head that trickles in is parsed once per line.
        if !allowed.is_empty() && (searched == 0 || allowed[searched..].contains(&b'\n')) {
            let mut reply = Reply::new()?;
            // Otherwise the body of a HEAD would be taken for the next request.
            reply.force_recv_body();
            if let (size, Some(request)) = reply.try_request(allowed)? {
                self.unparsed.drain(..size);
                (self.searched, self.head_size) = (0, size);
                let (head, ()) = request.into_parts();
                *terms = Terms::of(&head);
                vet(&head)?;
                return Ok(reply.proceed().map(|next| (head, next)));
            }
        }
        match self.unparsed.len() > limits.max_head {
            true => Err(Refusal::HEAD_TOO_LARGE),
            false => Ok(None),
        }
    }

    fn parse_body(&mut self, partial: &mut Partial, limits: &Limits) -> Result<(), Refusal> {
        let Partial { framing, body, .. } = partial;
        let most = framing.remaining().unwrap_or(u64::MAX);
        let before = body.len();
        body.resize(before + most.min(self.unparsed.len() as u64) as usize, 0);
        let decoded = framing.read(&self.unparsed, &mut body[before..]);
        let (used, produced) = decoded.map_err(|_| Refusal::BAD_CHUNK)?;
        body.truncate(before + produced);
        self.unparsed.drain(..used);
        if body.len() > limits.max_body {
            return Err(Refusal::BODY_TOO_LARGE);
        }
        match self.unparsed.len() > MAX_LINE && !framing.is_ended() {
            true => Err(Refusal::BAD_CHUNK),
            false => Ok(()),
        }
    }
}

fn read(wire: &mut impl Wire, buffer: &mut Vec<u8>, room: usize) -> io::Result<(usize, bool)> {
    buffer.reserve(room);
    let count = wire.receive(buffer)?;
    Ok((count, buffer.len() == buffer.capacity()))
}

fn vet(head: &request::Parts) -> Result<(), Refusal> {
    let mut hosts = head.headers.get_all(HOST).iter();
    let has_one_host = match (hosts.next(), hosts.next()) {
        (Some(host), None) => is_host(host.as_bytes()),
        (None, _) => head.version == Version::HTTP_10,
        _ => false,
    };
    if !has_one_host {
        return Err(Refusal::BAD_HOST);
    }
    match head.method == Method::CONNECT {
        true => Err(Refusal::NO_TUNNELS),
        false => Ok(()),
    }
}

/// RFC 9112 section 3.2: an authority without user information, or nothing.
fn is_host(value: &[u8]) -> bool {
    value.is_empty() || (!value.contains(&b'@') && Authority::try_from(value).is_ok())
}
