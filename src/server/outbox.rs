//! Turns responses into the bytes of one connection, and holds those that are still unsent.

use std::borrow::Cow;
use std::cell::RefCell;
use std::io::{self, Write};
use std::mem;
use std::time::{SystemTime, UNIX_EPOCH};

use http::header::{CONNECTION, CONTENT_LENGTH, DATE, TRANSFER_ENCODING};
use http::{HeaderMap, Method, StatusCode, Version, request, response};

use super::body::Bytes;
use super::budget::decimal;
use super::wire::Wire;

/// Every status line starts with this, whatever the request's version.
const VERSION: &[u8] = b"HTTP/1.1 ";
/// A body up to this size is copied behind its head, which is quicker than sending two parts.
const COPIED_BODY: usize = 32 << 10;
const USUAL_HEAD: usize = 256;

/// What a request asks of its response.
#[derive(Clone, Copy, Default)]
pub(super) struct Terms {
    pub(super) http10: bool,
    head_only: bool,
    pub(super) keep_alive: bool,
}

impl Terms {
    pub(super) fn of(request: &request::Parts) -> Terms {
        let http10 = request.version == Version::HTTP_10;
        let says = |option| has_option(&request.headers, option);
        Terms {
            http10,
            head_only: request.method == Method::HEAD,
            keep_alive: !says("close") && (!http10 || says("keep-alive")),
        }
    }
}

/// How the client finds the end of a body.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Framing {
    NoBody,
    Length(u64),
    Chunks,
    Close,
}

#[derive(Default)]
pub(super) struct Outbox {
    front: Vec<u8>,
    /// A large body, which follows `front`.
    back: Bytes,
    /// How much has gone of the two together.
    sent: usize,
    /// Whether the first byte of the next head or chunk has been sent ahead.
    probed: bool,
    chunked: bool,
}

impl Outbox {
    pub(super) fn is_empty(&self) -> bool {
        self.front.is_empty() && self.back.is_empty()
    }

    pub(super) fn held(&self) -> usize {
        match &self.back {
            Cow::Owned(body) => self.front.len() + body.len(),
            Cow::Borrowed(_) => self.front.len(),
        }
    }

    /// Sends once, and at most `most` bytes of a large body.
    pub(super) fn send(&mut self, wire: &mut impl Wire, most: usize) -> io::Result<usize> {
        let front = self.front.get(self.sent..).unwrap_or_default();
        let back = &self.back[self.sent.saturating_sub(self.front.len())..];
        let count = wire.send(front, &back[..back.len().min(most)])?;
        self.sent += count;
        if count == front.len() + back.len() {
            (self.front, self.back, self.sent) = Default::default();
        }
        Ok(count)
    }

    pub(super) fn go_ahead(&mut self) {
        self.front.extend(b"HTTP/1.1 100 Continue\r\n\r\n");
    }

    /// Sends a byte that the response is sure to go on with. A peer that has closed answers it with
    /// a reset, and one that has only half-closed does not.
    ///
    /// Returns `false` if there is no such byte left.
    pub(super) fn probe(&mut self, head_sent: bool) -> bool {
        let can = !self.probed && (!head_sent || self.chunked);
        if can {
            // A chunk's size may have leading zeros.
            self.front.push(if head_sent { b'0' } else { VERSION[0] });
            self.probed = true;
        }
        can
    }

    /// Queues a response whose body is `bytes`, or a stream if that is `None`. Clears
    /// `terms.keep_alive` if the response ends the connection.
    pub(super) fn respond(
        &mut self,
        head: &response::Parts,
        bytes: Option<Bytes>,
        terms: &mut Terms,
    ) -> Framing {
        let length = match &bytes {
            // A handler may answer HEAD with the length alone.
            Some(bytes) if bytes.is_empty() && terms.head_only => stated_length(head).or(Some(0)),
            Some(bytes) => Some(bytes.len() as u64),
            None => stated_length(head),
        };
        let framing = match (head.status, length) {
            (StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED, _) => Framing::NoBody,
            (_, Some(length)) => Framing::Length(length),
            (_, None) if terms.http10 => Framing::Close,
            (_, None) => Framing::Chunks,
        };
        terms.keep_alive &= framing != Framing::Close && !has_option(&head.headers, "close");
        let sent_as = match terms.head_only {
            true => Framing::NoBody,
            false => framing,
        };
        let body = bytes.filter(|_| sent_as != Framing::NoBody);
        let (copied, kept) = match body.unwrap_or_default() {
            body if body.len() <= COPIED_BODY => (body, Bytes::default()),
            body => (Bytes::default(), body),
        };
        self.front.reserve(USUAL_HEAD + copied.len());
        self.write_head(head, framing, *terms);
        self.front.extend_from_slice(&copied);
        self.back = kept;
        self.chunked = sent_as == Framing::Chunks;
        sent_as
    }

    fn write_head(&mut self, head: &response::Parts, framing: Framing, terms: Terms) {
        let out = &mut self.front;
        let mut put = |pieces: &[&[u8]]| pieces.iter().for_each(|it| out.extend_from_slice(it));
        let version = &VERSION[usize::from(mem::take(&mut self.probed))..];
        let code = head.status.as_str().as_bytes();
        let reason = head.status.canonical_reason().unwrap_or("").as_bytes();
        put(&[version, code, b" ", reason, b"\r\n"]);
        for (name, value) in &head.headers {
            // These must agree with what is really sent, so they are not the handler's to set.
            if name != CONTENT_LENGTH && name != TRANSFER_ENCODING && name != CONNECTION {
                put(&[name.as_ref(), b": ", value.as_bytes(), b"\r\n"]);
            }
        }
        if !head.headers.contains_key(DATE) {
            with_date(|date| put(&[b"date: ", date.as_bytes(), b"\r\n"]));
        }
        if !terms.keep_alive {
            put(&[b"connection: close\r\n"]);
        } else if terms.http10 {
            put(&[b"connection: keep-alive\r\n"]);
        }
        match framing {
            Framing::Length(length) => {
                write!(out, "content-length: {length}\r\n\r\n").expect("a Vec takes any write");
            }
            Framing::Chunks => put(&[b"transfer-encoding: chunked\r\n\r\n"]),
            Framing::NoBody | Framing::Close => put(&[b"\r\n"]),
        }
    }

    /// Queues a piece of a streamed body. An empty piece is its end.
    pub(super) fn stream(&mut self, piece: &[u8]) {
        if !self.chunked {
            return self.front.extend_from_slice(piece);
        }
        let size = format!("{:x}\r\n", piece.len());
        self.front.reserve(size.len() + piece.len() + 2);
        for part in [size.as_bytes(), piece, b"\r\n"] {
            self.front.extend_from_slice(part);
        }
        self.probed = false;
    }
}

pub(super) fn stated_length(head: &response::Parts) -> Option<u64> {
    decimal(head.headers.get(CONTENT_LENGTH)?.as_bytes())
}

fn has_option(headers: &HeaderMap, option: &str) -> bool {
    let values = headers.get_all(CONNECTION).into_iter();
    values
        .flat_map(|value| value.as_bytes().split(|&byte| byte == b','))
        .any(|it| it.trim_ascii().eq_ignore_ascii_case(option.as_bytes()))
}

/// Each thread formats the date once a second.
fn with_date(then: impl FnOnce(&str)) {
    thread_local!(static CACHED: RefCell<(u64, String)> = const { RefCell::new((u64::MAX, String::new())) });

    let elapsed = SystemTime::now().duration_since(UNIX_EPOCH);
    let elapsed = elapsed.unwrap_or_default();
    // It is gone only if a server is dropped by a thread-local's destructor. A 503 needs no date.
    let _ = CACHED.try_with(|cached| {
        let (second, date) = &mut *cached.borrow_mut();
        if mem::replace(second, elapsed.as_secs()) != elapsed.as_secs() {
            *date = httpdate::fmt_http_date(UNIX_EPOCH + elapsed);
        }
        then(date);
    });
}
