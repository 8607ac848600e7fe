//! Parses and checks a request's head.
//!
//! httparse reads the header fields. The request line is split here, because httparse refuses a
//! target that is not UTF-8, and real clients send those.

use http::header::{CONTENT_LENGTH, HOST, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Uri, Version, request};
use httparse::Status;

use super::fields::{decimal, is_host, list};
use crate::server::error_reply::ErrorReply;

const MAX_HEADERS: usize = 128;
/// The longest target that a `Uri` holds.
const MAX_TARGET: usize = 65_534;

/// Gives the head and its length, or `None` if `input` is only the start of one.
pub(super) fn parse(input: &[u8]) -> Result<Option<(request::Parts, usize)>, ErrorReply> {
    let Some(line_end) = input.iter().position(|&byte| byte == b'\n') else {
        // Another protocol, such as TLS, may never send a line break.
        let method = input.split(|&byte| byte == b' ').next().unwrap_or(input);
        Method::from_bytes(method).map_err(|_| ErrorReply::MALFORMED)?;
        return Ok(None);
    };
    let mut head = parse_request_line(&input[..line_end])?;
    let mut fields = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let (length, fields) = match httparse::parse_headers(&input[line_end + 1..], &mut fields) {
        Ok(Status::Complete(parsed)) => parsed,
        Ok(Status::Partial) => return Ok(None),
        Err(httparse::Error::TooManyHeaders) => return Err(ErrorReply::HEAD_TOO_LARGE),
        Err(_) => return Err(ErrorReply::MALFORMED),
    };
    head.headers.reserve(fields.len());
    for field in fields {
        let name = HeaderName::try_from(field.name).map_err(|_| ErrorReply::MALFORMED)?;
        let value = HeaderValue::from_bytes(field.value).map_err(|_| ErrorReply::MALFORMED)?;
        head.headers.append(name, value);
    }
    Ok(Some((head, line_end + 1 + length)))
}

fn parse_request_line(line: &[u8]) -> Result<request::Parts, ErrorReply> {
    let line = line.strip_suffix(b"\r").unwrap_or(line);
    let mut words = line.splitn(3, |&byte| byte == b' ');
    let (method, target) = words
        .next()
        .zip(words.next())
        .ok_or(ErrorReply::MALFORMED)?;
    let (mut head, ()) = Request::new(()).into_parts();
    head.version = match words.next() {
        Some(b"HTTP/1.1") => Version::HTTP_11,
        Some(b"HTTP/1.0") => Version::HTTP_10,
        _ => return Err(ErrorReply::MALFORMED),
    };
    head.method = Method::from_bytes(method).map_err(|_| ErrorReply::MALFORMED)?;
    // `Uri` would let these through in a fragment, which it drops unread.
    if target.iter().any(u8::is_ascii_control) {
        return Err(ErrorReply::MALFORMED);
    }
    head.uri = Uri::try_from(target).or_else(|_| escape_target(target))?;
    Ok(head)
}

/// Percent-encodes the bytes that a client should have, and that `Uri` may refuse.
fn escape_target(target: &[u8]) -> Result<Uri, ErrorReply> {
    let mut escaped = String::new();
    for &byte in target {
        if !byte.is_ascii() || b"\"<>`".contains(&byte) {
            escaped += &format!("%{byte:02X}");
        } else {
            escaped.push(byte.into());
        }
    }
    if escaped.len() > MAX_TARGET {
        return Err(ErrorReply::TARGET_TOO_LONG);
    }
    Uri::try_from(escaped).map_err(|_| ErrorReply::MALFORMED)
}

/// Checks `Host` and the form of the target, and makes the two agree (RFC 9112, section 3.2).
pub(super) fn resolve_host(head: &mut request::Parts) -> Result<(), ErrorReply> {
    let mut hosts = head.headers.get_all(HOST).iter();
    let has_one_host = match (hosts.next(), hosts.next()) {
        (Some(host), None) => host.to_str().is_ok_and(is_host),
        (None, _) => head.version == Version::HTTP_10,
        _ => false,
    };
    if !has_one_host {
        return Err(ErrorReply::BAD_HOST);
    }
    if head.method == Method::CONNECT {
        return Err(ErrorReply::NO_TUNNELS);
    }
    match (head.uri.scheme(), head.uri.authority()) {
        (None, None) if head.uri.path().starts_with('/') => {}
        (None, None) if head.uri.path() == "*" && head.method == Method::OPTIONS => {}
        (Some(_), Some(host)) if is_host(host.as_str()) => {
            let host = host.as_str().parse().map_err(|_| ErrorReply::BAD_HOST)?;
            head.headers.insert(HOST, host);
        }
        _ => return Err(ErrorReply::MALFORMED),
    }
    Ok(())
}

/// The length of the body, or `None` if it is chunked. Whatever a proxy in front could read in
/// another way is refused (RFC 9112, sections 6.1 and 6.3).
pub(super) fn body_length(head: &request::Parts) -> Result<Option<u64>, ErrorReply> {
    let mut lengths = list(&head.headers, CONTENT_LENGTH).map(decimal);
    let is_encoded = head.headers.contains_key(TRANSFER_ENCODING);
    match (lengths.next(), is_encoded) {
        (None, false) => Ok(Some(0)),
        (Some(Some(length)), false) if lengths.all(|it| it == Some(length)) => Ok(Some(length)),
        (None, true) if head.version == Version::HTTP_11 => {
            require_chunked(&head.headers).map(|()| None)
        }
        _ => Err(ErrorReply::AMBIGUOUS),
    }
}

fn require_chunked(headers: &HeaderMap) -> Result<(), ErrorReply> {
    let codings = list(headers, TRANSFER_ENCODING).filter(|coding| !coding.is_empty());
    let is_chunked: Vec<bool> = codings
        .map(|coding| coding.eq_ignore_ascii_case(b"chunked"))
        .collect();
    match is_chunked.as_slice() {
        [true] => Ok(()),
        [others @ .., true] if !others.contains(&true) => Err(ErrorReply::UNKNOWN_CODING),
        _ => Err(ErrorReply::AMBIGUOUS),
    }
}
