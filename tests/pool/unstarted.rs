//! Work that stops before it starts, with nobody waiting for it, is dropped at no other caller's cost.

use std::sync::{Arc, mpsc};
use std::thread;

use hardstop::{Pool, Token, with_timeout};

use crate::support::*;

struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

/// A pool with room for one queued job, whose only helper is held until the gate opens.
fn busy_pool() -> (Pool, Gate) {
    let pool = Pool::builder().max_threads(1).queue(1).build();
    let gate = Gate::default();
    pool.spawn(gate.work()).unwrap().detach();
    eventually(|| gate.arrivals() == 1);
    (pool, gate)
}

fn queue_and_stop(pool: &Pool, on_drop: impl FnMut() + Send + 'static) {
    let (token, owned) = (Token::root(), OnDrop(on_drop));
    let task = token.run(|| pool.spawn(move || drop(owned)));
    task.unwrap().detach();
    token.cancel();
}

#[test]
fn a_slow_drop_holds_up_a_drain_but_not_the_next_caller() {
    let ((pool, helper), slow) = (busy_pool(), Gate::default());
    let gate = slow.clone();
    queue_and_stop(&pool, move || gate.pass());
    timeout(ends_after(20 * MS, || pool.call(20 * MS, || ())));
    helper.open();
    eventually(|| slow.arrivals() == 1 && pool.stats().busy == 0);
    timeout(with_timeout(20 * MS, || pool.drain()));
    slow.open();
    assert_eq!(with_timeout(PATIENCE, || pool.drain()), Ok(()));
}

#[test]
fn the_drop_is_outside_the_next_callers_thread_and_scope() {
    let ((pool, helper), (report, reports)) = (busy_pool(), mpsc::channel());
    queue_and_stop(&pool, move || {
        let _ = report.send((thread::current().id(), hardstop::deadline()));
    });
    let next = with_timeout(HOUR, || pool.spawn(|| 7)).unwrap();
    let (dropper, deadline) = reports.recv_timeout(PATIENCE).unwrap();
    assert_eq!(deadline, None);
    assert_ne!(dropper, thread::current().id());
    helper.open();
    assert_eq!(next.join(), Ok(7));
}

#[test]
fn work_does_not_pile_up_behind_a_drop_that_never_ends() {
    let ((pool, helper), slow) = (busy_pool(), Gate::default());
    let (gate, counted) = (slow.clone(), Arc::new(()));
    queue_and_stop(&pool, move || gate.pass());
    unless_hung(PATIENCE, || {
        for _ in 0..3000 {
            let counted = counted.clone();
            queue_and_stop(&pool, move || _ = &counted);
        }
    });
    assert!(Arc::strong_count(&counted) < 1100);
    slow.open();
    helper.open();
    assert_eq!(with_timeout(PATIENCE, || pool.drain()), Ok(()));
    assert_eq!(Arc::strong_count(&counted), 1);
}

#[test]
fn stats_do_not_count_it_as_queued() {
    let (pool, helper) = busy_pool();
    queue_and_stop(&pool, || ());
    let stats = pool.stats();
    assert_eq!((stats.queued, stats.cancelled), (0, 1));
    helper.open();
}

#[test]
fn a_task_is_not_joined_before_its_work_has_been_dropped() {
    let (pool, helper) = busy_pool();
    for _ in 0..200 {
        let (token, counted) = (Token::root(), Arc::new(()));
        let owned = counted.clone();
        let task = token.run(|| pool.spawn(move || drop(owned))).unwrap();
        token.cancel();
        assert_eq!(pool.stats().queued, 0);
        cancelled(task.join());
        assert_eq!(Arc::strong_count(&counted), 1);
    }
    helper.open();
}
