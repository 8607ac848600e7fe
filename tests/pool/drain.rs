//! Waiting for a pool to empty.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use hardstop::{Pool, shield, sleep, with_timeout};

use crate::support::*;

#[test]
fn an_empty_pool_is_drained_at_once_unless_the_scope_has_stopped() {
    let pool = Pool::new(1);
    assert_eq!(pool.drain(), Ok(()));
    timeout(with_timeout(Duration::ZERO, || pool.drain()));
}

#[test]
fn a_drain_waits_for_queued_work_and_leaves_the_pool_open() {
    let pool = Pool::builder().max_threads(2).queue(20).build();
    let work = || pool.spawn(|| thread::sleep(MS)).unwrap();
    let tasks = [(); 20].map(|()| work());
    assert_eq!(with_timeout(PATIENCE, || pool.drain()), Ok(()));
    assert!(tasks.iter().all(|task| task.is_finished()));
    assert_eq!(pool.call(HOUR, || 7), Ok(7));
}

#[test]
fn after_a_shutdown_a_drain_waits_for_clean_up_and_late_values() {
    let (pool, started, value) = (Pool::new(1), Gate::default(), Arc::new(()));
    started.open();
    let (start, late_value) = (started.work(), value.clone());
    let work = move || {
        start();
        cancelled(sleep(HOUR));
        shield(|| sleep(20 * MS)).unwrap();
        late_value
    };
    pool.spawn(work).unwrap().detach();
    eventually(|| started.arrivals() == 1);
    ends_after(20 * MS, || {
        pool.shutdown();
        assert_eq!(with_timeout(PATIENCE, || pool.drain()), Ok(()));
    });
    assert_eq!(Arc::strong_count(&value), 1);
}

#[test]
fn a_stuck_helper_holds_a_drain_only_until_its_deadline() {
    let (pool, gate) = (Pool::new(1), Gate::default());
    crate::time_out(&pool, "a", &gate, || ());
    let drain = || with_timeout(20 * MS, || pool.drain());
    timeout(ends_after(20 * MS, drain));
    thread::scope(|threads| {
        for _ in 0..3 {
            threads.spawn(|| with_timeout(PATIENCE, || pool.drain()).unwrap());
        }
        gate.open();
    });
}

#[test]
fn a_drain_follows_a_task_that_respawns_itself() {
    fn respawn(pool: Pool, left: u32) {
        if left > 0 {
            let next = pool.clone();
            let work = move || respawn(next, left - 1);
            pool.spawn(work).unwrap().detach();
        }
    }

    let pool = Pool::new(200);
    respawn(pool.clone(), 200);
    assert_eq!(with_timeout(PATIENCE, || pool.drain()), Ok(()));
    assert_eq!(pool.stats().completed, 200);
}

#[test]
fn a_job_that_drains_its_own_pool_fails_at_once() {
    let pool = Pool::new(2);
    let own = pool.clone();
    let reason = cancelled(pool.call(PATIENCE, move || own.drain()).unwrap());
    assert!(reason.unwrap().contains("its own pool"));
    assert_eq!(pool.call(PATIENCE, || Pool::new(1).drain()), Ok(Ok(())));
}

#[test]
fn the_global_pool_is_the_one_behind_call_and_shuts_down_like_any_other() {
    in_own_process(|| {
        hardstop::call(HOUR, || ()).unwrap();
        let pool = Pool::global();
        assert_eq!(pool.stats().completed, 1);
        pool.spawn(|| sleep(HOUR)).unwrap().detach();
        pool.shutdown();
        assert_eq!(with_timeout(PATIENCE, || pool.drain()), Ok(()));
        cancelled(hardstop::call(HOUR, || ()));
    });
}
