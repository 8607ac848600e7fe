//! Round trips to a helper.

use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use futures_lite::future;
use hardstop::Pool;

use crate::measure::{
    FAR, among_busy_threads, cpu_time, micros, nanos_per, on_threads, percentiles, pin_process,
};
use crate::report::{Group, Target, compare, compare_all, metric, versioned};

pub(crate) const GROUPS: &[Group] = &[
    ("pool-one", one_caller),
    ("pool-interrupt", interrupting),
    ("pool-drain", drain),
    ("pool-eight", eight_callers),
    ("pool-pinned", pinned),
    ("pool-sparse", sparse),
];

fn nothing() {
    black_box(());
}

fn call_blocking(work: fn()) {
    let timer = async {
        async_io::Timer::after(FAR).await;
        panic!("timed out");
    };
    future::block_on(future::or(blocking::unblock(work), timer));
}

fn blocking_name() -> String {
    versioned("blocking") + " with a timer"
}

fn one_caller() {
    let pool = Pool::new(8);
    let ours = || nanos_per(50_000, || pool.call(FAR, nothing).unwrap()) / 1e3;
    let peer = || nanos_per(5000, || call_blocking(nothing)) / 1e3;
    let row = metric("Helper round trip, one caller", "µs", Target::Times(10.0));
    compare(row, &blocking_name(), 15, ours, peer);

    let ours = || nanos_per(5000, || pool.call(FAR, nothing).unwrap()) / 1e3;
    let row = metric("Helper round trip among 2 busy threads", "µs", Target::None);
    among_busy_threads(2, || compare(row, &blocking_name(), 7, ours, peer));
}

fn interrupting() {
    let round_trip = |pool: &Pool| nanos_per(50_000, || pool.call(FAR, nothing).unwrap()) / 1e3;
    let [on, off] = [true, false].map(|on| Pool::builder().interrupt(on).build());
    let row = metric(
        "Helper round trip with `.interrupt(true)`",
        "µs",
        Target::None,
    );
    compare(
        row,
        "the same without",
        11,
        || round_trip(&on),
        || round_trip(&off),
    );
}

fn drain() {
    let pool = Pool::builder().max_threads(8).queue(10_000).build();
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.max_blocking_threads(8).build().unwrap();
    for (jobs, rounds) in [(4, 1000), (10_000, 2)] {
        let ours = || {
            (0..jobs).for_each(|_| pool.spawn(nothing).unwrap().detach());
            pool.drain().unwrap();
        };
        let peer = || {
            let mut set = tokio::task::JoinSet::new();
            (0..jobs).for_each(|_| drop(set.spawn_blocking_on(nothing, runtime.handle())));
            runtime.block_on(set.join_all());
        };
        let per_job = |work: &dyn Fn()| nanos_per(rounds, work) / f64::from(jobs) / 1e3;
        let work = format!("Spawn {jobs} jobs and `drain`, per job");
        let name = versioned("tokio") + ", a `JoinSet` of `spawn_blocking`";
        let row = metric(&work, "µs", Target::None);
        compare(row, &name, 9, || per_job(&ours), || per_job(&peer));
    }
}

fn eight_callers() {
    const CALLS: usize = 5000;
    fn run(call: impl Fn() + Sync) -> [f64; 2] {
        let timed_calls = || {
            (0..CALLS)
                .map(|_| nanos_per(1, &call) / 1e3)
                .collect::<Vec<f64>>()
        };
        let start = Instant::now();
        let latencies = on_threads(8, timed_calls).concat();
        let per_call = micros(start.elapsed()) / latencies.len() as f64;
        [per_call, percentiles(latencies, [99.9])[0]]
    }
    let pool = Pool::new(8);
    let rows = [
        metric(
            "Helper round trip, eight callers, wall time per call",
            "µs",
            Target::Times(2.0),
        ),
        metric(
            "Helper round trip, eight callers, p99.9",
            "µs",
            Target::Within(2.0),
        ),
    ];
    let ours = || run(|| pool.call(FAR, nothing).unwrap());
    compare_all(rows, &blocking_name(), 9, ours, || {
        run(|| call_blocking(nothing))
    });
}

fn pinned() {
    let pool = Pool::new(8);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()
        .unwrap();
    let ours = || nanos_per(20_000, || pool.call(FAR, nothing).unwrap()) / 1e3;
    let peer = || {
        let start = Instant::now();
        runtime.block_on(async {
            for _ in 0..20_000 {
                let call = tokio::task::spawn_blocking(nothing);
                tokio::time::timeout(FAR, call).await.unwrap().unwrap();
            }
        });
        micros(start.elapsed()) / 20_000.0
    };
    black_box((ours(), peer()));
    pin_process();
    let row = metric(
        "Helper round trip, pinned to one core after start-up",
        "µs",
        Target::Times(2.0),
    );
    compare(
        row,
        &(versioned("tokio") + ", `spawn_blocking` with a timeout"),
        11,
        ours,
        peer,
    );
}

fn sparse() {
    fn busy_for_100_micros() {
        let start = Instant::now();
        while start.elapsed() < Duration::from_micros(100) {}
    }
    fn run(pause: Duration, call: impl Fn()) -> [f64; 2] {
        const CALLS: usize = 300;
        let before = cpu_time();
        let after_pause = |_| {
            thread::sleep(pause);
            nanos_per(1, &call) / 1e3
        };
        let [latency] = percentiles((0..CALLS).map(after_pause).collect(), [50.0]);
        [latency, micros(cpu_time() - before) / CALLS as f64]
    }
    let pool = Pool::new(8);
    let shapes: [(&str, Duration, fn()); 2] = [
        ("Helper calls 1 ms apart", Duration::from_millis(1), nothing),
        (
            "Helper calls with 100 µs of work",
            Duration::ZERO,
            busy_for_100_micros,
        ),
    ];
    for (shape, pause, work) in shapes {
        let works = ["median", "CPU per call"].map(|figure| format!("{shape}, {figure}"));
        compare_all(
            works
                .each_ref()
                .map(|work| metric(work, "µs", Target::None)),
            &blocking_name(),
            7,
            || run(pause, || pool.call(FAR, work).unwrap()),
            || run(pause, || call_blocking(work)),
        );
    }
}
