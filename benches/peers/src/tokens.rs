//! Making, entering and cancelling tokens.

use std::hint::black_box;
use std::pin::pin;

use hardstop::{Token, check};
use tokio_util::sync::CancellationToken;

use crate::measure::{FAR, heap_bytes, nanos_per, on_two_cores};
use crate::report::{Group, Target, compare, metric, versioned};
use crate::scopes::{poll_once, runtime};

pub(crate) const GROUPS: &[Group] = &[
    ("token-memory", memory),
    ("token-shared", shared),
    ("token-cancel", cancel),
];

const MILLION: usize = 1_000_000;

fn memory() {
    fn bytes_each<T>(make: impl Fn() -> T) -> f64 {
        let before = heap_bytes();
        let all: Vec<T> = (0..MILLION).map(|_| make()).collect();
        (heap_bytes() - before) as f64 / black_box(&all).len() as f64
    }
    let (root, runtime) = (Token::root(), runtime());
    let _context = runtime.enter();
    let sleep = || {
        let mut sleep = Box::pin(tokio::time::sleep(FAR));
        poll_once(sleep.as_mut());
        sleep
    };
    let row = metric(
        "Heap per pending token with its handle, at 1,000,000",
        "B",
        Target::Times(136.0 / 96.0),
    );
    let peer = versioned("tokio") + ", boxed `Sleep`";
    compare(
        row,
        &peer,
        1,
        || bytes_each(|| root.child_with_timeout(FAR)),
        || bytes_each(sleep),
    );
}

fn shared() {
    const CALLS: usize = 200_000;
    type Side<'a> = &'a (dyn Fn() -> f64 + Sync);

    let (root, theirs, runtime) = (Token::root(), CancellationToken::new(), runtime());
    let child = || nanos_per(CALLS, || black_box(root.child()).check().unwrap());
    let inherit = || root.run(|| nanos_per(CALLS, || black_box(Token::inherit()).check().unwrap()));
    let run = || nanos_per(CALLS, || root.run(check).unwrap());
    let child_run = || nanos_per(CALLS, || root.child().run(check).unwrap());
    let timed = || {
        nanos_per(CALLS, || {
            black_box(root.child_with_timeout(FAR)).check().unwrap()
        })
    };

    let their_child = || assert!(!black_box(theirs.child_token()).is_cancelled());
    let plain = || nanos_per(CALLS, their_child);
    let awaited = || nanos_per(CALLS, || poll_once(pin!(theirs.child_token().cancelled())));
    let with_sleep = || {
        let _context = runtime.enter();
        nanos_per(CALLS, || {
            their_child();
            poll_once(pin!(tokio::time::sleep(FAR)));
        })
    };
    // It keeps tokio's driver from being woken for each of the later timers.
    let _earlier = runtime.spawn(async { tokio::time::sleep(FAR * 2 / 3).await });

    // The targets are for one thread, and for two.
    let twice = [Target::None, Target::Times(2.0)];
    let rows: [(&str, Side<'_>, &str, Side<'_>, [Target; 2]); 5] = [
        ("`child`", &child, "", &plain, twice),
        ("`inherit`", &inherit, "", &plain, twice),
        ("`run`", &run, "", &plain, twice),
        (
            "`child`, `run`",
            &child_run,
            ", awaited",
            &awaited,
            [Target::Times(1.5), Target::None],
        ),
        (
            "`child_with_timeout`",
            &timed,
            " and a `Sleep`",
            &with_sleep,
            [Target::Times(2.0); 2],
        ),
    ];
    for (work, ours, more, peer, [alone, together]) in rows {
        let name = format!("{}, `child_token`{more}", versioned("tokio-util"));
        let work = format!("{work} and a check");
        compare(metric(&work, "ns", alone), &name, 9, ours, peer);
        let work = format!("{work}, two threads on one parent");
        compare(
            metric(&work, "ns", together),
            &name,
            9,
            || on_two_cores(ours),
            || on_two_cores(peer),
        );
    }
}

fn cancel() {
    let shapes = [
        (
            "Cancel 1,000,000 children and see each stopped",
            0,
            Target::None,
        ),
        (
            "Cancel 1,000,000 children that each have a waiter",
            MILLION,
            Target::Times(1.5),
        ),
    ];
    for (work, waiters, target) in shapes {
        let ours = || {
            let root = Token::root();
            let children: Vec<Token> = (0..MILLION).map(|_| root.child()).collect();
            let waits = children[..waiters].iter().map(Token::stopped);
            millis_while_waiting(waits, || {
                root.cancel();
                children.iter().all(Token::is_stopped)
            })
        };
        let peer = || {
            let root = CancellationToken::new();
            let children: Vec<CancellationToken> =
                (0..MILLION).map(|_| root.child_token()).collect();
            let waits = children[..waiters].iter().map(CancellationToken::cancelled);
            millis_while_waiting(waits, || {
                root.cancel();
                children.iter().all(CancellationToken::is_cancelled)
            })
        };
        compare(
            metric(work, "ms", target),
            &versioned("tokio-util"),
            3,
            ours,
            peer,
        );
    }
}

fn millis_while_waiting(waits: impl Iterator<Item: Future>, cancels_all: impl Fn() -> bool) -> f64 {
    let mut waits: Vec<_> = waits.map(Box::pin).collect();
    waits.iter_mut().for_each(|wait| poll_once(wait.as_mut()));
    nanos_per(1, || assert!(cancels_all())) / 1e6
}
