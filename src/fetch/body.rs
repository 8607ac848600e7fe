//! Reads and decodes a body, and decides what a cut one becomes.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};

use flate2::bufread::MultiGzDecoder;
use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH};

use super::urls::shown;
use super::wanted::Wanted;
use super::{Cause, Error, Page, Trimmed};

/// Each layer of encoding costs a decoder's memory: up to 16 MiB for brotli.
const MAX_LAYERS: usize = 3;
/// The most memory that is set aside on a server's word.
const MAX_RESERVED: u64 = 16 << 20;
const BUFFER: usize = 32 * 1024;

/// Fills in the body of `page`.
pub(super) fn read(mut page: Page, body: ureq::Body, wanted: &Wanted) -> Result<Page, Error> {
    let limit = wanted.max_body as u64;
    let layers = layers(&page.headers);
    if layers.is_empty()
        && let Some(length) = body.content_length()
    {
        if length > limit && !wanted.kept.contains(&Trimmed::Length) {
            return Err(wanted.too_large(&page));
        }
        page.body
            .reserve_exact(length.min(limit).min(MAX_RESERVED) as usize);
    }
    let mut source = Source {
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
        (None, Ok(())) => return wanted.judge(page, None),
        (Some(failure), _) => failure,
        (None, Err(error)) if error.kind() == ErrorKind::UnexpectedEof => error,
        (None, Err(error)) if crate::Error::find(&error).is_some() => error,
        (None, Err(error)) => {
            let (url, cause) = (shown(&page.url), Cause::new(error));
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
    wanted.judge(page, Some(cause))
}

/// The content codings, in the order that they were applied.
fn layers(headers: &HeaderMap) -> Vec<Vec<u8>> {
    (headers.get_all(CONTENT_ENCODING).iter())
        .flat_map(|value| value.as_bytes().split(|&byte| byte == b','))
        .map(|name| name.trim_ascii().to_ascii_lowercase())
        .filter(|name| !matches!(&name[..], b"" | b"identity"))
        .collect()
}

fn decode(source: impl Read, layers: &[Vec<u8>], most: u64, body: &mut Vec<u8>) -> io::Result<()> {
    let invalid = |reason: String| Err(io::Error::new(ErrorKind::InvalidData, reason));
    let mut source = BufReader::with_capacity(BUFFER, source);
    // The headers of a 204 or a 304 describe a body that was not sent.
    if source.fill_buf()?.is_empty() {
        return Ok(());
    }
    if layers.len() > MAX_LAYERS {
        return invalid(format!("it has more than {MAX_LAYERS} layers"));
    }
    let mut reader: Box<dyn BufRead + '_> = Box::new(&mut source);
    for name in layers.iter().rev() {
        let decoder: Box<dyn Read + '_> = match &name[..] {
            b"gzip" | b"x-gzip" => Box::new(MultiGzDecoder::new(reader)),
            // The decoder accepts this extension, which HTTP's `br` lacks, and would take 1 GiB.
            b"br"
                if reader
                    .fill_buf()?
                    .first()
                    .is_some_and(|it| it & 0x7f == 0x11) =>
            {
                return invalid("it uses brotli's large window".to_owned());
            }
            b"br" => Box::new(brotli_decompressor::Decompressor::new(reader, BUFFER)),
            _ => return invalid(format!("\"{}\" is not supported", name.escape_ascii())),
        };
        reader = Box::new(BufReader::with_capacity(BUFFER, Checked(decoder)));
    }
    reader.take(most).read_to_end(body)?;
    // Brotli marks its own end. Reading the body's end too frees the connection, or finds a cut.
    if (body.len() as u64) < most && !source.fill_buf()?.is_empty() {
        return invalid("there are bytes after its end".to_owned());
    }
    Ok(())
}

/// Ends at its first error and keeps it, so that decoders give up all that they hold, and so that
/// the network's fault is not taken for theirs.
struct Source<R> {
    reader: R,
    failure: Option<io::Error>,
}

impl<R: Read> Read for Source<R> {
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
struct Checked<R>(R);

impl<R: Read> Read for Checked<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        crate::check()?;
        self.0.read(buffer)
    }
}
