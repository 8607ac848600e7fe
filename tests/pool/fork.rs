//! Pools, tasks and resolvers that a forked child inherits.

#![allow(unsafe_code)]

use std::io::{Read, Write};
use std::net::Ipv4Addr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::{process, thread};

use hardstop::net::Resolver;
use hardstop::{Pool, with_timeout};

use crate::support::*;

/// The child's id, or `None` in the child, which is killed if it hangs.
fn fork() -> Option<libc::pid_t> {
    // SAFETY: glibc and musl keep the allocator usable in the child, which uses little else.
    let child = unsafe { libc::fork() };
    assert!(child >= 0);
    if child == 0 {
        // SAFETY: it takes no pointer.
        unsafe { libc::alarm(PATIENCE.as_secs().try_into().unwrap()) };
    }
    (child != 0).then_some(child)
}

#[track_caller]
fn expect_success(child: libc::pid_t) {
    let mut status = -1;
    // SAFETY: `status` outlives the call.
    assert_eq!(unsafe { libc::waitpid(child, &raw mut status, 0) }, child);
    assert_eq!(status, 0);
}

#[track_caller]
fn in_a_child(body: impl FnOnce()) {
    let Some(child) = fork() else {
        let failed = catch_unwind(AssertUnwindSafe(body)).is_err();
        // SAFETY: it takes no pointer, and nothing of the test harness may run in the child.
        unsafe { libc::_exit(failed.into()) }
    };
    expect_success(child);
}

#[test]
fn a_full_pool_starts_afresh_and_its_tasks_fail_at_once() {
    in_own_process(|| {
        let pool = Pool::builder().max_threads(1).queue(1).build();
        let gate = Gate::default();
        let running = pool.spawn(gate.work()).unwrap();
        let queued = pool.spawn(process::id).unwrap();
        let mut tasks = Some((running, queued));
        eventually(|| gate.arrivals() == 1);
        in_a_child(|| {
            let (running, queued) = tasks.take().unwrap();
            assert_eq!((pool.stats().busy, pool.drain()), (0, Ok(())));
            assert_eq!(pool.call(HOUR, process::id), Ok(process::id()));
            timeout(pool.call(5 * MS, || hardstop::sleep(HOUR)));
            assert!(cancelled(queued.join()).unwrap().contains("forked"));
            running.cancel();
            running.detach();
        });
        gate.open();
        let (running, queued) = tasks.unwrap();
        assert_eq!((running.join(), queued.join()), (Ok(()), Ok(process::id())));
    });
}

#[test]
fn the_global_pool_works_through_a_reference_from_before_the_fork() {
    in_own_process(|| {
        let pool = Pool::global();
        pool.call(HOUR, || ()).unwrap();
        in_a_child(|| {
            assert_eq!(hardstop::call(HOUR, || 1), Ok(1));
            assert_eq!(pool.call(HOUR, || 2), Ok(2));
            assert_eq!(pool.stats().completed, 2);
            in_a_child(|| assert_eq!(pool.call(HOUR, || 3), Ok(3)));
        });
    });
}

#[test]
fn a_pool_that_was_shut_down_stays_so() {
    in_own_process(|| {
        let pool = Pool::new(1);
        pool.shutdown();
        in_a_child(|| _ = cancelled(pool.call(HOUR, || ())));
    });
}

/// Some of these forks come while another thread holds the pool's lock.
#[test]
fn a_pool_that_is_in_use_at_the_fork_works_in_the_child() {
    in_own_process(|| {
        let (pool, done) = (Pool::new(4), AtomicBool::new(false));
        thread::scope(|threads| {
            threads.spawn(|| {
                while !done.load(SeqCst) {
                    pool.call(HOUR, || ()).unwrap();
                }
            });
            let forks = catch_unwind(|| {
                for _ in 0..100 {
                    pool.call(HOUR, || ()).unwrap();
                    in_a_child(|| assert_eq!(pool.call(HOUR, || 7), Ok(7)));
                }
            });
            done.store(true, SeqCst);
            assert!(forks.is_ok());
        });
    });
}

#[test]
fn a_helper_that_forks_runs_none_of_the_parents_jobs_in_the_child() {
    in_own_process(|| {
        let pool = Pool::builder().max_threads(1).queue(1).build();
        let (gate, (mut reader, mut writer)) = (Gate::default(), std::io::pipe().unwrap());
        let wait = gate.work();
        let forks = pool.spawn(|| (wait(), fork()).1).unwrap();
        let writes = pool.spawn(move || writer.write_all(b"once")).unwrap();
        gate.open();
        expect_success(forks.join().unwrap().unwrap());
        writes.join().unwrap().unwrap();
        let mut written = String::new();
        reader.read_to_string(&mut written).unwrap();
        assert_eq!(written, "once");
    });
}

#[test]
fn a_name_that_the_parent_is_looking_up_is_looked_up_again() {
    in_own_process(|| {
        let (gate, parent) = (Gate::default(), process::id());
        let hangs = gate.clone();
        let resolver = Resolver::new(move |_| {
            if process::id() == parent {
                hangs.pass();
            }
            Ok(vec![Ipv4Addr::LOCALHOST.into()])
        });
        eventually(|| {
            timeout(with_timeout(5 * MS, || resolver.resolve("a.test", 80)));
            gate.arrivals() == 1
        });
        in_a_child(|| assert_eq!(resolver.resolve("a.test", 80).unwrap().len(), 1));
    });
}
