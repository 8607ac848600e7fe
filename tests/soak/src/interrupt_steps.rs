//! Races the end of a foreign read against its deadline, while other threads reuse its descriptor's
//! number as fast as they can.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Sender, unbounded};
use fastrand::Rng;
use hardstop::{interrupt, with_timeout};
use socket2::SockRef;

use crate::World;

const NEIGHBOURS: usize = 2;
/// Each spends most of its time waiting, and is one more neighbour to the others.
const RACERS: u64 = 4;
const RACES_PER_STEP: u64 = 12;
const LONGEST_BUDGET: Duration = Duration::from_millis(20);

/// How the races ended.
#[derive(Debug, Default)]
pub(crate) struct Tally {
    in_time: AtomicU64,
    /// The scope stopped, but the reply came before the cut.
    late: AtomicU64,
    cut: AtomicU64,
    neighbours_connections: AtomicU64,
}

/// Asks for one byte to be written to a stream after a delay.
type Replier = Sender<(TcpStream, Duration)>;

pub(crate) fn step(world: &World, rng: &mut Rng) {
    world.deadlines.fetch_add(RACES_PER_STEP, Relaxed);
    races(RACES_PER_STEP, rng);
}

pub(crate) fn races(count: u64, rng: &mut Rng) -> Tally {
    let (done, tally) = (AtomicBool::new(false), Tally::default());
    thread::scope(|threads| {
        for _ in 0..NEIGHBOURS {
            threads.spawn(|| neighbour(&done, &tally));
        }
        thread::scope(|racers| {
            for index in 0..RACERS {
                let (share, rng, tally) = ((count + index) / RACERS, rng.fork(), &tally);
                racers.spawn(move || racer(share, rng, tally));
            }
        });
        done.store(true, Relaxed);
    });
    tally
}

fn racer(count: u64, mut rng: Rng, tally: &Tally) {
    let (replier, orders): (Replier, _) = unbounded();
    let replies = thread::spawn(|| {
        for (mut stream, delay) in orders {
            thread::sleep(delay);
            // The other end may have been cut, and whoever reads it judges that.
            let _ = stream.write_all(b".");
        }
    });
    let listener = listen();
    let bystander = connected(&listener);
    let mut budget = Duration::from_micros(500);
    for _ in 0..count {
        // The budget follows the reply, however busy the machine is. Two races in three expire.
        let was_in_time = race(budget, &listener, &replier, &mut rng, tally);
        let factor = if was_in_time { 0.8 } else { 1.12 };
        budget = budget.mul_f64(factor).min(LONGEST_BUDGET);
        // A look that outlived `interrupt` would find the thread here.
        exchange(&bystander, &replier, micros(&mut rng, 100));
    }
    drop(replier);
    replies.join().unwrap();
}

/// Whether the read ended in time.
fn race(
    budget: Duration,
    listener: &TcpListener,
    replier: &Replier,
    rng: &mut Rng,
    tally: &Tally,
) -> bool {
    let (near, far) = connected(listener);
    let closes_early = rng.bool();
    let order = (far.try_clone().unwrap(), micros(rng, 500));
    let (mut reading, mut outcome) = (Some(near.try_clone().unwrap()), None);
    let work = || {
        replier.send(order).unwrap();
        outcome = Some(reading.as_ref().unwrap().read_exact(&mut [0]));
        if closes_early {
            // The number is free for a neighbour while a look may still be under way.
            reading = None;
            thread::yield_now();
        }
    };
    let start = Instant::now();
    let result = with_timeout(budget, || interrupt(work));
    if let Err(stop) = &result {
        assert!(start.elapsed() >= budget, "early: {stop}");
    }
    let counter = match (&result, outcome) {
        (Ok(()), outcome) => {
            outcome.unwrap().expect("a read that was cut gave `Ok`");
            exchange(&(near, far), replier, micros(rng, 100));
            &tally.in_time
        }
        (Err(stop), Some(Err(_))) => {
            let peer = listener.local_addr().unwrap().to_string();
            assert!(stop.to_string().contains(&peer), "{stop}");
            &tally.cut
        }
        (Err(_), _) => &tally.late,
    };
    counter.fetch_add(1, Relaxed);
    result.is_ok()
}

fn exchange((near, far): &(TcpStream, TcpStream), replier: &Replier, delay: Duration) {
    replier.send((far.try_clone().unwrap(), delay)).unwrap();
    let outcome = (&*near).read_exact(&mut [0]);
    outcome.expect("a connection was cut outside `interrupt`");
}

/// Opens, uses and closes connections.
fn neighbour(done: &AtomicBool, tally: &Tally) {
    let listener = listen();
    while !done.load(Relaxed) {
        let (near, far) = connected(&listener);
        for (mut from, mut to) in [(&near, &far), (&far, &near)] {
            let outcome = from.write_all(b".").and_then(|()| to.read_exact(&mut [0]));
            outcome.expect("a neighbour's connection was cut");
        }
        tally.neighbours_connections.fetch_add(1, Relaxed);
    }
}

fn listen() -> TcpListener {
    TcpListener::bind("127.0.0.1:0").unwrap()
}

fn connected(listener: &TcpListener) -> (TcpStream, TcpStream) {
    let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let (far, _) = listener.accept().unwrap();
    // Closed connections would otherwise use up the ports.
    let linger = SockRef::from(&near).set_linger(Some(Duration::ZERO));
    linger.and_then(|()| far.set_nodelay(true)).unwrap();
    (near, far)
}

fn micros(rng: &mut Rng, limit: u64) -> Duration {
    Duration::from_micros(rng.u64(..limit))
}
