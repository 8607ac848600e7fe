//! Runs a step under a random deadline or cancel, and checks the stop that comes out.

use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Sender, unbounded};
use fastrand::Rng;
use hardstop::{Error, Token, check, with_timeout};

use crate::World;

/// From nothing to 32 ms, with every order of magnitude as likely.
pub(crate) fn span(rng: &mut Rng) -> Duration {
    let bits = rng.u32(0..=15);
    Duration::from_micros(rng.u64(0..1 << bits))
}

/// Cancels tokens from another thread.
pub(crate) struct Canceller(Sender<(Instant, Token)>);

impl Canceller {
    pub(crate) fn start() -> Canceller {
        let (orders, taken) = unbounded::<(Instant, Token)>();
        for taken in vec![taken; 8] {
            thread::spawn(move || {
                for (at, token) in taken {
                    thread::sleep(at.saturating_duration_since(Instant::now()));
                    token.cancel();
                    assert!(token.is_stopped());
                }
            });
        }
        Canceller(orders)
    }
}

/// What a step may ask about the scope that it runs in.
pub(crate) struct Bound {
    budget: Duration,
    timeout_at: Instant,
    cancel_at: Option<Instant>,
}

impl Bound {
    /// Checks a stop that a call reported: it is not early, and the scope keeps it.
    #[track_caller]
    pub(crate) fn explains(&self, error: &(dyn std::error::Error + 'static)) {
        let cause = Error::find(error).unwrap_or_else(|| panic!("not a stop: {error:?}"));
        match cause {
            Error::Timeout(timeout) => {
                assert!(Instant::now() >= self.timeout_at, "early: {timeout}");
                assert_eq!(timeout.budget(), self.budget);
            }
            _ => assert!(
                self.cancel_at.is_some_and(|at| Instant::now() >= at),
                "early: {cause}"
            ),
        }
        assert_eq!(check().as_ref(), Err(cause));
    }
}

pub(crate) fn bounded<T>(
    world: &World,
    rng: &mut Rng,
    step: impl FnOnce(&Bound, &mut Rng) -> T,
) -> T {
    let (start, budget) = (Instant::now(), span(rng));
    let bound = Bound {
        budget,
        timeout_at: start + budget,
        cancel_at: (rng.u8(..3) == 0).then(|| start + span(rng)),
    };
    world.deadlines.fetch_add(1, Relaxed);
    let Some(cancel_at) = bound.cancel_at else {
        return with_timeout(budget, || step(&bound, rng));
    };
    let token = Token::root();
    world.canceller.0.send((cancel_at, token.clone())).unwrap();
    match rng.u8(..3) {
        0 => token.run(|| with_timeout(budget, || step(&bound, rng))),
        1 => with_timeout(budget, || token.run(|| step(&bound, rng))),
        _ => token.child_with_timeout(budget).run(|| step(&bound, rng)),
    }
}
