//! A request's body, while it arrives.
//!
//! httparse's `parse_chunk_size` is not used: it allows a line feed inside a chunk extension, which
//! a proxy in front may take for the end of the line.

use std::io;

use http::HeaderName;

use super::socket::ClientSocket;
use crate::server::error_reply::ErrorReply;
use crate::server::limits::Limits;

/// The longest chunk header or trailer.
const MAX_LINE: usize = 8 << 10;
/// For fewer bytes than this, a copy is cheaper than a read of their own.
const LARGE_READ: usize = 4 << 10;
/// A client that has begun to send in earnest gets up to this much room ahead of its bytes, which
/// saves copying them as the body grows.
const MAX_PREALLOCATED: usize = 1 << 20;
/// That room is at most this fraction of the free memory, so it crowds nobody out.
const PREALLOCATION_DIVISOR: usize = 512;

pub(super) struct Upload {
    pub(super) body: Vec<u8>,
    expects: Part,
    is_chunked: bool,
    /// The stated length, or the sum of the chunks' sizes so far.
    announced: usize,
    /// The bytes of chunk extensions, leading zeros and trailers so far.
    framing_bytes: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Part {
    ChunkSize,
    Data,
    ChunkEnd,
    Trailer,
    Nothing,
}

impl Upload {
    /// With no `length`, the body is chunked.
    pub(super) fn new(length: Option<u64>, limits: &Limits) -> Result<Upload, ErrorReply> {
        let mut upload = Upload {
            body: Vec::new(),
            expects: length.map_or(Part::ChunkSize, |_| Part::Data),
            is_chunked: length.is_none(),
            announced: 0,
            framing_bytes: 0,
        };
        upload.announce(length.unwrap_or(0), limits)?;
        Ok(upload)
    }

    pub(super) fn is_complete(&self) -> bool {
        self.expects == Part::Nothing
    }

    /// Reads straight into the body, if that is worth it. Gives what `Inbox::fill` does.
    pub(super) fn fill(
        &mut self,
        socket: &mut impl ClientSocket,
    ) -> Option<io::Result<(usize, bool)>> {
        let room = self.body.capacity().min(self.announced) - self.body.len();
        if room < LARGE_READ {
            return None;
        }
        let received = socket.receive(&mut self.body, room);
        Some(received.map(|count| (count, count == room)))
    }

    /// Returns how much of `input` it has used. The body grows by at most `free_memory`.
    pub(super) fn decode(
        &mut self,
        input: &[u8],
        limits: &Limits,
        free_memory: usize,
    ) -> Result<usize, ErrorReply> {
        let max_capacity = self.body.capacity().saturating_add(free_memory);
        let mut rest = input;
        while !self.is_complete() {
            if self.expects == Part::Data {
                let (data, after) = rest.split_at(rest.len().min(self.announced - self.body.len()));
                self.append(data, limits, max_capacity)?;
                rest = after;
                if self.body.len() < self.announced {
                    break;
                } else if self.is_chunked {
                    self.expects = Part::ChunkEnd;
                } else {
                    self.expects = Part::Nothing;
                }
            } else if let Some((line, after)) = split_line(rest)? {
                self.decode_line(line, limits)?;
                rest = after;
            } else if self.expects == Part::ChunkEnd && !b"\r".starts_with(rest) {
                return Err(ErrorReply::BAD_CHUNK);
            } else {
                break;
            }
        }
        Ok(input.len() - rest.len())
    }

    /// Memory follows the bytes that have arrived, and never a length that was only announced.
    fn append(
        &mut self,
        data: &[u8],
        limits: &Limits,
        max_capacity: usize,
    ) -> Result<(), ErrorReply> {
        let needed = self.body.len() + data.len();
        if needed > self.body.capacity() {
            let mut wanted = needed.saturating_mul(2).min(limits.max_body);
            if data.len() >= LARGE_READ {
                let preallocated = MAX_PREALLOCATED.min(max_capacity / PREALLOCATION_DIVISOR);
                wanted = wanted.max(preallocated.min(self.announced));
            }
            if !self.is_chunked {
                wanted = wanted.min(self.announced);
            }
            let more = wanted.min(max_capacity) - self.body.len();
            if more < data.len() || self.body.try_reserve_exact(more).is_err() {
                return Err(ErrorReply::BUSY);
            }
        }
        self.body.extend_from_slice(data);
        Ok(())
    }

    fn decode_line(&mut self, line: &[u8], limits: &Limits) -> Result<(), ErrorReply> {
        match self.expects {
            Part::ChunkSize => {
                let size = chunk_size(line).ok_or(ErrorReply::BAD_CHUNK)?;
                let digits_needed = size.max(1).ilog(16) as usize + 1;
                self.framing_bytes += line.len() - digits_needed;
                self.expects = if size == 0 { Part::Trailer } else { Part::Data };
                self.announce(size, limits)?;
            }
            Part::ChunkEnd if line.is_empty() => self.expects = Part::ChunkSize,
            Part::Trailer if line.is_empty() => self.expects = Part::Nothing,
            Part::Trailer if is_field(line) => self.framing_bytes += line.len(),
            _ => return Err(ErrorReply::BAD_CHUNK),
        }
        if self.framing_bytes > limits.max_body.max(limits.max_head) {
            return Err(ErrorReply::BODY_TOO_LARGE);
        }
        Ok(())
    }

    fn announce(&mut self, more: u64, limits: &Limits) -> Result<(), ErrorReply> {
        if more > (limits.max_body - self.announced) as u64 {
            return Err(ErrorReply::BODY_TOO_LARGE);
        }
        self.announced += more as usize;
        Ok(())
    }
}

/// A line, and what follows its CRLF.
type SplitLine<'a> = (&'a [u8], &'a [u8]);

/// A lone CR or LF is refused, since a proxy may take it for a line break.
fn split_line(input: &[u8]) -> Result<Option<SplitLine<'_>>, ErrorReply> {
    let is_text = |byte: &&u8| !byte.is_ascii_control() || **byte == b'\t';
    let length = input.iter().take(MAX_LINE).take_while(is_text).count();
    match input.split_at(length) {
        (line, [b'\r', b'\n', after @ ..]) => Ok(Some((line, after))),
        (_, [] | [b'\r']) => Ok(None),
        _ => Err(ErrorReply::BAD_CHUNK),
    }
}

fn chunk_size(line: &[u8]) -> Option<u64> {
    let digits = line.iter().take_while(|it| it.is_ascii_hexdigit()).count();
    let (digits, rest) = line.split_at(digits);
    let size = u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()?;
    (rest.is_empty() || are_extensions(rest)).then_some(size)
}

fn is_field(line: &[u8]) -> bool {
    let colon = line.iter().position(|&byte| byte == b':');
    colon.is_some_and(|colon| HeaderName::from_bytes(&line[..colon]).is_ok())
}

/// They are ignored, so it is enough that every reader agrees where they begin and end.
fn are_extensions(text: &[u8]) -> bool {
    let (mut bytes, mut quoted) = (text.iter(), false);
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => quoted = !quoted,
            b'\\' if quoted => drop(bytes.next()),
            _ => {}
        }
    }
    !quoted && text.trim_ascii_start().starts_with(b";")
}
