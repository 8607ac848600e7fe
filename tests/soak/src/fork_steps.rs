//! Forks a process that has used deadlines and helpers, as a daemon or a pre-fork server does.
//!
//! It is a process of its own, because std does not support a fork while threads are starting.

#![allow(unsafe_code)]

use std::process::{self, Command};
use std::time::Instant;
use std::{env, thread};

use fastrand::Rng;
use hardstop::{Error, Token, call, check, with_timeout};

use crate::bound::span;
use crate::{LOST, World};

const SEED: &str = "HARDSTOP_SOAK_FORK_SEED";

pub(crate) fn fork(_: &World, rng: &mut Rng) {
    let mut command = Command::new(env::current_exe().unwrap());
    let status = command.env(SEED, rng.u64(..).to_string()).status();
    assert!(status.unwrap().success(), "a forked child failed");
}

/// Plays the forking program, if this process was started as that.
pub(crate) fn fork_if_asked() {
    let Ok(seed) = env::var(SEED) else { return };
    let mut rng = Rng::with_seed(seed.parse().unwrap());
    let inherited = Token::root().child_with_timeout(span(&mut rng));
    if rng.bool() {
        let pause = span(&mut rng);
        let _ = call(span(&mut rng), move || hardstop::sleep(pause));
    }
    // SAFETY: the only other threads are hardstop's.
    let child = unsafe { libc::fork() };
    // SAFETY: it takes no pointer. The signal ends either process if a stop is lost.
    unsafe { libc::alarm(LOST.as_secs() as u32) };

    let (start, budget) = (Instant::now(), span(&mut rng));
    let stop = with_timeout(budget, || spin_until(check));
    assert!(matches!(stop, Error::Timeout(_)) && start.elapsed() >= budget);
    let stop = spin_until(|| inherited.check());
    // The fork may have caught the watchdog in the middle of stopping that token.
    let was_in_use = child == 0 && stop.to_string().contains("was forked");
    assert!(matches!(stop, Error::Timeout(_)) || was_in_use, "{stop}");
    assert_eq!(call(LOST, || 7), Ok(7));

    let mut status = 0;
    if child != 0 {
        // SAFETY: it writes one int.
        assert_eq!(unsafe { libc::waitpid(child, &raw mut status, 0) }, child);
    }
    process::exit((status != 0).into());
}

/// Never reads the clock, so only a watchdog can end it.
fn spin_until(check: impl Fn() -> Result<(), Error>) -> Error {
    loop {
        match check() {
            Ok(()) => thread::yield_now(),
            Err(cause) => return cause,
        }
    }
}
