//! How long after its deadline a stop arrives.

use std::io::Read;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use hardstop::net::TcpStream;
use hardstop::{Token, with_deadline};
use rustix::event::{PollFd, PollFlags, poll};

use crate::measure::{among_busy_threads, median, micros, percentiles};
use crate::report::{Group, Target, compare, compare_all, metric, versioned};
use crate::scopes::runtime;
use crate::streams::connected;

pub(crate) const GROUPS: &[Group] = &[
    ("late-read", blocked_read),
    ("late-crowd", crowd),
    ("late-crowd-floor", crowd_floor),
    ("late-cascade", cascade),
];

pub(crate) const BUDGET: Duration = Duration::from_millis(10);
const CROWD: usize = 100_000;
/// Time enough to arm the crowd.
const CROWD_DELAY: Duration = Duration::from_millis(300);

pub(crate) fn median_lateness(wait: impl Fn(std::net::TcpStream) -> Instant) -> f64 {
    let sample = |_| {
        let (near, _far) = connected();
        // Off the beat of any timer tick.
        thread::sleep(Duration::from_micros(fastrand::u64(0..500)));
        let kept_open = near.try_clone().unwrap();
        let deadline = wait(near);
        let late = Instant::now()
            .checked_duration_since(deadline)
            .expect("early");
        drop(kept_open);
        micros(late)
    };
    median((0..15).map(sample).collect())
}

pub(crate) fn poll_lateness() -> f64 {
    median_lateness(|stream| {
        let (deadline, timeout) = (Instant::now() + BUDGET, BUDGET.try_into().unwrap());
        assert_eq!(
            poll(&mut [PollFd::new(&stream, PollFlags::IN)], Some(&timeout)),
            Ok(0)
        );
        deadline
    })
}

fn blocked_read() {
    let ours = || {
        median_lateness(|stream| {
            let mut stream = TcpStream::from_std(stream).unwrap();
            let deadline = Instant::now() + BUDGET;
            with_deadline(deadline, || stream.read(&mut [0])).unwrap_err();
            deadline
        })
    };
    let row = metric(
        "Lateness of a blocked read, median",
        "µs",
        Target::Within(1.8),
    );
    compare(row, "`poll()`", 9, ours, poll_lateness);

    let row = metric(
        "Lateness of a blocked read among 16 busy threads, median",
        "µs",
        Target::None,
    );
    among_busy_threads(16, || compare(row, "`poll()`", 5, ours, poll_lateness));
}

/// Notes when it was woken.
#[derive(Default)]
struct Stamp(OnceLock<Instant>);

impl Wake for Stamp {
    fn wake(self: Arc<Self>) {
        self.0.get_or_init(Instant::now);
    }
}

fn armed<F: Future>(timer: F, waker: &Waker) -> Pin<Box<F>> {
    let mut timer = Box::pin(timer);
    let poll = timer.as_mut().poll(&mut Context::from_waker(waker));
    assert!(poll.is_pending());
    timer
}

/// How late the waker of each deadline is called. None of them is after `end`.
fn lateness<F: Future>(
    deadlines: impl Iterator<Item = Instant>,
    end: Instant,
    timer: impl Fn(Instant) -> F,
) -> Vec<f64> {
    let arm = |deadline| {
        let stamp = Arc::<Stamp>::default();
        let timer = armed(timer(deadline), &stamp.clone().into());
        (deadline, stamp, timer)
    };
    let timers: Vec<_> = deadlines.map(arm).collect();
    thread::sleep((end + Duration::from_millis(200)) - Instant::now());
    let late = timers.iter().map(|(deadline, stamp, _)| {
        let woken = stamp.0.get().expect("lost");
        micros(woken.checked_duration_since(*deadline).expect("early"))
    });
    late.collect()
}

/// The median and p99 lateness of 100,000 timers that expire within `spread`.
fn crowd_lateness<F: Future>(spread: Duration, timer: impl Fn(Instant) -> F) -> [f64; 2] {
    let start = Instant::now() + CROWD_DELAY;
    let deadlines = (0..CROWD).map(|_| start + spread.mul_f64(fastrand::f64()));
    percentiles(lateness(deadlines, start + spread, timer), [50.0, 99.0])
}

fn crowd() {
    let (root, runtime) = (Token::root(), runtime());
    let _context = runtime.enter();
    let shapes = [
        ("in 1 s", Duration::from_secs(1), Target::Times(4.0)),
        ("at once", Duration::ZERO, Target::Times(2.0)),
    ];
    for (when, spread, target) in shapes {
        let works =
            ["median", "p99"].map(|rank| format!("Lateness with 100,000 expiring {when}, {rank}"));
        compare_all(
            works.each_ref().map(|work| metric(work, "µs", target)),
            &versioned("tokio"),
            5,
            || {
                crowd_lateness(spread, |deadline| {
                    root.child_with_deadline(deadline).stopped()
                })
            },
            || crowd_lateness(spread, |deadline| tokio::time::sleep_until(deadline.into())),
        );
    }
}

/// The wakers' own cost is the least that any timer could reach with one thread to call them.
fn crowd_floor() {
    let root = Token::root();
    let timer = |deadline| root.child_with_deadline(deadline).stopped();
    let wakers_alone = || {
        let stamps: Vec<Arc<Stamp>> = (0..CROWD).map(|_| Arc::default()).collect();
        let wakers: Vec<Waker> = stamps.iter().cloned().map(Waker::from).collect();
        thread::sleep(CROWD_DELAY);
        let deadline = Instant::now();
        wakers.into_iter().for_each(Waker::wake);
        let late = |stamp: &Arc<Stamp>| micros(*stamp.0.get().unwrap() - deadline);
        percentiles(stamps.iter().map(late).collect(), [50.0, 99.0])
    };
    let works =
        ["median", "p99"].map(|rank| format!("Lateness with 100,000 expiring at once, {rank}"));
    compare_all(
        works.each_ref().map(|it| metric(it, "µs", Target::None)),
        "the wakers in a loop, with no timer",
        5,
        || crowd_lateness(Duration::ZERO, timer),
        wakers_alone,
    );
}

/// The p99 and worst lateness of one short timer per millisecond, while 1,000,000 that expire just
/// after them are moved down the wheel.
fn lateness_before_a_crowd<F: Future>(timer: impl Fn(Instant) -> F) -> [f64; 2] {
    let start = Instant::now() + Duration::from_millis(1500);
    let end = start + Duration::from_millis(1000);
    let spread = Duration::from_millis(100);
    let later = |_| end + Duration::from_millis(10) + spread.mul_f64(fastrand::f64());
    let _crowd: Vec<_> = (0..1_000_000)
        .map(|it| armed(timer(later(it)), Waker::noop()))
        .collect();
    assert!(Instant::now() < start, "arming took too long");
    let deadlines = (0..1000).map(|it| start + Duration::from_millis(it));
    percentiles(lateness(deadlines, end, timer), [99.0, 100.0])
}

fn cascade() {
    let (root, runtime) = (Token::root(), runtime());
    let _context = runtime.enter();
    let works = ["p99", "worst"].map(|rank| format!("Lateness ahead of 1,000,000 others, {rank}"));
    compare_all(
        works.each_ref().map(|it| metric(it, "µs", Target::None)),
        &versioned("tokio"),
        5,
        || lateness_before_a_crowd(|deadline| root.child_with_deadline(deadline).stopped()),
        || lateness_before_a_crowd(|deadline| tokio::time::sleep_until(deadline.into())),
    );
}
