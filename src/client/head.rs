//! Follows a response's head as it arrives, and mends it before ureq parses it.
//!
//! ureq refuses two forms that RFC 9112 asks a recipient to mend: a folded line (5.2) and a space
//! before the colon (5.1). Every change here keeps the head's length, which ureq counts on.

use std::io::BufRead;

/// The headers that ureq's `gzip`, `brotli`, `charset` and `cookies` features act on, each with the
/// name that hides it. Any crate in the user's build can turn those features on.
const HIDDEN: [(&str, &str); 3] = [
    ("content-encoding", "~ontent-encoding"),
    ("content-type", "~ontent-type"),
    ("set-cookie", "~et-cookie"),
];

/// Gives their names back to the headers that were hidden from ureq.
#[cfg(feature = "fetch")]
pub(crate) fn restore_hidden_headers(headers: &mut ureq::http::HeaderMap) {
    use ureq::http::header::{Entry, HeaderName};

    const NAMES: [(HeaderName, HeaderName); 3] = [names(0), names(1), names(2)];
    const fn names(index: usize) -> (HeaderName, HeaderName) {
        let (name, alias) = HIDDEN[index];
        (
            HeaderName::from_static(name),
            HeaderName::from_static(alias),
        )
    }
    for (name, alias) in NAMES {
        if let Entry::Occupied(entry) = headers.entry(alias) {
            let values: Vec<_> = entry.iter().cloned().collect();
            entry.remove();
            for value in values {
                headers.append(&name, value);
            }
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Head {
    place: Place,
    /// How much of the current line came in earlier reads.
    unfinished: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Place {
    #[default]
    StatusLine,
    InterimFields,
    Fields,
    Body,
}

impl Head {
    pub(super) fn has_ended(&self) -> bool {
        self.place == Place::Body
    }

    /// Reads `input[fresh..]`. What comes before that is the part of the head that was read earlier.
    /// Gives a mended copy of all of `input`, if anything had to change.
    pub(super) fn scan(&mut self, input: &[u8], fresh: usize, hide: bool) -> Option<Vec<u8>> {
        let mut mended = None;
        let mut start = fresh.saturating_sub(self.unfinished);
        let mut rest = &input[fresh..];
        while let Ok(1..) = rest.skip_until(b'\n')
            && let end = input.len() - rest.len() - 1
            && input[end] == b'\n'
        {
            let line = &input[start..end];
            let line = line.strip_suffix(b"\r").unwrap_or(line);
            self.place = match (self.place, line) {
                (Place::Body, _) | (Place::Fields, []) => {
                    self.place = Place::Body;
                    break;
                }
                (Place::StatusLine | Place::InterimFields, []) => Place::StatusLine,
                (Place::StatusLine, _) if is_interim(line) => Place::InterimFields,
                (Place::StatusLine, _) => Place::Fields,
                (fields, _) => {
                    mend(input, start, line, hide, &mut mended);
                    fields
                }
            };
            start = end + 1;
        }
        self.unfinished = input.len() - start;
        mended
    }
}

/// Whether another head follows the one that starts with this status line.
fn is_interim(line: &[u8]) -> bool {
    let status = line.get("HTTP/1.1 ".len()..).unwrap_or_default();
    status.starts_with(b"1") && !status.starts_with(b"101")
}

/// `line` is a field line, and starts at `input[start]`.
fn mend(input: &[u8], start: usize, line: &[u8], hide: bool, mended: &mut Option<Vec<u8>>) {
    let mut set = |at: usize, byte: u8| mended.get_or_insert_with(|| input.to_vec())[at] = byte;
    if let [b' ' | b'\t', ..] = line {
        let line_break = if input[..start].ends_with(b"\r\n") {
            2
        } else {
            1
        };
        (start.saturating_sub(line_break)..start).for_each(|at| set(at, b' '));
    } else if let Some(colon) = line.iter().position(|&byte| byte == b':') {
        let name = line[..colon].trim_ascii_end();
        if name.len() < colon {
            set(start + colon, b' ');
            set(start + name.len(), b':');
        }
        let is_named = |(known, _): &(&str, &str)| name.eq_ignore_ascii_case(known.as_bytes());
        if hide && let Some((_, alias)) = HIDDEN.into_iter().find(is_named) {
            set(start, alias.as_bytes()[0]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_head_is_mended_alike_in_pieces_of_any_size_and_its_body_is_left_alone() {
        let sent = "HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 200 OK\r\nA \t: 1\r\nB: 2\r\n\t3\n 4\r\n\
                    Content-Type: x\r\n\r\nC : 5\r\n 6\r\n";
        let read = "HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 200 OK\r\nA:\t  1\r\nB: 2  \t3  4\r\n\
                    ~ontent-Type: x\r\n\r\nC : 5\r\n 6\r\n";
        for size in 1..=sent.len() {
            let (mut head, mut input) = (Head::default(), Vec::new());
            for piece in sent.as_bytes().chunks(size) {
                let fresh = input.len();
                input.extend(piece);
                input = head.scan(&input, fresh, true).unwrap_or(input);
            }
            assert_eq!(String::from_utf8(input).unwrap(), read, "pieces of {size}");
            assert!(head.has_ended());
        }
    }
}
