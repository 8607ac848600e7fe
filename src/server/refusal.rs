//! The error responses that the server makes by itself.

use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderValue, Response, StatusCode};

use super::Body;

/// A status, and a line that gives the cause. The line never quotes a request or an error.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Refusal(StatusCode, &'static str);

impl Refusal {
    pub(super) const HEAD_TOO_LARGE: Refusal = Refusal(
        StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
        "The request's head is too long or has too many headers.\n",
    );
    pub(super) const BODY_TOO_LARGE: Refusal = Refusal(
        StatusCode::PAYLOAD_TOO_LARGE,
        "The request's body is too large.\n",
    );
    pub(super) const TOO_SLOW: Refusal = Refusal(
        StatusCode::REQUEST_TIMEOUT,
        "The request took too long to arrive.\n",
    );
    pub(super) const MALFORMED: Refusal =
        Refusal::bad("The request line or a header is malformed.\n");
    pub(super) const BAD_HOST: Refusal = Refusal::bad("The request needs one valid Host header.\n");
    pub(super) const BAD_CHUNK: Refusal = Refusal::bad("A chunk of the body is malformed.\n");
    pub(super) const CUT_SHORT: Refusal = Refusal::bad("The request ended too soon.\n");
    pub(super) const NO_TUNNELS: Refusal =
        Refusal(StatusCode::NOT_IMPLEMENTED, "CONNECT is not supported.\n");
    pub(super) const FAILED: Refusal = Refusal(
        StatusCode::INTERNAL_SERVER_ERROR,
        "Internal server error.\n",
    );
    pub(super) const BUSY: Refusal =
        Refusal(StatusCode::SERVICE_UNAVAILABLE, "The server is too busy.\n");
    pub(super) const SHUTTING_DOWN: Refusal = Refusal(
        StatusCode::SERVICE_UNAVAILABLE,
        "The server is shutting down.\n",
    );

    const fn bad(cause: &'static str) -> Refusal {
        Refusal(StatusCode::BAD_REQUEST, cause)
    }

    pub(super) fn invites_retry(self) -> bool {
        self.0 == StatusCode::SERVICE_UNAVAILABLE
    }

    pub(super) fn response(self) -> Response<Body> {
        let mut response = Response::new(self.1.into());
        *response.status_mut() = self.0;
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
        if self.invites_retry() {
            headers.insert(RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }
}

/// For errors in a request's head.
impl From<ureq_proto::Error> for Refusal {
    fn from(error: ureq_proto::Error) -> Refusal {
        use ureq_proto::Error::*;

        match error {
            HttpParseTooManyHeaders => Refusal::HEAD_TOO_LARGE,
            UnsupportedTransferCoding => Refusal(
                StatusCode::NOT_IMPLEMENTED,
                "The only supported transfer coding is chunked.\n",
            ),
            TooManyContentLengthHeaders
            | BadContentLengthHeader
            | ConflictingBodyHeaders
            | BadTransferEncodingHeader
            | TransferEncodingInHttp10 => {
                Refusal::bad("Content-Length or Transfer-Encoding is ambiguous.\n")
            }
            _ => Refusal::MALFORMED,
        }
    }
}
