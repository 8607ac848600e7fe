//! What the crate costs, by counting and not by timing: allocations, threads and wake-ups.

#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::{Read, Write};
use std::time::Duration;
use std::{fs, thread};

use hardstop::net::TcpStream;
use hardstop::{Pool, Token, check, remaining, stats, with_timeout};
use support::*;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
    static BYTES: Cell<isize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        BYTES.set(BYTES.get() + layout.size().cast_signed());
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        BYTES.set(BYTES.get() - layout.size().cast_signed());
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn our_threads() -> Vec<String> {
    let mut names = thread_names();
    names.retain(|name| name.starts_with("hardstop-"));
    names.sort();
    names
}

/// How often the kernel has put the watchdog to sleep, once it is asleep.
fn watchdog_sleeps() -> u64 {
    let status = fs::read_dir("/proc/self/task").unwrap().find_map(|task| {
        let status = fs::read_to_string(task.ok()?.path().join("status")).ok()?;
        (status.contains("hardstop-watchd") && status.contains("S (sleeping)")).then_some(status)
    });
    let field = |line: &str| {
        line.strip_prefix("voluntary_ctxt_switches:")?
            .trim()
            .parse()
            .ok()
    };
    status.map_or(0, |status| status.lines().find_map(field).unwrap())
}

#[test]
fn arming_checking_and_a_ready_read_allocate_nothing() {
    let (near, mut far) = connected();
    let mut stream = TcpStream::from_std(near).unwrap();
    far.write_all(&[0; 2000]).unwrap();
    stream.peek(&mut [0]).unwrap();
    let token = Token::root();
    let mut request = || {
        with_timeout(2 * HOUR, || {
            with_timeout(HOUR, || {
                (
                    check().unwrap(),
                    remaining().unwrap(),
                    stream.read(&mut [0]).unwrap(),
                )
            })
        })
    };
    token.run(&mut request);
    let before = ALLOCATIONS.get();
    for _ in 0..900 {
        request();
        token.run(&mut request);
    }
    assert_eq!(ALLOCATIONS.get(), before);
}

#[test]
fn a_pending_token_takes_at_most_128_bytes_and_gives_them_back() {
    in_own_process(|| {
        const TOKENS: isize = 1_000_000;
        let root = Token::root();
        let before = BYTES.get();
        let tokens: Vec<Token> = (0..TOKENS).map(|_| root.child_with_timeout(HOUR)).collect();
        assert!(BYTES.get() - before <= 128 * TOKENS);
        drop(tokens);
        assert!(BYTES.get() - before < 16 << 10);
    });
}

#[test]
fn a_long_lived_parent_keeps_nothing_of_its_children() {
    let root = Token::root();
    let request = || root.child().run(|| Token::root().run(check)).unwrap();
    request();
    let before = BYTES.get();
    (0..10_000).for_each(|_| request());
    assert!(BYTES.get() - before < 1024);
}

#[test]
fn no_thread_exists_before_it_is_needed_and_one_serves_every_deadline() {
    in_own_process(|| {
        let (pool, root) = (Pool::new(8), Token::root());
        with_timeout(Duration::MAX, || root.child().run(check)).unwrap();
        with_timeout(Duration::ZERO, check).unwrap_err();
        root.child().cancel();
        hardstop::net::resolve("127.0.0.1", 80).unwrap();
        assert_eq!(thread_names().len(), 2, "the harness and this test");

        let _pending: Vec<Token> = (1..1000).map(|n| root.child_with_timeout(n * MS)).collect();
        pool.call(HOUR, || ()).unwrap();
        eventually(|| our_threads() == ["hardstop-helper", "hardstop-watchd"]);
        drop(pool);
        eventually(|| our_threads() == ["hardstop-watchd"]);
    });
}

#[test]
fn the_watchdog_sleeps_through_idleness_and_through_arming() {
    in_own_process(|| {
        let _pending = Token::root().child_with_timeout(HOUR);
        with_timeout(HOUR, || ());
        eventually(|| watchdog_sleeps() > 0);
        thread::sleep(100 * MS);
        let before = (stats().wakeups, watchdog_sleeps());
        (0..100_000).for_each(|_| with_timeout(HOUR, || check().unwrap()));
        thread::sleep(300 * MS);
        // One wake-up is the wheel's own, if its first timer happens to move down a level now.
        assert!(stats().wakeups <= before.0 + 1 && watchdog_sleeps() <= before.1 + 1);
    });
}

#[test]
fn a_stuck_helper_holds_up_neither_drop_nor_exit() {
    ends_after(Duration::ZERO, || {
        in_own_process(|| {
            let (pool, gate) = (Pool::new(1), Gate::default());
            let task = pool.spawn(gate.work()).unwrap();
            eventually(|| gate.arrivals() == 1);
            drop((task, pool));
        });
    });
}

#[test]
fn stats_count_each_stop_once() {
    in_own_process(|| {
        timeout(with_timeout(MS, || {
            with_timeout(HOUR, || {
                Token::inherit().child().run(|| hardstop::sleep(HOUR))
            })
        }));
        let token = Token::root();
        let child = token.child_with_timeout(HOUR);
        token.cancel();
        token.cancel();
        cancelled(child.check());
        with_timeout(HOUR, || ());
        assert_eq!((stats().timeouts, stats().cancels), (1, 1));

        let fired_by_the_watchdog = Token::root().child_with_timeout(50 * MS);
        eventually(|| fired_by_the_watchdog.is_stopped() && stats().max_lateness > Duration::ZERO);
        assert!(stats().mean_lateness <= stats().max_lateness);
    });
}

#[test]
fn a_call_that_could_block_allocates_nothing_but_its_hook() {
    let (near, _far) = connected();
    let (handle, token) = (
        hardstop::net::AbortHandle::new(&near).unwrap(),
        Token::root(),
    );
    let request = || {
        with_timeout(HOUR, || {
            hardstop::interrupt(|| ()).unwrap();
            handle.guard(|| ()).unwrap();
            hardstop::interrupt_with(|| (), || ()).unwrap();
        });
    };
    token.run(request);
    let before = ALLOCATIONS.get();
    for _ in 0..500 {
        request();
        token.run(request);
    }
    assert_eq!(ALLOCATIONS.get() - before, 1000);
}

/// Makes 20,000 generations of tokens, and keeps only the last few.
#[track_caller]
fn assert_chain_stays_short(next: impl Fn(&Token, &Token, u32) -> Token) {
    for kept in [1, 30] {
        let root = Token::root();
        let mut recent = std::collections::VecDeque::from([root.child()]);
        let before = BYTES.get();
        for generation in 0..20_000 {
            recent.push_front(next(&root, &recent[0], generation));
            recent.truncate(kept);
        }
        let grown = BYTES.get() - before;
        assert!(grown < 200 << 10, "{grown} bytes, keeping {kept}");
        assert_eq!(recent[0].check(), Ok(()));
        root.cancel_with("the root");
        assert_eq!(cancelled(recent[0].check()).unwrap(), "the root");
    }
}

#[test]
fn a_chain_of_scopes_costs_memory_only_for_the_links_that_can_still_stop_it() {
    assert_chain_stays_short(|_, last, _| last.child());
    assert_chain_stays_short(|_, last, _| last.child_with_timeout(HOUR));
    assert_chain_stays_short(|_, last, n| last.child_with_timeout(24 * HOUR - n * SECOND));
    assert_chain_stays_short(|_, last, _| last.run(|| with_timeout(HOUR, Token::inherit)));
    assert_chain_stays_short(|root, last, _| last.run(|| root.run(Token::inherit)));
    assert_chain_stays_short(|root, last, _| root.run(|| last.run(Token::inherit)));
    assert_chain_stays_short(|_, last, _| last.run(|| Token::root().run(Token::inherit)));
    assert_chain_stays_short(|_, last, _| last.run(|| last.child().child().run(Token::inherit)));
    assert_chain_stays_short(|_, last, _| {
        hardstop::Lease::new(Duration::MAX)
            .token()
            .run(|| last.run(Token::inherit))
    });
}

#[test]
fn a_chain_of_stopped_scopes_costs_no_memory() {
    let mut token = Token::root();
    token.cancel();
    let before = BYTES.get();
    (0..20_000).for_each(|_| token = token.child());
    assert!(BYTES.get() - before < 8 << 10);
    cancelled(token.check());
}
