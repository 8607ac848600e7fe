//! The TLS settings that connections really use.

use std::sync::{Arc, LazyLock};

use rustls::crypto::{CryptoProvider, ring};
use ureq::tls::{RootCerts, TlsConfig};

/// One `Arc` for the process, because ureq tells TLS settings apart by this pointer.
#[expect(deprecated)]
static RING: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| Arc::new(ring::default_provider()));

/// `given`, with the platform's roots in place of ureq's built-in list, and with cryptography even
/// if nobody chose any.
pub(super) fn completed(given: &TlsConfig) -> TlsConfig {
    let roots = match given.root_certs() {
        RootCerts::WebPki => RootCerts::PlatformVerifier,
        chosen => chosen.clone(),
    };
    let provider = (given.unversioned_rustls_crypto_provider().as_ref())
        .or(CryptoProvider::get_default())
        .unwrap_or(&RING);
    TlsConfig::builder()
        .root_certs(roots)
        .client_cert(given.client_cert().cloned())
        .use_sni(given.use_sni())
        .disable_verification(given.disable_verification())
        .unversioned_rustls_crypto_provider(provider.clone())
        .build()
}
