//! Reads and decodes a body, and decides what a cut one becomes.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};

use flate2::bufread::{DeflateDecoder, GzDecoder, ZlibDecoder};
use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH};

use super::error::{Cause, Error, without_credentials};
use super::limits::ResponseLimits;
use super::page::{Page, Trimmed};

/// Each layer of encoding costs a decoder's memory: up to 16 MiB for brotli.
const MAX_LAYERS: usize = 3;
/// The most memory that is set aside on a server's word.
const MAX_RESERVED: u64 = 16 << 20;
/// How much of a body that nobody needs is worth reading, to keep its connection.
pub(super) const MAX_DRAINED: u64 = 64 * 1024;
const BUFFER: usize = 32 * 1024;
/// The codings that really change a body. Servers also send `none`, `utf-8` and the like, which
/// browsers ignore.
const CODINGS: [&str; 13] = [
    "gzip",
    "x-gzip",
    "deflate",
    "br",
    "zstd",
    "compress",
    "x-compress",
    "bzip2",
    "dcb",
    "dcz",
    "aes128gcm",
    "exi",
    "pack200-gzip",
];

/// Fills in the body of `page`.
pub(super) fn read(
    mut page: Page,
    body: ureq::Body,
    limits: &ResponseLimits,
) -> Result<Page, Error> {
    let limit = limits.max_body as u64;
    let layers = layers(&page.headers);
    if layers.is_empty()
        && let Some(length) = body.content_length()
    {
        if length > limit && !limits.accepted_trims.contains(&Trimmed::Length) {
            return Err(limits.too_large(&page));
        }
        let expected = length.min(limit).min(MAX_RESERVED);
        page.body.reserve_exact(expected as usize);
    }
    let mut source = UntilError {
        reader: body.into_reader(),
        failure: None,
    };
    // One byte over the limit shows that there was more.
    let most = limit.saturating_add(1);
    let outcome = if layers.is_empty() {
        (&mut source)
            .take(most)
            .read_to_end(&mut page.body)
            .map(drop)
    } else {
        page.headers.remove(CONTENT_ENCODING);
        page.headers.remove(CONTENT_LENGTH);
        decode(&mut source, &layers, most, &mut page.body)
    };
    let failure = match (source.failure, outcome) {
        (None, Ok(())) => return limits.apply(page, None),
        (Some(failure), _) => failure,
        (None, Err(error)) if error.kind() == ErrorKind::UnexpectedEof => error,
        (None, Err(error)) if crate::Error::find(&error).is_some() => error,
        (None, Err(error)) => {
            let (url, cause) = (without_credentials(&page.url), Cause::new(error));
            return Err(Error::Encoding { url, cause });
        }
    };
    let failure = ureq::Error::from(failure);
    let is_malformed = matches!(failure, ureq::Error::Protocol(_));
    let cause = Error::network(&page.url, failure.into_io());
    page.trimmed = match cause {
        _ if cause.is_timeout() => Some(Trimmed::Time),
        Error::Network { .. } if !is_malformed => Some(Trimmed::Disconnect),
        _ => return Err(cause),
    };
    limits.apply(page, Some(cause))
}

/// The content codings, in the order that they were applied.
fn layers(headers: &HeaderMap) -> Vec<&'static str> {
    let known = |name: &[u8]| {
        let is_named = |known: &&str| name.trim_ascii().eq_ignore_ascii_case(known.as_bytes());
        CODINGS.into_iter().find(is_named)
    };
    let values = headers.get_all(CONTENT_ENCODING).iter();
    let names = values.flat_map(|value| value.as_bytes().split(|&byte| byte == b','));
    names.filter_map(known).collect()
}

fn decode(source: impl Read, layers: &[&str], most: u64, body: &mut Vec<u8>) -> io::Result<()> {
    let mut source = BufReader::with_capacity(BUFFER, source);
    // The headers of a 204 or a 304 describe a body that was not sent.
    if source.fill_buf()?.is_empty() {
        return Ok(());
    }
    if layers.len() > MAX_LAYERS {
        return Err(invalid(format!("it has more than {MAX_LAYERS} layers")));
    }
    let mut reader: Box<dyn BufRead + '_> = Box::new(&mut source);
    for coding in layers.iter().rev() {
        let decoder = CheckEachRead(decoder(coding, reader)?);
        reader = Box::new(BufReader::with_capacity(BUFFER, decoder));
    }
    reader.take(most).read_to_end(body)?;
    // A stream marks its own end, and what follows is ignored. Reading on to the body's end frees
    // the connection, or finds a cut.
    if (body.len() as u64) < most {
        io::copy(&mut source.take(MAX_DRAINED), &mut io::sink())?;
    }
    Ok(())
}

fn decoder<'a>(coding: &str, mut input: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let first_byte = input.fill_buf()?.first().copied().unwrap_or_default();
    Ok(match coding {
        "gzip" | "x-gzip" => Box::new(GzipMembers(Some(GzDecoder::new(input)))),
        // The name means a zlib stream, whose first byte is 0x?8. Some servers send bare deflate,
        // where that byte would start a stored block with its padding set, which no encoder writes.
        "deflate" if first_byte & 0x0f == 8 => Box::new(ZlibDecoder::new(input)),
        "deflate" => Box::new(DeflateDecoder::new(input)),
        // The decoder accepts this extension, which HTTP's `br` lacks, and would take 1 GiB.
        "br" if first_byte & 0x7f == 0x11 => {
            return Err(invalid("it uses brotli's large window".to_owned()));
        }
        "br" => Box::new(brotli_decompressor::Decompressor::new(input, BUFFER)),
        _ => return Err(invalid(format!("\"{coding}\" is not supported"))),
    })
}

fn invalid(reason: String) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, reason)
}

/// Decodes gzip members for as long as another follows. flate2's own reader of several members
/// fails on anything else after the last.
struct GzipMembers<R>(Option<GzDecoder<R>>);

impl<R: BufRead> Read for GzipMembers<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.0 {
            let amount = member.read(buffer)?;
            if amount > 0 || !member.get_mut().fill_buf()?.starts_with(b"\x1f") {
                return Ok(amount);
            }
            self.0 = self.0.take().map(|done| GzDecoder::new(done.into_inner()));
        }
        Ok(0)
    }
}

/// Ends at its first error and keeps it, so that decoders give up all that they hold, and so that
/// the network's fault is not taken for theirs.
struct UntilError<R> {
    reader: R,
    failure: Option<io::Error>,
}

impl<R: Read> Read for UntilError<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.failure.is_some() {
            return Ok(0);
        }
        self.reader.read(buffer).or_else(|failure| {
            self.failure = Some(failure);
            Ok(0)
        })
    }
}

/// A decoder can work for long on few bytes, with no read of the socket to see the stop.
struct CheckEachRead<R>(R);

impl<R: Read> Read for CheckEachRead<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        crate::check()?;
        self.0.read(buffer)
    }
}
