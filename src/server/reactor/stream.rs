//! Reads a streamed response on a worker, for as long as its client keeps up.

use std::io::{self, Read};
use std::sync::Arc;

use http::response;
use log::Level;

use super::handle::log_late;
use super::{Link, Reactor};
use crate::server::BoxError;
use crate::server::connection::{Stream, Ticket};
use crate::server::contain::{caught, log_error};
use crate::server::outbox::Framing;
use crate::{Error, Token};

const PIECE: usize = 64 << 10;

impl Reactor {
    pub(super) fn stream(
        self: &Arc<Self>,
        link: &Arc<Link>,
        ticket: Ticket,
        head: &response::Parts,
        reader: Box<dyn Read + Send>,
        overran: bool,
    ) {
        let framing = self.update(link, |connection, _| {
            connection.note_overrun(ticket, overran);
            connection.open_stream(ticket, head)
        });
        let left = match framing {
            None => return log_late(head),
            Some(Framing::NoBody) => return,
            Some(Framing::Length(length)) => Some(length),
            Some(Framing::Chunks | Framing::Close) => None,
        };
        let stream = Stream {
            reader,
            scope: Token::inherit(),
            left,
            is_partial: overran,
        };
        self.pump(link, ticket, Box::new(stream));
    }

    /// Runs in the request's scope, until the stream ends or its client has no room.
    pub(super) fn pump(
        self: &Arc<Self>,
        link: &Arc<Link>,
        ticket: Ticket,
        mut stream: Box<Stream>,
    ) {
        let mut buffer = vec![0; PIECE];
        let failure = loop {
            let piece = match caught(|| stream.read(&mut buffer)).flatten() {
                Ok(count) => &buffer[..count],
                Err(error) => break Some(error),
            };
            if piece.is_empty() || stream.left == Some(0) {
                return self.update(link, |it, _| it.end_stream(ticket, Some(piece)));
            }
            if !self.update(link, |connection, _| connection.feed(ticket, piece)) {
                break None;
            }
            match self.update(link, |connection, _| connection.park(ticket, stream)) {
                Some(unparked) => stream = unparked,
                None => return,
            }
        };
        let overran = matches!(crate::remaining(), Err(Error::Timeout(_)));
        self.update(link, |connection, _| {
            connection.note_overrun(ticket, overran);
            connection.end_stream(ticket, None);
        });
        if let Some(error) = failure {
            log_error(Level::Warn, "a response's stream failed", &error);
        }
    }
}

impl Stream {
    /// Gives no bytes only at a true end, and the last bytes of a stated length only if none follow.
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, BoxError> {
        let count = self.read_once(buffer)?;
        let Some(left) = self.left else {
            return Ok(count);
        };
        let left = left.checked_sub(count as u64);
        self.left = left;
        match left {
            Some(0) if count == 0 || self.read_once(&mut [0])? == 0 => Ok(count),
            Some(1..) if count > 0 => Ok(count),
            _ => Err("it does not match its Content-Length".into()),
        }
    }

    fn read_once(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let result = self.reader.read(buffer);
            if !self.is_partial {
                // A producer that the stop has ended looks to its reader like an end of file.
                crate::remaining()?;
            }
            match result {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Ok(count) => return Ok(buffer[..count].len()),
                failure => return failure,
            }
        }
    }
}
