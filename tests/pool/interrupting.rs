//! Pools that cut what a stopped job waits on.

use std::io::{ErrorKind, Read, Write};
use std::sync::mpsc;
use std::time::Duration;

use hardstop::{Error, Pool, Token, with_timeout};

use crate::support::*;

fn interrupting(max_threads: usize) -> Pool {
    let pool = Pool::builder().max_threads(max_threads);
    pool.interrupt(true).build()
}

#[test]
fn calls_to_a_mute_peer_leave_no_helper_stuck() {
    let pool = interrupting(100);
    let mut peers = Vec::new();
    for _ in 0..100 {
        let (mut near, far) = connected();
        peers.push(far);
        timeout(pool.call(2 * MS, move || near.read(&mut [0])));
    }
    assert_eq!(with_timeout(PATIENCE, || pool.drain()), Ok(()));
    assert_eq!((pool.stats().timed_out, pool.stats().stuck), (100, 0));
}

#[test]
fn a_detached_task_is_cut_with_nobody_calling_the_pool() {
    let (pool, token, (mut near, mut far)) = (interrupting(1), Token::root(), connected());
    let (sender, read) = mpsc::channel();
    let work = move || {
        near.write_all(b"?").unwrap();
        sender.send(near.read(&mut [0]))
    };
    token.run(|| pool.spawn(work)).unwrap().detach();
    far.read_exact(&mut [0]).unwrap();
    token.cancel();
    assert!(read.recv_timeout(PATIENCE).unwrap().is_err());
    let reset = far.read(&mut [0]).unwrap_err();
    assert_eq!(reset.kind(), ErrorKind::ConnectionReset);
}

#[test]
fn a_shutdown_cuts_running_work_so_that_a_drain_ends() {
    let (pool, (mut near, mut far)) = (interrupting(1), connected());
    let work = move || near.write_all(b"?").and_then(|()| near.read(&mut [0]));
    pool.spawn(work).unwrap().detach();
    far.read_exact(&mut [0]).unwrap();
    pool.shutdown();
    assert_eq!(with_timeout(PATIENCE, || pool.drain()), Ok(()));
}

#[test]
fn the_caller_leaves_work_that_cannot_be_cut() {
    let (pool, gate) = (interrupting(1), Gate::default());
    crate::time_out(&pool, "a", &gate, || ());
    assert!(matches!(pool.call(HOUR, || ()), Err(Error::Saturated(_))));
    assert_eq!(pool.stuck().len(), 1);
    gate.open();
}

#[test]
fn work_that_is_on_time_keeps_its_value_its_panic_and_its_connection() {
    let (pool, (mut near, mut far)) = (interrupting(1), connected());
    far.write_all(b"ab").unwrap();
    let work = move || near.read_exact(&mut [0]).map(|()| near);
    let mut near = pool.call(HOUR, work).unwrap().unwrap();
    let panics = || pool.call(HOUR, || std::panic::panic_any(7_u8));
    let payload = std::panic::catch_unwind(panics).unwrap_err();
    assert_eq!(payload.downcast_ref(), Some(&7_u8));
    near.read_exact(&mut [0]).unwrap();
}

#[test]
fn by_default_abandoned_work_is_left_to_finish() {
    let (pool, gate, (mut near, mut far)) = (Pool::new(1), Gate::default(), connected());
    let (sender, read) = mpsc::channel();
    crate::time_out(&pool, "a", &gate, move || sender.send(near.read(&mut [0])));
    gate.open();
    assert!(read.recv_timeout(Duration::from_millis(50)).is_err());
    far.write_all(b"x").unwrap();
    assert_eq!(read.recv().unwrap().unwrap(), 1);
}
