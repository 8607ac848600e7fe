//! A route planner behind a processing timeout of 200 ms.
//!
//! ```text
//! cargo run --example planner --features server [ADDRESS]
//! curl 'localhost:8080/plan?stops=7'
//! curl 'localhost:8080/plan?stops=30'
//! curl localhost:8080/graphql -d '{"query":"{ plan(stops: 30) { km route } }"}'
//! ```
//!
//! The search is exact, so a tour of 30 stops never ends in time. The REST path then gives the
//! timeout reply, and the GraphQL-style path gives it with the best tour so far.

use std::sync::Mutex;
use std::time::Duration;

use hardstop::server::http::{Method, Request, Response, StatusCode};
use hardstop::server::{Body, BoxError, Server, timeout_reply};
use serde_json::{Value, json};

const MAX_STOPS: usize = 100;

fn main() -> Result<(), BoxError> {
    let address = std::env::args().nth(1);
    let server = Server::builder()
        .processing_timeout(Duration::from_millis(200))
        .on_timeout(|request| match request.uri.path() {
            "/graphql" => timeout_reply::graphql(),
            _ => timeout_reply::rest(),
        })
        .serve(address.as_deref().unwrap_or("127.0.0.1:8080"), route)?;
    println!("listening on http://{}", server.local_addr());

    let running = hardstop::Token::root();
    let on_interrupt = running.clone();
    ctrlc::set_handler(move || on_interrupt.cancel())?;
    running.run(|| server.wait());
    server.shutdown(Duration::from_secs(1));
    Ok(())
}

fn route(request: Request<Vec<u8>>) -> Result<Response<Body>, BoxError> {
    match (request.method(), request.uri().path()) {
        (&Method::GET, "/plan") => rest(request.uri().query().unwrap_or("")),
        (&Method::POST, "/graphql") => graphql(request.body()),
        _ => {
            let error = json!({"error": "try GET /plan or POST /graphql"});
            reply(StatusCode::NOT_FOUND, error)
        }
    }
}

fn rest(query: &str) -> Result<Response<Body>, BoxError> {
    let stops = query.split('&').find_map(|it| it.strip_prefix("stops="));
    let Some(search) = stops.and_then(Search::new) else {
        let error = format!("give ?stops=N, from 2 to {MAX_STOPS}");
        return reply(StatusCode::BAD_REQUEST, json!({"error": error}));
    };
    // Past the deadline, this error becomes the timeout reply.
    search.run()?;
    reply(StatusCode::OK, search.best())
}

/// It stands in for a GraphQL library, and reads only the argument of `plan(stops: N)`.
fn graphql(body: &[u8]) -> Result<Response<Body>, BoxError> {
    let body: Value = serde_json::from_slice(body).unwrap_or_default();
    let query = body["query"].as_str().unwrap_or("");
    let after_name = query.split_once("plan(stops:");
    let argument = after_name.and_then(|(_, rest)| rest.split_once(')'));
    let Some(search) = argument.and_then(|(stops, _)| Search::new(stops)) else {
        let message = format!("ask for plan(stops: N), from 2 to {MAX_STOPS}");
        return reply(
            StatusCode::BAD_REQUEST,
            json!({"errors": [{"message": message}]}),
        );
    };
    let outcome = search.run();
    let data = json!({"plan": search.best()});
    match outcome {
        Ok(()) => reply(StatusCode::OK, json!({"data": data})),
        Err(hardstop::Error::Timeout(_)) => timeout_reply::graphql_with_data(data),
        Err(other) => Err(other.into()),
    }
}

fn reply(status: StatusCode, body: Value) -> Result<Response<Body>, BoxError> {
    let response = Response::builder().status(status);
    let response = response.header("content-type", "application/json");
    Ok(response.body(body.to_string().into())?)
}

/// The shortest round trip from stop 0 through all the others.
struct Search {
    stops: usize,
    best: Mutex<(f64, Vec<usize>)>,
}

impl Search {
    fn new(stops: &str) -> Option<Search> {
        let stops = stops.trim().parse().ok()?;
        let best = Mutex::new((f64::INFINITY, Vec::new()));
        (2..=MAX_STOPS)
            .contains(&stops)
            .then_some(Search { stops, best })
    }

    /// One sub-search for each first hop. They inherit the request's scope.
    fn run(&self) -> Result<(), hardstop::Error> {
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        let from = |first| self.extend(&mut vec![0, first], km(0, first));
        hardstop::thread::try_map(1..self.stops, threads, from).map(drop)
    }

    fn extend(&self, route: &mut Vec<usize>, so_far: f64) -> Result<(), hardstop::Error> {
        hardstop::check()?;
        let here = route[route.len() - 1];
        let at_least = so_far + km(here, 0);
        let mut best = self.best.lock().unwrap();
        if at_least >= best.0 {
            return Ok(());
        }
        if route.len() == self.stops {
            *best = (at_least, route.clone());
        }
        drop(best);
        let mut unvisited: Vec<usize> = (1..self.stops).filter(|it| !route.contains(it)).collect();
        unvisited.sort_by(|&one, &other| km(here, one).total_cmp(&km(here, other)));
        for next in unvisited {
            route.push(next);
            self.extend(route, so_far + km(here, next))?;
            route.pop();
        }
        Ok(())
    }

    fn best(&self) -> Value {
        match &*self.best.lock().unwrap() {
            (_, route) if route.is_empty() => Value::Null,
            (km, route) => json!({"km": km.round(), "route": route}),
        }
    }
}

/// The stops are scattered over a square of about 100 km.
fn km(from: usize, to: usize) -> f64 {
    let place = |stop: usize| ((stop * 37 % 101) as f64, (stop * stop * 53 % 103) as f64);
    let (from, to) = (place(from), place(to));
    (from.0 - to.0).hypot(from.1 - to.1)
}
