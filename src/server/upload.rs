//! A request's body, while it arrives.
//!
//! ureq-proto does the framing. But it refuses a chunk header of more than 20 bytes, and takes any
//! text for a trailer, so those lines are checked here and it is shown only the sizes.

use std::io;

use http::{HeaderName, Request, request};
use ureq_proto::server::Reply;
use ureq_proto::server::state::RecvBody;

use super::builder::Limits;
use super::refusal::Refusal;
use super::wire::Wire;

/// An announced length gets this much room on trust. After that, room grows with what has come.
const FIRST_ROOM: usize = 1 << 20;
/// The longest chunk header or trailer.
const MAX_LINE: usize = 8 << 10;
/// Of a chunk's size. Any more are leading zeros.
const MAX_DIGITS: usize = 16;
const CRLF: &[u8] = b"\r\n";

pub(super) struct Upload {
    head: request::Parts,
    framing: Reply<RecvBody>,
    body: Vec<u8>,
    /// The stated length, or the sizes of the chunks so far.
    announced: usize,
    in_trailers: bool,
    /// The bytes of chunk extensions and trailers so far.
    skipped: usize,
}

impl Upload {
    pub(super) fn new(
        head: request::Parts,
        mut framing: Reply<RecvBody>,
        limits: &Limits,
    ) -> Result<Box<Upload>, Refusal> {
        let length = framing.remaining().unwrap_or(0);
        framing.stop_on_chunk_boundary(true);
        let mut upload = Box::new(Upload {
            head,
            framing,
            body: Vec::new(),
            announced: 0,
            in_trailers: false,
            skipped: 0,
        });
        upload.announce(length, limits).map(|()| upload)
    }

    pub(super) fn held(&self) -> usize {
        self.body.len()
    }

    pub(super) fn is_whole(&self) -> bool {
        self.framing.is_ended()
    }

    pub(super) fn into_request(self) -> Request<Vec<u8>> {
        Request::from_parts(self.head, self.body)
    }

    /// Reads into the body, unless that could take in more than it. Gives what `Inbox::fill` does.
    pub(super) fn fill(&mut self, wire: &mut impl Wire) -> Option<io::Result<(usize, bool)>> {
        let left = usize::try_from(self.framing.remaining()?).unwrap_or(usize::MAX);
        let body = &mut self.body;
        if body.len() == body.capacity() {
            body.reserve_exact(left.min(body.len().max(FIRST_ROOM)));
        }
        let room = body.capacity() - body.len();
        (room <= left).then(|| {
            let count = wire.receive(body)?;
            let consumed = self.framing.consume_direct_read(count);
            consumed.expect("the room was within the length");
            Ok((count, count == room))
        })
    }

    /// Returns how much of `input` it has used.
    pub(super) fn take(&mut self, input: &[u8], limits: &Limits) -> Result<usize, Refusal> {
        let mut rest = input;
        while !self.is_whole() {
            let used = match self.in_trailers || self.framing.is_on_chunk_boundary() {
                true => self.take_line(rest, limits)?,
                false => self.take_data(rest)?,
            };
            if used == 0 {
                break;
            }
            rest = &rest[used..];
        }
        Ok(input.len() - rest.len())
    }

    /// Takes data, and the line break that ends a chunk.
    fn take_data(&mut self, input: &[u8]) -> Result<usize, Refusal> {
        let before = self.body.len();
        self.body
            .resize(self.announced.min(before + input.len()), 0);
        let decoded = self.framing.read(input, &mut self.body[before..]);
        match decoded.map_err(|_| Refusal::BAD_CHUNK)? {
            (0, _) if input.len() >= CRLF.len() => Err(Refusal::BAD_CHUNK),
            (used, _) => Ok(used),
        }
    }

    fn take_line(&mut self, input: &[u8], limits: &Limits) -> Result<usize, Refusal> {
        let Some(line) = first_line(input)? else {
            return Ok(0);
        };
        match self.in_trailers {
            false => self.begin_chunk(line, limits)?,
            true if line == CRLF => self.show(line)?,
            true if is_field(line) => self.skipped += line.len(),
            true => return Err(Refusal::BAD_CHUNK),
        }
        match self.skipped > limits.max_body.max(limits.max_head) {
            true => Err(Refusal::BODY_TOO_LARGE),
            false => Ok(line.len()),
        }
    }

    fn begin_chunk(&mut self, line: &[u8], limits: &Limits) -> Result<(), Refusal> {
        let digits = line.iter().take_while(|it| it.is_ascii_hexdigit()).count();
        let (digits, rest) = line.split_at(digits);
        let size = str::from_utf8(digits).map(|it| u64::from_str_radix(it, 16));
        let Ok(Ok(size)) = size else {
            return Err(Refusal::BAD_CHUNK);
        };
        if rest == CRLF && digits.len() <= MAX_DIGITS {
            self.show(line)?;
        } else if rest == CRLF || are_extensions(rest) {
            let bare = format!("{size:x}\r\n");
            self.skipped += line.len() - bare.len();
            self.show(bare.as_bytes())?;
        } else {
            return Err(Refusal::BAD_CHUNK);
        }
        self.in_trailers = size == 0;
        self.announce(size, limits)
    }

    fn announce(&mut self, more: u64, limits: &Limits) -> Result<(), Refusal> {
        let total = usize::try_from(more).map(|more| more.checked_add(self.announced));
        let total = total.ok().flatten().filter(|&it| it <= limits.max_body);
        self.announced = total.ok_or(Refusal::BODY_TOO_LARGE)?;
        Ok(())
    }

    fn show(&mut self, line: &[u8]) -> Result<(), Refusal> {
        let shown = self.framing.read(line, &mut []);
        shown.map(drop).map_err(|_| Refusal::BAD_CHUNK)
    }
}

/// With its line break. A lone CR or LF is refused, since a proxy may take it for one.
fn first_line(input: &[u8]) -> Result<Option<&[u8]>, Refusal> {
    let is_text = |byte: &&u8| !byte.is_ascii_control() || **byte == b'\t';
    let length = input.iter().take(MAX_LINE).take_while(is_text).count();
    match input[length..] {
        [b'\r', b'\n', ..] => Ok(Some(&input[..length + CRLF.len()])),
        [] | [b'\r'] => Ok(None),
        _ => Err(Refusal::BAD_CHUNK),
    }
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
