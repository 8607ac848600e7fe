//! Built-in HTTP: one request, with no redirect followed.

use std::io::{self, Read};
use std::time::Duration;

use http::HeaderValue;
use ureq::config::Config;
use ureq::tls::{PemItem, RootCerts, TlsConfig};
use ureq::{Agent, Proxy, ProxyProtocol};
use url::Url;

use super::urls::{MAX_URL, shown};
use super::wanted::Wanted;
use super::{Cause, Error, FetcherBuilder, Page, body, is_private};
use crate::client::{self, RefusedAddress};

const MAX_USER_AGENT: usize = 1024;
/// How much of an unwanted body is worth reading to keep its connection, and for how long.
const DRAIN: (u64, Duration) = (64 * 1024, Duration::from_millis(20));

pub(super) struct Web(Agent);

impl Web {
    pub(super) fn new(options: &FetcherBuilder) -> Result<Web, Error> {
        let bad = |option| move |reason| Error::BadOption { option, reason };
        check_user_agent(&options.user_agent).map_err(bad("user_agent"))?;
        let proxy = options.proxy.as_deref().map(proxy).transpose();
        let roots =
            (options.root_certificates.as_deref()).map_or(Ok(RootCerts::PlatformVerifier), roots);
        let tls = TlsConfig::builder().root_certs(roots.map_err(bad("root_certificates"))?);
        let config = Config::builder()
            .proxy(proxy.map_err(bad("proxy"))?)
            .tls_config(tls.build())
            .user_agent(&options.user_agent)
            .accept_encoding("gzip, br")
            .http_status_as_error(false)
            .max_redirects(0)
            .output_buffer_size(MAX_URL + MAX_USER_AGENT)
            .max_idle_connections(options.threads.saturating_mul(2).max(64))
            .max_idle_connections_per_host(options.threads.max(32));
        let mut client = client::Builder::new(config.build())
            .resolver(options.resolver.clone())
            .hide_headers();
        if let Some((timeout, set_at)) = options.idle_timeout {
            client = client.idle_timeout_from(set_at, timeout);
        }
        if !options.allow_private_addresses {
            client = client.allow_address(|address| !is_private(address));
        }
        Ok(Web(client.build()))
    }

    pub(super) fn get(&self, url: Url, wanted: &Wanted) -> Result<Page, Error> {
        let response = self.0.get(url.as_str()).call();
        let (mut head, body) = response.map_err(|error| explain(&url, error))?.into_parts();
        client::restore_hidden_headers(&mut head.headers);
        let mut page = Page::new(url, head.status, Vec::new());
        page.headers = head.headers;
        if wanted.needs_body(&page) {
            return body::read(page, body, wanted);
        }
        let mut rest = body.into_reader().take(DRAIN.0);
        // If this fails, only the connection is lost.
        let _ = crate::with_timeout(DRAIN.1, || io::copy(&mut rest, &mut io::sink()));
        Ok(page)
    }
}

fn check_user_agent(text: &str) -> Result<(), String> {
    match text.is_ascii() && text.len() <= MAX_USER_AGENT && HeaderValue::from_str(text).is_ok() {
        true => Ok(()),
        false => Err(format!(
            "it must be one line of at most {MAX_USER_AGENT} ASCII characters"
        )),
    }
}

fn proxy(url: &str) -> Result<Proxy, String> {
    let proxy = Proxy::new(url).map_err(|error| error.to_string())?;
    match proxy.protocol() {
        ProxyProtocol::Http | ProxyProtocol::Https => Ok(proxy),
        kind => Err(format!(
            "a {kind} proxy would escape the deadline; use an HTTP or HTTPS one"
        )),
    }
}

fn roots(pem: &[u8]) -> Result<RootCerts, String> {
    let mut certificates = Vec::new();
    for item in ureq::tls::parse_pem(pem) {
        if let PemItem::Certificate(certificate) = item.map_err(|error| error.to_string())? {
            certificates.push(certificate);
        }
    }
    match certificates.is_empty() {
        true => Err("it holds no PEM certificate".to_owned()),
        false => Ok(certificates.into()),
    }
}

fn explain(url: &Url, error: ureq::Error) -> Error {
    match error {
        ureq::Error::Http(reason) => Error::bad_url(url.as_str(), reason),
        ureq::Error::BadUri(reason) => Error::bad_url(url.as_str(), reason),
        ureq::Error::Other(error) => match error.downcast_ref::<RefusedAddress>() {
            Some(refused) => Error::private(url, refused.address),
            None => Error::network(url, error),
        },
        ureq::Error::Io(error) => match error.get_ref().and_then(|it| it.downcast_ref()) {
            Some(reason @ rustls::Error::InvalidCertificate(_)) => Error::Certificate {
                url: shown(url),
                cause: Cause::new(reason.clone()),
            },
            _ => Error::network(url, error),
        },
        error => Error::network(url, error),
    }
}
