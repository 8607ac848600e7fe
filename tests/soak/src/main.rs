//! Mixes every kind of stop with faulty peers under CPU contention, and checks the promises.
//!
//! `cargo run --release -p soak -- [SECONDS [SEED]]`. The seed fixes each thread's choices, though
//! not the schedule. Any panic that was not planned ends the run as a failure.
//!
//! `cargo run --release -p soak -- race [COUNT [SEED]]` runs only the race of `interrupt`.

mod bound;
mod child_steps;
mod core_steps;
mod duplex_steps;
mod footprint;
mod fork_steps;
mod interrupt_steps;
mod io_steps;
mod peer;
mod pool_steps;
mod site;
mod sync_steps;

use std::error::Error;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, hint, panic, process, thread};

use fastrand::Rng;
use hardstop::Pool;

use bound::Canceller;
use footprint::Footprint;

const WORKERS: u64 = 8;
const BUSY_THREADS: usize = 2;
/// A step that takes this long has lost its stop. Every budget is under 50 ms.
const LOST: Duration = Duration::from_secs(10);
const USAGE: &str = "usage: soak [SECONDS [SEED]] or soak race [COUNT [SEED]]";
const PLANNED: &str = "planned";

/// What the steps share.
struct World {
    pool: Pool,
    canceller: Canceller,
    peer: peer::Peer,
    site: site::Site,
    deadlines: AtomicU64,
}

type Step = fn(&World, &mut Rng);

const STEPS: [(&str, Step); 22] = [
    ("nested scopes", core_steps::nested_scopes),
    ("token tree", core_steps::token_tree),
    ("helper", core_steps::helper),
    ("respawning task", pool_steps::respawning_task),
    ("drain", pool_steps::drain),
    ("interrupting pool", pool_steps::interrupting_pool),
    ("hook", core_steps::hook),
    ("interrupt", interrupt_steps::step),
    ("sub-tasks", core_steps::sub_tasks),
    ("channel", core_steps::channel),
    ("locks", sync_steps::locks),
    ("condvar", sync_steps::condvar),
    ("lease", sync_steps::lease),
    ("stream", io_steps::stream),
    ("full-duplex stream", duplex_steps::full_duplex),
    ("pipe", io_steps::pipe),
    ("process", io_steps::process),
    ("running child", child_steps::running_child),
    ("exit during a stop", child_steps::exit_during_a_stop),
    ("fork", fork_steps::fork),
    ("fetch", io_steps::fetch),
    ("served request", site::request),
];

fn main() -> Result<(), Box<dyn Error>> {
    child_steps::exit_if_asked();
    fork_steps::fork_if_asked();
    let mut arguments = env::args().skip(1).peekable();
    let is_race_only = arguments.next_if_eq("race").is_some();
    let mut number_or = |default: u64| match arguments.next() {
        Some(argument) => argument
            .parse()
            .map_err(|_| format!("{USAGE}, not {argument:?}")),
        None => Ok(default),
    };
    let amount = number_or(if is_race_only { 100_000 } else { 20 })?;
    let seed = number_or(fastrand::u64(..))?;
    fail_on_unplanned_panics();
    if is_race_only {
        println!("racing {amount} times with seed {seed}");
        println!(
            "{:?}",
            interrupt_steps::races(amount, &mut Rng::with_seed(seed))
        );
        return Ok(());
    }
    let duration = Duration::from_secs(amount);
    println!("soaking for {duration:?} with seed {seed}");

    let before = Footprint::now()?;
    // On a thread that ends, so that no timer of this one stays with the watchdog.
    thread::spawn(move || soak(duration, seed))
        .join()
        .expect("a panic ends the process");
    let stats = hardstop::stats();
    println!("{} timeouts, {} cancels", stats.timeouts, stats.cancels);
    println!(
        "watchdog lateness: mean {:?}, max {:?}",
        stats.mean_lateness, stats.max_lateness
    );
    before.await_return()
}

fn soak(duration: Duration, seed: u64) {
    let pool = Pool::builder()
        .max_threads(6)
        .queue(2)
        .idle_timeout(Duration::from_millis(20));
    let world = World {
        pool: pool.build(),
        canceller: Canceller::start(),
        peer: peer::Peer::start(),
        site: site::Site::start(),
        deadlines: AtomicU64::new(0),
    };
    let (end, done) = (Instant::now() + duration, AtomicBool::new(false));
    let runs = STEPS.map(|_| AtomicU64::new(0));
    let work = |mut rng: Rng| {
        while Instant::now() < end {
            let (start, index) = (Instant::now(), rng.usize(..STEPS.len()));
            let (name, step) = STEPS[index];
            step(&world, &mut rng);
            assert!(start.elapsed() < LOST, "{name} took {:?}", start.elapsed());
            runs[index].fetch_add(1, Relaxed);
        }
    };
    thread::scope(|threads| {
        for _ in 0..BUSY_THREADS {
            threads.spawn(|| while !hint::black_box(done.load(Relaxed)) {});
        }
        let rngs = (0..WORKERS).map(|worker| Rng::with_seed(seed.wrapping_add(worker)));
        let workers: Vec<_> = rngs.map(|rng| threads.spawn(|| work(rng))).collect();
        while !workers.iter().all(|worker| worker.is_finished()) {
            assert!(Instant::now() < end + LOST, "a step never returned");
            thread::sleep(Duration::from_millis(100));
        }
        done.store(true, Relaxed);
    });
    for ((name, _), runs) in STEPS.iter().zip(runs) {
        println!("{:>10} {name}", runs.into_inner());
    }
    println!("{} deadlines set", world.deadlines.load(Relaxed));
    println!("{:?}", world.pool.stats());
    world.site.stop();
}

/// A panic on any thread counts, even one that the library would catch and log.
fn fail_on_unplanned_panics() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        if info.payload_as_str() != Some(PLANNED) {
            report(info);
            process::exit(1);
        }
    }));
}

fn planned_panic() -> ! {
    panic::panic_any(PLANNED)
}
