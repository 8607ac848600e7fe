//! Opens a transport: the name lookup and the socket, then a proxy tunnel and TLS where needed.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::panic::Location;
use std::sync::{Arc, Weak};
use std::time::Duration;

use ureq::config::Config;
use ureq::http::Uri;
use ureq::unversioned::resolver::{ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::time::Instant;
use ureq::unversioned::transport::{
    ConnectProxyConnector, ConnectionDetails, Connector, NextTimeout, ShutdownHandle, Transport,
};
use ureq::{Error, Proxy, ProxyProtocol, Timeout};

use super::socket::{BacklogFlag, SocketTransport, with_ureq_timeout};
use super::tls::TlsConnectors;
use crate::net::{self, TcpStream};

/// Every address of a host failed the rule of [`allow_address`](super::Builder::allow_address).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("connecting to {address} is not allowed")]
#[non_exhaustive]
pub struct RefusedAddress {
    /// The first of them.
    pub address: IpAddr,
}

/// The options that ureq's `Config` has no place for.
#[derive(Clone)]
pub(super) struct AgentOptions {
    pub(super) resolver: net::Resolver,
    pub(super) idle_timeout: Option<(Duration, &'static Location<'static>)>,
    pub(super) allow_address: Arc<dyn Fn(IpAddr) -> bool + Send + Sync>,
    pub(super) is_for_fetcher: bool,
}

impl fmt::Debug for AgentOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AgentOptions")
            .field("resolver", &self.resolver)
            .field("idle_timeout", &self.idle_timeout)
            .finish_non_exhaustive()
    }
}

/// ureq resolves a name before it looks in its pool. We do so only for a new connection.
#[derive(Debug)]
pub(super) struct ResolveLater;

impl Resolver for ResolveLater {
    fn resolve(&self, _: &Uri, _: &Config, _: NextTimeout) -> Result<ResolvedSocketAddrs, Error> {
        Ok(self.empty())
    }
}

/// What the connections of one agent share.
#[derive(Debug)]
pub(super) struct Dialer {
    pub(super) options: AgentOptions,
    pub(super) tls: TlsConnectors,
}

type RegisterShutdown = dyn Fn(Weak<dyn ShutdownHandle>) -> Result<(), Error> + Send + Sync;

/// Where one connection leads, with all that is needed to open it, or to open it again.
#[derive(Clone)]
pub(super) struct Endpoint {
    dialer: Arc<Dialer>,
    uri: Uri,
    is_proxy: bool,
    register_shutdown: Arc<RegisterShutdown>,
    pub(super) config: Config,
    pub(super) has_backlog: BacklogFlag,
}

impl Endpoint {
    /// This must not keep `details.run_connector`, which owns the pool that will own this.
    pub(super) fn new(dialer: Arc<Dialer>, details: &ConnectionDetails<'_>) -> Endpoint {
        Endpoint {
            dialer,
            uri: details.uri.clone(),
            is_proxy: false,
            register_shutdown: details.register_shutdown.clone(),
            config: details.config.clone(),
            has_backlog: BacklogFlag::default(),
        }
    }

    pub(super) fn is_for_fetcher(&self) -> bool {
        self.dialer.options.is_for_fetcher
    }

    pub(super) fn connect(&self, timeout: NextTimeout) -> Result<Box<dyn Transport>, Error> {
        let mut details = ConnectionDetails {
            uri: &self.uri,
            addrs: ResolveLater.empty(),
            config: &self.config,
            request_level: false,
            resolver: &ResolveLater,
            now: Instant::now(),
            timeout,
            current_time: Arc::new(Instant::now),
            run_connector: Arc::new(|_| Err(Error::ConnectionFailed)),
            register_shutdown: self.register_shutdown.clone(),
        };
        let plain = match self.config.proxy() {
            Some(proxy) if !proxy.is_no_proxy(&self.uri) => self.tunnel(proxy, &mut details)?,
            _ => with_ureq_timeout(timeout, || self.dial(&details))?.boxed(),
        };
        if details.needs_tls() {
            self.dialer.tls.secure(plain, details)
        } else {
            Ok(plain)
        }
    }

    fn tunnel(
        &self,
        proxy: &Proxy,
        details: &mut ConnectionDetails<'_>,
    ) -> Result<Box<dyn Transport>, Error> {
        check_proxy(proxy).map_err(|reason| io::Error::new(ErrorKind::Unsupported, reason))?;
        if proxy.resolve_target() && (details.needs_tls() || proxy.force_tunnel()) {
            let target = with_ureq_timeout(details.timeout, || self.resolve(details))?;
            details.addrs.push(target[0]);
        }
        let target = self.clone();
        details.run_connector = Arc::new(move |proxy| {
            let endpoint = Endpoint {
                is_proxy: true,
                has_backlog: target.has_backlog.clone(),
                ..Endpoint::new(target.dialer.clone(), proxy)
            };
            endpoint.connect(proxy.timeout)
        });
        let tunnel = ConnectProxyConnector::default().connect(details, None::<()>)?;
        Ok(tunnel.ok_or(Error::ConnectionFailed)?.boxed())
    }

    /// Gives at least one address.
    fn resolve(&self, details: &ConnectionDetails<'_>) -> Result<Vec<SocketAddr>, Error> {
        let default_port = if details.needs_tls() { 443 } else { 80 };
        let port = self.uri.port_u16().unwrap_or(default_port);
        let host = self.uri.host().unwrap_or_default();
        let limit = self.config.timeouts().resolve.unwrap_or(Duration::MAX);
        let timeout = NextTimeout {
            after: limit.into(),
            reason: Timeout::Resolve,
            ..NextTimeout::default()
        };
        let resolver = &self.dialer.options.resolver;
        let found = with_ureq_timeout(timeout, || Ok(resolver.resolve(host, port)?))?;
        let addresses = Vec::from_iter(self.config.ip_family().keep_wanted(found.into_iter()));
        if addresses.is_empty() {
            return Err(Error::HostNotFound);
        }
        Ok(addresses)
    }

    fn dial(&self, details: &ConnectionDetails<'_>) -> Result<SocketTransport, Error> {
        let options = &self.dialer.options;
        let mut addresses = self.resolve(details)?;
        let address = addresses[0].ip();
        addresses.retain(|address| self.is_proxy || (options.allow_address)(address.ip()));
        if addresses.is_empty() {
            return Err(Error::Other(Box::new(RefusedAddress { address })));
        }
        let stream = TcpStream::connect(addresses)?;
        stream.set_nodelay(self.config.no_delay())?;
        if let Some((timeout, set_at)) = options.idle_timeout {
            stream.set_idle_timeout_from(set_at, Some(timeout))?;
        }
        SocketTransport::new(stream, details, self.has_backlog.clone())
    }
}

/// Says why `proxy` cannot be used, if it cannot.
pub(crate) fn check_proxy(proxy: &Proxy) -> Result<(), String> {
    match proxy.protocol() {
        ProxyProtocol::Http | ProxyProtocol::Https => Ok(()),
        kind => Err(format!(
            "a {kind} proxy would escape the deadline; use an HTTP or HTTPS proxy"
        )),
    }
}
