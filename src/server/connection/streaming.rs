//! A streamed response, which passes between its connection and a thread that reads it.

use std::time::Duration;

use http::response;

use super::effects::{RequestId, ResponseStream};
use super::socket::ClientSocket;
use super::{Connection, Phase};
use crate::primitives::Time;
use crate::server::limits::Permit;
use crate::server::refusal::Refusal;

/// How soon to ask again for a thread that the system refused.
const RETRY: Duration = Duration::from_millis(50);

impl<S: ClientSocket> Connection<S> {
    pub(super) fn start_stream(
        &mut self,
        head: &response::Parts,
        stream: &mut Option<Box<ResponseStream>>,
        now: Time,
    ) {
        if let Some(wanted) = stream
            && self.exchange.mode.allows_body(head.status)
        {
            wanted.permit = self.stream_permit(self.context.limits.max_streams);
            if wanted.permit.is_none() {
                return self.refuse(Refusal::BUSY);
            }
            self.exchange.paused_stream = stream.take();
            self.exchange.reader_due = Some(now);
        }
        self.start_response(head, None);
    }

    fn stream_permit(&self, limit: usize) -> Option<Permit> {
        Permit::take(&self.context, |it| &it.streams, limit, 0)
    }

    /// There was no thread for the stream.
    pub(crate) fn postpone_stream(&mut self, id: RequestId, now: Time) {
        if id == self.request_id {
            self.exchange.reader_due = Some(now.plus(RETRY));
        }
    }

    /// The thread that gets the stream must end with `pause_stream` or `end_stream`.
    pub(crate) fn resume_stream(&mut self, id: RequestId) -> Option<Box<ResponseStream>> {
        let mut stream = self
            .exchange
            .paused_stream
            .take_if(|_| id == self.request_id)?;
        // A response that has begun is never refused.
        stream.permit = stream.permit.or_else(|| self.stream_permit(usize::MAX));
        self.exchange.is_running = true;
        Some(stream)
    }

    /// Queues a piece of a stream, and returns whether the stream is still wanted.
    pub(crate) fn send_piece(&mut self, id: RequestId, piece: &[u8]) -> bool {
        if id == self.request_id {
            self.outbox.push_piece(piece);
        }
        id == self.request_id
    }

    /// Keeps the stream, and so frees its thread, if the client has yet to take the last piece.
    /// Otherwise gives it back.
    pub(crate) fn pause_stream(
        &mut self,
        id: RequestId,
        mut stream: Box<ResponseStream>,
        now: Time,
    ) -> Option<Box<ResponseStream>> {
        if id != self.request_id || self.outbox.is_empty() {
            return Some(stream);
        }
        stream.permit = None;
        self.exchange.is_running = false;
        self.exchange.paused_stream = Some(stream);
        self.exchange.reader_due = Some(now);
        None
    }

    /// Ends a stream with its `last` bytes, or with a reset if it has failed.
    pub(crate) fn end_stream(&mut self, id: RequestId, last: Option<&[u8]>, overran: bool) {
        if !self.stop_running(id, overran) {
            return;
        }
        let Some(last) = last else {
            return self.close("the stream failed");
        };
        self.outbox.push_piece(last);
        self.enter(Phase::Writing, Time::NEVER);
    }
}
