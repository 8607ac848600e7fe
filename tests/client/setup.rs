//! An agent's options, and what it relies on in ureq.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hardstop::client::{self, Builder, RefusedAddress};
use hardstop::testing::Clock;
use hardstop::with_timeout;
use ureq::config::Config;
use ureq::unversioned::resolver::DefaultResolver;
use ureq::unversioned::transport::{
    Buffers, ConnectionDetails, Connector, NextTimeout, TcpConnector, Transport,
};
use ureq::{Agent, Error};

use crate::site::{Site, header};
use crate::{config, get};

#[test]
fn the_address_rule_may_be_a_closure() {
    let site = Site::new(|call| call.ok("hello"));
    let fetch = |allowed: Vec<IpAddr>| {
        let builder = Builder::new(config()).allow_address(move |it| allowed.contains(&it));
        get(&builder.build(), &site.url("/"))
    };
    assert!(matches!(fetch(vec![]), Err(Error::Other(error)) if error.is::<RefusedAddress>()));
    assert_eq!(fetch(vec![Ipv4Addr::LOCALHOST.into()]).unwrap(), "hello");
    assert_eq!(site.connections(), 1);
}

#[test]
fn the_budget_is_sent_in_the_finest_unit_that_fits_in_eight_digits() {
    let site = Site::new(|call| {
        let budget = header(&call.head, "grpc-timeout").unwrap().to_owned();
        call.ok(budget);
    });
    let config = Config::builder().proxy(None);
    let agent = client::agent(config.middleware(client::send_grpc_timeout).build());
    for (budget, expected) in [
        (Duration::from_nanos(1), "1n"),
        (Duration::from_nanos(99_999_999), "99999999n"),
        (Duration::from_nanos(100_000_999), "100000u"),
        (Duration::from_secs(100), "100000m"),
        (Duration::from_secs(100_000), "100000S"),
        (Duration::from_secs(7_200_000_000), "2000000H"),
    ] {
        let sent = Clock::new().run(|| with_timeout(budget, || get(&agent, &site.url("/"))));
        assert_eq!(sent.unwrap(), expected);
    }
}

/// The roots are deleted after the first request, so a second read of them would fail.
#[test]
#[cfg(target_os = "linux")]
fn the_platforms_roots_are_read_once_though_each_request_has_its_own_config() {
    use std::{env, fs, process};

    let name = format!("hardstop-roots-{}.pem", process::id());
    let Some(path) = env::var_os("HARDSTOP_TEST_ROOTS") else {
        let path = env::temp_dir().join(name);
        let output = process::Command::new(env::current_exe().unwrap())
            .arg(std::thread::current().name().unwrap())
            .envs([("HARDSTOP_TEST_ROOTS", &path), ("SSL_CERT_FILE", &path)])
            .output();
        let report = String::from_utf8(output.unwrap().stdout).unwrap();
        return assert!(report.contains("ok. 1 passed"), "{report}");
    };
    let site = Site::tls(|call| call.reply(200, "Connection: close\r\n", ""));
    fs::write(&path, site.certificate.as_ref().unwrap()).unwrap();
    let agent = client::agent(config());
    let call = || {
        agent
            .get(site.url("/"))
            .config()
            .max_redirects(1)
            .build()
            .call()
    };
    call().unwrap();
    fs::remove_file(path).unwrap();
    call().unwrap();
    assert_eq!(site.connections(), 2);
}

/// Wraps ureq's own connector and transport, and notes each write and each call of `is_open`.
#[derive(Debug)]
struct Recorded<T>(T, Arc<Mutex<Vec<&'static str>>>);

impl Connector for Recorded<TcpConnector> {
    type Out = Recorded<Box<dyn Transport>>;

    fn connect(
        &self,
        details: &ConnectionDetails,
        _: Option<()>,
    ) -> Result<Option<Self::Out>, Error> {
        let transport = self.0.connect(details, None::<()>)?;
        Ok(transport.map(|it| Recorded(it.boxed(), self.1.clone())))
    }
}

impl Transport for Recorded<Box<dyn Transport>> {
    fn buffers(&mut self) -> &mut dyn Buffers {
        self.0.buffers()
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), Error> {
        self.1.lock().unwrap().push("write");
        self.0.transmit_output(amount, timeout)
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        self.0.await_input(timeout)
    }

    fn is_open(&mut self) -> bool {
        self.1.lock().unwrap().push("is_open");
        self.0.is_open()
    }
}

/// Our connections skip the first of the two probes.
#[test]
fn ureq_probes_a_connection_as_it_enters_the_pool_and_again_as_it_leaves() {
    let site = Site::new(|call| call.ok(&call.path().to_owned()[1..]));
    let calls = Arc::<Mutex<Vec<_>>>::default();
    let connector = Recorded(TcpConnector::default(), calls.clone());
    let agent = Agent::with_parts(config(), connector, DefaultResolver::default());
    let calls_for = |path| {
        get(&agent, &site.url(path)).unwrap();
        std::mem::take(&mut *calls.lock().unwrap())
    };
    assert_eq!(calls_for("/body"), ["write", "is_open"]);
    assert_eq!(calls_for("/"), ["is_open", "write", "is_open"]);
    assert_eq!(calls_for("/body"), ["is_open", "write", "is_open"]);
}
