//! The error responses that the server makes by itself.

use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderValue, Response, StatusCode};

use super::body::Body;

/// A status, and a line that gives the cause. The line never quotes a request or an error.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ErrorReply(u16, &'static str);

impl ErrorReply {
    pub(super) const MALFORMED: Self = Self(400, "The request line or a header is malformed.");
    pub(super) const BAD_HOST: Self = Self(400, "The request needs one valid Host header.");
    pub(super) const AMBIGUOUS: Self =
        Self(400, "Content-Length or Transfer-Encoding is ambiguous.");
    pub(super) const BAD_CHUNK: Self = Self(400, "A chunk of the body is malformed.");
    pub(super) const CUT_SHORT: Self = Self(400, "The request ended too soon.");
    pub(super) const TOO_SLOW: Self = Self(408, "The request took too long to arrive.");
    pub(super) const BODY_TOO_LARGE: Self = Self(413, "The request's body is too large.");
    pub(super) const TARGET_TOO_LONG: Self = Self(414, "The request's target is too long.");
    pub(super) const HEAD_TOO_LARGE: Self = Self(
        431,
        "The request's head is too long or has too many headers.",
    );
    pub(super) const FAILED: Self = Self(500, "Internal server error.");
    pub(super) const UNKNOWN_CODING: Self =
        Self(501, "The only supported transfer coding is chunked.");
    pub(super) const NO_TUNNELS: Self = Self(501, "CONNECT is not supported.");
    pub(super) const BUSY: Self = Self(503, "The server is too busy.");
    pub(super) const SHUTTING_DOWN: Self = Self(503, "The server is shutting down.");

    pub(super) fn invites_retry(self) -> bool {
        self.0 == StatusCode::SERVICE_UNAVAILABLE
    }

    pub(super) fn response(self) -> Response<Body> {
        let mut response = Response::new(format!("{}\n", self.1).into());
        *response.status_mut() = StatusCode::from_u16(self.0).expect("each has three digits");
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
        if self.invites_retry() {
            headers.insert(RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }
}
