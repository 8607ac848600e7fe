//! The TLS settings that connections really use.

use std::sync::{Arc, LazyLock};

use rustls::crypto::{CryptoProvider, aws_lc_rs};
use ureq::tls::{RootCerts, TlsConfig};

/// One `Arc` for the process, because ureq tells TLS settings apart by this pointer.
static AWS_LC: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(aws_lc_rs::default_provider()));

/// `given`, with the platform's roots in place of ureq's built-in list, and with cryptography even
/// if nobody chose any.
pub(super) fn completed(given: &TlsConfig) -> TlsConfig {
    let roots = match given.root_certs() {
        RootCerts::WebPki => RootCerts::PlatformVerifier,
        chosen => chosen.clone(),
    };
    let provider = (given.unversioned_rustls_crypto_provider().as_ref())
        .or(CryptoProvider::get_default())
        .unwrap_or(&AWS_LC);
    TlsConfig::builder()
        .root_certs(roots)
        .client_cert(given.client_cert().cloned())
        .use_sni(given.use_sni())
        .disable_verification(given.disable_verification())
        .unversioned_rustls_crypto_provider(provider.clone())
        .build()
}
