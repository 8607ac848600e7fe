//! Our own server, with handlers that overrun and panic, and the fetcher that calls it.

use std::error::Error;
use std::net::Ipv4Addr;
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use hardstop::fetch::{self, Fetcher};
use hardstop::net::Resolver;
use hardstop::server::http::{Request, Response};
use hardstop::server::{Body, Server};

use crate::bound::bounded;
use crate::{LOST, World, planned_panic};

const PROCESSING: Duration = Duration::from_millis(4);
const HANDLERS: [&str; 5] = [
    "prompt",
    "waits",
    "overruns",
    "panics",
    "overruns-and-panics",
];

pub(crate) struct Site {
    server: Server,
    pub(crate) fetcher: Fetcher,
}

impl Site {
    pub(crate) fn start() -> Site {
        let server = Server::builder()
            .processing_timeout(PROCESSING)
            .grace(PROCESSING / 2);
        let loopback = Resolver::new(|_| Ok(vec![Ipv4Addr::LOCALHOST.into()]));
        let fetcher = Fetcher::builder()
            .allow_private_addresses(true)
            .robots(false);
        Site {
            server: server.serve("127.0.0.1:0", handle).unwrap(),
            fetcher: fetcher.resolver(loopback).build().unwrap(),
        }
    }

    pub(crate) fn stop(self) {
        self.server.shutdown(LOST);
        println!("{:?}\n{:?}", self.server.stats(), self.fetcher.stats());
    }
}

/// Answers `/HANDLER/ID` with `ID`, if at all.
fn handle(request: Request<Vec<u8>>) -> Result<Response<Body>, Box<dyn Error + Send + Sync>> {
    let (handler, id) = request.uri().path()[1..].split_once('/').ok_or("no id")?;
    if handler == "waits" {
        hardstop::sleep(Duration::MAX)?;
    }
    if handler.starts_with("overruns") {
        thread::sleep(PROCESSING * 3 / 2);
    }
    if handler.ends_with("panics") {
        planned_panic();
    }
    Ok(Response::new(id.to_owned().into()))
}

pub(crate) fn request(world: &World, rng: &mut Rng) {
    let (handler, id) = (
        HANDLERS[rng.usize(..HANDLERS.len())],
        rng.u64(..).to_string(),
    );
    let url = format!("http://{}/{handler}/{id}", world.site.server.local_addr());
    let start = Instant::now();
    let check = |page: fetch::Page| match page.status.as_u16() {
        200 => assert_eq!(page.body, id.as_bytes()),
        422 => assert!(start.elapsed() >= PROCESSING, "early"),
        status => assert!(
            status == 500 && handler.ends_with("panics"),
            "{handler}: {status}"
        ),
    };
    if rng.bool() {
        return check(world.site.fetcher.fetch(&url).unwrap());
    }
    bounded(world, rng, |bound, _| {
        world
            .site
            .fetcher
            .fetch(&url)
            .map_or_else(|stop| bound.explains(&stop), check);
    });
}
