//! Everything that touches ureq's unversioned connector, transport and resolver traits.
//!
//! A connection is a stack: [`Wire`] (our socket), ureq's proxy tunnel and TLS where they are
//! needed, and [`Connection`] on top, which follows each request from start to end.

use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fmt, mem};

use rustix::io::Errno;
use rustix::net::RecvFlags;
use ureq::config::Config;
use ureq::http::Uri;
use ureq::unversioned::resolver::{ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::time::Instant;
use ureq::unversioned::transport::{
    Buffers, ConnectProxyConnector, ConnectionDetails, Connector, LazyBuffers, NextTimeout,
    RustlsConnector, ShutdownHandle, Transport,
};
use ureq::{Agent, Error, ProxyProtocol, Timeout};

use super::head::Head;
use super::{Options, RefusedAddress, tls};
use crate::net::TcpStream;
use crate::{Token, with_timeout};

/// The methods that change nothing on the server, as they start a request.
const SAFE_METHODS: [&[u8]; 4] = [b"GET ", b"HEAD ", b"OPTIONS ", b"TRACE "];

pub(super) fn agent(config: Config, options: Options) -> Agent {
    let tls = RustlsConnector::default();
    let dialer = Dialer(Arc::new(Shared { options, tls }));
    Agent::with_parts(config, dialer, ResolveLater)
}

/// ureq resolves before it looks in its pool. [`Dialer`] does it only for a new connection.
#[derive(Debug)]
struct ResolveLater;

impl Resolver for ResolveLater {
    fn resolve(&self, _: &Uri, _: &Config, _: NextTimeout) -> Result<ResolvedSocketAddrs, Error> {
        Ok(self.empty())
    }
}

#[derive(Clone, Debug)]
struct Dialer(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    options: Options,
    tls: RustlsConnector,
}

/// The stop that reset a socket. ureq's TLS layer keeps only the kind of a failed write.
type Cut = Arc<OnceLock<crate::Error>>;

impl Connector for Dialer {
    type Out = Connection;

    fn connect(
        &self,
        details: &ConnectionDetails<'_>,
        _: Option<()>,
    ) -> Result<Option<Connection>, Error> {
        let cut = Cut::default();
        let stack = self.open(details, &cut, false)?;
        let (dialer, wire_cut) = (self.clone(), cut.clone());
        let (uri, config) = (details.uri.clone(), details.config.clone());
        let request_level = details.request_level;
        let register_shutdown = details.register_shutdown.clone();
        // This must not hold `details.run_connector`, which owns the pool that will own this.
        let redial = move |timeout| {
            let details = ConnectionDetails {
                uri: &uri,
                addrs: ResolveLater.empty(),
                config: &config,
                request_level,
                resolver: &ResolveLater,
                now: Instant::now(),
                timeout,
                current_time: Arc::new(Instant::now),
                run_connector: Arc::new(|_| Err(Error::ConnectionFailed)),
                register_shutdown: register_shutdown.clone(),
            };
            dialer.open(&details, &wire_cut, false)
        };
        Ok(Some(Connection {
            stack,
            cut,
            redial: Box::new(redial),
            hide_headers: self.0.options.hide_headers,
            is_reused: false,
            scope: None,
            head: Head::default(),
            replay: Vec::new(),
        }))
    }
}

impl Dialer {
    fn open(
        &self,
        details: &ConnectionDetails<'_>,
        cut: &Cut,
        is_proxy: bool,
    ) -> Result<Box<dyn Transport>, Error> {
        let proxy = (details.config.proxy()).filter(|proxy| !proxy.is_no_proxy(details.uri));
        let plain = match proxy {
            Some(proxy) => self.open_through(proxy, details, cut)?,
            None => within(details.timeout, || self.dial(details, cut, is_proxy))?.boxed(),
        };
        if !details.needs_tls() {
            return Ok(plain);
        }
        let config = &Config::builder()
            .tls_config(tls::completed(details.config.tls_config()))
            .input_buffer_size(details.config.input_buffer_size())
            .output_buffer_size(details.config.output_buffer_size())
            .build();
        let details = ConnectionDetails {
            config,
            ..copy(details)
        };
        let secured = self.0.tls.connect(&details, Some(plain))?;
        Ok(secured.ok_or(Error::ConnectionFailed)?.boxed())
    }

    fn open_through(
        &self,
        proxy: &ureq::Proxy,
        details: &ConnectionDetails<'_>,
        cut: &Cut,
    ) -> Result<Box<dyn Transport>, Error> {
        let kind = proxy.protocol();
        if !matches!(kind, ProxyProtocol::Http | ProxyProtocol::Https) {
            let message = format!(
                "a {kind} proxy is not supported, because it would escape the deadline; \
                 use an HTTP or HTTPS proxy"
            );
            return Err(io::Error::new(ErrorKind::Unsupported, message).into());
        }
        let mut details = copy(details);
        if proxy.resolve_target() && (details.needs_tls() || proxy.force_tunnel()) {
            let target = within(details.timeout, || self.resolve(&details))?;
            details.addrs.push(target[0]);
        }
        let (dialer, cut) = (self.clone(), cut.clone());
        details.run_connector = Arc::new(move |proxy| dialer.open(proxy, &cut, true));
        let tunnel = ConnectProxyConnector::default().connect(&details, None::<()>)?;
        Ok(tunnel.ok_or(Error::ConnectionFailed)?.boxed())
    }

    /// At least one address.
    fn resolve(&self, details: &ConnectionDetails<'_>) -> Result<Vec<SocketAddr>, Error> {
        let (uri, config) = (details.uri, details.config);
        let port = (uri.port_u16()).unwrap_or(if details.needs_tls() { 443 } else { 80 });
        let timeout = NextTimeout {
            after: config.timeouts().resolve.unwrap_or(Duration::MAX).into(),
            reason: Timeout::Resolve,
            ..NextTimeout::default()
        };
        let host = uri.host().unwrap_or_default();
        let found = within(timeout, || {
            Ok(self.0.options.resolver.resolve(host, port)?)
        })?;
        let wanted: Vec<_> = config.ip_family().keep_wanted(found.into_iter()).collect();
        match wanted.is_empty() {
            true => Err(Error::HostNotFound),
            false => Ok(wanted),
        }
    }

    fn dial(
        &self,
        details: &ConnectionDetails<'_>,
        cut: &Cut,
        is_proxy: bool,
    ) -> Result<Wire, Error> {
        let (options, config) = (&self.0.options, details.config);
        let mut addresses = self.resolve(details)?;
        let address = addresses[0].ip();
        addresses.retain(|address| is_proxy || (options.allow_address)(address.ip()));
        if addresses.is_empty() {
            return Err(Error::Other(Box::new(RefusedAddress { address })));
        }
        let stream = TcpStream::connect(addresses)?;
        stream.set_nodelay(config.no_delay())?;
        if let Some((timeout, set_at)) = options.idle_timeout {
            stream.set_idle_timeout_from(set_at, Some(timeout))?;
        }
        let socket = Arc::new(Socket(stream));
        (details.register_shutdown)(Arc::<Socket>::downgrade(&socket))?;
        Ok(Wire {
            socket,
            buffers: LazyBuffers::new(config.input_buffer_size(), config.output_buffer_size()),
            cut: cut.clone(),
            read_error: None,
        })
    }
}

fn copy<'a>(details: &ConnectionDetails<'a>) -> ConnectionDetails<'a> {
    ConnectionDetails {
        addrs: ResolveLater.empty(),
        current_time: details.current_time.clone(),
        run_connector: details.run_connector.clone(),
        register_shutdown: details.register_shutdown.clone(),
        ..*details
    }
}

/// Applies one of ureq's own timeouts, and reports it as ureq would.
#[inline]
fn within<T>(timeout: NextTimeout, work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    if timeout.after.is_not_happening() {
        return work();
    }
    with_timeout(*timeout.after, work).map_err(|error| match crate::Error::find(&error) {
        Some(crate::Error::Timeout(it)) if !it.is_idle() && crate::remaining().is_ok() => {
            Error::Timeout(timeout.reason)
        }
        _ => error,
    })
}

#[derive(Debug)]
struct Socket(TcpStream);

impl ShutdownHandle for Socket {
    fn shutdown(&self) {
        // This fails only if the connection has gone already.
        let _ = self.0.abort();
    }
}

/// A TCP connection that obeys the current scope.
#[derive(Debug)]
struct Wire {
    socket: Arc<Socket>,
    buffers: LazyBuffers,
    cut: Cut,
    /// The kernel reports a reset once, and then what looks like a clean end.
    read_error: Option<i32>,
}

impl Transport for Wire {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), Error> {
        let output = &self.buffers.output()[..amount];
        let write = || Ok((&self.socket.0).write_all(output)?);
        within(timeout.for_write(), write).inspect_err(|error| {
            if let Some(stop) = crate::Error::find(error) {
                self.cut.get_or_init(|| stop.clone());
            }
        })
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        if let Some(code) = self.read_error {
            return Err(io::Error::from_raw_os_error(code).into());
        }
        let (mut stream, timeout) = (&self.socket.0, timeout.for_read());
        let amount = within(timeout, || {
            if timeout.reason == Timeout::Await100 {
                // The request goes on after this timeout, so it must not reset the connection.
                crate::io::wait_readable(stream)?;
            }
            let result = stream.read(self.buffers.input_append_buf());
            Ok(result.inspect_err(|error| self.read_error = error.raw_os_error())?)
        })?;
        self.buffers.input_appended(amount);
        Ok(amount > 0)
    }

    /// An idle connection has nothing to read: no bytes, no end of file and no error.
    fn is_open(&mut self) -> bool {
        let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT;
        self.buffers.input().is_empty()
            && rustix::net::recv(&self.socket.0, &mut [0; 1], flags) == Err(Errno::AGAIN)
    }
}

/// What ureq holds and pools. ureq drops it on any error, so one that was cut is never reused.
struct Connection {
    stack: Box<dyn Transport>,
    cut: Cut,
    redial: Box<Redial>,
    hide_headers: bool,
    is_reused: bool,
    /// The scope that sent the request in progress.
    scope: Option<Token>,
    head: Head,
    /// The whole request, for as long as it may be sent again.
    replay: Vec<u8>,
}

type Redial = dyn Fn(NextTimeout) -> Result<Box<dyn Transport>, Error> + Send + Sync;

impl Connection {
    fn send(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), Error> {
        match self.stack.transmit_output(amount, timeout) {
            Err(error) if self.may_replay(&error) => self.send_again(timeout),
            result => result,
        }
    }

    fn receive(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        let fresh = self.stack.buffers().input().len();
        let started = (!timeout.after.is_not_happening()).then(std::time::Instant::now);
        let left = || match started {
            None => timeout,
            Some(started) => NextTimeout {
                after: timeout.after.saturating_sub(started.elapsed()).into(),
                ..timeout
            },
        };
        let mut result = self.stack.await_input(timeout);
        let was_stale = match &result {
            Ok(has_read) => !has_read && !self.replay.is_empty(),
            Err(error) => self.may_replay(error),
        };
        if was_stale {
            self.send_again(left())?;
            result = self.stack.await_input(left());
        }
        self.replay.clear();
        let buffers = self.stack.buffers();
        if !self.head.has_ended()
            && let Some(mended) = self.head.scan(buffers.input(), fresh, self.hide_headers)
        {
            buffers.input_consume(mended.len());
            buffers.input_append_buf()[..mended.len()].copy_from_slice(&mended);
            buffers.input_appended(mended.len());
        }
        result
    }

    fn may_replay(&self, error: &Error) -> bool {
        !self.replay.is_empty() && is_disconnect(error)
    }

    #[cold]
    fn send_again(&mut self, timeout: NextTimeout) -> Result<(), Error> {
        let request = mem::take(&mut self.replay);
        self.stack = (self.redial)(timeout)?;
        self.stack.buffers().output()[..request.len()].copy_from_slice(&request);
        self.stack.transmit_output(request.len(), timeout)
    }

    /// Runs `step` under the scope that sent the request, as well as the current one.
    fn in_scope<T>(
        &mut self,
        step: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let scope = self.scope.take().unwrap_or_else(Token::inherit);
        let result = scope.run(|| step(self));
        self.scope = Some(scope);
        result.map_err(|error| self.explain(error))
    }

    #[cold]
    fn explain(&self, error: Error) -> Error {
        let error = match self.cut.get() {
            Some(stop) => Error::Io(stop.clone().into()),
            None => error,
        };
        // Under a body, ureq takes a reset for a clean end, and its decoders bury any error that is
        // not ureq's own. So the error travels as ureq's own, which ureq unwraps for the caller.
        match &error {
            Error::Io(_) if !self.head.has_ended() => error,
            Error::Io(_) if is_disconnect(&error) => Error::Io(io::Error::other(error)),
            Error::Io(inner) => Error::Io(io::Error::new(inner.kind(), error)),
            _ => error,
        }
    }
}

impl Transport for Connection {
    fn buffers(&mut self) -> &mut dyn Buffers {
        self.stack.buffers()
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), Error> {
        self.replay.clear();
        if self.is_reused && self.scope.is_none() {
            let request = &self.stack.buffers().output()[..amount];
            if SAFE_METHODS.iter().any(|it| request.starts_with(it)) {
                self.replay.extend_from_slice(request);
            }
        }
        self.in_scope(|this| this.send(amount, timeout))
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        self.in_scope(|this| this.receive(timeout))
    }

    /// ureq asks as a connection enters its pool, which ends the request, and again as it leaves.
    /// One probe, as it leaves, finds all that an earlier one would.
    fn is_open(&mut self) -> bool {
        (self.head, self.is_reused) = (Head::default(), true);
        self.scope.take().is_some() || self.stack.is_open()
    }

    fn is_tls(&self) -> bool {
        self.stack.is_tls()
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("scope", &self.scope)
            .finish_non_exhaustive()
    }
}

fn is_disconnect(error: &Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    let Error::Io(error) = error else {
        return false;
    };
    matches!(
        error.kind(),
        BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof
    )
}
