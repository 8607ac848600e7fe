//! Turns the bytes of one connection into requests.

use std::cell::RefCell;
use std::{io, mem};

use http::header::EXPECT;
use http::{Version, request};

use super::outbox::ResponseMode;
use super::socket::ClientSocket;
use super::upload::Upload;
use super::{fields, head};
use crate::server::error_reply::ErrorReply;
use crate::server::limits::ServerContext;

const READ_SIZE: usize = 16 << 10;
/// What a parsed header takes beside its text: a slot in the map, and two allocations.
const HEADER_OVERHEAD: usize = 192;

/// Holds no memory between requests.
#[derive(Default)]
pub(super) struct Inbox {
    unparsed: Vec<u8>,
    /// How much of `unparsed` is known to be less than a head.
    searched: usize,
    /// A request whose body is arriving.
    partial: Option<Box<Incoming>>,
}

pub(super) struct Incoming {
    pub(super) head: request::Parts,
    /// The memory that `head` takes.
    pub(super) head_size: usize,
    pub(super) upload: Upload,
}

pub(super) enum ParseProgress {
    NeedsBytes,
    /// The client waits for `100 Continue`.
    NeedsContinue,
    Request(Box<Incoming>),
}

impl Inbox {
    pub(super) fn is_empty(&self) -> bool {
        self.unparsed.is_empty() && self.partial.is_none()
    }

    pub(super) fn allocated(&self) -> usize {
        let size = |request: &Incoming| request.head_size + request.upload.body.capacity();
        self.unparsed.capacity() + self.partial.as_deref().map_or(0, size)
    }

    /// Reads once. Gives the count, and whether that was all that it asked for.
    pub(super) fn fill(&mut self, socket: &mut impl ClientSocket) -> io::Result<(usize, bool)> {
        // The thread owns the room to read into, so a connection keeps only what it was sent.
        thread_local!(static SCRATCH: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });

        if let Some(request) = &mut self.partial
            && let Some(result) = request.upload.fill(socket)
        {
            return result;
        }
        let mut scratch = SCRATCH.try_with(RefCell::take).unwrap_or_default();
        scratch.reserve_exact(READ_SIZE);
        let received = socket.receive(&mut scratch, READ_SIZE);
        self.unparsed.append(&mut scratch);
        let _ = SCRATCH.try_with(|kept| kept.replace(scratch));
        received.map(|count| (count, count == READ_SIZE))
    }

    /// Sets `mode` as soon as a head has arrived, since a refusal must follow it too.
    pub(super) fn parse(
        &mut self,
        context: &ServerContext,
        mode: &mut ResponseMode,
    ) -> Result<ParseProgress, ErrorReply> {
        if let Some(request) = &mut self.partial {
            let free_memory = context.free_memory().unwrap_or(0);
            let upload = &mut request.upload;
            let used = upload.decode(&self.unparsed, &context.limits, free_memory)?;
            self.consume(used);
            let complete = self.partial.take_if(|it| it.upload.is_complete());
            return Ok(complete.map_or(ParseProgress::NeedsBytes, ParseProgress::Request));
        }
        let Some((mut head, length)) = self.parse_head(context.limits.max_head)? else {
            return Ok(ParseProgress::NeedsBytes);
        };
        *mode = ResponseMode::of(&head);
        let body_length = head::body_length(&head)?;
        head::resolve_host(&mut head)?;
        // HTTP/1.0 has no interim responses.
        let needs_continue = body_length != Some(0)
            && head.version == Version::HTTP_11
            && fields::list_has(&head.headers, EXPECT, "100-continue");
        self.partial = Some(Box::new(Incoming {
            upload: Upload::new(body_length, &context.limits)?,
            head_size: size_of::<Incoming>() + length + head.headers.len() * HEADER_OVERHEAD,
            head,
        }));
        if needs_continue {
            return Ok(ParseProgress::NeedsContinue);
        }
        self.parse(context, mode)
    }

    fn parse_head(
        &mut self,
        max_head: usize,
    ) -> Result<Option<(request::Parts, usize)>, ErrorReply> {
        // Some clients end a body with a line break, which starts no request.
        let is_break = |byte: &&u8| matches!(byte, b'\r' | b'\n');
        self.consume(self.unparsed.iter().take_while(is_break).count());
        let allowed = &self.unparsed[..self.unparsed.len().min(max_head)];
        let searched = mem::replace(&mut self.searched, allowed.len());
        // Parsing starts over each time, so a head that trickles in is parsed only once per line.
        if !allowed.is_empty()
            && (searched == 0 || allowed[searched..].contains(&b'\n'))
            && let Some((head, length)) = head::parse(allowed)?
        {
            self.searched = 0;
            self.consume(length);
            return Ok(Some((head, length)));
        }
        if self.unparsed.len() <= max_head {
            Ok(None)
        } else if allowed.contains(&b'\n') {
            Err(ErrorReply::HEAD_TOO_LARGE)
        } else {
            Err(ErrorReply::TARGET_TOO_LONG)
        }
    }

    fn consume(&mut self, count: usize) {
        self.unparsed.drain(..count);
        if self.unparsed.capacity() > 2 * self.unparsed.len() {
            self.unparsed.shrink_to_fit();
        }
    }
}
