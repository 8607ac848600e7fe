//! Saying what is stuck, and the limits that stuck work counts against.

use std::sync::mpsc;

use hardstop::testing::Clock;
use hardstop::{Pool, Token, with_timeout};

use crate::support::*;
use crate::time_out;

#[test]
fn stuck_calls_give_their_line_key_and_time_with_the_oldest_first() {
    let (pool, gate, clock) = (Pool::new(4), Gate::default(), Clock::new());
    let line = line!() + 1;
    let keyed = || pool.spawn_keyed("a\nb", gate.work());
    let unkeyed = || pool.spawn(gate.work());
    let _tasks = clock.run(|| {
        [
            with_timeout(3 * SECOND, unkeyed).unwrap(),
            with_timeout(SECOND, keyed).unwrap(),
            with_timeout(HOUR, unkeyed).unwrap(),
        ]
    });
    eventually(|| gate.arrivals() == 3);
    assert!(pool.stuck().is_empty());

    clock.advance(5 * SECOND);
    let stuck = pool.stuck();
    let seen = stuck.iter().map(|call| {
        assert_eq!(call.location().file(), file!());
        (call.location().line(), call.key(), call.overdue())
    });
    let expected = [
        (line, Some("a\nb"), 4 * SECOND),
        (line + 1, None, 2 * SECOND),
    ];
    assert_eq!(seen.collect::<Vec<_>>(), expected);
    let text = stuck[0].to_string();
    assert!(text.contains(r#"for key "a\nb", 4s overdue"#), "{text}");

    gate.open();
    with_timeout(PATIENCE, || pool.drain()).unwrap();
    assert!(pool.stuck().is_empty());
    assert_eq!((pool.stats().timed_out, pool.stats().completed), (2, 1));
}

#[test]
fn a_call_names_its_own_line_and_not_that_of_the_deadline() {
    in_own_process(|| {
        let (gate, token) = (Gate::default(), Token::root());
        let (canceller, stick) = (token.clone(), gate.work());
        let work = move || (canceller.cancel(), stick());
        let line = line!() + 1;
        cancelled(token.run(|| hardstop::call(HOUR, work)));
        std::thread::sleep(5 * MS);
        let [call] = &Pool::global().stuck()[..] else {
            panic!("expected one stuck call");
        };
        assert_eq!(call.location().line(), line);
        assert!((5 * MS..PATIENCE).contains(&call.overdue()));
    });
}

#[test]
fn a_detached_task_that_has_stopped_counts_as_stuck() {
    let (pool, gate, token) = (Pool::new(1), Gate::default(), Token::root());
    token.run(|| pool.spawn(gate.work())).unwrap().detach();
    eventually(|| gate.arrivals() == 1);
    token.cancel();
    assert_eq!((pool.stats().stuck, pool.stuck().len()), (1, 1));
    gate.open();
}

#[cfg(target_os = "linux")]
#[test]
fn a_stuck_call_names_the_peer_that_it_waits_on_and_is_not_disturbed() {
    use std::io::{Read, Write};

    let (pool, (mut near, mut far)) = (Pool::new(1), connected());
    let (address, gate) = (near.peer_addr().unwrap().to_string(), Gate::default());
    let (sender, read) = mpsc::channel();
    time_out(&pool, "a", &gate, move || sender.send(near.read(&mut [0])));
    gate.open();
    eventually(|| {
        let waiting_on = pool.stuck()[0].waiting_on().map(str::to_owned);
        waiting_on.is_some_and(|text| text.contains(&address))
    });
    far.write_all(b"x").unwrap();
    assert_eq!(read.recv().unwrap().unwrap(), 1);
}

#[test]
fn a_key_that_stays_busy_recovers_when_its_stuck_calls_return() {
    let pool = Pool::builder().max_stuck_per_key(2).build();
    let (busy, dead) = (Gate::default(), Gate::default());
    let on_time = pool.spawn_keyed("a", busy.work()).unwrap();
    time_out(&pool, "a", &dead, || ());
    time_out(&pool, "a", &dead, || ());
    assert_eq!(saturated(pool.call_keyed("a", HOUR, || ())), 2);

    dead.open();
    eventually(|| pool.stats().stuck == 0);
    assert_eq!(pool.call_keyed("a", HOUR, || 7), Ok(7));
    assert!(!on_time.is_finished());
    busy.open();
}

#[test]
fn spawned_tasks_count_against_max_per_key() {
    let (pool, gate) = (Pool::builder().max_per_key(1).build(), Gate::default());
    let task = pool.spawn_keyed("a", gate.work()).unwrap();
    assert_eq!(saturated(pool.spawn_keyed("a", || ())), 1);
    assert_eq!(pool.spawn_keyed("b", || 7).unwrap().join(), Ok(7));
    gate.open();
    task.join().unwrap();
    assert_eq!(pool.spawn_keyed("a", || 8).unwrap().join(), Ok(8));
}

#[test]
fn detached_tasks_for_one_dead_key_cannot_take_the_pool() {
    let (pool, gate) = (Pool::new(32), Gate::default());
    for number in 1..=4 {
        let token = Token::root();
        let task = token.run(|| pool.spawn_keyed("dead", gate.work()));
        task.unwrap().detach();
        eventually(|| gate.arrivals() == number);
        token.cancel();
    }
    assert_eq!(saturated(pool.spawn_keyed("dead", || ())), 4);
    gate.open();
}

#[test]
fn a_queued_task_is_refused_if_a_detached_one_has_made_its_key_stuck() {
    let pool = Pool::builder().max_threads(2).queue(1);
    let pool = pool.max_stuck_per_key(1).build();
    let (dead, other, token) = (Gate::default(), Gate::default(), Token::root());
    pool.spawn(other.work()).unwrap().detach();
    let first = token.run(|| pool.spawn_keyed("a", dead.work()));
    first.unwrap().detach();
    let queued = pool.spawn_keyed("a", || ()).unwrap();
    eventually(|| dead.arrivals() == 1);
    token.cancel();
    other.open();
    assert_eq!(saturated(queued.join()), 1);
    dead.open();
}

#[test]
fn the_first_refusal_that_stuck_helpers_cause_is_logged_with_the_call() {
    logged("");
    let pool = Pool::builder().name("quiet-then-stuck").max_threads(1);
    let (pool, gate, token) = (pool.build(), Gate::default(), Token::root());
    let line = line!() + 1;
    let task = token.run(|| pool.spawn_keyed("printer", gate.work()));
    task.unwrap().detach();
    eventually(|| gate.arrivals() == 1);
    saturated(pool.call(HOUR, || ()));
    assert!(logged("quiet-then-stuck").is_empty(), "it is only busy");

    token.cancel();
    for _ in 0..100 {
        saturated(pool.call(HOUR, || ()));
    }
    let [warning] = &logged("quiet-then-stuck")[..] else {
        panic!("expected one warning");
    };
    let place = format!("{}:{line}:", file!());
    assert!(
        warning.contains(&place) && warning.contains("\"printer\""),
        "{warning}"
    );
    gate.open();
}

#[test]
fn a_refusal_for_a_key_names_a_call_of_that_key() {
    logged("");
    let pool = Pool::builder().name("two-dead-keys").max_stuck_per_key(1);
    let (pool, gate) = (pool.build(), Gate::default());
    time_out(&pool, "older", &gate, || ());
    time_out(&pool, "newer", &gate, || ());
    saturated(pool.call_keyed("newer", HOUR, || ()));
    let warnings = logged("two-dead-keys");
    assert!(warnings[0].contains("\"newer\""), "{warnings:?}");
    gate.open();
}

#[test]
fn stopped_tasks_in_a_long_queue_each_make_room_for_one_more() {
    const QUEUE: usize = 5000;
    let pool = Pool::builder().max_threads(1).queue(QUEUE).build();
    let (gate, (sender, ran)) = (Gate::default(), mpsc::channel());
    pool.spawn(gate.work()).unwrap().detach();
    let enqueue = |number: usize| {
        let (token, sender) = (Token::root(), sender.clone());
        let task = token.run(|| pool.spawn(move || sender.send(number)));
        task.unwrap().detach();
        token
    };
    let tokens: Vec<Token> = (0..QUEUE).map(enqueue).collect();
    for (number, token) in tokens.iter().rev().enumerate() {
        token.cancel();
        enqueue(QUEUE + number);
        saturated(pool.spawn(|| ()));
    }
    gate.open();
    assert!(ran.iter().take(QUEUE).eq(QUEUE..2 * QUEUE));
}
