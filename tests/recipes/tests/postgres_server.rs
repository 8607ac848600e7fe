//! The PostgreSQL recipe against the server that `.ci/postgres` starts.

#[path = "../../support/mod.rs"]
mod support;

use std::{env, thread};

use hardstop::{Token, with_timeout};
use postgres::Client;
use postgres::error::SqlState;
use recipes::{postgres_connect, postgres_query};
use support::*;

fn connect() -> Client {
    let config = env::var("HARDSTOP_TEST_POSTGRES").expect("run this through .ci/postgres");
    postgres_connect(config.parse().unwrap()).unwrap()
}

fn backend(client: &mut Client) -> i32 {
    client
        .query_one("SELECT pg_backend_pid()", &[])
        .unwrap()
        .get(0)
}

#[test]
fn a_query_that_ends_in_time_gives_the_connection_back() {
    let (mut client, pid) = with_timeout(HOUR, || postgres_query(connect(), backend)).unwrap();
    assert_eq!(backend(&mut client), pid);
}

#[test]
fn a_sleep_is_cancelled_on_the_server_and_its_connection_is_discarded() {
    let (mut client, mut observer, token) = (connect(), connect(), Token::root());
    let pid = backend(&mut client);
    let mut waits_for = || {
        let sql = "SELECT wait_event FROM pg_stat_activity WHERE pid = $1";
        let row = observer.query_opt(sql, &[&pid]).unwrap();
        row.map(|row| row.get::<_, Option<String>>(0).unwrap_or_default())
    };
    let (report, reports) = std::sync::mpsc::channel();
    let sleep = move |client: &mut Client| report.send(client.batch_execute("SELECT pg_sleep(60)"));
    thread::scope(|threads| {
        let query = threads.spawn(|| token.run(|| postgres_query(client, sleep)));
        eventually(|| waits_for().as_deref() == Some("PgSleep"));
        token.cancel();
        cancelled(query.join().unwrap());
    });
    let error = reports.recv_timeout(PATIENCE).unwrap().unwrap_err();
    assert_eq!(error.code(), Some(&SqlState::QUERY_CANCELED));
    eventually(|| waits_for().is_none());
}

#[test]
fn a_deadline_bounds_a_query() {
    let (client, sleep) = (connect(), |it: &mut Client| {
        it.batch_execute("SELECT pg_sleep(60)")
    });
    timeout(ends_after(100 * MS, || {
        with_timeout(100 * MS, || postgres_query(client, sleep))
    }));
}
