//! Helpers, their limits and their tasks.

mod drain;
#[cfg(target_os = "linux")]
mod fork;
#[cfg(target_os = "linux")]
mod interrupting;
mod memory;
mod nested;
mod sharing;
#[cfg(feature = "tracing")]
mod spans;
mod stuck;
#[path = "../support/mod.rs"]
mod support;
mod unstarted;

use std::panic::catch_unwind;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use hardstop::testing::Clock;
use hardstop::{Error, Pool, Token, check, deadline, sleep, with_timeout};
use support::*;

/// Makes a call whose work is sure to have started when its second runs out.
fn time_out<T: Send + 'static>(
    pool: &Pool,
    key: &str,
    gate: &Gate,
    then: impl FnOnce() -> T + Send + 'static,
) {
    let (clock, gate) = (Clock::new(), gate.clone());
    let result = clock.clone().run(|| {
        pool.call_keyed(key, SECOND, move || {
            clock.advance(SECOND);
            gate.pass();
            then()
        })
    });
    assert_eq!(timeout(result).budget(), SECOND);
}

#[test]
fn a_call_runs_on_a_named_helper_that_is_reused() {
    let pool = Pool::builder().name("scribe").stack_size(256 << 10).build();
    assert_eq!(pool.stats().threads, 0);
    let helpers = [(); 2].map(|()| pool.call(HOUR, thread::current).unwrap());
    assert_eq!(
        (helpers[0].id(), helpers[0].name()),
        (helpers[1].id(), Some("scribe"))
    );
    let stats = pool.stats();
    assert_eq!((stats.threads, stats.busy, stats.completed), (1, 0, 2));
}

#[test]
fn the_caller_leaves_on_time_and_the_error_names_its_line() {
    let gate = Gate::default();
    let line = line!() + 1;
    let call = || hardstop::call(20 * MS, gate.work());
    let timeout = timeout(ends_after(20 * MS, call));
    assert_eq!(
        (timeout.location().file(), timeout.location().line()),
        (file!(), line)
    );
    gate.open();
}

#[test]
fn a_stuck_helper_keeps_its_place_until_it_returns() {
    let (pool, gate) = (Pool::new(1), Gate::default());
    time_out(&pool, "a", &gate, || ());
    assert_eq!(saturated(pool.call(HOUR, || ())), 1);
    let stats = pool.stats();
    assert_eq!((stats.threads, stats.busy, stats.stuck), (1, 1, 1));
    assert_eq!(
        (stats.completed, stats.timed_out, stats.rejected),
        (0, 1, 1)
    );

    gate.open();
    eventually(|| pool.stats().busy == 0);
    assert_eq!((pool.stats().stuck, pool.call(HOUR, || 7)), (0, Ok(7)));
}

#[test]
fn back_to_back_calls_on_a_pool_of_one_are_never_refused() {
    let pool = Pool::new(1);
    for number in 0..10_000 {
        assert_eq!(pool.call(HOUR, move || number), Ok(number));
        assert_eq!(pool.spawn(move || number).unwrap().join(), Ok(number));
    }
}

#[test]
fn a_helper_that_was_just_stopped_gets_a_moment_to_return() {
    let (pool, gate) = (Pool::new(1), Gate::default());
    let task = pool.spawn(gate.work()).unwrap();
    eventually(|| gate.arrivals() == 1);
    ends_after(MS, || {
        drop(task);
        saturated(pool.call(HOUR, || ()))
    });
    gate.open();
}

#[test]
fn the_work_runs_under_a_child_of_the_callers_scope() {
    let (pool, token) = (Pool::new(2), Token::root());
    with_timeout(HOUR, || {
        assert_eq!(pool.call(2 * HOUR, deadline), Ok(deadline()))
    });

    let (sender, seen) = mpsc::channel();
    let canceller = token.clone();
    let work = move || {
        canceller.cancel_with("enough");
        sender.send(sleep(HOUR)).unwrap();
    };
    assert_eq!(
        cancelled(token.run(|| pool.call(HOUR, work))).unwrap(),
        "enough"
    );
    cancelled(seen.recv().unwrap());
}

#[test]
fn work_that_returns_because_it_was_stopped_is_not_a_success() {
    let pool = Pool::new(64);
    for _ in 0..50 {
        timeout(pool.call(Duration::from_micros(200), || while check().is_ok() {}));
    }
}

#[test]
fn work_under_a_stopped_scope_never_starts() {
    let pool = Pool::new(1);
    timeout(pool.call(Duration::ZERO, || unreachable!()));
    timeout(with_timeout(Duration::ZERO, || {
        pool.spawn(|| unreachable!())
    }));
    assert_eq!((pool.stats().threads, pool.stats().timed_out), (0, 2));
}

#[test]
fn a_late_value_is_dropped_on_the_helper() {
    struct Tells(mpsc::Sender<thread::Thread>);

    impl Drop for Tells {
        fn drop(&mut self) {
            self.0.send(thread::current()).unwrap();
        }
    }

    let (pool, gate, (sender, dropped_on)) = (Pool::new(1), Gate::default(), mpsc::channel());
    time_out(&pool, "a", &gate, || Tells(sender));
    gate.open();
    assert_eq!(dropped_on.recv().unwrap().name(), Some("hardstop-helper"));
}

#[test]
fn a_panic_resumes_in_the_caller_and_the_helper_lives_on() {
    let pool = Pool::new(1);
    let payload = catch_unwind(|| pool.call(HOUR, || std::panic::panic_any(7_u8))).unwrap_err();
    assert_eq!(payload.downcast_ref(), Some(&7_u8));
    assert_eq!(pool.call(HOUR, || 1), Ok(1));
}

#[test]
fn a_panic_after_the_caller_left_is_logged_and_counted() {
    logged("");
    let (pool, gate) = (Pool::new(2), Gate::default());
    time_out(&pool, "a", &gate, || panic!("late\nand planned"));
    pool.spawn(|| panic!("detached and planned"))
        .unwrap()
        .detach();
    gate.open();
    eventually(|| pool.stats().late_panics == 2 && pool.stats().busy == 0);
    assert_eq!(logged(r"late\nand planned").len(), 1);
    assert_eq!(logged("detached and planned").len(), 1);
}

#[test]
fn one_dead_key_cannot_take_the_pool() {
    let (pool, gate) = (Pool::new(32), Gate::default());
    (0..4).for_each(|_| time_out(&pool, "dead", &gate, || ()));
    let refused = pool.call_keyed("dead", HOUR, || ());
    assert!(
        refused
            .clone()
            .unwrap_err()
            .to_string()
            .contains("max_stuck_per_key")
    );
    assert_eq!(saturated(refused), 4);
    assert_eq!(pool.call_keyed("live", HOUR, || 1), Ok(1));

    gate.open();
    eventually(|| pool.stats().stuck == 0);
    assert_eq!(pool.call_keyed("dead", HOUR, || 2), Ok(2));
}

#[test]
fn max_per_key_counts_calls_that_are_still_on_time() {
    let (pool, gate) = (Pool::builder().max_per_key(1).build(), Gate::default());
    thread::scope(|threads| {
        threads.spawn(|| pool.call_keyed("a", HOUR, gate.work()).unwrap());
        eventually(|| gate.arrivals() == 1);
        assert_eq!(saturated(pool.call_keyed("a", HOUR, || ())), 1);
        assert_eq!(pool.call_keyed("b", HOUR, || ()), Ok(()));
        gate.open();
    });
    assert_eq!(pool.call_keyed("a", HOUR, || ()), Ok(()));
}

#[test]
fn the_queue_is_bounded_and_in_order() {
    let (pool, gate) = (
        Pool::builder().max_threads(1).queue(3).build(),
        Gate::default(),
    );
    let (sender, order) = mpsc::channel();
    pool.spawn(gate.work()).unwrap().detach();
    for number in 0..3 {
        let sender = sender.clone();
        pool.spawn(move || sender.send(number)).unwrap().detach();
    }
    saturated(pool.spawn(|| ()));
    assert_eq!(pool.stats().queued, 3);
    gate.open();
    assert_eq!(order.iter().take(3).collect::<Vec<_>>(), [0, 1, 2]);
}

#[test]
fn work_that_expires_in_the_queue_never_starts_and_frees_its_place() {
    let (pool, gate) = (
        Pool::builder().max_threads(1).queue(1).build(),
        Gate::default(),
    );
    let started = Arc::new(AtomicBool::new(false));
    let work = || {
        let started = started.clone();
        move || started.store(true, SeqCst)
    };
    pool.spawn(gate.work()).unwrap().detach();
    timeout(ends_after(10 * MS, || pool.call(10 * MS, work())));

    let clock = Clock::new();
    let unwatched = clock
        .run(|| with_timeout(SECOND, || pool.spawn(work())))
        .unwrap();
    clock.advance(SECOND);
    let last = pool.spawn(|| 7).unwrap();
    gate.open();
    assert_eq!(last.join(), Ok(7));
    timeout(unwatched.join());
    assert!(!started.load(SeqCst));
    assert_eq!((Arc::strong_count(&started), pool.stats().stuck), (1, 0));
}

#[test]
fn a_stopped_task_anywhere_in_the_queue_makes_room() {
    let (pool, gate) = (
        Pool::builder().max_threads(1).queue(2).build(),
        Gate::default(),
    );
    let token = Token::root();
    pool.spawn(gate.work()).unwrap().detach();
    pool.spawn(|| ()).unwrap().detach();
    token
        .run(|| pool.spawn(|| unreachable!()))
        .unwrap()
        .detach();
    saturated(pool.spawn(|| ()));
    token.cancel();
    let task = pool.spawn(|| 7).unwrap();
    gate.open();
    assert_eq!(task.join(), Ok(7));
}

#[test]
fn a_queued_call_is_refused_if_its_key_has_become_stuck() {
    let pool = Pool::builder()
        .max_threads(2)
        .queue(1)
        .max_stuck_per_key(1)
        .build();
    let (dead, other, token) = (Gate::default(), Gate::default(), Token::root());
    pool.spawn(other.work()).unwrap().detach();
    thread::scope(|threads| {
        let first = threads.spawn(|| token.run(|| pool.call_keyed("a", HOUR, dead.work())));
        eventually(|| dead.arrivals() == 1);
        let queued = threads.spawn(|| pool.call_keyed("a", HOUR, dead.work()));
        eventually(|| pool.stats().queued == 1);
        token.cancel();
        cancelled(first.join().unwrap());
        other.open();
        assert_eq!(saturated(queued.join().unwrap()), 1);
    });
    dead.open();
}

#[test]
fn a_stopped_wait_has_no_effect_on_the_task() {
    let (pool, gate) = (Pool::new(1), Gate::default());
    let work = gate.work();
    let task = pool.spawn(|| (work(), check())).unwrap();
    timeout(with_timeout(5 * MS, || task.wait()));
    assert_eq!((task.is_finished(), pool.stats().stuck), (false, 0));
    gate.open();
    assert_eq!((task.wait(), task.is_finished()), (Ok(()), true));
    timeout(with_timeout(Duration::ZERO, || task.wait()));
    task.cancel();
    assert_eq!(task.join(), Ok(((), Ok(()))));
}

#[test]
fn dropping_a_task_cancels_it_and_detaching_does_not() {
    let (pool, gate, (sender, seen)) = (Pool::new(2), Gate::default(), mpsc::channel());
    let [dropped, detached] = ["dropped", "detached"].map(|name| {
        let (work, sender) = (gate.work(), sender.clone());
        pool.spawn(move || (work(), sender.send((name, check().is_ok()))))
            .unwrap()
    });
    eventually(|| gate.arrivals() == 2);
    drop(dropped);
    detached.detach();
    assert_eq!(pool.stats().stuck, 1);
    gate.open();
    let mut seen: Vec<_> = seen.iter().take(2).collect();
    seen.sort();
    assert_eq!(seen, [("detached", true), ("dropped", false)]);
}

#[test]
fn joining_a_cancelled_task_does_not_wait_for_stuck_work() {
    let gate = Gate::default();
    let task = Pool::new(1).spawn(gate.work()).unwrap();
    eventually(|| gate.arrivals() == 1);
    task.cancel();
    cancelled(task.join());
    gate.open();
}

#[test]
fn shutdown_cancels_running_and_queued_work_and_later_calls() {
    let (pool, gate) = (
        Pool::builder().max_threads(1).queue(1).build(),
        Gate::default(),
    );
    thread::scope(|threads| {
        let running = threads.spawn(|| pool.call(HOUR, gate.work()));
        eventually(|| gate.arrivals() == 1);
        let queued = pool.spawn(|| unreachable!()).unwrap();
        pool.shutdown();
        assert!(
            cancelled(running.join().unwrap())
                .unwrap()
                .contains("shut down")
        );
        cancelled::<(), Error>(queued.join());
    });
    cancelled(pool.call(HOUR, || ()));
    gate.open();
    eventually(|| pool.stats().threads == 0);
    assert_eq!(pool.stats().cancelled, 3);
}

#[test]
fn idle_helpers_exit_and_new_ones_come_on_demand() {
    let pool = Pool::builder()
        .max_threads(1)
        .idle_timeout(Duration::from_micros(50))
        .build();
    for round in 0..300 {
        assert_eq!(pool.call(HOUR, move || round), Ok(round));
        thread::sleep(Duration::from_micros(round));
    }
    eventually(|| pool.stats().threads == 0);
}

#[test]
fn a_zero_limit_is_a_panic_at_construction() {
    let builders = [
        Pool::builder().max_threads(0),
        Pool::builder().max_per_key(0),
        Pool::builder().max_stuck_per_key(0),
    ];
    for builder in builders {
        let payload = catch_unwind(|| builder.build()).unwrap_err();
        assert!(
            payload
                .downcast_ref::<&str>()
                .unwrap()
                .contains("at least 1")
        );
    }
}
