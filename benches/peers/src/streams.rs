//! Sockets under a deadline, beside std's with none.

use std::io::{Read, Write};
use std::net::{self, Shutdown};
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use hardstop::net::TcpStream;
use hardstop::{Token, with_timeout};

use crate::measure::{FAR, micros, nanos_per, pin_thread};
use crate::report::{Group, Target, compare, metric};

pub(crate) const GROUPS: &[Group] = &[
    ("stream-ready", ready_read),
    ("stream-ping-pong", ping_pong),
    ("stream-bulk", bulk),
    ("stream-connect", connect),
    ("stream-unix", unix_connect),
    ("stream-cancel", cancel_readers),
];

const STD: &str = "std, no deadline";

pub(crate) fn connected() -> (net::TcpStream, net::TcpStream) {
    let listener = net::TcpListener::bind("127.0.0.1:0").unwrap();
    let near = net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let far = listener.accept().unwrap().0;
    [&near, &far]
        .iter()
        .for_each(|it| it.set_nodelay(true).unwrap());
    (near, far)
}

fn ready_read() {
    const READS: usize = 512;
    let (near, far) = connected();
    let ours = TcpStream::from_std(near.try_clone().unwrap()).unwrap();
    let time = |mut stream: &mut dyn Read| {
        let batch = |_| {
            (&far).write_all(&[0; 64 * READS]).unwrap();
            nanos_per(READS, || {
                assert_eq!((&mut stream).read(&mut [0; 64]).unwrap(), 64)
            })
        };
        (0..100).map(batch).sum::<f64>() / 100.0
    };
    let row = metric(
        "A ready 64-byte read under a deadline",
        "ns",
        Target::Within(1.1),
    );
    compare(
        row,
        STD,
        21,
        || with_timeout(FAR, || time(&mut &ours)),
        || time(&mut &near),
    );
}

fn ping_pong() {
    let (near, mut far) = connected();
    let ours = TcpStream::from_std(near.try_clone().unwrap()).unwrap();
    // On one core, so that where the threads happen to run does not decide the result.
    pin_thread(0);
    thread::spawn(move || {
        let mut message = [0; 64];
        while far.read_exact(&mut message).is_ok() {
            far.write_all(&message).unwrap();
        }
    });
    fn exchange(mut stream: impl Read + Write) {
        stream.write_all(&[0; 64]).unwrap();
        stream.read_exact(&mut [0; 64]).unwrap();
    }
    let ours = || nanos_per(10_000, || with_timeout(FAR, || exchange(&ours))) / 1e3;
    let row = metric(
        "64-byte ping-pong on one core, a new deadline each time",
        "µs",
        Target::Times(0.98),
    );
    compare(row, STD, 11, ours, || {
        nanos_per(10_000, || exchange(&near)) / 1e3
    });
}

fn bulk() {
    const CHUNK: usize = 64 << 10;
    const CHUNKS: usize = (1 << 30) / CHUNK;
    fn gibibytes_per_second<S: Read + Write + Send>(wrap: fn(net::TcpStream) -> S) -> f64 {
        let (near, far) = connected();
        let (mut near, mut far) = (wrap(near), wrap(far));
        let start = Instant::now();
        thread::scope(|threads| {
            threads.spawn(|| {
                pin_thread(0);
                let chunk = vec![0; CHUNK];
                with_timeout(FAR, || {
                    (0..CHUNKS).for_each(|_| near.write_all(&chunk).unwrap())
                });
            });
            threads.spawn(|| {
                pin_thread(1);
                let mut chunk = vec![0; CHUNK];
                with_timeout(FAR, || {
                    (0..CHUNKS).for_each(|_| far.read_exact(&mut chunk).unwrap())
                });
            });
        });
        1.0 / start.elapsed().as_secs_f64()
    }
    let ours = || gibibytes_per_second(|stream| TcpStream::from_std(stream).unwrap());
    let row = metric("1 GiB over loopback", "GiB/s", Target::None);
    compare(row, STD, 7, ours, || gibibytes_per_second(|stream| stream));
}

fn connect() {
    let listener = net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    fn time<S>(listener: &net::TcpListener, connect: impl Fn() -> S) -> f64 {
        nanos_per(500, || drop((connect(), listener.accept().unwrap()))) / 1e3
    }
    let ours = || {
        time(&listener, || {
            with_timeout(FAR, || TcpStream::connect(address)).unwrap()
        })
    };
    let peer = || {
        time(&listener, || {
            net::TcpStream::connect_timeout(&address, FAR).unwrap()
        })
    };
    compare(
        metric("Connect, accept and close", "µs", Target::Times(0.95)),
        "std, `connect_timeout`",
        9,
        ours,
        peer,
    );
}

fn unix_connect() {
    use std::os::unix::net as unix;

    let paths = ["ours", "std"].map(|side| {
        std::env::temp_dir().join(format!("hardstop-peers-{}-{side}", std::process::id()))
    });
    let our_listener = hardstop::net::UnixListener::bind(&paths[0]).unwrap();
    let std_listener = unix::UnixListener::bind(&paths[1]).unwrap();
    let ours = || {
        let _client = hardstop::net::UnixStream::connect(&paths[0]).unwrap();
        our_listener.accept().unwrap();
    };
    let peer = || {
        let _client = unix::UnixStream::connect(&paths[1]).unwrap();
        std_listener.accept().unwrap();
    };
    compare(
        metric(
            "Connect, accept and close a Unix stream",
            "µs",
            Target::None,
        ),
        "std, no deadline",
        11,
        || nanos_per(2000, || with_timeout(FAR, ours)) / 1e3,
        || nanos_per(2000, peer) / 1e3,
    );
    for path in paths {
        std::fs::remove_file(path).unwrap();
    }
}

fn cancel_readers() {
    const READERS: usize = 1000;
    fn millis_until_all_return(
        read: impl Fn(net::TcpStream) + Sync,
        stop: impl FnOnce(&[(net::TcpStream, net::TcpStream)]),
    ) -> f64 {
        let pairs: Vec<_> = (0..READERS).map(|_| connected()).collect();
        let gate = Barrier::new(READERS + 1);
        let reader = |stream: net::TcpStream| {
            gate.wait();
            read(stream);
            let returned = Instant::now();
            gate.wait();
            returned
        };
        thread::scope(|threads| {
            let streams = pairs.iter().map(|(near, _)| near.try_clone().unwrap());
            let readers: Vec<_> = streams.map(|it| threads.spawn(|| reader(it))).collect();
            gate.wait();
            thread::sleep(Duration::from_millis(100));
            let start = Instant::now();
            stop(&pairs);
            gate.wait();
            let last = readers
                .into_iter()
                .map(|it| it.join().unwrap())
                .max()
                .unwrap();
            micros(last - start) / 1e3
        })
    }
    rustix::process::setrlimit(rustix::process::Resource::Nofile, all_descriptors()).unwrap();
    let ours = || {
        let token = Token::root();
        let read = |stream| {
            let mut stream = TcpStream::from_std(stream).unwrap();
            token.run(|| stream.read(&mut [0])).unwrap_err();
        };
        millis_until_all_return(read, |_| token.cancel())
    };
    let peer = || {
        millis_until_all_return(
            |mut stream| assert_eq!(stream.read(&mut [0]).unwrap(), 0),
            |pairs| {
                pairs
                    .iter()
                    .for_each(|(near, _)| near.shutdown(Shutdown::Both).unwrap())
            },
        )
    };
    let row = metric(
        "From `cancel()` until 1,000 blocked readers have returned",
        "ms",
        Target::None,
    );
    compare(row, "std, `shutdown` on each", 5, ours, peer);
}

fn all_descriptors() -> rustix::process::Rlimit {
    let mut limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    limit.current = limit.maximum;
    limit
}
