//! A forked child has working scopes of its own, and leaves its parent's calls alone.

#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

mod support;

use std::io::{Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc;
use std::thread;

use hardstop::net::TcpStream;
use hardstop::{Error, Lease, Token, call, check, interrupt, interrupt_with, sleep, with_timeout};
use support::*;

/// Runs `body` in a forked child, and asserts that it neither panics nor hangs there.
#[track_caller]
fn in_forked_child(body: impl FnOnce()) {
    // SAFETY: the child runs only `body`, and leaves by `_exit`. No call takes a pointer but
    // `waitpid`, which writes one int.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(PATIENCE.as_secs() as u32);
            libc::_exit(catch_unwind(AssertUnwindSafe(body)).is_err().into());
        }
        let mut status = -1;
        assert_eq!(libc::waitpid(child, &raw mut status, 0), child);
        assert_eq!(status, 0, "the child failed");
    }
}

/// Never reads the clock, so only a watchdog can end it.
fn spin_until(stopped: impl Fn() -> Result<(), Error>) -> Result<(), Error> {
    loop {
        stopped()?;
        thread::yield_now();
    }
}

fn every_kind_of_stop_works() {
    timeout(with_timeout(MS, || spin_until(check)));
    let token = Token::root().child_with_timeout(MS);
    timeout(spin_until(|| token.check()));
    assert_eq!(call(HOUR, || 7), Ok(7));
    let (wake, woken) = mpsc::channel();
    let hooked = || interrupt_with(move || _ = wake.send(()), || woken.recv());
    timeout(with_timeout(MS, hooked));
    cuts_a_read();
}

fn cuts_a_read() {
    let (mut near, _far) = connected();
    timeout(with_timeout(MS, || interrupt(|| near.read(&mut [0]))));
}

#[test]
fn a_scope_in_a_thread_local_destructor_keeps_its_deadline_in_a_child() {
    struct ForksAtExit;

    impl Drop for ForksAtExit {
        fn drop(&mut self) {
            let (near, _far) = connected();
            let mut stream = TcpStream::from_std(near).unwrap();
            let read = || _ = timeout(stream.read(&mut [0]));
            with_timeout(200 * MS, || in_forked_child(read));
        }
    }

    thread_local!(static FORKS: ForksAtExit = const { ForksAtExit });
    in_own_process(|| {
        // Destructors run in reverse, so this one follows the crate's.
        let exits = thread::spawn(|| FORKS.with(|_| check()));
        exits.join().unwrap().unwrap();
    });
}

#[test]
fn new_scopes_work_in_a_child_and_in_its_child() {
    in_own_process(|| {
        every_kind_of_stop_works();
        in_forked_child(|| {
            every_kind_of_stop_works();
            in_forked_child(every_kind_of_stop_works);
        });
        every_kind_of_stop_works();
    });
}

#[test]
fn inherited_deadlines_fire_in_the_child() {
    in_own_process(|| {
        let leaf = Token::root().child_with_timeout(200 * MS).child().child();
        in_forked_child(|| drop(timeout(spin_until(|| leaf.check()))));
        let lease = Lease::new(200 * MS);
        in_forked_child(|| drop(timeout(lease.token().run(|| sleep(HOUR)))));
        with_timeout(200 * MS, || {
            in_forked_child(|| drop(timeout(spin_until(check))))
        });
        Token::root().child_with_timeout(200 * MS).run(|| {
            (0..100).for_each(|_| drop(check()));
            in_forked_child(|| drop(timeout(spin_until(check))));
        });
    });
}

#[test]
fn a_cancel_in_the_child_does_not_reset_a_read_in_the_parent() {
    in_own_process(|| {
        let ((near, mut far), token) = (connected(), Token::root());
        let mut near = TcpStream::from_std(near).unwrap();
        thread::scope(|threads| {
            let reader = threads.spawn(|| token.run(|| near.read(&mut [0])));
            thread::sleep(100 * MS);
            in_forked_child(|| token.cancel());
            far.write_all(b"x").unwrap();
            assert_eq!(reader.join().unwrap().unwrap(), 1);
        });
    });
}

#[test]
fn a_child_that_is_forked_among_busy_threads_has_working_scopes() {
    in_own_process(|| {
        let is_over = AtomicBool::new(false);
        thread::scope(|threads| {
            for _ in 0..2 {
                threads.spawn(|| {
                    while !is_over.load(Relaxed) {
                        drop(Token::root().child_with_timeout(MS / 10));
                        let _ = call(MS / 20, || sleep(HOUR));
                    }
                });
            }
            let forks = || (0..50).for_each(|_| in_forked_child(every_kind_of_stop_works));
            let outcome = catch_unwind(forks);
            is_over.store(true, Relaxed);
            outcome.unwrap();
        });
    });
}

#[test]
fn the_parents_waiters_hold_no_place_in_the_childs_queues() {
    in_own_process(|| {
        let semaphore = hardstop::sync::Semaphore::new(0);
        thread::scope(|threads| {
            threads.spawn(|| drop(with_timeout(PATIENCE, || semaphore.acquire()).unwrap()));
            eventually(|| format!("{semaphore:?}").contains("waiters: 1"));
            // This takes the queue's own lock, so the waiter has let go of it before the fork.
            timeout(with_timeout(100 * MS, || semaphore.acquire()));
            in_forked_child(|| {
                semaphore.add_permits(1);
                assert!(semaphore.acquire().is_ok());
            });
            semaphore.add_permits(1);
        });
    });
}

#[test]
fn a_child_that_is_forked_inside_interrupt_can_use_it_itself() {
    in_own_process(|| {
        let forks = || in_forked_child(|| (0..5).for_each(|_| cuts_a_read()));
        with_timeout(HOUR, || interrupt(forks)).unwrap();
    });
}

/// Some of these forks come while another thread holds the lock of `root` or of `middle`.
#[test]
fn a_token_that_other_threads_are_using_works_in_the_child_or_fails_at_once() {
    in_own_process(|| {
        let (root, is_over) = (Token::root(), AtomicBool::new(false));
        let middle = root.child();
        let (leaf, sibling) = (middle.child().child(), root.child().child());
        let works_or_fails = |token: &Token| {
            let napped = token.run(|| with_timeout(MS, || sleep(HOUR)));
            match napped.unwrap_err() {
                Error::Timeout(_) => assert!(!token.is_stopped()),
                stop => assert!(stop.to_string().contains("fork"), "{stop}"),
            }
        };
        let in_child = || {
            for token in [&leaf, &sibling, &root] {
                works_or_fails(token);
            }
            // No scope may be left live where a cancel from above could no longer reach it.
            root.cancel();
            assert!(leaf.is_stopped() && sibling.is_stopped());
        };
        thread::scope(|threads| {
            for parent in [&root, &middle] {
                threads.spawn(|| {
                    while !is_over.load(Relaxed) {
                        drop(parent.child().child());
                    }
                });
            }
            let outcome = catch_unwind(|| (0..100).for_each(|_| in_forked_child(in_child)));
            is_over.store(true, Relaxed);
            outcome.unwrap();
        });
    });
}
