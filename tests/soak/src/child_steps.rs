//! Steps with running children, and with a program that exits in the middle of a stop.

use std::io::{self, Read, Write};
use std::process::{self, Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use fastrand::Rng;
use hardstop::io::Stoppable;
use hardstop::process::Runner;
use hardstop::{Token, check, shield, with_timeout};

use crate::World;
use crate::bound::{bounded, span};

/// Makes this program run [`exit_during_a_stop`]'s side, with this seed.
const EXIT_SEED: &str = "SOAK_EXIT_SEED";
/// A tree that still holds its pipe after this long has survived.
const SURVIVED: Duration = Duration::from_secs(5);

fn sh(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script]);
    command
}

fn runner(rng: &mut Rng) -> Runner {
    let grace = if rng.bool() {
        span(rng)
    } else {
        Duration::ZERO
    };
    Runner::new().grace(grace)
}

/// Every process of a tree inherits `pipe`'s other end, so it ends only when they all have.
fn assert_all_gone(pipe: io::PipeReader) {
    let read = || Stoppable::new(pipe).read_to_end(&mut Vec::new());
    shield(|| with_timeout(SURVIVED, read)).expect("a process has survived");
}

/// Output is either whole and ends cleanly, or a prefix that ends in an error.
pub(crate) fn running_child(world: &World, rng: &mut Rng) {
    let (text, ends) = (rng.u64(..).to_string(), rng.bool());
    let mut command = sh(if ends {
        "cat"
    } else {
        "(setsid sleep 60 &); cat; sleep 60"
    });
    let (witness, held) = io::pipe().unwrap();
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    command.stderr(held);
    bounded(world, rng, |bound, rng| {
        let mut child = match runner(rng).spawn(&mut command) {
            Ok(child) => child,
            Err(error) => return bound.explains(&error),
        };
        let (mut stdout, mut echoed) = (child.stdout.take().unwrap(), String::new());
        let mut stdin = child.stdin.take().unwrap();
        if let Err(error) = stdin.write_all(text.as_bytes()) {
            bound.explains(&error);
        }
        drop(stdin);
        let kept = rng.bool().then_some(child);
        // Outside the scope, only the kill ends this read.
        let end = if rng.bool() {
            shield(|| with_timeout(SURVIVED, || stdout.read_to_string(&mut echoed)))
        } else {
            stdout.read_to_string(&mut echoed)
        };
        match end {
            Ok(_) => assert!(ends && echoed == text, "a clean end after {echoed:?}"),
            Err(error) if kept.is_some() => bound.explains(&error),
            Err(error) => assert!(error.to_string().contains("dropped") || check().is_err()),
        }
        assert!(text.starts_with(&echoed));
    });
    drop(command);
    assert_all_gone(witness);
}

/// Runs this program again, where it stops a few trees and exits at once.
pub(crate) fn exit_during_a_stop(_: &World, rng: &mut Rng) {
    let (witness, held) = io::pipe().unwrap();
    let status = Command::new(env::current_exe().unwrap())
        .env(EXIT_SEED, rng.u64(..).to_string())
        .stdout(held)
        .status();
    assert!(status.unwrap().success());
    assert_all_gone(witness);
}

/// In the program that [`exit_during_a_stop`] runs, this does not return.
pub(crate) fn exit_if_asked() {
    let Ok(seed) = env::var(EXIT_SEED) else {
        return;
    };
    let mut rng = Rng::with_seed(seed.parse().unwrap());
    let token = Token::root().child_with_timeout(span(&mut rng));
    for _ in 0..rng.usize(1..4) {
        let (token, runner, waits) = (token.clone(), runner(&mut rng), rng.bool());
        let mut command = sh("(setsid sleep 60 &); sleep 60 & sleep 60");
        thread::spawn(move || {
            token.run(|| {
                if waits {
                    drop(runner.status(&mut command));
                } else if let Ok(_child) = runner.spawn(&mut command) {
                    thread::sleep(SURVIVED);
                }
            })
        });
    }
    thread::sleep(span(&mut rng));
    token.cancel();
    process::exit(0);
}
