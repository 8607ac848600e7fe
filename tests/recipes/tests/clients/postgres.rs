//! The PostgreSQL and r2d2 recipes.

use ::postgres::{Client, NoTls, Transaction};
use hardstop::interrupt;
use r2d2_postgres::PostgresConnectionManager;
use recipes::{checkout, postgres_config, transaction};

use crate::servers::{Frozen, Server};
use crate::unmodified::Libpq;
use crate::*;

const SLEEP: &str = "SELECT pg_sleep(60)";

fn connect(server: &Server) -> Outcome<Client> {
    let config = postgres_config(&server.url)?;
    Ok(interrupt(|| config.connect(NoTls))??)
}

fn pool(server: &Server, size: u32) -> r2d2::Pool<PostgresConnectionManager<NoTls>> {
    let manager = PostgresConnectionManager::new(postgres_config(&server.url).unwrap(), NoTls);
    r2d2::Pool::builder().max_size(size).build(manager).unwrap()
}

fn run(client: &mut Client, sql: &str) -> Outcome<()> {
    Ok(interrupt(|| client.batch_execute(sql))??)
}

fn number(client: &mut Client, sql: &str) -> i32 {
    client.query_one(sql, &[]).unwrap().get(0)
}

fn backend(client: &mut Client) -> i32 {
    number(client, "SELECT pg_backend_pid()")
}

fn is_anyone_asleep(observer: &mut Client) -> bool {
    let sql = "SELECT count(*)::int FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
    number(observer, sql) > 0
}

#[test]
fn the_options_of_the_url_are_kept() {
    let config = postgres_config("host=db options='-c search_path=shop'").unwrap();
    let options = config.get_options().unwrap();
    assert!(options.starts_with("-c search_path=shop -c client_connection_check_interval"));
}

#[test]
fn a_query_on_a_borrowed_client_ends_on_the_server_too() {
    let server = Server::postgres();
    let [mut client, mut observer] = [(); 2].map(|()| connect(&server).unwrap());
    with_timeout(HOUR, || run(&mut client, "SELECT 1")).unwrap();
    cancel_when(
        || is_anyone_asleep(&mut observer),
        || run(&mut client, SLEEP),
    );
    assert!(client.is_closed());
    eventually(|| !is_anyone_asleep(&mut observer));

    // Each client's runtime has tokio's socket pair for signals in its set, which they all share.
    let mut next = connect(&server).unwrap();
    times_out(|| run(&mut next, SLEEP));
    eventually(|| !is_anyone_asleep(&mut observer));

    let option = "options=-c%20client_connection_check_interval%3D100ms";
    let libpq = Libpq::connect(&format!("{}?{option}", server.url));
    assert!(libpq.is_ok());
    let sleep = || Ok(interrupt(|| libpq.execute(SLEEP))?);
    cancel_when(|| is_anyone_asleep(&mut observer), sleep);
    assert!(!libpq.is_ok());
    eventually(|| !is_anyone_asleep(&mut observer));
}

#[test]
fn a_transaction_that_is_stopped_leaves_no_row_and_no_lock() {
    let server = Server::postgres();
    let [mut client, mut observer] = [(); 2].map(|()| connect(&server).unwrap());
    run(&mut client, "CREATE TABLE orders (id int PRIMARY KEY)").unwrap();
    let insert = |it: &mut Transaction| it.batch_execute("INSERT INTO orders VALUES (1)");

    let hang = |it: &mut Transaction| insert(it).and_then(|()| it.batch_execute(SLEEP));
    cancel_when(
        || is_anyone_asleep(&mut observer),
        || transaction(&mut client, hang),
    );

    // A stop between statements cuts nothing, so only the check keeps this one from committing.
    let (mut client, token) = (connect(&server).unwrap(), Token::root());
    let stop_last = |it: &mut Transaction| insert(it).map(|()| token.cancel());
    stop_behind(token.run(|| transaction(&mut client, stop_last)));

    // The key would be refused if a row had stayed, and would wait if a lock had.
    with_timeout(PATIENCE, || transaction(&mut observer, insert)).unwrap();
    assert_eq!(number(&mut observer, "SELECT count(*)::int FROM orders"), 1);
}

#[test]
fn frozen_backends_are_left_on_time_and_get_no_further_connection() {
    let server = Server::postgres();
    let mut clients = [(); 20].map(|()| connect(&server).unwrap());
    let backends = clients.each_mut().map(|it| Frozen::new(backend(it)));
    thread::scope(|threads| {
        for client in &mut clients {
            threads.spawn(|| times_out(|| transaction(client, |_| Ok(()))));
        }
    });
    drop(backends);
    // The server accepts in order, so this connection is logged after any other.
    connect(&server).unwrap();
    assert_eq!(server.log().matches("connection received").count(), 21);

    let _frozen = server.freeze();
    times_out(|| connect(&server));
}

#[test]
fn a_pool_replaces_what_was_cut_and_its_checkout_is_bounded() {
    let server = Server::postgres();
    let pool = pool(&server, 3);
    let take_all = || [(); 3].map(|()| checkout(&pool).unwrap());

    let mut held = take_all();
    times_out(|| checkout(&pool));
    times_out(|| run(&mut held[0], SLEEP));
    drop(held);

    let backends = take_all().map(|mut it| Frozen::new(backend(&mut it)));
    let acceptor = server.freeze();
    times_out(|| checkout(&pool));
    drop((acceptor, backends));
    for mut client in take_all() {
        run(&mut client, "SELECT 1").unwrap();
    }
}

#[test]
fn a_thousand_deadlines_near_a_pooled_querys_end_hit_no_other_job() {
    let server = Server::postgres();
    // With one connection, the other job always gets the one that the deadline was on.
    let pool = pool(&server, 1);
    let query = "SELECT pg_sleep(0.001)";
    let (mut budget, mut timeouts) = (2 * MS, 0);
    for _ in 0..1000 {
        let mut client = checkout(&pool).unwrap();
        let outcome = with_timeout(budget, || run(&mut client, query));
        drop(client);
        // The budget follows the query's end, however busy the machine is.
        if outcome.is_ok() {
            budget = budget.mul_f64(0.95);
        } else {
            stop_behind(outcome);
            (budget, timeouts) = (budget.mul_f64(1.05), timeouts + 1);
        }
        run(&mut checkout(&pool).unwrap(), query).unwrap();
    }
    assert!((300..700).contains(&timeouts), "{timeouts} timeouts");
}
