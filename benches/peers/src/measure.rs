//! Clocks, percentiles and pinning.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::thread::{CpuSet, Pid, sched_getaffinity, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};

/// A deadline that no benchmark reaches.
pub(crate) const FAR: Duration = Duration::from_secs(30);

/// The mean nanoseconds of one call of `work`.
#[inline]
pub(crate) fn nanos_per(calls: usize, mut work: impl FnMut()) -> f64 {
    let start = Instant::now();
    for _ in 0..calls {
        work();
    }
    start.elapsed().as_nanos() as f64 / calls as f64
}

pub(crate) fn micros(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e6
}

/// Runs `work` on several threads that start together.
pub(crate) fn on_threads<T: Send>(threads: usize, work: impl Fn() -> T + Sync) -> Vec<T> {
    let start = Barrier::new(threads);
    let run = || {
        start.wait();
        work()
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..threads).map(|_| scope.spawn(run)).collect();
        threads.into_iter().map(|it| it.join().unwrap()).collect()
    })
}

/// The mean figure of two threads that each have a core to themselves.
pub(crate) fn on_two_cores(work: impl Fn() -> f64 + Sync) -> f64 {
    let next_core = AtomicUsize::new(0);
    let pinned = Barrier::new(2);
    let figures = on_threads(2, || {
        pin_thread(next_core.fetch_add(1, Relaxed));
        pinned.wait();
        work()
    });
    figures.iter().sum::<f64>() / 2.0
}

/// Runs `work` while unrelated threads compete for the cores.
pub(crate) fn among_busy_threads(threads: usize, work: impl FnOnce() + Send) {
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| while !std::hint::black_box(done.load(Relaxed)) {});
        }
        let outcome = scope.spawn(work).join();
        done.store(true, Relaxed);
        outcome.unwrap();
    });
}

pub(crate) fn median(samples: Vec<f64>) -> f64 {
    percentiles(samples, [50.0])[0]
}

pub(crate) fn percentiles<const N: usize>(mut samples: Vec<f64>, ranks: [f64; N]) -> [f64; N] {
    samples.sort_by(f64::total_cmp);
    ranks.map(|rank| samples[((samples.len() - 1) as f64 * rank / 100.0).round() as usize])
}

/// The CPU time of all this process's threads so far.
pub(crate) fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

/// The heap in use, with the allocator's own overhead.
pub(crate) fn heap_bytes() -> usize {
    // SAFETY: `mallinfo2` takes no argument and only reads the allocator's state.
    let info = unsafe { libc::mallinfo2() };
    info.uordblks + info.hblkhd
}

/// The `nth` core that the calling thread may use, counting round.
fn core(nth: usize) -> CpuSet {
    let allowed = sched_getaffinity(None).unwrap();
    let cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    let mut set = CpuSet::new();
    set.set(cores.cycle().nth(nth).unwrap());
    set
}

/// Pins the calling thread, and what it starts from now on.
pub(crate) fn pin_thread(nth_core: usize) {
    sched_setaffinity(None, &core(nth_core)).unwrap();
}

/// Pins every thread of this process to one core.
pub(crate) fn pin_process() {
    let core = core(0);
    for task in fs::read_dir("/proc/self/task").unwrap() {
        let id = task.unwrap().file_name().to_string_lossy().parse().unwrap();
        // A thread may have exited since it was listed.
        let _ = sched_setaffinity(Pid::from_raw(id), &core);
    }
}
