//! The same four routes on each server. They run in this process until it exits.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{mem, thread};

use axum::body::Bytes;
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use hardstop::server::{Server, ServerBuilder, http::Response};
use tower_http::timeout::TimeoutLayer;

use crate::measure::FAR;

pub(super) const LARGE: usize = 1 << 20;
const NAP: Duration = Duration::from_millis(10);
const HELLO: &str = "Hello, world!";
static PAGE: [u8; LARGE] = [b'x'; LARGE];

pub(super) fn hardstop() -> SocketAddr {
    serve(Server::builder().processing_timeout(FAR))
}

pub(super) fn hardstop_choosing_timeouts() -> SocketAddr {
    serve(
        Server::builder()
            .processing_timeout_for(|head| (head.uri.path() != "/events").then_some(FAR)),
    )
}

fn serve(builder: ServerBuilder) -> SocketAddr {
    let server = builder.serve("127.0.0.1:0", |request| {
        let response = Response::builder().header("content-type", "text/plain; charset=utf-8");
        Ok(response.body(match request.uri().path() {
            "/download" => PAGE[..].into(),
            "/upload" => request.body().len().to_string().into(),
            "/sleep" => {
                thread::sleep(NAP);
                HELLO.into()
            }
            _ => HELLO.into(),
        })?)
    });
    mem::ManuallyDrop::new(server.unwrap()).local_addr()
}

/// Its blocking handler goes to `spawn_blocking`, as tokio requires.
pub(super) fn axum() -> SocketAddr {
    let sleep = async || {
        let nap = tokio::task::spawn_blocking(|| thread::sleep(NAP));
        nap.await.map(|()| HELLO).unwrap()
    };
    let status = StatusCode::UNPROCESSABLE_ENTITY;
    let routes = axum::Router::new()
        .route("/", get(async || HELLO))
        .route("/download", get(async || &PAGE[..]))
        .route("/upload", post(async |body: Bytes| body.len().to_string()))
        .route("/sleep", get(sleep))
        .layer(TimeoutLayer::with_status_code(status, FAR));
    let runtime = Box::leak(Box::new(tokio::runtime::Runtime::new().unwrap()));
    let _entered = runtime.enter();
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap();
    let listener = socket.listen(4096).unwrap();
    let listener = listener.tap_io(|stream| stream.set_nodelay(true).unwrap());
    runtime.spawn(axum::serve(listener, routes).into_future());
    address
}

/// It has no timeout to set.
pub(super) fn tiny_http(threads: usize) -> SocketAddr {
    let server = Arc::new(tiny_http::Server::http("127.0.0.1:0").unwrap());
    for _ in 0..threads {
        let server = server.clone();
        thread::spawn(move || {
            for request in server.incoming_requests() {
                if request.url() == "/sleep" {
                    thread::sleep(NAP);
                }
                let response = tiny_http::Response::from_string(HELLO);
                // wrk leaves with requests under way.
                let _ = request.respond(response);
            }
        });
    }
    server.server_addr().to_ip().unwrap()
}
