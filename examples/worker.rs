//! A job worker: `cargo run --example worker [JOBS]`. Try Ctrl-C while it runs.
//!
//! Each job is a child process whose output is read line by line. A semaphore keeps three running at
//! once, and a lease kills any that goes quiet. The child is this program again, and every fourth
//! one hangs.

use std::error::Error;
use std::io::{self, BufRead, BufReader};
use std::process::{Command, ExitCode, Stdio};
use std::sync::Arc;
use std::time::Duration;
use std::{env, thread};

use hardstop::process::Runner;
use hardstop::sync::{Mutex, Semaphore};
use hardstop::{Lease, Pool, Token, shield, with_timeout};

const AT_ONCE: usize = 3;
/// How long a job may print nothing. One that keeps printing may run for as long as it likes.
const MAX_SILENCE: Duration = Duration::from_secs(1);
const CLEAN_UP_BUDGET: Duration = Duration::from_secs(5);
/// What a shell reports for a program that Ctrl-C ended.
const INTERRUPTED: u8 = 130;

/// The jobs to try again. A real worker would hand them back to its queue.
static UNFINISHED: Mutex<Vec<u32>> = Mutex::new(Vec::new());

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let usage = |_| "usage: worker [JOBS], where JOBS is a whole number";
    match arguments.as_slice() {
        [] => work(6),
        [flag, job] if flag == "--child" => Ok(act_as_child(job.parse()?)),
        _ => work(arguments.join(" ").parse().map_err(usage)?),
    }
}

fn work(jobs: u32) -> Result<ExitCode, Box<dyn Error>> {
    let root = Token::root();
    let on_signal = root.clone();
    ctrlc::set_handler(move || on_signal.cancel_with("Ctrl-C"))?;

    let pool = Pool::builder().max_threads(AT_ONCE).queue(AT_ONCE).build();
    let result = root.run(|| {
        start_jobs(&pool, jobs)?;
        pool.drain()
    });

    // After Ctrl-C the jobs have been cancelled, but they still have their clean-up to do.
    pool.shutdown();
    with_timeout(CLEAN_UP_BUDGET, || pool.drain())?;
    println!("to try again: {:?}", UNFINISHED.lock()?);
    match result {
        Ok(()) => Ok(ExitCode::SUCCESS),
        Err(hardstop::Error::Cancelled(_)) => Ok(ExitCode::from(INTERRUPTED)),
        Err(error) => Err(error.into()),
    }
}

/// A full pool refuses work. The semaphore makes this loop wait for room instead.
fn start_jobs(pool: &Pool, jobs: u32) -> Result<(), hardstop::Error> {
    let slots = Arc::new(Semaphore::new(AT_ONCE));
    for job in 1..=jobs {
        let permit = slots.clone().acquire_owned()?;
        // A job that is cancelled in the pool's queue never runs, so it is listed from the start.
        UNFINISHED.lock()?.push(job);
        let task = pool.spawn(move || {
            match run_job(job) {
                Ok(()) => record_success(job),
                Err(error) => println!("job {job} failed: {error}"),
            }
            drop(permit);
        })?;
        task.detach();
    }
    Ok(())
}

fn run_job(job: u32) -> io::Result<()> {
    let mut command = Command::new(env::current_exe()?);
    command.args(["--child", &job.to_string()]);
    command.stdout(Stdio::piped());

    let lease = Lease::new(MAX_SILENCE);
    // The child belongs to this scope, so it is killed when the lease runs out, or at Ctrl-C.
    let status = lease.token().run(|| {
        let mut child = Runner::new().spawn(&mut command)?;
        let output = child.stdout.take().expect("stdout is piped");
        for line in BufReader::new(output).lines() {
            println!("job {job}: {}", line?);
            lease.renew()?;
        }
        child.wait()
    })?;
    if !status.success() {
        return Err(io::Error::other(status.to_string()));
    }
    Ok(())
}

/// The work is done, so this must happen even if Ctrl-C has just stopped the scope.
fn record_success(job: u32) {
    let mut unfinished = shield(|| UNFINISHED.lock()).expect("nothing stops a shield");
    unfinished.retain(|&other| other != job);
    println!("job {job} is done");
}

/// Stands for any program that reports its progress. In all it takes longer than `MAX_SILENCE`.
fn act_as_child(job: u32) -> ExitCode {
    for step in 1..=5 {
        println!("step {step} of 5");
        let hangs = job.is_multiple_of(4) && step == 2;
        let millis = if hangs { 3_600_000 } else { 250 };
        thread::sleep(Duration::from_millis(millis));
    }
    ExitCode::SUCCESS
}
