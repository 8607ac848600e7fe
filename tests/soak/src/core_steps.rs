//! Steps that need no descriptor.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{
    AtomicBool,
    Ordering::{Relaxed, SeqCst},
};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use hardstop::channel::{self, RecvError};
use hardstop::{Error, Token, check, interrupt_with, shield, sleep, with_timeout};

use crate::bound::{bounded, span};
use crate::{LOST, World, planned_panic};

/// Only the watchdog or a cancel ends this, since `check` does not read the clock.
fn spin() -> Error {
    loop {
        if let Err(cause) = check() {
            return cause;
        }
        thread::sleep(Duration::from_micros(50));
    }
}

pub(crate) fn nested_scopes(world: &World, rng: &mut Rng) {
    const INNER: u64 = 200;
    bounded(world, rng, |bound, rng| {
        for _ in 0..INNER {
            let (start, budget) = (Instant::now(), span(rng));
            let result = shield(|| with_timeout(budget, check));
            assert!(result.is_ok() || start.elapsed() >= budget, "early");
            with_timeout(span(rng), || ());
        }
        bound.explains(&spin());
    });
    world.deadlines.fetch_add(2 * INNER, Relaxed);
}

pub(crate) fn token_tree(world: &World, rng: &mut Rng) {
    const TOKENS: u64 = 200;
    let mut tokens = vec![Token::root().child_with_timeout(span(rng))];
    for _ in 1..TOKENS {
        let [one, other] = [(); 2].map(|()| &tokens[rng.usize(..tokens.len())]);
        tokens.push(if rng.bool() {
            one.child_with_timeout(span(rng))
        } else {
            one.run(|| other.run(|| with_timeout(span(rng), Token::inherit)))
        });
    }
    let cancelled = &tokens[rng.usize(..tokens.len())];
    cancelled.cancel();
    for token in &tokens {
        let cause = token.run(spin);
        let is_due = token.deadline().is_some_and(|at| at <= Instant::now());
        assert!(is_due || matches!(cause, Error::Cancelled(_)), "early");
        assert_eq!(token.check(), Err(cause));
    }
    world.deadlines.fetch_add(TOKENS, Relaxed);
}

pub(crate) fn helper(world: &World, rng: &mut Rng) {
    let (id, nap, kind) = (rng.u64(..), span(rng), rng.u8(..8));
    let work = move || {
        match kind {
            0 => planned_panic(),
            1 | 2 => thread::sleep(nap),
            3 => drop(spin()),
            _ => {}
        }
        (id, check())
    };
    bounded(world, rng, |bound, rng| {
        let call = || match rng.u8(..3) {
            0 => world.pool.call(LOST, work),
            1 => world
                .pool
                .call_keyed(["a", "b"][rng.usize(..2)], LOST, work),
            _ => world.pool.spawn(work)?.join(),
        };
        match catch_unwind(AssertUnwindSafe(call)) {
            Ok(Ok(reply)) => assert_eq!(reply, (id, Ok(()))),
            Ok(Err(Error::Saturated(_))) => {}
            Ok(Err(cause)) => bound.explains(&cause),
            Err(_) => assert_eq!(kind, 0),
        }
    });
}

pub(crate) fn hook(world: &World, rng: &mut Rng) {
    let (returned, fired) = (
        Arc::new(AtomicBool::new(false)),
        Arc::new(AtomicBool::new(false)),
    );
    let (wake, woken) = mpsc::channel();
    let (panics, wait) = (
        rng.u8(..8) == 0,
        if rng.bool() { 2 * LOST } else { span(rng) },
    );
    let hook = {
        let (returned, fired) = (returned.clone(), fired.clone());
        move || {
            fired.store(true, SeqCst);
            let _ = wake.send(());
            thread::yield_now();
            assert!(!returned.load(SeqCst), "a hook ran late");
            if panics {
                planned_panic();
            }
        }
    };
    bounded(world, rng, |bound, _| {
        let result = interrupt_with(hook, || woken.recv_timeout(wait));
        returned.store(true, SeqCst);
        match result {
            Ok(_) => assert!(!fired.load(SeqCst), "a stop was a success"),
            Err(cause) => bound.explains(&cause),
        }
    });
}

pub(crate) fn sub_tasks(world: &World, rng: &mut Rng) {
    let naps: Vec<Duration> = (0..4).map(|_| span(rng) / 8).collect();
    let panics = rng.u8(..8) == 0;
    bounded(world, rng, |bound, _| {
        let nap = |&nap: &Duration| {
            if panics && nap == naps[0] {
                planned_panic()
            } else {
                sleep(nap).map(|()| nap)
            }
        };
        match catch_unwind(|| hardstop::thread::try_map(&naps, 3, nap)) {
            Ok(Ok(slept)) => assert_eq!(slept, naps),
            Ok(Err(cause)) => bound.explains(&cause),
            Err(_) => assert!(panics),
        }
    });
}

/// However often both ends are stopped, each message arrives once and in order.
pub(crate) fn channel(world: &World, rng: &mut Rng) {
    let (sender, receiver) = crossbeam_channel::bounded(rng.usize(..2));
    let mut senders_rng = rng.fork();
    thread::scope(|threads| {
        threads.spawn(move || {
            for mut message in 0..5 {
                while let Err(refused) = bounded(world, &mut senders_rng, |_, _| {
                    channel::send(&sender, message)
                }) {
                    message = refused.into_inner();
                }
            }
        });
        let mut received = Vec::new();
        while bounded(world, rng, |bound, _| match channel::recv(&receiver) {
            Err(RecvError::Disconnected) => false,
            result => {
                received.extend(result.inspect_err(|stop| bound.explains(stop)));
                true
            }
        }) {}
        assert_eq!(received, [0, 1, 2, 3, 4]);
    });
}
