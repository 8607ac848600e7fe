//! Turns the bytes of one connection into requests. ureq-proto parses; the limits are applied here.

use std::cell::Cell;
use std::{io, mem};

use http::header::HOST;
use http::uri::Authority;
use http::{Method, Request, Version, request};
use ureq_proto::server::{RecvRequestResult, Reply};

use super::builder::Limits;
use super::outbox::Terms;
use super::refusal::Refusal;
use super::upload::Upload;
use super::wire::Wire;

const HEAD_READ: usize = 16 << 10;
const CHUNKS_READ: usize = 64 << 10;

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
    upload: Option<Box<Upload>>,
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
        self.unparsed.is_empty() && self.upload.is_none()
    }

    pub(super) fn held(&self) -> usize {
        let upload = self.upload.as_ref();
        self.unparsed.len() + upload.map_or(0, |it| self.head_size + it.held())
    }

    /// Reads once. Gives the count, and whether it filled the room that it had.
    pub(super) fn fill(&mut self, wire: &mut impl Wire) -> io::Result<(usize, bool)> {
        let room = match self.upload.as_mut().map(|upload| upload.fill(wire)) {
            Some(Some(in_place)) => return in_place,
            Some(None) => CHUNKS_READ,
            None => HEAD_READ,
        };
        if self.unparsed.capacity() == 0 && room == HEAD_READ {
            self.unparsed = SPARE.try_with(Cell::take).unwrap_or_default();
        }
        self.unparsed.reserve(room);
        let count = wire.receive(&mut self.unparsed)?;
        Ok((count, self.unparsed.len() == self.unparsed.capacity()))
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
        if let Some(upload) = &mut self.upload {
            let used = upload.take(&self.unparsed, limits)?;
            self.unparsed.drain(..used);
            let whole = self.upload.take_if(|upload| upload.is_whole());
            return Ok(whole.map_or(Parsed::NeedsBytes, |it| self.whole(it.into_request())));
        }
        let Some((head, next)) = self.parse_head(limits, terms)? else {
            return Ok(Parsed::NeedsBytes);
        };
        let (framing, waits) = match next {
            RecvRequestResult::ProvideResponse(_) => {
                return Ok(self.whole(Request::from_parts(head, Vec::new())));
            }
            RecvRequestResult::RecvBody(framing) => (framing, false),
            // The outbox has its own copy of the line. HTTP/1.0 has no interim responses.
            RecvRequestResult::Send100(it) => (it.accept(&mut [0; 32])?.1, !terms.http10),
        };
        self.upload = Some(Upload::new(head, framing, limits)?);
        match waits {
            true => Ok(Parsed::NeedsGoAhead),
            false => self.parse(limits, terms),
        }
    }

    fn whole(&self, request: Request<Vec<u8>>) -> Parsed {
        let size = self.head_size + request.body().len();
        Parsed::Request(Box::new(request), size)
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
                let (mut head, ()) = request.into_parts();
                *terms = Terms::of(&head);
                vet(&mut head)?;
                return Ok(reply.proceed().map(|next| (head, next)));
            }
        }
        match self.unparsed.len() > limits.max_head {
            true => Err(Refusal::HEAD_TOO_LARGE),
            false => Ok(None),
        }
    }
}

fn vet(head: &mut request::Parts) -> Result<(), Refusal> {
    let mut hosts = head.headers.get_all(HOST).iter();
    let has_one_host = match (hosts.next(), hosts.next()) {
        (Some(host), None) => is_host(host.as_bytes()),
        (None, _) => head.version == Version::HTTP_10,
        _ => false,
    };
    if !has_one_host {
        return Err(Refusal::BAD_HOST);
    }
    if head.method == Method::CONNECT {
        return Err(Refusal::NO_TUNNELS);
    }
    match (head.uri.scheme(), head.uri.authority()) {
        (None, None) if head.uri.path().starts_with('/') => {}
        (None, None) if head.uri.path() == "*" && head.method == Method::OPTIONS => {}
        // RFC 9112 section 3.2.2: the host in the target overrides the header.
        (Some(_), Some(host)) if is_host(host.as_str().as_bytes()) => {
            let host = host.as_str().parse().map_err(|_| Refusal::BAD_HOST)?;
            head.headers.insert(HOST, host);
        }
        _ => return Err(Refusal::MALFORMED),
    }
    Ok(())
}

/// RFC 9112 section 3.2: an authority without user information, or nothing.
fn is_host(value: &[u8]) -> bool {
    value.is_empty() || (!value.contains(&b'@') && Authority::try_from(value).is_ok())
}
