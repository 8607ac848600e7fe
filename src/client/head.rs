//! Parses a response's head leniently, and writes a clean one for ureq.
//!
//! ureq's own parser refuses folded lines, a space before a colon, a line that is no header, and
//! more than 128 headers. Real servers send all of these.

use bytes::Bytes;
use httparse::{EMPTY_HEADER, Header, ParserConfig, Status};
use ureq::http::{HeaderMap, HeaderName, HeaderValue};

/// The most headers that ureq reads.
const MAX_HEADERS: usize = 128;
/// The headers that say where a response ends, and whether another can follow it.
const FRAMING: [&str; 3] = ["content-length", "transfer-encoding", "connection"];

pub(super) enum Parsed<'a> {
    Complete(Head<'a>),
    Partial,
    Invalid,
}

pub(super) struct Head<'a> {
    /// How many bytes of the input it took.
    pub(super) length: usize,
    pub(super) status: u16,
    /// The input, from the status line on.
    text: &'a [u8],
    may_be_folded: bool,
    headers: Vec<Header<'a>>,
}

/// Parses the head at the start of `input`. An earlier call found the first `searched` bytes to be
/// `Partial`, which spares a head that arrives slowly from being read again and again.
pub(super) fn parse(input: &[u8], searched: usize) -> Parsed<'_> {
    let text = input.trim_ascii_start();
    if text.is_empty() {
        return Parsed::Partial;
    }
    if !text.starts_with(b"HTTP/") && !b"HTTP/".starts_with(text) {
        return Parsed::Invalid;
    }
    if searched > 0 && lines_before_blank(&input[searched.saturating_sub(2)..]).is_none() {
        return Parsed::Partial;
    }
    let Some(lines) = lines_before_blank(text) else {
        return Parsed::Partial;
    };
    let mut headers = vec![EMPTY_HEADER; lines];
    let mut response = httparse::Response::new(&mut headers);
    let parsed = ParserConfig::default()
        .allow_multiple_spaces_in_response_status_delimiters(true)
        .allow_space_before_first_header_name(true)
        .allow_spaces_after_header_name_in_responses(true)
        .allow_obsolete_multiline_headers_in_responses(true)
        .ignore_invalid_headers_in_responses(true)
        .parse_response(&mut response, text);
    let (Ok(Status::Complete(length)), Some(status)) = (parsed, response.code) else {
        return Parsed::Invalid;
    };
    let count = response.headers.len();
    headers.truncate(count);
    if count < lines && has_lost_framing(&text[..length], &headers) {
        return Parsed::Invalid;
    }
    Parsed::Complete(Head {
        length: input.len() - text.len() + length,
        status,
        text,
        may_be_folded: count < lines,
        headers,
    })
}

/// The status of the final response in `input`, once its head is complete.
pub(super) fn final_status(mut input: &[u8]) -> Option<u16> {
    while let Parsed::Complete(head) = parse(input, 0) {
        if !head.is_interim() {
            return Some(head.status);
        }
        input = &input[head.length..];
    }
    None
}

/// How many lines lie between the first line and the first blank one, if there is a blank one.
fn lines_before_blank(text: &[u8]) -> Option<usize> {
    memchr::memchr_iter(b'\n', text)
        .position(|end| matches!(text[end + 1..], [b'\n', ..] | [b'\r', b'\n', ..]))
}

/// Whether a line that was ignored as invalid is a framing header. Without that line, we would have
/// to guess where the body ends.
fn has_lost_framing(head: &[u8], headers: &[Header<'_>]) -> bool {
    let lines = head.split(|&byte| byte == b'\n');
    let names = lines.filter_map(|line| line.split(|&byte| byte == b':').next());
    let sent = names.filter(|name| is_framing(name.trim_ascii_end()));
    let kept = headers.iter().filter(|it| is_framing(it.name.as_bytes()));
    sent.count() > kept.count()
}

fn is_framing(name: &[u8]) -> bool {
    let is_named = |known: &&str| name.eq_ignore_ascii_case(known.as_bytes());
    FRAMING.iter().any(is_named)
}

impl Head<'_> {
    /// Whether another head follows this one.
    pub(super) fn is_interim(&self) -> bool {
        (100..200).contains(&self.status) && self.status != 101
    }

    /// Gives all the headers, and keeps only those that frame the body.
    pub(super) fn take_headers(&mut self) -> HeaderMap {
        // The values share one allocation.
        let mut values = Vec::with_capacity(self.length);
        for header in &self.headers {
            push_value(&mut values, header.value, self.may_be_folded);
        }
        let mut values = Bytes::from(values);
        let mut map = HeaderMap::with_capacity(self.headers.len());
        for header in &self.headers {
            let name = HeaderName::from_bytes(header.name.as_bytes());
            let value = HeaderValue::from_maybe_shared(values.split_to(header.value.len()));
            if let (Ok(name), Ok(value)) = (name, value) {
                map.append(name, value);
            }
        }
        // ureq takes time over each header, and HTTP/1.1 keeps a connection without being told.
        let is_implied = |it: &Header<'_>| {
            it.value == b"keep-alive" && it.name.eq_ignore_ascii_case("connection")
        };
        let is_http11 = self.text.starts_with(b"HTTP/1.1");
        self.headers
            .retain(|it| is_framing(it.name.as_bytes()) && !(is_http11 && is_implied(it)));
        map
    }

    /// The head in a form that ureq reads. It is no longer than the one that was parsed, so it
    /// passes the same limit on size.
    pub(super) fn into_clean(mut self) -> Vec<u8> {
        let mut clean = Vec::with_capacity(self.length);
        let (version, rest) = self.text.split_at("HTTP/1.1 ".len());
        clean.extend_from_slice(version);
        clean.extend_from_slice(&rest.trim_ascii_start()[.."200".len()]);

        self.remove_needless_codings();
        // The lines of one name may be joined by commas, except for cookies (RFC 9110, 5.3).
        let must_join = self.headers.len() > MAX_HEADERS;
        if must_join {
            self.headers
                .sort_by_cached_key(|it| it.name.to_ascii_lowercase());
        }
        let mut previous = "";
        for header in &self.headers {
            if must_join
                && header.name.eq_ignore_ascii_case(previous)
                && !header.name.eq_ignore_ascii_case("set-cookie")
            {
                clean.push(b',');
            } else {
                clean.push(b'\n');
                clean.extend_from_slice(header.name.as_bytes());
                clean.push(b':');
            }
            push_value(&mut clean, header.value, self.may_be_folded);
            previous = header.name;
        }
        clean.extend_from_slice(b"\n\n");
        clean
    }

    /// Browsers ignore `identity` and a repeated `chunked`. Any other coding stays, to be refused.
    fn remove_needless_codings(&mut self) {
        let mut is_chunked = false;
        self.headers.retain_mut(|header| {
            if !header.name.eq_ignore_ascii_case("transfer-encoding") {
                return true;
            }
            let was_chunked = is_chunked;
            for coding in header.value.split(|&byte| byte == b',') {
                match &coding.trim_ascii().to_ascii_lowercase()[..] {
                    b"chunked" => is_chunked = true,
                    b"identity" | b"" => {}
                    _ => return true,
                }
            }
            header.value = b"chunked";
            is_chunked && !was_chunked
        });
    }
}

/// Appends `value`, with spaces in place of the line breaks of a folded one (RFC 9112, 5.2).
fn push_value(output: &mut Vec<u8>, value: &[u8], may_be_folded: bool) {
    if may_be_folded {
        let unfold = |&byte| if b"\r\n".contains(&byte) { b' ' } else { byte };
        output.extend(value.iter().map(unfold));
    } else {
        output.extend_from_slice(value);
    }
}
