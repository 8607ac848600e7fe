//! Races the end of a foreign read against its deadline, while other threads reuse its descriptor's
//! number as fast as they can.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Sender, unbounded};
use fastrand::Rng;
use hardstop::{interrupt, with_timeout};
use socket2::SockRef;

use crate::World;

const NEIGHBOURS: usize = 2;
const RACES_PER_STEP: u64 = 10;

/// How the races ended.
#[derive(Debug, Default)]
pub(crate) struct Tally {
    in_time: u64,
    /// The scope stopped, but the reply came before the cut.
    late: u64,
    cut: u64,
    neighbours_connections: u64,
}

/// Asks for one byte to be written to a stream after a delay.
type Replier = Sender<(TcpStream, Duration)>;

pub(crate) fn step(world: &World, rng: &mut Rng) {
    world.deadlines.fetch_add(RACES_PER_STEP, Relaxed);
    races(RACES_PER_STEP, rng);
}

pub(crate) fn races(count: u64, rng: &mut Rng) -> Tally {
    let (done, mut tally) = (AtomicBool::new(false), Tally::default());
    let (replier, orders): (Replier, _) = unbounded();
    thread::scope(|threads| {
        threads.spawn(|| {
            for (mut stream, delay) in orders {
                thread::sleep(delay);
                // The other end may have been cut, and whoever reads it judges that.
                let _ = stream.write_all(b".");
            }
        });
        let neighbours = [(); NEIGHBOURS].map(|()| threads.spawn(|| neighbour(&done)));
        let listener = listen();
        let bystander = connected(&listener);
        for _ in 0..count {
            race(&listener, &replier, rng, &mut tally);
            // A look that outlived `interrupt` would find the thread here.
            exchange(&bystander, &replier, micros(rng, 100));
        }
        drop(replier);
        done.store(true, Relaxed);
        tally.neighbours_connections = neighbours.map(|it| it.join().unwrap()).iter().sum();
    });
    tally
}

fn race(listener: &TcpListener, replier: &Replier, rng: &mut Rng, tally: &mut Tally) {
    let (near, far) = connected(listener);
    let (budget, closes_early) = (micros(rng, 600), rng.bool());
    // The reply comes from well before the deadline until after the look that follows it.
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
    match (result, outcome) {
        (Ok(()), outcome) => {
            outcome.unwrap().expect("a read that was cut gave `Ok`");
            exchange(&(near, far), replier, micros(rng, 100));
            tally.in_time += 1;
        }
        (Err(stop), Some(Err(_))) => {
            let peer = listener.local_addr().unwrap().to_string();
            assert!(stop.to_string().contains(&peer), "{stop}");
            tally.cut += 1;
        }
        (Err(_), _) => tally.late += 1,
    }
}

fn exchange((near, far): &(TcpStream, TcpStream), replier: &Replier, delay: Duration) {
    replier.send((far.try_clone().unwrap(), delay)).unwrap();
    let outcome = (&*near).read_exact(&mut [0]);
    outcome.expect("a connection was cut after `interrupt` had returned");
}

/// Opens, uses and closes connections, and says how many.
fn neighbour(done: &AtomicBool) -> u64 {
    let (listener, mut count) = (listen(), 0);
    while !done.load(Relaxed) {
        let (near, far) = connected(&listener);
        for (mut from, mut to) in [(&near, &far), (&far, &near)] {
            let outcome = from.write_all(b".").and_then(|()| to.read_exact(&mut [0]));
            outcome.expect("a neighbour's connection was cut");
        }
        count += 1;
    }
    count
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
