//! Turns responses into the bytes of one connection, and holds those that are still unsent.

use std::borrow::Cow;
use std::cell::RefCell;
use std::io::{self, Write};
use std::mem;
use std::time::{SystemTime, UNIX_EPOCH};

use http::header::{CONNECTION, CONTENT_LENGTH, DATE, TRANSFER_ENCODING};
use http::{Method, StatusCode, Version, request, response};

use super::fields::{decimal, list_has};
use super::socket::ClientSocket;
use crate::server::body::Bytes;

/// Every status line starts with this, whatever the request's version.
const VERSION: &[u8] = b"HTTP/1.1 ";
/// A body up to this size is copied behind its head, which is quicker than sending two parts.
const COPIED_BODY: usize = 32 << 10;
const USUAL_HEAD: usize = 256;

/// What a request's version, method and `Connection` header require of its response.
#[derive(Clone, Copy, Default)]
pub(super) struct ResponseMode {
    http10: bool,
    head_only: bool,
    pub(super) keep_alive: bool,
}

impl ResponseMode {
    pub(super) fn of(request: &request::Parts) -> ResponseMode {
        let http10 = request.version == Version::HTTP_10;
        let says = |option| list_has(&request.headers, CONNECTION, option);
        ResponseMode {
            http10,
            head_only: request.method == Method::HEAD,
            keep_alive: !says("close") && (!http10 || says("keep-alive")),
        }
    }

    pub(super) fn allows_body(self, status: StatusCode) -> bool {
        !self.head_only && !matches!(status.as_u16(), 204 | 205 | 304)
    }
}

/// What a head says of where its body ends.
#[derive(Clone, Copy, PartialEq)]
enum Framing {
    Unstated,
    Length(u64),
    Chunked,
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

    pub(super) fn allocated(&self) -> usize {
        match &self.back {
            Cow::Owned(body) => self.front.capacity() + body.capacity(),
            Cow::Borrowed(_) => self.front.capacity(),
        }
    }

    /// Sends once, and at most `most` bytes of a large body.
    pub(super) fn send(
        &mut self,
        socket: &mut impl ClientSocket,
        most: usize,
    ) -> io::Result<usize> {
        let front = self.front.get(self.sent..).unwrap_or_default();
        let back = &self.back[self.sent.saturating_sub(self.front.len())..];
        let count = socket.send(front, &back[..back.len().min(most)])?;
        self.sent += count;
        if count == front.len() + back.len() {
            (self.front, self.back, self.sent) = Default::default();
        }
        Ok(count)
    }

    pub(super) fn push_continue(&mut self) {
        self.front.extend(b"HTTP/1.1 100 Continue\r\n\r\n");
    }

    /// Queues a byte that the response is sure to go on with. A client that has closed answers it
    /// with a reset, and one that has only half-closed does not.
    ///
    /// Returns `false` if there is no such byte left.
    pub(super) fn push_probe(&mut self, head_sent: bool) -> bool {
        if self.probed || (head_sent && !self.chunked) {
            return false;
        }
        // A chunk's size may have leading zeros.
        self.front.push(if head_sent { b'0' } else { VERSION[0] });
        self.probed = true;
        true
    }

    /// Queues a response whose body is `bytes`, or the head of a stream if that is `None`. Clears
    /// `mode.keep_alive` if the response ends the connection.
    pub(super) fn push_response(
        &mut self,
        head: &response::Parts,
        bytes: Option<Bytes>,
        mode: &mut ResponseMode,
    ) {
        let stated = || stated_length(head).map(Framing::Length);
        let framing = match (head.status.as_u16(), &bytes) {
            (204 | 304, _) => Framing::Unstated,
            (205, _) => Framing::Length(0),
            // A handler may answer HEAD without making the body, whose length is then not zero.
            (_, Some(bytes)) if bytes.is_empty() && mode.head_only => {
                stated().unwrap_or(Framing::Unstated)
            }
            (_, Some(bytes)) => Framing::Length(bytes.len() as u64),
            (_, None) if mode.http10 => stated().unwrap_or(Framing::Unstated),
            (_, None) => stated().unwrap_or(Framing::Chunked),
        };
        let has_body = mode.allows_body(head.status);
        let ends_by_closing = has_body && framing == Framing::Unstated;
        mode.keep_alive &= !ends_by_closing && !list_has(&head.headers, CONNECTION, "close");
        self.chunked = has_body && framing == Framing::Chunked;

        let mut copied = bytes.filter(|_| has_body).unwrap_or_default();
        if copied.len() > COPIED_BODY {
            self.back = mem::take(&mut copied);
        }
        self.front.reserve(USUAL_HEAD + copied.len());
        self.push_head(head, framing, *mode);
        self.front.extend_from_slice(&copied);
    }

    fn push_head(&mut self, head: &response::Parts, framing: Framing, mode: ResponseMode) {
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
        if !mode.keep_alive {
            put(&[b"connection: close\r\n"]);
        } else if mode.http10 {
            put(&[b"connection: keep-alive\r\n"]);
        }
        match framing {
            Framing::Length(length) => {
                write!(out, "content-length: {length}\r\n\r\n").expect("a Vec takes any write");
            }
            Framing::Chunked => put(&[b"transfer-encoding: chunked\r\n\r\n"]),
            Framing::Unstated => put(&[b"\r\n"]),
        }
    }

    /// Queues a piece of a streamed body. An empty piece is its end.
    pub(super) fn push_piece(&mut self, piece: &[u8]) {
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

pub(crate) fn stated_length(head: &response::Parts) -> Option<u64> {
    decimal(head.headers.get(CONTENT_LENGTH)?.as_bytes())
}

/// Each thread formats the date once a second.
fn with_date(then: impl FnOnce(&str)) {
    thread_local! {
        static CACHED: RefCell<(u64, String)> = const { RefCell::new((u64::MAX, String::new())) };
    }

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
