//! The built-in replies to a request that ran out of time.
//!
//! Their status is 422: the same request would take as long again, so the client should change it
//! and not retry it.

use http::header::CONTENT_TYPE;
use http::{HeaderValue, Response, StatusCode};
use serde_core::Serialize;

use super::body::{Body, BoxError};

const REST: &str = r#"{"error":{"id":422,"msg":"The request took too long to process.","message":"PROCESSING_TIMEOUT"}}"#;
const GRAPHQL_ERRORS: &str = r#""errors":[{"message":"PROCESSING_TIMEOUT","extensions":{"classification":"ExecutionAborted"}}]"#;

/// The default reply.
///
/// ```json
/// {"error":{"id":422,"msg":"The request took too long to process.","message":"PROCESSING_TIMEOUT"}}
/// ```
pub fn rest() -> Response<Body> {
    json(REST.into())
}

/// The reply for a GraphQL endpoint.
///
/// ```json
/// {"errors":[{"message":"PROCESSING_TIMEOUT","extensions":{"classification":"ExecutionAborted"}}]}
/// ```
pub fn graphql() -> Response<Body> {
    json(format!("{{{GRAPHQL_ERRORS}}}").into())
}

/// [`graphql`] with partial `data`, for a handler to return within the grace.
///
/// # Errors
///
/// If `data` has no JSON form, as with a map whose keys are lists.
///
/// ```
/// use hardstop::server::timeout_reply;
/// use std::collections::BTreeMap;
///
/// let reply = timeout_reply::graphql_with_data(BTreeMap::from([("routes", [7, 9])]))?;
/// assert!(reply.body().as_bytes().unwrap().ends_with(br#""data":{"routes":[7,9]}}"#));
/// # Ok::<(), hardstop::server::BoxError>(())
/// ```
pub fn graphql_with_data(data: impl Serialize) -> Result<Response<Body>, BoxError> {
    let data = serde_json::to_string(&data)?;
    Ok(json(
        format!(r#"{{{GRAPHQL_ERRORS},"data":{data}}}"#).into(),
    ))
}

fn json(body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    *response.status_mut() = StatusCode::UNPROCESSABLE_ENTITY;
    let content_type = HeaderValue::from_static("application/json");
    response.headers_mut().insert(CONTENT_TYPE, content_type);
    response
}
