//! Arming, disarming and checking.

use std::hint::black_box;
use std::pin::pin;
use std::task::{Context, Waker};
use std::thread;
use std::time::Duration;

use hardstop::net::AbortHandle;
use hardstop::{Lease, Token, check, interrupt, interrupt_with, with_timeout};
use tokio::runtime::{Builder, Runtime};

use crate::measure::{FAR, nanos_per, on_threads, on_two_cores};
use crate::report::{Group, Target, compare, metric, versioned};

pub(crate) const GROUPS: &[Group] = &[
    ("arm", arm),
    ("arm-shapes", shapes),
    ("arm-used", used),
    ("lease", lease),
    ("check", checking),
];

const CALLS: usize = 500_000;
const PAIRS: usize = 15;

pub(crate) fn runtime() -> Runtime {
    Builder::new_multi_thread().enable_all().build().unwrap()
}

/// A timer that is never polled arms nothing.
#[inline]
pub(crate) fn poll_once(future: std::pin::Pin<&mut impl Future>) {
    let poll = future.poll(&mut Context::from_waker(Waker::noop()));
    assert!(poll.is_pending());
}

#[inline]
fn arm_ours(budget: Duration) {
    with_timeout(black_box(budget), || black_box(()));
}

#[inline]
fn arm_tokio(budget: Duration) {
    poll_once(pin!(tokio::time::sleep(black_box(budget))));
}

#[inline]
fn arm_pingora(budget: Duration) {
    poll_once(pin!(pingora_timeout::timeout(
        black_box(budget),
        std::future::pending::<()>()
    )));
}

/// tokio at its best: one timer that stays ahead of the rest spares its driver a wake-up per call.
fn with_tokio(work: impl FnOnce(&Runtime)) {
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    let _context = runtime.enter();
    let mut earlier = pin!(tokio::time::sleep(FAR / 3));
    poll_once(earlier.as_mut());
    runtime.block_on(async { tokio::time::sleep(Duration::from_millis(1)).await });
    work(&runtime);
}

fn arm() {
    let ours = || nanos_per(CALLS, || arm_ours(FAR));
    with_tokio(|runtime| {
        let row = metric("Arm and disarm a 30 s deadline", "ns", Target::Times(2.0));
        compare(row, &versioned("tokio"), PAIRS, ours, || {
            nanos_per(CALLS, || arm_tokio(FAR))
        });

        let pingora = || {
            let _context = runtime.enter();
            nanos_per(CALLS, || arm_pingora(FAR))
        };
        let row = metric("Arm and disarm on two threads", "ns", Target::Times(4.0));
        let peer = versioned("pingora-timeout");
        compare(
            row,
            &peer,
            PAIRS,
            || on_two_cores(ours),
            || on_two_cores(pingora),
        );
    });

    let root = Token::root();
    let row = metric(
        "Arm and disarm with 100,000 pending",
        "ns",
        Target::Within(1.1),
    );
    let crowded = || {
        let _pending: Vec<Token> = (0..100_000).map(|_| root.child_with_timeout(FAR)).collect();
        ours()
    };
    compare(row, "hardstop with none pending", PAIRS, crowded, ours);

    let row = metric(
        "Arm and disarm under a shared `Token::run`, two threads",
        "ns",
        Target::Within(1.1),
    );
    let shared = || on_two_cores(|| root.run(ours));
    compare(row, "hardstop with no token", PAIRS, shared, || {
        on_two_cores(ours)
    });
}

/// A deadline around something that could be stopped, beside a timer that guards nothing.
fn used() {
    type Call<'a> = &'a (dyn Fn() -> Result<(), hardstop::Error> + Sync);

    let (near, _far) = crate::streams::connected();
    let (handle, root) = (AbortHandle::new(&near).unwrap(), Token::root());
    let work = || black_box(());
    let calls: [(&str, Call<'_>, f64); 3] = [
        ("interrupt", &|| interrupt(work), 1.0),
        ("interrupt_with", &|| interrupt_with(|| (), work), 0.8),
        ("AbortHandle::guard", &|| handle.guard(work), 0.8),
    ];
    let timed = |call: Call<'_>| nanos_per(CALLS / 5, || with_timeout(FAR, call).unwrap());
    with_tokio(|runtime| {
        let peer = || {
            let _context = runtime.enter();
            nanos_per(CALLS / 5, || arm_tokio(FAR))
        };
        let name = versioned("tokio") + ", a timer alone";
        for (call_name, call, target) in calls {
            let work = format!("`with_timeout` around `{call_name}`, nothing stopping");
            let row = metric(&work, "ns", Target::Times(target));
            compare(row, &name, PAIRS, || timed(call), peer);
        }
        let work = "`with_timeout` around `interrupt`, two threads under one token";
        let shared = || on_two_cores(|| root.run(|| timed(calls[0].1)));
        let row = metric(work, "ns", Target::None);
        compare(row, &name, PAIRS, shared, || on_two_cores(peer));
    });
}

fn lease() {
    let lease = Lease::new(FAR);
    let ours = || nanos_per(CALLS, || lease.renew().unwrap());
    with_tokio(|_| {
        let mut sleep = pin!(tokio::time::sleep(FAR));
        poll_once(sleep.as_mut());
        let reset = || {
            nanos_per(CALLS, || {
                sleep.as_mut().reset(tokio::time::Instant::now() + FAR)
            })
        };
        let row = metric("`Lease::renew`", "ns", Target::Times(1.0));
        let name = versioned("tokio") + ", `Sleep::reset`";
        compare(row, &name, PAIRS, ours, reset);
    });
}

fn shapes() {
    let random: Vec<Duration> = (0..CALLS)
        .map(|_| Duration::from_millis(fastrand::u64(100..60_000)))
        .collect();
    let shrinking: Vec<Duration> = (0..CALLS as u32)
        .map(|call| FAR - Duration::from_micros(50) * call)
        .collect();
    let tokio = versioned("tokio");
    with_tokio(|runtime| {
        for (work, budgets) in [
            ("Arm with random budgets", &random),
            ("Arm with shrinking budgets", &shrinking),
        ] {
            // A new thread each time, which has filed nothing yet.
            let run = |arm: fn(Duration)| {
                on_threads(1, || {
                    let (_context, mut budgets) = (runtime.enter(), budgets.iter());
                    nanos_per(CALLS, || arm(*budgets.next().unwrap()))
                })[0]
            };
            compare(
                metric(work, "ns", Target::None),
                &tokio,
                7,
                || run(arm_ours),
                || run(arm_tokio),
            );
        }

        fn nest_ours(depth: u32) {
            if depth > 0 {
                with_timeout(FAR + Duration::from_millis(1) * depth, || {
                    nest_ours(depth - 1)
                });
            }
        }
        fn nest_tokio(depth: u32) {
            if depth > 0 {
                let mut timer = pin!(tokio::time::sleep(FAR + Duration::from_millis(1) * depth));
                poll_once(timer.as_mut());
                nest_tokio(depth - 1);
            }
        }
        let per_scope = |nest: fn(u32)| nanos_per(200, || nest(1000)) / 1000.0;
        let row = metric("Scopes 1,000 deep, per scope", "ns", Target::None);
        compare(
            row,
            &tokio,
            7,
            || per_scope(nest_ours),
            || per_scope(nest_tokio),
        );

        let crowd = |arm: fn(Duration)| {
            let arm_many = || {
                let _context = runtime.enter();
                (0..5000).for_each(|_| arm(FAR));
            };
            nanos_per(1, || drop(on_threads(1000, arm_many))) / 5e6
        };
        let row = metric(
            "Arm on 1,000 threads, wall time per arm",
            "ns",
            Target::None,
        );
        compare(row, &tokio, 3, || crowd(arm_ours), || crowd(arm_tokio));
    });

    let spawn = |work: fn()| nanos_per(1000, || thread::spawn(work).join().unwrap()) / 1e3;
    let row = metric("A thread that arms once and exits", "µs", Target::None);
    compare(
        row,
        "a thread that does nothing",
        9,
        || spawn(|| arm_ours(FAR)),
        || spawn(|| ()),
    );
}

fn checking() {
    const CHECKS: usize = 10_000_000;
    // `black_box` makes the compiler load the state afresh for each check, on both sides.
    let ours = || nanos_per(CHECKS, || assert!(black_box(check().is_ok())));
    let peer = || {
        nanos_per(CHECKS, || {
            assert!(black_box(cancel_this::is_cancelled!().is_ok()))
        })
    };
    let ours = || Token::root().run(|| with_timeout(2 * FAR, || with_timeout(FAR, ours)));
    let peer = || {
        let inner = || cancel_this::on_timeout(FAR, || Ok::<_, cancel_this::Cancelled>(peer()));
        let token = cancel_this::CancelAtomic::new();
        cancel_this::on_atomic(token, || cancel_this::on_timeout(2 * FAR, inner)).unwrap()
    };
    let row = metric("`check()`, three scopes deep", "ns", Target::Times(4.0));
    compare(row, &versioned("cancel-this"), PAIRS, ours, peer);
}
