//! Name lookups on helpers, since `getaddrinfo` cannot be stopped.
//!
//! Invariants:
//! 1. A name has at most one lookup in `running`, so a name that hangs holds one helper.
//! 2. A lookup belongs to no caller's scope: one caller's stop never fails another's wait.
//! 3. Whatever ends a lookup (an answer, a panic, a refusal) takes it out of `running` first, and
//!    then gives every waiter an outcome. So an answer is shared but never cached.
//!
//! Locks: `running` is a leaf. `Lookup::outcome` is taken under the lookup's signal.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::{fmt, io};

use crate::error::{Error, Resource};
use crate::pool::Pool;
use crate::primitives::{Generation, Global, Mutex, PerProcess, Signal, Time};
use crate::scope;

const MAX_LOOKUPS: usize = 128;
/// The longest name that DNS can carry, with its final dot.
const MAX_NAME: usize = 254;

static SYSTEM: Global<Resolver> = Global::new(|| {
    let lookup = |host: &str| Ok((host, 0).to_socket_addrs()?.collect());
    Resolver::from_lookup(Box::new(lookup))
});

/// [`Resolver::resolve`] with the system's resolver.
///
/// # Errors
///
/// As for [`Resolver::resolve`].
///
/// ```
/// let addresses = hardstop::net::resolve("127.0.0.1", 80)?;
/// assert_eq!(addresses, ["127.0.0.1:80".parse().unwrap()]);
/// # Ok::<(), std::io::Error>(())
/// ```
pub fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    SYSTEM.leak().resolve(host, port)
}

/// Makes a blocking name lookup obey the current scope.
///
/// Lookups run on the resolver's own pool of at most 128 helpers. Simultaneous lookups of one name
/// share one call, so a name that hangs holds one helper. Nothing is cached. Clones share all this.
/// With the `tracing` feature, a lookup runs in the span of the caller that started it.
///
/// ```
/// use hardstop::net::Resolver;
/// use std::net::Ipv4Addr;
///
/// let resolver = Resolver::new(|_name| Ok(vec![Ipv4Addr::LOCALHOST.into()]));
/// assert_eq!(resolver.resolve("db.test", 5432)?, ["127.0.0.1:5432".parse().unwrap()]);
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone)]
pub struct Resolver(Arc<Shared>);

/// Socket addresses and not IP addresses, to keep the zone of a link-local one.
type LookUp = dyn Fn(&str) -> io::Result<Vec<SocketAddr>> + Send + Sync;

struct Shared {
    look_up: Box<LookUp>,
    pool: Pool,
    /// A forked child starts with none, since the helpers that would end them are not there.
    running: PerProcess<Mutex<HashMap<String, Arc<Lookup>>>>,
}

#[derive(Default)]
struct Lookup {
    outcome: Mutex<Option<Outcome>>,
    ended: Arc<Signal>,
}

type Outcome = Result<Vec<SocketAddr>, Arc<io::Error>>;

impl Resolver {
    /// The one that the process shares, which calls `getaddrinfo`.
    pub fn system() -> Resolver {
        SYSTEM.leak().clone()
    }

    /// A resolver that calls `look_up` with each name, in lower case.
    pub fn new(
        look_up: impl Fn(&str) -> io::Result<Vec<IpAddr>> + Send + Sync + 'static,
    ) -> Resolver {
        Resolver::from_lookup(Box::new(move |host| {
            Ok(look_up(host)?
                .into_iter()
                .map(|ip| (ip, 0).into())
                .collect())
        }))
    }

    fn from_lookup(look_up: Box<LookUp>) -> Resolver {
        let pool = Pool::builder()
            .max_threads(MAX_LOOKUPS)
            .name("hardstop-dns");
        Resolver(Arc::new(Shared {
            look_up,
            // A lookup ends just before its helper is idle. The queue only bridges that moment.
            pool: pool.queue(MAX_LOOKUPS).build(),
            running: PerProcess::empty(),
        }))
    }

    /// The addresses of `host`: at least one. An IP literal, with or without brackets, needs no
    /// helper.
    ///
    /// # Errors
    ///
    /// - The cause, if the scope stops. The lookup runs on, for others who wait for it.
    /// - `Saturated`, if 128 other names are being looked up.
    /// - `InvalidInput`, for a name that is empty or over 254 bytes.
    /// - The lookup's own error, or `NotFound` if it gave no address.
    pub fn resolve(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        scope::check()?;
        let bracketed = host.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
        if let Ok(ip) = bracketed.unwrap_or(host).parse::<IpAddr>() {
            return Ok(vec![(ip, port).into()]);
        }
        if !(1..=MAX_NAME).contains(&host.len()) {
            let message = format!("a host name has 1 to {MAX_NAME} bytes, not {}", host.len());
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let lookup = self.join_or_start(host.to_ascii_lowercase())?;
        scope::block_on(&lookup.ended, Time::NEVER, || {
            lookup.outcome.lock().is_some()
        })?;
        let outcome = lookup.outcome.lock().clone().expect("the wait saw one");
        let mut addresses = outcome.map_err(|cause| {
            let host = host.to_owned();
            io::Error::new(cause.kind(), LookupFailed { host, cause })
        })?;
        for address in &mut addresses {
            address.set_port(port);
        }
        Ok(addresses)
    }

    fn join_or_start(&self, host: String) -> Result<Arc<Lookup>, Error> {
        let mut running = self.0.running().lock();
        if let Some(lookup) = running.get(&host) {
            return Ok(lookup.clone());
        }
        if running.len() == MAX_LOOKUPS {
            return Err(Error::saturated(Resource::Lookups, MAX_LOOKUPS));
        }
        let lookup = Arc::new(Lookup::default());
        running.insert(host.clone(), lookup.clone());
        drop(running);

        let (shared, name) = (self.0.clone(), host.clone());
        match scope::shield(|| self.0.pool.spawn(move || shared.run(&name))) {
            Ok(task) => task.detach(),
            Err(refusal) => self.0.end(&host, Err(refusal.into())),
        }
        Ok(lookup)
    }
}

impl Shared {
    fn running(&self) -> &Mutex<HashMap<String, Arc<Lookup>>> {
        self.running.get_or_init(Mutex::default)
    }

    fn run(&self, host: &str) {
        let generation = Generation::current();
        let mut answer = Err(io::Error::other("the lookup panicked"));
        crate::panics::contain("a name lookup", || answer = (self.look_up)(host));
        if answer.as_ref().is_ok_and(Vec::is_empty) {
            answer = Err(io::Error::new(io::ErrorKind::NotFound, "it has no address"));
        }
        // If `look_up` forked and this is the child, the lookup is the parent's to end.
        if generation == Generation::current() {
            self.end(host, answer);
        }
    }

    fn end(&self, host: &str, answer: io::Result<Vec<SocketAddr>>) {
        let lookup = self.running().lock().remove(host);
        let lookup = lookup.expect("a lookup ends once");
        *lookup.outcome.lock() = Some(answer.map_err(Arc::new));
        lookup.ended.notify();
    }
}

impl fmt::Debug for Resolver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Resolver")
            .field("pool", &self.0.pool)
            .finish_non_exhaustive()
    }
}

#[derive(Debug)]
struct LookupFailed {
    host: String,
    cause: Arc<io::Error>,
}

impl fmt::Display for LookupFailed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "could not resolve {:?}: {}", self.host, self.cause)
    }
}

impl std::error::Error for LookupFailed {
    /// The message includes the cause's, so the chain skips it. `Error::find` still sees a stop.
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.cause.source()
    }
}
