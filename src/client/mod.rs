//! An ordinary [`ureq::Agent`] whose requests obey the current scope.

mod budget;
mod connection;
mod dial;
mod head;
mod socket;
mod tls;

use std::net::IpAddr;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

pub use ureq;
use ureq::Agent;
use ureq::config::Config;

use crate::net::Resolver;
pub use budget::send_grpc_timeout;
use connection::ScopedConnector;
pub use dial::RefusedAddress;
use dial::{AgentOptions, Dialer, ResolveLater};
#[cfg(feature = "fetch")]
pub(crate) use {connection::take_response_headers, dial::check_proxy};

/// An agent whose every request obeys the current scope: the name lookup, connect, TLS, upload,
/// redirects and body. No request starts a thread of its own.
///
/// [`Error::find`](crate::Error::find) gives the stop behind a `ureq::Error`. A body stays bound by
/// the scope that sent its request, wherever and whenever it is read.
///
/// `config` applies as it does to any agent, its own timeouts included, with these differences:
///
/// - TLS is always rustls. It trusts the platform's roots unless `config` lists its own.
/// - A SOCKS proxy is refused, because its socket would escape the deadline.
/// - A body that ends in a reset, or without TLS's close notice, is an error unless its length
///   shows it to be complete.
/// - A `GET`, `HEAD`, `OPTIONS` or `TRACE` is sent once more if the server closes a reused
///   connection without answering.
/// - A folded header, or a space before a colon, is accepted. A line that is no header is skipped.
/// - An error status that cuts an upload short is the response, whatever the server does next.
///
/// ```
/// use hardstop::client::{self, ureq::config::Config};
/// use hardstop::{Error, with_timeout};
/// use std::time::Duration;
///
/// let silent = std::net::TcpListener::bind("127.0.0.1:0")?;
/// let url = format!("http://{}/", silent.local_addr()?);
///
/// let agent = client::agent(Config::builder().proxy(None).build());
/// let error = with_timeout(Duration::from_millis(20), || agent.get(&url).call()).unwrap_err();
/// assert!(matches!(Error::find(&error), Some(Error::Timeout(_))));
/// # Ok::<(), std::io::Error>(())
/// ```
pub fn agent(config: Config) -> Agent {
    Builder::new(config).build()
}

/// An [`agent`] with options that ureq's `Config` has no place for.
///
/// ```
/// use hardstop::client::{Builder, RefusedAddress, ureq};
/// use hardstop::net::Resolver;
///
/// let agent = Builder::new(ureq::Agent::config_builder().proxy(None).build())
///     .resolver(Resolver::new(|_name| Ok(vec![[127, 0, 0, 1].into()])))
///     .allow_address(|address| !address.is_loopback())
///     .build();
/// let result = agent.get("http://intranet.test/").call();
/// assert!(matches!(result, Err(ureq::Error::Other(error)) if error.is::<RefusedAddress>()));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    config: Config,
    options: AgentOptions,
}

impl Builder {
    /// Starts from what [`agent`] would make of `config`.
    pub fn new(config: Config) -> Builder {
        let options = AgentOptions {
            resolver: Resolver::system(),
            idle_timeout: None,
            allow_address: Arc::new(|_| true),
            is_for_fetcher: false,
        };
        Builder { config, options }
    }

    /// How names are looked up. The default is the system's resolver.
    pub fn resolver(mut self, resolver: Resolver) -> Builder {
        self.options.resolver = resolver;
        self
    }

    /// Fails a request once its connection has waited this long with no byte moving. It is off by
    /// default. See [`TcpStream::set_idle_timeout`](crate::net::TcpStream::set_idle_timeout).
    #[track_caller]
    pub fn idle_timeout(self, timeout: Duration) -> Builder {
        self.idle_timeout_from(Location::caller(), timeout)
    }

    /// Like [`idle_timeout`](Builder::idle_timeout), for a library whose user chose the timeout
    /// earlier. The error names `location`.
    pub fn idle_timeout_from(
        mut self,
        location: &'static Location<'static>,
        timeout: Duration,
    ) -> Builder {
        self.options.idle_timeout = Some((timeout, location));
        self
    }

    /// Connects only to addresses that pass `rule`. If a host has none, the request fails with a
    /// [`RefusedAddress`] inside `ureq::Error::Other`.
    ///
    /// The rule sees the very addresses that are dialled, on every redirect. It does not apply to a
    /// proxy, nor to the hosts that are reached through one.
    pub fn allow_address(
        mut self,
        rule: impl Fn(IpAddr) -> bool + Send + Sync + 'static,
    ) -> Builder {
        self.options.allow_address = Arc::new(rule);
        self
    }

    /// Shows ureq only the headers that frame a body, and leaves them all for
    /// [`take_response_headers`]. So neither ureq's limit on their number applies, nor its `gzip`,
    /// `charset` and `cookies` features, which any crate in the user's build can turn on.
    #[cfg(feature = "fetch")]
    pub(crate) fn for_fetcher(mut self) -> Builder {
        self.options.is_for_fetcher = true;
        self
    }

    /// Makes the agent.
    pub fn build(self) -> Agent {
        let dialer = Arc::new(Dialer {
            options: self.options,
            tls: Default::default(),
        });
        Agent::with_parts(self.config, ScopedConnector(dialer), ResolveLater)
    }
}
