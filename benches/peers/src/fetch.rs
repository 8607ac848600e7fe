//! HTTP clients, each with a deadline, against nginx.

mod nginx;

use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};

use hardstop::fetch::{Error, Fetcher, FetcherBuilder, Frontier, Page, Protocol, Url};
use hardstop::with_timeout;
use ureq::tls::{Certificate, TlsConfig};

use crate::measure::{FAR, cpu_time, heap_bytes, micros, on_threads, pin_process};
use crate::report::{Group, Target, compare, metric, versioned};
use nginx::{LARGE, Nginx, SMALL};

pub(crate) const GROUPS: &[Group] = &[
    ("fetch-keep-alive", keep_alive),
    ("fetch-with", with_headers),
    ("fetch-large", large),
    ("fetch-tls", tls),
    ("fetch-hosts", many_hosts),
    ("fetch-crawl", crawl),
    ("fetch-memory", memory),
];

/// Reads a URL's body into a new vector, and gives its length.
type Get = Box<dyn Fn(&str) -> usize + Sync>;

struct Client {
    name: String,
    get: Get,
}

impl Client {
    fn new(name: impl Into<String>, get: impl Fn(&str) -> usize + Sync + 'static) -> Client {
        let (name, get) = (name.into(), Box::new(get));
        Client { name, get }
    }

    /// Microseconds of this process's CPU per request, once connected.
    fn cost(&self, url: &str, size: usize, requests: u32) -> f64 {
        (self.get)(url);
        let start = cpu_time();
        (0..requests).for_each(|_| assert_eq!((self.get)(url), size));
        micros((cpu_time() - start) / requests)
    }
}

fn ureq_config(nginx: &Nginx, timeout: Option<Duration>) -> ureq::config::Config {
    let root = Certificate::from_pem(nginx.certificate.as_bytes()).unwrap();
    let tls = TlsConfig::builder().root_certs([root].into()).build();
    let config = ureq::Agent::config_builder().proxy(None).tls_config(tls);
    config.timeout_global(timeout).build()
}

fn ureq_get(agent: &ureq::Agent, url: &str) -> usize {
    let body = agent.get(url).call().unwrap().into_body();
    body.into_with_config().read_to_vec().unwrap().len()
}

fn our_agent(nginx: &Nginx) -> Client {
    let agent = hardstop::client::agent(ureq_config(nginx, None));
    Client::new("`client::agent`", move |url| {
        with_timeout(FAR, || ureq_get(&agent, url))
    })
}

fn fetcher_for(nginx: &Nginx) -> FetcherBuilder {
    let builder = Fetcher::builder().allow_private_addresses(true);
    builder.root_certificates(nginx.certificate.clone())
}

/// With robots.txt on, as it is by default.
fn our_fetcher(nginx: &Nginx) -> Client {
    let fetcher = fetcher_for(nginx).build().unwrap();
    Client::new("`Fetcher::fetch`", move |url| {
        fetcher.fetch(url).unwrap().body.len()
    })
}

fn ureq(nginx: &Nginx) -> Client {
    let agent = ureq_config(nginx, Some(FAR)).new_agent();
    Client::new(versioned("ureq") + " with `timeout_global`", move |url| {
        ureq_get(&agent, url)
    })
}

/// What HTTP costs before any deadline is added to it.
fn unbounded_ureq(nginx: &Nginx) -> Client {
    let agent = ureq_config(nginx, None).new_agent();
    Client::new(versioned("ureq") + " with no deadline", move |url| {
        ureq_get(&agent, url)
    })
}

fn reqwest(nginx: &Nginx) -> Client {
    let root = reqwest::Certificate::from_pem(nginx.certificate.as_bytes()).unwrap();
    let builder = reqwest::blocking::Client::builder().no_proxy().timeout(FAR);
    let client = builder.tls_certs_only([root]).build().unwrap();
    let get = move |url: &str| client.get(url).send().unwrap().bytes().unwrap().len();
    Client::new(versioned("reqwest") + " blocking", get)
}

fn curl() -> Client {
    struct Collect(Vec<u8>);

    impl curl::easy::Handler for Collect {
        fn write(&mut self, bytes: &[u8]) -> Result<usize, curl::easy::WriteError> {
            self.0.extend_from_slice(bytes);
            Ok(bytes.len())
        }
    }

    let mut easy = curl::easy::Easy2::new(Collect(Vec::new()));
    easy.timeout(FAR).unwrap();
    easy.noproxy("*").unwrap();
    let easy = Mutex::new(easy);
    Client::new(
        format!("libcurl {}", curl::Version::get().version()),
        move |url| {
            let mut easy = easy.lock().unwrap();
            easy.url(url).unwrap();
            easy.perform().unwrap();
            std::mem::take(&mut easy.get_mut().0).len()
        },
    )
}

fn start(hosts: u32) -> Nginx {
    rustls::crypto::aws_lc_rs::default_provider()
        .install_default()
        .unwrap();
    Nginx::start(hosts)
}

fn on_one_core() -> Nginx {
    pin_process();
    start(1)
}

/// Compares each of `ours` with each peer, on a file of `size` bytes.
fn cpu_rows(work: &str, url: &str, size: usize, ours: &[Client], peers: &[(Client, Target)]) {
    let requests = if size == LARGE.1 { 8 } else { 2000 };
    for client in ours {
        let work = format!("{work}, client CPU, {}", client.name);
        for (peer, target) in peers {
            let cost = |client: &Client| client.cost(url, size, requests);
            compare(
                metric(&work, "µs", *target),
                &peer.name,
                11,
                || cost(client),
                || cost(peer),
            );
        }
    }
}

fn keep_alive() {
    let nginx = on_one_core();
    let peers = |over_reqwest, over_curl| {
        [
            (ureq(&nginx), Target::None),
            (reqwest(&nginx), Target::Times(over_reqwest)),
            (curl(), Target::Times(over_curl)),
            (unbounded_ureq(&nginx), Target::None),
        ]
    };
    let ours = [our_agent(&nginx), our_fetcher(&nginx)];
    let url = nginx.url(0, SMALL.0);
    let work = "Keep-alive GET by address";
    cpu_rows(work, &url, SMALL.1, &ours[..1], &peers(2.0, 1.0));
    cpu_rows(work, &url, SMALL.1, &ours[1..], &peers(2.1, 1.1));
    // Of these peers, only ureq looks a name up for every request.
    let url = url.replace("127.0.0.1", "localhost");
    cpu_rows(
        "Keep-alive GET by name",
        &url,
        SMALL.1,
        &ours,
        &[(ureq(&nginx), Target::None)],
    );
}

fn with_headers() {
    let nginx = on_one_core();
    let mut headers = reqwest::header::HeaderMap::new();
    headers.insert("authorization", "Bearer 0123456789".parse().unwrap());
    headers.insert("if-none-match", "\"outdated\"".parse().unwrap());
    let (fetcher, sent) = (fetcher_for(&nginx).build().unwrap(), headers.clone());
    let ours = Client::new("`Fetcher::fetch_with`", move |url| {
        fetcher.fetch_with(url, &sent).unwrap().body.len()
    });
    let client = reqwest::blocking::Client::builder().no_proxy().timeout(FAR);
    let client = client.default_headers(headers).build().unwrap();
    let peer = Client::new(versioned("reqwest") + " blocking", move |url| {
        client.get(url).send().unwrap().bytes().unwrap().len()
    });
    let (work, url) = ("Keep-alive GET with two headers", nginx.url(0, SMALL.0));
    cpu_rows(work, &url, SMALL.1, &[ours], &[(peer, Target::None)]);
}

fn large() {
    let nginx = on_one_core();
    let peers = [ureq(&nginx), reqwest(&nginx), curl()].map(|peer| (peer, Target::None));
    let ours = [our_fetcher(&nginx)];
    cpu_rows(
        "GET of 10 MiB",
        &nginx.url(0, LARGE.0),
        LARGE.1,
        &ours,
        &peers,
    );
}

fn tls() {
    let nginx = on_one_core();
    let peers = [ureq(&nginx), reqwest(&nginx)].map(|peer| (peer, Target::None));
    let ours = [our_fetcher(&nginx)];
    let url = nginx.tls_url(SMALL.0);
    cpu_rows("Keep-alive GET over TLS", &url, SMALL.1, &ours, &peers);
}

/// No peer reads robots.txt or rests between fetches, so here neither do we.
fn many_hosts() {
    const HOSTS: u32 = 1000;
    const PAGES: usize = 3;
    const THREADS: usize = 32;
    let nginx = start(HOSTS);
    let urls = || (0..HOSTS).flat_map(|host| vec![nginx.url(host, SMALL.0); PAGES]);
    let rate = |start: Instant| (HOSTS as usize * PAGES) as f64 / start.elapsed().as_secs_f64();
    let ours = || {
        let builder = fetcher_for(&nginx).robots(false).host_delay(Duration::ZERO);
        let (fetcher, start) = (builder.threads(THREADS).build().unwrap(), Instant::now());
        let each = |_, page: Result<Page, Error>| assert_eq!(page.unwrap().body.len(), SMALL.1);
        fetcher.fetch_all(urls(), each).unwrap();
        rate(start)
    };
    for make in [ureq, reqwest] {
        let peer = || {
            let (client, hosts, start) = (make(&nginx), Mutex::new(0..HOSTS), Instant::now());
            let next_host = || hosts.lock().unwrap().next();
            on_threads(THREADS, || {
                while let Some(host) = next_host() {
                    let url = nginx.url(host, SMALL.0);
                    (0..PAGES).for_each(|_| assert_eq!((client.get)(&url), SMALL.1));
                }
            });
            rate(start)
        };
        let row = metric(
            "`fetch_all` of 3 pages from each of 1,000 hosts",
            "pages/s",
            Target::None,
        );
        compare(
            row,
            &format!("{} on {THREADS} threads", make(&nginx).name),
            5,
            ours,
            peer,
        );
    }
}

/// Each page leads to two more, on other hosts. The peer's threads share a channel as their frontier.
fn crawl() {
    const HOSTS: u32 = 1000;
    const PAGES: u32 = 3000;
    const THREADS: usize = 32;
    let nginx = start(HOSTS);
    let url = |page: u32| format!("{}?{page}", nginx.url(page % HOSTS, SMALL.0));
    let links = |from: &str| {
        let page: u32 = from.split_once('?').unwrap().1.parse().unwrap();
        (2 * page + 1..PAGES).take(2).map(url)
    };
    let rate = |start: Instant| f64::from(PAGES) / start.elapsed().as_secs_f64();
    let ours = || {
        let builder = fetcher_for(&nginx).robots(false).host_delay(Duration::ZERO);
        let (fetcher, start) = (builder.threads(THREADS).build().unwrap(), Instant::now());
        let each = |from: String, page: Result<Page, Error>, frontier: &mut Frontier| {
            assert_eq!(page.unwrap().body.len(), SMALL.1);
            links(&from).for_each(|link| frontier.push(link));
        };
        fetcher.crawl([url(0)], each).unwrap();
        assert_eq!(fetcher.stats().fetched, u64::from(PAGES));
        rate(start)
    };
    let peer = || {
        let (client, start) = (reqwest(&nginx), Instant::now());
        let (found, frontier) = mpsc::channel();
        let (frontier, unclaimed) = (Mutex::new(frontier), Mutex::new(0..PAGES));
        found.send(url(0)).unwrap();
        on_threads(THREADS, || {
            while unclaimed.lock().unwrap().next().is_some() {
                let from = frontier.lock().unwrap().recv().unwrap();
                assert_eq!((client.get)(&from), SMALL.1);
                links(&from).for_each(|link| found.send(link).unwrap());
            }
        });
        rate(start)
    };
    let row = metric(
        "`crawl` of 3,000 linked pages on 1,000 hosts",
        "pages/s",
        Target::None,
    );
    let name = format!("{} on {THREADS} threads", reqwest(&nginx).name);
    compare(row, &name, 5, ours, peer);
}

/// Every other URL has a host of its own, which fills the robots.txt cache. The rest share one.
fn memory() {
    struct Empty;

    impl Protocol for Empty {
        fn fetch(&self, url: &Url) -> Result<Page, Error> {
            Ok(Page::new(url.clone(), Default::default(), ""))
        }

        fn enforces_deadline(&self) -> bool {
            true
        }
    }

    let peak_heap = |length: usize| {
        let builder = Fetcher::builder().route(|_| true, Empty);
        let fetcher = builder.host_delay(Duration::ZERO).build().unwrap();
        let urls = (0..length).map(|n| format!("empty://host{}/{n}", n * (n % 2)));
        let (mut pages, mut peak) = (0, 0);
        let each = |_, page: Result<Page, Error>| {
            pages += usize::from(page.is_ok());
            if pages % 10_000 == 0 {
                peak = heap_bytes().max(peak);
            }
        };
        fetcher.fetch_all(urls, each).unwrap();
        assert_eq!(pages, length);
        peak as f64 / f64::from(1 << 20)
    };
    let row = metric(
        "Peak heap of `fetch_all` over 1,000,000 URLs",
        "MiB",
        Target::Within(2.0),
    );
    compare(
        row,
        "the same over 200,000",
        1,
        || peak_heap(1_000_000),
        || peak_heap(200_000),
    );
}
