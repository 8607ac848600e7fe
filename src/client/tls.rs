//! TLS, through ureq's rustls connector.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use ureq::Error;
use ureq::config::Config;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::unversioned::transport::{ConnectionDetails, Connector, RustlsConnector, Transport};

/// How many different TLS settings an agent keeps ready.
const MAX_CONNECTORS: usize = 16;

/// One `Arc` for the process, because TLS settings are told apart by this pointer.
static AWS_LC: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(aws_lc_rs::default_provider()));

/// A connector for each of the TLS settings in use. A connector reads its roots once, but ureq's
/// own would read them for every connection whose request has a config of its own.
#[derive(Debug, Default)]
pub(super) struct TlsConnectors {
    /// A hash is all that `TlsConfig` offers for comparing settings.
    hasher: RandomState,
    newest_first: Mutex<VecDeque<(u64, Arc<RustlsConnector>)>>,
}

impl TlsConnectors {
    pub(super) fn secure(
        &self,
        plain: Box<dyn Transport>,
        details: ConnectionDetails<'_>,
    ) -> Result<Box<dyn Transport>, Error> {
        let config = &Config::builder()
            .tls_config(with_defaults(details.config.tls_config()))
            .input_buffer_size(details.config.input_buffer_size())
            .output_buffer_size(details.config.output_buffer_size())
            .build();
        let details = ConnectionDetails { config, ..details };
        let connector = self.connector_for(config.tls_config());
        let secured = connector.connect(&details, Some(plain))?;
        Ok(secured.ok_or(Error::ConnectionFailed)?.boxed())
    }

    fn connector_for(&self, settings: &TlsConfig) -> Arc<RustlsConnector> {
        let hash = self.hasher.hash_one(settings);
        let mut connectors = self.newest_first.lock();
        let position = connectors.iter().position(|(known, _)| *known == hash);
        let known = position.and_then(|position| connectors.remove(position));
        let connector = known.map_or_else(Arc::default, |(_, connector)| connector);
        connectors.push_front((hash, connector.clone()));
        connectors.truncate(MAX_CONNECTORS);
        connector
    }
}

/// `given`, with the platform's roots in place of ureq's built-in list, and with cryptography even
/// if nobody chose any.
fn with_defaults(given: &TlsConfig) -> TlsConfig {
    let roots = match given.root_certs() {
        RootCerts::WebPki => RootCerts::PlatformVerifier,
        chosen => chosen.clone(),
    };
    let provider = given
        .unversioned_rustls_crypto_provider()
        .as_ref()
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
