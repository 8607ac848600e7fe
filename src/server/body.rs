//! What a handler returns.

use std::borrow::Cow;
use std::fmt;
use std::io::Read;

/// What a handler may fail with.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The body of a response: bytes in memory, or a stream.
///
/// ```
/// use hardstop::server::{Body, http::Response};
///
/// let response: Response<Body> = Response::new("hello".into());
/// assert_eq!(response.body().as_bytes(), Some(&b"hello"[..]));
/// ```
pub struct Body(pub(super) Content);

pub(crate) type Bytes = Cow<'static, [u8]>;

pub(super) enum Content {
    Bytes(Bytes),
    Reader(Box<dyn Read + Send>),
}

impl Body {
    /// A body with nothing in it.
    pub fn empty() -> Body {
        Body::from("")
    }

    /// A body that is sent as it is read, in chunks unless the response has a `Content-Length`.
    ///
    /// `reader` runs in the request's scope, so the deadline covers the whole stream. It takes no
    /// worker, but one of [`max_streams`](super::ServerBuilder::max_streams). If it fails, panics,
    /// outlasts the deadline or does not match the `Content-Length`, the connection is reset: no
    /// client takes part of a body for the whole.
    ///
    /// ```
    /// use hardstop::server::Body;
    /// use std::io::{self, Read};
    ///
    /// let gigabyte = Body::from_reader(io::repeat(0).take(1 << 30));
    /// assert_eq!(gigabyte.as_bytes(), None);
    /// ```
    pub fn from_reader(reader: impl Read + Send + 'static) -> Body {
        Body(Content::Reader(Box::new(reader)))
    }

    /// The bytes, unless this is a stream.
    pub fn as_bytes(&self) -> Option<&[u8]> {
        match &self.0 {
            Content::Bytes(bytes) => Some(bytes),
            Content::Reader(_) => None,
        }
    }
}

impl Default for Body {
    fn default() -> Body {
        Body::empty()
    }
}

impl From<&'static [u8]> for Body {
    fn from(bytes: &'static [u8]) -> Body {
        Body(Content::Bytes(bytes.into()))
    }
}

impl From<&'static str> for Body {
    fn from(text: &'static str) -> Body {
        text.as_bytes().into()
    }
}

impl From<Vec<u8>> for Body {
    fn from(bytes: Vec<u8>) -> Body {
        Body(Content::Bytes(bytes.into()))
    }
}

impl From<String> for Body {
    fn from(text: String) -> Body {
        text.into_bytes().into()
    }
}

impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.as_bytes() {
            Some(bytes) => write!(f, "Body({} bytes)", bytes.len()),
            None => f.write_str("Body(stream)"),
        }
    }
}
