//! Reads a streamed response, for as long as its client keeps up.
//!
//! A read may wait for hours, as an event stream's does. So it has a thread that is not a worker.

use std::io::{self, Read};
use std::sync::Arc;

use super::{Entry, Reactor};
use crate::Error;
use crate::primitives::now;
use crate::server::application::{catch_panic, log_error};
use crate::server::body::BoxError;
use crate::server::connection::effects::{RequestId, ResponseStream};
use crate::server::scheduler::spawn_detached;

const PIECE_SIZE: usize = 64 << 10;

impl Reactor {
    pub(super) fn spawn_stream_reader(self: &Arc<Self>, entry: &Entry, id: RequestId) {
        let (reactor, own_entry) = (self.clone(), entry.clone());
        let read = move || {
            if let Some(stream) = reactor.update(&own_entry, now(), |it| it.resume_stream(id)) {
                let scope = stream.scope.clone();
                scope.run_isolated(|| reactor.send_stream(&own_entry, id, stream));
            }
        };
        if !spawn_detached(&self.stream_readers, read) {
            let now = now();
            self.update(entry, now, |it| it.postpone_stream(id, now));
        }
    }

    /// Runs in the request's scope, until the stream ends or its client has no room.
    fn send_stream(
        self: &Arc<Self>,
        entry: &Entry,
        id: RequestId,
        mut stream: Box<ResponseStream>,
    ) {
        let mut buffer = vec![0; PIECE_SIZE];
        let last_piece = loop {
            let count = match catch_panic(|| read_piece(&mut stream, &mut buffer)) {
                Ok(count) => count,
                Err(error) => break Err(error),
            };
            let piece = &buffer[..count];
            let is_last = piece.is_empty() || stream.left == Some(0);
            if is_last || !self.update(entry, now(), |it| it.send_piece(id, piece)) {
                break Ok(piece);
            }
            let now = now();
            match self.update(entry, now, |it| it.pause_stream(id, stream, now)) {
                Some(not_paused) => stream = not_paused,
                None => return,
            }
        };
        // First, so that the client's next stream finds room.
        stream.reservation = None;
        let last = last_piece.as_deref().ok();
        let is_past_deadline =
            last.is_none() && matches!(crate::remaining(), Err(Error::Timeout(_)));
        self.update(entry, now(), |it| it.end_stream(id, last, is_past_deadline));
        if let Err(error) = last_piece {
            log_error(log::Level::Warn, "a response's stream failed", &error);
        }
    }
}

/// Gives no bytes only at a true end, and the last bytes of a stated length only if none follow.
fn read_piece(stream: &mut ResponseStream, buffer: &mut [u8]) -> Result<usize, BoxError> {
    let count = read_once(stream, buffer)?;
    let Some(left) = stream.left else {
        return Ok(count);
    };
    let left = left.checked_sub(count as u64);
    stream.left = left;
    match left {
        Some(0) if count == 0 || read_once(stream, &mut [0])? == 0 => Ok(count),
        Some(1..) if count > 0 => Ok(count),
        _ => Err("it does not match its Content-Length".into()),
    }
}

fn read_once(stream: &mut ResponseStream, buffer: &mut [u8]) -> io::Result<usize> {
    loop {
        let result = stream.reader.read(buffer);
        if !stream.began_in_grace {
            // A producer that the stop has ended looks to its reader like an end of file.
            crate::remaining()?;
        }
        match result {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Ok(count) if count > buffer.len() => {
                return Err(io::Error::other("it overran its buffer"));
            }
            result => return result,
        }
    }
}
