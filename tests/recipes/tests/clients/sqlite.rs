//! The SQLite recipe.

use std::time::Instant;

use recipes::sqlite;
use rusqlite::Connection;

use crate::servers::Folder;
use crate::*;

fn number(connection: &mut Connection, sql: &str) -> rusqlite::Result<i64> {
    connection.query_row(sql, [], |row| row.get(0))
}

#[test]
fn an_endless_query_is_interrupted_and_the_connection_works_afterwards() {
    const ENDLESS: &str = "WITH RECURSIVE n(i) AS (VALUES(1) UNION ALL SELECT i + 1 FROM n) \
        SELECT count(*) FROM n";
    let mut connection = Connection::open_in_memory().unwrap();
    times_out(|| sqlite(&mut connection, |it| number(it, ENDLESS)));
    assert_eq!(number(&mut connection, "SELECT 6"), Ok(6));

    // SQLite forgets an interrupt that comes before the statement.
    let token = Token::root();
    let begins_late = |connection: &mut Connection| {
        token.cancel();
        thread::sleep(20 * MS);
        number(connection, ENDLESS)
    };
    stop_behind(token.run(|| sqlite(&mut connection, begins_late)));
    assert_eq!(number(&mut connection, "SELECT 7"), Ok(7));
}

#[test]
fn a_wait_for_the_write_lock_ends_by_a_stop_or_by_the_lock() {
    let folder = Folder::new();
    let [holder, mut waiter] = [(); 2].map(|()| Connection::open(folder.0.join("db")).unwrap());
    let hold = "CREATE TABLE orders (id); BEGIN IMMEDIATE";
    holder.execute_batch(hold).unwrap();
    let insert = |it: &mut Connection| it.execute("INSERT INTO orders VALUES (1)", []);

    let start = Instant::now();
    times_out(|| sqlite(&mut waiter, insert));
    assert!(
        start.elapsed() < 5 * SECOND,
        "it waited out the busy timeout"
    );

    let holder = thread::spawn(move || {
        thread::sleep(50 * MS);
        holder.execute_batch("COMMIT")
    });
    assert_eq!(
        with_timeout(HOUR, || sqlite(&mut waiter, insert)).unwrap(),
        1
    );
    holder.join().unwrap().unwrap();
}
