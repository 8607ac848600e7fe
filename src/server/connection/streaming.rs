//! A streamed response, which passes between its connection and a thread that reads it.

use std::time::Duration;

use http::response;

use super::effects::{RequestId, ResponseStream};
use super::socket::ClientSocket;
use super::{Phase, ServerConnection};
use crate::primitives::Time;
use crate::server::error_reply::ErrorReply;
use crate::server::limits::Reservation;

/// How soon to ask again for a thread that the system refused.
const RETRY: Duration = Duration::from_millis(50);

impl<S: ClientSocket> ServerConnection<S> {
    pub(super) fn start_stream(
        &mut self,
        head: &response::Parts,
        stream: &mut Option<Box<ResponseStream>>,
        now: Time,
    ) {
        if let Some(wanted) = stream
            && self.current.mode.allows_body(head.status)
        {
            wanted.reservation = self.reserve_stream(self.context.limits.max_streams);
            if wanted.reservation.is_none() {
                return self.refuse(ErrorReply::BUSY);
            }
            self.current.paused_stream = stream.take();
            self.current.reader_due = Some(now);
        }
        self.start_response(head, None);
    }

    fn reserve_stream(&self, limit: usize) -> Option<Reservation> {
        Reservation::take(&self.context, |it| &it.streams, limit, 0)
    }

    /// There was no thread for the stream.
    pub(crate) fn postpone_stream(&mut self, id: RequestId, now: Time) {
        if id == self.request_id {
            self.current.reader_due = Some(now.plus(RETRY));
        }
    }

    /// The thread that gets the stream must end with `pause_stream` or `end_stream`.
    pub(crate) fn resume_stream(&mut self, id: RequestId) -> Option<Box<ResponseStream>> {
        let mut stream = self
            .current
            .paused_stream
            .take_if(|_| id == self.request_id)?;
        // A response that has begun is never refused.
        stream.reservation = stream
            .reservation
            .or_else(|| self.reserve_stream(usize::MAX));
        self.current.is_running = true;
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
        stream.reservation = None;
        self.current.is_running = false;
        self.current.paused_stream = Some(stream);
        self.current.reader_due = Some(now);
        None
    }

    /// Ends a stream with its `last` bytes, or with a reset if it has failed.
    pub(crate) fn end_stream(
        &mut self,
        id: RequestId,
        last: Option<&[u8]>,
        is_past_deadline: bool,
    ) {
        if !self.note_work_returned(id, is_past_deadline) {
            return;
        }
        let Some(last) = last else {
            return self.close("the stream failed");
        };
        self.outbox.push_piece(last);
        self.enter(Phase::Writing, Time::NEVER);
    }
}
