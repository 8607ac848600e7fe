//! The processing timeout, and the status that each failure gives.

use std::io::Read;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use hardstop::server::http::{Response, StatusCode, request::Parts};
use hardstop::server::{Body, Server, ServerBuilder, timeout_reply};
use hardstop::{Pool, Token};
use serde_json::json;

use crate::client::*;
use crate::support::*;

fn hasty() -> ServerBuilder {
    Server::builder().processing_timeout(30 * MS)
}

#[test]
fn there_is_no_deadline_by_default() {
    let handler = |_| ok(format!("{:?}", hardstop::deadline()));
    assert_eq!(get(&serve(Server::builder(), handler), "/").text(), "None");
}

#[test]
fn a_stopped_handler_gives_the_rest_reply_without_waiting_for_the_grace() {
    let server = serve(hasty().grace(HOUR), until_stopped);
    let reply = ends_after(30 * MS, || get(&server, "/"));
    let msg = "The request took too long to process.";
    let error = json!({"error": {"id": 422, "msg": msg, "message": "PROCESSING_TIMEOUT"}});
    assert_eq!((reply.status, reply.json()), (422, error));
    let stats = server.stats();
    assert_eq!((stats.requests, stats.timeouts, stats.stuck), (1, 1, 0));
}

#[test]
fn the_timeout_names_the_line_that_set_it() {
    let (builder, line) = (Server::builder().processing_timeout(100 * MS), line!());
    let (server, scopes) = watched(builder);
    let _client = Client::asking(&server, "/");
    let timeout = timeout(stop_of(&scopes.recv().unwrap()));
    let location = timeout.location();
    assert_eq!((location.file(), location.line()), (file!(), line));
    assert_eq!(timeout.budget(), 100 * MS);
}

#[test]
fn the_stop_reaches_sockets_helpers_and_loops() {
    let (sender, stops) = mpsc::channel();
    let builder = Server::builder().processing_timeout(200 * MS).grace(HOUR);
    let server = serve(builder, move |request| {
        let (near, _far) = connected();
        let spin = || -> Result<(), hardstop::Error> {
            loop {
                hardstop::check()?;
            }
        };
        sender.send(match request.uri().path() {
            "/socket" => timeout(hardstop::net::TcpStream::from_std(near)?.read(&mut [0])),
            "/helper" => timeout(hardstop::call(HOUR, spin).flatten()),
            _ => timeout(spin()),
        })?;
        Err("any error will do".into())
    });
    for path in ["/socket", "/helper", "/loop"] {
        assert_eq!(get(&server, path).status, 422);
        assert_eq!(stops.recv().unwrap().budget(), 200 * MS);
    }
}

#[test]
fn queueing_and_a_slow_sender_do_not_count() {
    let (server, gate) = gated(Server::builder().workers(1).processing_timeout(300 * MS));
    let mut slow = Client::sending(&server, "GET /slow HTTP/1.1\r\n");
    let mut stuck = Client::asking(&server, "/stuck");
    eventually(|| gate.arrivals() == 1);
    let mut queued = Client::asking(&server, "/queued");
    assert_eq!(stuck.reply().status, 422);
    thread::sleep(100 * MS);
    gate.open();
    slow.send("Host: a\r\n\r\n");
    assert_eq!(queued.reply().text(), "/queued");
    assert_eq!(slow.reply().text(), "/slow");
}

#[test]
fn the_scope_is_cancelled_when_the_response_ends() {
    let (sender, scopes) = mpsc::channel();
    let server = serve(Server::builder(), move |request| {
        sender.send(Token::inherit())?;
        echo(request)
    });
    let mut client = Client::to(&server);
    assert_eq!(client.get("/").status, 200);
    assert_eq!(cancelled(stop_of(&scopes.recv().unwrap())), None);
}

#[test]
fn a_response_within_the_grace_is_sent_as_it_is() {
    let server = serve(hasty().grace(HOUR), |request| {
        until_stopped(request).or_else(|_| ok("partial"))
    });
    let reply = get(&server, "/");
    assert_eq!((reply.status, reply.text()), (200, "partial"));
    assert_eq!(server.stats().timeouts, 1);
}

#[test]
fn the_server_answers_with_every_worker_stuck() {
    let builder = Server::builder().processing_timeout(200 * MS);
    let (server, gate) = gated(builder.grace(50 * MS).workers(3));
    ends_after(250 * MS, || {
        let clients = [(); 3].map(|()| Client::asking(&server, "/stuck"));
        assert_eq!(clients.map(|mut it| it.reply().status), [422; 3]);
    });
    let stats = server.stats();
    assert_eq!((stats.timeouts, stats.stuck, stats.workers), (3, 3, 3));
    gate.open();
    eventually(|| server.stats().stuck == 0);
    assert_eq!(server.stats().timeouts, 3);
}

#[test]
fn a_late_result_or_panic_is_logged_and_the_next_request_is_clean() {
    logged("");
    for (path, line) in [
        ("/response", "late response (418"),
        ("/error", "late error: \"too\\nlate\""),
        ("/panic", "panicked: overran"),
    ] {
        let gate = Gate::default();
        let held = gate.clone();
        let builder = Server::builder().processing_timeout(200 * MS);
        let server = serve(builder, move |request| {
            if request.uri().path() == "/next" {
                // The late handler returns while this request holds its connection.
                held.open();
                eventually(|| !logged(line).is_empty());
                return echo(request);
            }
            held.pass();
            match request.uri().path() {
                "/response" => Ok(Response::builder().status(418).body("late".into())?),
                "/error" => Err("too\nlate".into()),
                _ => panic!("overran"),
            }
        });
        let mut client = Client::to(&server);
        assert_eq!(client.get(path).status, 422);
        let next = client.get("/next");
        // Printing a panic can take longer than the budget.
        assert!(next.body == b"/next" || next.status == 422, "{next:?}");
        eventually(|| logged(line).len() == 1 && server.stats().stuck == 0);
        client.half_close();
        client.assert_closed();
    }
}

#[test]
fn a_handler_racing_its_timeout_gives_exactly_one_response() {
    let builder = Server::builder()
        .processing_timeout(MS)
        .grace(Duration::ZERO);
    let server = serve(builder, |request| {
        thread::sleep(MS * fastrand::u32(500..2500) / 1000);
        echo(request)
    });
    let mut client = Client::to(&server);
    for path in (0..300).map(|n| format!("/{n}")) {
        let reply = client.get(&path);
        assert!(reply.status == 422 || reply.text() == path, "{reply:?}");
    }
    client.half_close();
    client.assert_closed();
    eventually(|| server.stats().stuck == 0);
}

#[test]
fn on_timeout_chooses_by_request_even_with_every_worker_stuck() {
    let builder = Server::builder().processing_timeout(200 * MS).workers(2);
    let (server, gate) = gated(builder.on_timeout(|request| match request.uri.query() {
        Some("graphql") => timeout_reply::graphql(),
        _ => {
            let response = Response::builder().status(StatusCode::GATEWAY_TIMEOUT);
            response.body(Body::from_reader(&b"own"[..])).unwrap()
        }
    }));
    let graphql = get(&server, "/stuck?graphql");
    let expected = r#"{"errors":[{"message":"PROCESSING_TIMEOUT","extensions":{"classification":"ExecutionAborted"}}]}"#;
    assert_eq!((graphql.status, graphql.text()), (422, expected));
    let own = get(&server, "/stuck");
    assert_eq!((own.status, own.text()), (504, "own"));
    gate.open();
}

#[test]
fn an_on_timeout_that_panics_or_hangs_gives_the_default_reply() {
    let gate = Gate::default();
    let held = gate.clone();
    let builder = hasty().on_timeout(move |request| {
        assert_eq!(request.uri, "/hang");
        held.pass();
        timeout_reply::graphql()
    });
    let server = serve(builder, until_stopped);
    let mut client = Client::to(&server);
    for path in ["/panic", "/hang"] {
        assert_eq!(client.get(path).json()["error"]["id"], 422);
    }
    gate.open();
    assert_eq!(client.get("/panic").json()["error"]["id"], 422);
}

#[test]
fn slow_calls_of_on_timeout_do_not_hold_up_a_quick_one() {
    let gate = Gate::default();
    let held = gate.clone();
    let builder = hasty().on_timeout(move |request| {
        if request.uri == "/slow" {
            held.pass();
        }
        timeout_reply::graphql()
    });
    let server = serve(builder, until_stopped);
    let _slow: Vec<Client> = (0..40).map(|_| Client::asking(&server, "/slow")).collect();
    eventually(|| server.stats().timeouts == 40);
    assert!(get(&server, "/quick").json()["errors"].is_array());
    gate.open();
}

#[test]
fn a_timeout_reply_whose_drop_blocks_holds_up_nobody() {
    struct BlocksInDrop(Gate);
    impl Drop for BlocksInDrop {
        fn drop(&mut self) {
            self.0.pass();
        }
    }

    let gate = Gate::default();
    let held = gate.clone();
    let builder = hasty().on_timeout(move |_| {
        let mut reply = timeout_reply::graphql();
        let extension = std::sync::Arc::new(BlocksInDrop(held.clone()));
        reply.extensions_mut().insert(extension);
        reply
    });
    let server = serve(builder, until_stopped);
    for _ in 0..2 {
        assert!(get(&server, "/").json()["errors"].is_array());
    }
    gate.open();
}

#[test]
fn partial_graphql_data_stays_data() {
    let data = json!({"name": "\"},\"errors\":null,\"x\":{\"\n"});
    let sent = data.clone();
    let builder = Server::builder().processing_timeout(200 * MS).grace(HOUR);
    let server = serve(builder, move |request| {
        until_stopped(request).or_else(|_| timeout_reply::graphql_with_data(&sent))
    });
    let reply = get(&server, "/");
    assert_eq!((reply.status, &reply.json()["data"]), (422, &data));
    assert_eq!(reply.json()["errors"][0]["message"], "PROCESSING_TIMEOUT");
}

#[test]
fn other_failures_give_500_and_leak_nothing() {
    let server = serve(
        Server::builder().processing_timeout(HOUR),
        |request| match request.uri().path() {
            "/error" => Err("secret".into()),
            "/panic" => panic!("secret"),
            "/inner" => hardstop::with_timeout(MS, || until_stopped(request)),
            "/drop" => {
                let body = Body::from_reader(OnDrop(|| panic!("secret")));
                Ok(Response::builder().status(101).body(body)?)
            }
            _ => Ok(Response::builder().status(101).body("secret".into())?),
        },
    );
    let mut client = Client::to(&server);
    for path in ["/error", "/panic", "/inner", "/drop", "/interim"] {
        let reply = client.get(path);
        assert_eq!(reply.status, 500);
        assert_eq!(reply.text(), "Internal server error.\n");
    }
    assert_eq!(server.stats().timeouts, 0);
}

#[test]
fn saturated_gives_503() {
    let (pool, gate) = (Pool::new(1), Gate::default());
    let _task = pool.spawn(gate.work()).unwrap();
    let server = serve(Server::builder(), move |request| {
        pool.call(HOUR, || ()).map_err(std::io::Error::from)?;
        echo(request)
    });
    let reply = get(&server, "/");
    assert_eq!(
        (reply.status, reply.header("retry-after")),
        (503, Some("1"))
    );
    assert_eq!(server.stats().refusals, 1);
    gate.open();
}

#[test]
fn saturated_gives_503_behind_a_transparent_wrapper() {
    #[derive(Debug, thiserror::Error)]
    enum AppError {
        #[error(transparent)]
        Stop(#[from] hardstop::Error),
        #[error(transparent)]
        Io(#[from] std::io::Error),
    }

    let (pool, gate) = (Pool::new(1), Gate::default());
    let _task = pool.spawn(gate.work()).unwrap();
    let server = serve(Server::builder(), move |request| {
        let refusal = pool.call(HOUR, || ()).unwrap_err();
        match request.uri().path() {
            "/io" => Err(AppError::Io(refusal.into()).into()),
            _ => Err(AppError::Stop(refusal).into()),
        }
    });
    assert_eq!(["/", "/io"].map(|path| get(&server, path).status), [503; 2]);
    gate.open();
}

#[test]
fn each_request_gets_the_timeout_that_is_chosen_for_it() {
    let choose = |request: &Parts| match request.uri.path() {
        "/short" => Some(30 * MS),
        "/panic" => panic!("secret"),
        _ => None,
    };
    let (builder, line) = (hasty().processing_timeout_for(choose), line!());
    let builder = builder.grace(HOUR).on_timeout(|_| timeout_reply::graphql());
    let server = serve(builder, move |request| {
        if request.uri() == "/short" {
            let timeout = timeout(hardstop::sleep(HOUR));
            assert_eq!(
                (timeout.budget(), timeout.location().line()),
                (30 * MS, line)
            );
            return Err(timeout.into());
        }
        ok(hardstop::deadline().is_some().to_string())
    });
    let mut client = Client::to(&server);
    assert!(ends_after(30 * MS, || client.get("/short")).json()["errors"].is_array());
    assert_eq!(client.get("/panic").status, 500);
    assert_eq!(client.get("/endless").text(), "false");
    client.send("GET /endless HTTP/1.1\r\nHost: a\r\ngrpc-timeout: 1H\r\n\r\n");
    assert_eq!(client.reply().text(), "true");
}

#[test]
fn a_choice_of_timeout_that_blocks_holds_up_no_other_connection() {
    let gate = Gate::default();
    let held = gate.clone();
    let builder = Server::builder().processing_timeout_for(move |request| {
        if request.uri == "/slow" {
            held.pass();
        }
        Some(30 * MS)
    });
    let server = serve(builder, until_stopped);
    let mut slow = Client::asking(&server, "/slow");
    eventually(|| gate.arrivals() == 1);
    assert_eq!(get(&server, "/other").status, 422);
    let reply = ends_after(30 * MS, || {
        gate.open();
        slow.reply()
    });
    assert_eq!(reply.status, 422);
}
