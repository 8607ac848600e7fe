//! Reading URLs, and where a redirect leads.

use std::fmt::Write;

use http::HeaderValue;
use url::Url;

use super::error::Error;

/// About twice what RFC 9110 asks every server to accept.
pub(super) const MAX_URL: usize = 16 * 1024;

pub(super) fn parse(text: &str) -> Result<Url, Error> {
    parse_from(None, text)
}

fn parse_from(base: Option<&Url>, text: &str) -> Result<Url, Error> {
    let too_long = || Error::bad_url(text, format_args!("it is over {MAX_URL} bytes long"));
    if text.len() > MAX_URL {
        return Err(too_long());
    }
    match Url::options().base_url(base).parse(text) {
        Ok(url) if url.as_str().len() > MAX_URL => Err(too_long()),
        Ok(url) => Ok(url),
        Err(url::ParseError::RelativeUrlWithoutBase) => {
            Err(Error::bad_url(text, "it has no scheme, such as https://"))
        }
        Err(reason) => Err(Error::bad_url(text, reason)),
    }
}

pub(super) fn is_web(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
}

/// What politeness and the helpers' limits count as one host: a name, with its port if that is not
/// the scheme's own. It is empty for a URL with no host.
pub(super) fn host_key(url: &Url) -> String {
    let host = url.host_str().unwrap_or_default().trim_end_matches('.');
    let mut key = host.to_ascii_lowercase();
    if let Some(port) = url.port() {
        let _ = write!(key, ":{port}");
    }
    key
}

/// Unlike `Url::origin`, this knows every scheme.
pub(super) fn is_same_origin(left: &Url, right: &Url) -> bool {
    (left.scheme(), left.host(), left.port()) == (right.scheme(), right.host(), right.port())
}

pub(super) fn redirect(from: &Url, location: &HeaderValue) -> Result<Url, Error> {
    // The header has no stated character set, so its bytes go back to the server as they came.
    let mut text = String::new();
    for &byte in location.as_bytes() {
        if byte.is_ascii() {
            text.push(byte.into());
        } else {
            let _ = write!(text, "%{byte:02X}");
        }
    }
    let mut to = parse_from(Some(from), &text)?;
    // Otherwise any site could reach a protocol that reads local files.
    if !is_web(&to) && to.scheme() != from.scheme() {
        let reason = "a redirect may change the scheme only to http or https";
        return Err(Error::bad_url(to.as_str(), reason));
    }
    if to.fragment().is_none() {
        to.set_fragment(from.fragment());
    }
    if is_same_origin(from, &to) && to.username().is_empty() && to.password().is_none() {
        // These fail only for a URL that cannot have credentials, and then `from` has none.
        let _ = to.set_username(from.username());
        let _ = to.set_password(from.password());
    }
    Ok(to)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redirect_keeps_credentials_within_the_origin_alone() {
        let from = parse("https://me:pw@a.test/x/y#top").unwrap();
        let to = |text: &[u8]| redirect(&from, &HeaderValue::from_bytes(text).unwrap()).unwrap();
        for (location, expected) in [
            (&b"z\xe9"[..], "https://me:pw@a.test/x/z%E9#top"),
            (b"https://a.test:443/#end", "https://me:pw@a.test/#end"),
            (b"http://a.test/", "http://a.test/#top"),
            (b"http:a.test", "http://a.test/#top"),
            (b"https://a.test:444/", "https://a.test:444/#top"),
            (b"//b.test", "https://b.test/#top"),
            (b"\\\\b.test", "https://b.test/#top"),
        ] {
            assert_eq!(to(location).as_str(), expected);
        }
    }

    #[test]
    fn spellings_of_one_host_share_a_key() {
        let key = |text| host_key(&parse(text).unwrap());
        for text in ["http://A.test/", "https://me@a.test.:443/", "own://A.TEST/"] {
            assert_eq!(key(text), "a.test");
        }
        assert_eq!(key("http://a.test:81/"), "a.test:81");
    }
}
