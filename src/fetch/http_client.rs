//! Built-in HTTP: one request, with no redirect followed.

use std::io::{self, Read};
use std::time::Duration;

use http::header::{ACCEPT_ENCODING, HOST, RANGE};
use http::{HeaderMap, HeaderValue, Request};
use ureq::config::Config;
use ureq::tls::{PemItem, RootCerts, TlsConfig};
use ureq::{Agent, Proxy};
use url::{Position, Url};

use super::address::is_private;
use super::body;
use super::error::{Cause, Error, without_credentials};
use super::limits::ResponseLimits;
use super::options::Options;
use super::page::Page;
use super::urls::MAX_URL;
use crate::client::{self, RefusedAddress};

const MAX_USER_AGENT: usize = 1024;
/// How long an unwanted body is worth reading, to keep its connection.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(20);

pub(super) struct HttpClient(Agent);

impl HttpClient {
    pub(super) fn new(options: &Options) -> Result<HttpClient, Error> {
        let bad = |option| move |reason| Error::BadOption { option, reason };
        check_user_agent(&options.user_agent).map_err(bad("user_agent"))?;
        let proxy = options.proxy.as_deref().map(proxy).transpose();
        let roots = match &options.root_certificates {
            Some(pem) => roots(pem).map_err(bad("root_certificates"))?,
            None => RootCerts::PlatformVerifier,
        };
        let config = Config::builder()
            .proxy(proxy.map_err(bad("proxy"))?)
            .tls_config(TlsConfig::builder().root_certs(roots).build())
            .user_agent(&options.user_agent)
            .accept_encoding("gzip, br")
            .http_status_as_error(false)
            .max_redirects(0)
            .output_buffer_size(MAX_URL + MAX_USER_AGENT)
            .max_idle_connections(options.threads.saturating_mul(2).max(64))
            .max_idle_connections_per_host(options.threads.max(32));
        let mut client = client::Builder::new(config.build())
            .resolver(options.resolver.clone())
            .for_fetcher();
        if let Some((timeout, set_at)) = options.idle_timeout {
            client = client.idle_timeout_from(set_at, timeout);
        }
        if !options.allow_private_addresses {
            client = client.allow_address(|address| !is_private(address));
        }
        Ok(HttpClient(client.build()))
    }

    /// `on_head` sees the page before its body is read, which may yet fail.
    pub(super) fn get(
        &self,
        url: &Url,
        headers: &HeaderMap,
        limits: &ResponseLimits,
        on_head: impl FnOnce(&Page),
    ) -> Result<Page, Error> {
        let mut request = Request::get(url.as_str());
        if !headers.contains_key(HOST) {
            // ureq would come to the same text, more slowly.
            request = request.header(HOST, &url[Position::BeforeHost..Position::AfterPort]);
        }
        for (name, value) in headers {
            request = request.header(name, value);
        }
        // The agent's own builder would cost one more clone of the agent.
        let request = request.body(()).map_err(ureq::Error::from);
        let response = request.and_then(|request| self.0.run(request));
        let all_headers = client::take_response_headers();
        let (head, body) = response.map_err(|error| classify(url, error))?.into_parts();
        let mut page = Page::new(url.clone(), head.status, Vec::new());
        page.headers = all_headers.unwrap_or(head.headers);
        on_head(&page);
        if limits.needs_body(&page) {
            return body::read(page, body, limits);
        }
        let mut rest = body.into_reader().take(body::MAX_DRAINED);
        // If this fails, only the connection is lost.
        let _ = crate::with_timeout(DRAIN_TIMEOUT, || io::copy(&mut rest, &mut io::sink()));
        Ok(page)
    }
}

/// Checks the user's own headers, and gives the ones to send.
pub(super) fn prepare_headers(given: &HeaderMap) -> Result<HeaderMap, Error> {
    for (name, value) in given {
        let reason = match name.as_str() {
            "content-length" | "transfer-encoding" | "te" | "trailer" | "expect" | "upgrade" => {
                format!("{name} would change how the request or its response is framed")
            }
            text if text.len() + value.len() > MAX_URL => {
                format!("{text:.100} is over {MAX_URL} bytes long")
            }
            _ => continue,
        };
        let option = "headers";
        return Err(Error::BadOption { option, reason });
    }
    let mut headers = given.clone();
    if headers.contains_key(RANGE) {
        // A part of a compressed body cannot be decoded.
        let identity = HeaderValue::from_static("identity");
        headers.entry(ACCEPT_ENCODING).or_insert(identity);
    }
    Ok(headers)
}

/// Those of `headers` that are known not to be credentials.
pub(super) fn for_another_origin(headers: &HeaderMap) -> HeaderMap {
    let mut kept = HeaderMap::new();
    for (name, value) in headers {
        let text = name.as_str();
        let is_harmless = text.starts_with("accept-")
            || text.starts_with("if-")
            || ["accept", "range", "cache-control", "pragma", "user-agent"].contains(&text);
        if is_harmless && !value.is_sensitive() {
            kept.append(name, value.clone());
        }
    }
    kept
}

fn check_user_agent(text: &str) -> Result<(), String> {
    if text.is_ascii() && text.len() <= MAX_USER_AGENT && HeaderValue::from_str(text).is_ok() {
        return Ok(());
    }
    Err(format!(
        "it must be one line of at most {MAX_USER_AGENT} ASCII characters"
    ))
}

fn proxy(url: &str) -> Result<Proxy, String> {
    let proxy = Proxy::new(url).map_err(|error| error.to_string())?;
    client::check_proxy(&proxy)?;
    Ok(proxy)
}

fn roots(pem: &[u8]) -> Result<RootCerts, String> {
    let mut certificates = Vec::new();
    for item in ureq::tls::parse_pem(pem) {
        if let PemItem::Certificate(certificate) = item.map_err(|error| error.to_string())? {
            certificates.push(certificate);
        }
    }
    if certificates.is_empty() {
        return Err("it holds no PEM certificate".to_owned());
    }
    Ok(certificates.into())
}

fn classify(url: &Url, error: ureq::Error) -> Error {
    match error {
        ureq::Error::Http(reason) => Error::bad_url(url.as_str(), reason),
        ureq::Error::BadUri(reason) => Error::bad_url(url.as_str(), reason),
        ureq::Error::Other(error) => match error.downcast_ref::<RefusedAddress>() {
            Some(refused) => Error::private(url, refused.address),
            None => Error::network(url, error),
        },
        ureq::Error::Io(error) => match error.get_ref().and_then(|it| it.downcast_ref()) {
            Some(reason @ rustls::Error::InvalidCertificate(_)) => Error::Certificate {
                url: without_credentials(url),
                cause: Cause::new(reason.clone()),
            },
            _ => Error::network(url, error),
        },
        error => Error::network(url, error),
    }
}
