//! The Redis recipes.

use std::thread;

use ::redis::{Client, Commands, Connection, cmd};
use recipes::{cache_helpers, cached, redis, take_job};

use crate::servers::Server;
use crate::*;

fn client(server: &Server) -> Client {
    Client::open(server.url.as_str()).unwrap()
}

fn is_anyone_blocked(observer: &mut Connection) -> bool {
    let info: String = cmd("INFO").arg("clients").query(observer).unwrap();
    !info.contains("blocked_clients:0")
}

#[test]
fn a_frozen_server_is_left_on_time_and_its_late_reply_answers_nobody() {
    let server = Server::redis();
    let (client, mut slot) = (client(&server), None);
    let values = [("a", 1), ("b", 2)];
    redis(&client, &mut slot, |it| it.mset::<_, _, ()>(&values)).unwrap();
    let mut get = |key| redis(&client, &mut slot, |it| it.get::<_, u8>(key));

    let frozen = server.freeze();
    // The first has a connection, and the second must make one.
    for _ in 0..2 {
        let message = times_out(|| get("a"));
        let (_, address) = server.url.split_once('@').unwrap();
        assert!(
            message.contains(&format!("waiting on {address}")),
            "{message}"
        );
    }
    drop(frozen);
    assert_eq!(with_timeout(HOUR, || get("b")).unwrap(), 2);
}

#[test]
fn a_blocking_pop_that_was_cut_takes_no_later_job() {
    let server = Server::redis();
    let client = client(&server);
    let [mut observer, mut worker] = [(); 2].map(|()| client.get_connection().unwrap());
    let pop = || Ok(hardstop::interrupt(|| worker.blpop::<_, ()>("jobs", 0.0))??);
    cancel_when(|| is_anyone_blocked(&mut observer), pop);
    eventually(|| !is_anyone_blocked(&mut observer));
    assert!(worker.ping::<()>().is_err());

    observer.rpush::<_, _, ()>("jobs", "later").unwrap();
    assert_eq!(redis(&client, &mut None, take_job).unwrap(), "later");
}

#[test]
fn a_job_that_is_taken_as_the_scope_stops_can_be_recovered() {
    let server = Server::redis();
    let (client, token) = (client(&server), Token::root());
    let mut observer = client.get_connection().unwrap();
    observer.rpush::<_, _, ()>("jobs", "unlucky").unwrap();
    let just_too_late = |connection: &mut Connection| {
        let job = take_job(connection);
        token.cancel();
        job
    };
    stop_behind(token.run(|| redis(&client, &mut None, just_too_late)));
    let taken: Vec<String> = observer.lrange("jobs:taken", 0, -1).unwrap();
    assert_eq!(taken, ["unlucky"]);
}

#[test]
fn a_thousand_calls_to_a_frozen_server_leave_no_helper_stuck() {
    let server = Server::redis();
    let (client, helpers) = (client(&server), cache_helpers());
    redis(&client, &mut None, |it| it.set::<_, _, ()>("key", "value")).unwrap();

    // Once its backlog is full, the calls wait to connect and no longer to read.
    let frozen = server.freeze();
    let call = || {
        let get = || stop_behind(with_timeout(10 * MS, || cached(&helpers, &client, "key")));
        // On a busy machine the callers can get ahead of the cuts.
        eventually(|| matches!(get(), Error::Timeout(_)));
    };
    thread::scope(|threads| {
        for _ in 0..10 {
            threads.spawn(|| (0..100).for_each(|_| call()));
        }
    });
    with_timeout(PATIENCE, || helpers.drain()).unwrap();
    assert!(helpers.stuck().is_empty());

    drop(frozen);
    eventually(|| cached(&helpers, &client, "key").is_ok_and(|it| it.unwrap() == "value"));
}
