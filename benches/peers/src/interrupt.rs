//! Foreign calls under `interrupt`.

use std::cell::RefCell;
use std::fs::File;
use std::io::Read;
use std::net::{TcpListener, TcpStream};
use std::num::NonZero;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, thread};

use hardstop::{interrupt, with_deadline, with_timeout};
use redis::{AsyncConnectionConfig, Client};
use rustix::net::connect_unspec;
use rustix::thread::{gettid, set_current_timer_slack};

use crate::lateness::{BUDGET, median_lateness, poll_lateness};
use crate::measure::{FAR, nanos_per, pin_thread};
use crate::report::{Group, Target, compare, metric, versioned};

pub(crate) const GROUPS: &[Group] = &[
    ("interrupt-redis", redis_call),
    ("interrupt-late", foreign_read),
];

const CALLS: usize = 5000;

/// A throwaway Redis on loopback, which keeps nothing on disk.
struct Redis {
    child: Child,
    client: Client,
}

impl Redis {
    fn start() -> Redis {
        let free = TcpListener::bind("127.0.0.1:0").and_then(|it| it.local_addr());
        let (port, password) = (free.unwrap().port(), fastrand::u128(..));
        let child = Command::new("redis-server")
            .args(["--bind", "127.0.0.1", "--port", &port.to_string()])
            .args(["--save", "", "--requirepass", &password.to_string()])
            .current_dir(env::temp_dir())
            .stdout(Stdio::null())
            .spawn()
            .expect("redis-server must be on PATH");
        let client = Client::open(format!("redis://:{password}@127.0.0.1:{port}")).unwrap();
        let mut redis = Redis { child, client };
        while redis.client.get_connection().is_err() {
            assert_eq!(redis.child.try_wait().unwrap(), None, "Redis did not start");
            thread::sleep(Duration::from_millis(10));
        }
        redis
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

fn redis_call() {
    // The server inherits the core, so that where it happens to run does not decide the result.
    pin_thread(0);
    let (server, get) = (Redis::start(), redis::Cmd::get("key"));
    let blocking = RefCell::new(server.client.get_connection().unwrap());
    let plain = || get.exec(&mut *blocking.borrow_mut()).unwrap();
    let ours = || {
        let call = || with_timeout(FAR, || interrupt(plain)).unwrap();
        nanos_per(CALLS, call) / 1e3
    };

    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_all().build().unwrap();
    // The client's own timer would be a second one.
    let config = AsyncConnectionConfig::new().set_response_timeout(None);
    let connect = server
        .client
        .get_multiplexed_async_connection_with_config(&config);
    let mut connection = runtime.block_on(connect).unwrap();
    let mut call = || {
        let timed = async { tokio::time::timeout(FAR, get.exec_async(&mut connection)).await };
        runtime.block_on(timed).unwrap().unwrap();
    };

    let work = "A Redis call under `interrupt`, on one core";
    let name = format!("{}, async, with tokio's `timeout`", versioned("redis"));
    let row = metric(work, "µs", Target::Times(2.0));
    compare(row, &name, 11, ours, || nanos_per(CALLS, &mut call) / 1e3);

    let row = metric(work, "µs", Target::Times(0.98));
    compare(row, "the same call, no deadline", 21, ours, || {
        nanos_per(CALLS, plain) / 1e3
    });
}

fn foreign_read() {
    let ours = || {
        median_lateness(|mut stream| {
            let deadline = Instant::now() + BUDGET;
            with_deadline(deadline, || interrupt(|| stream.read(&mut [0]))).unwrap_err();
            deadline
        })
    };
    let work = "Lateness of a foreign read under `interrupt`, median";
    let row = metric(work, "µs", Target::Times(0.5));
    compare(row, "`poll()`", 9, ours, poll_lateness);

    let name = "the same wake-ups and reset, with one read of `/proc`";
    compare(
        metric(work, "µs", Target::None),
        name,
        9,
        ours,
        lateness_with_one_read,
    );
}

/// The least that a cut could take. One thread wakes at the deadline and tells a second, which reads
/// the blocked call and resets the socket. It already holds that, and proves nothing about it.
fn lateness_with_one_read() -> f64 {
    let (to_timer, deadlines) = mpsc::channel::<(Instant, TcpStream)>();
    let (to_cutter, due) = mpsc::channel();
    thread::spawn(move || {
        set_current_timer_slack(NonZero::new(1)).unwrap();
        for (deadline, stream) in deadlines {
            thread::sleep(deadline - Instant::now());
            to_cutter.send(stream).unwrap();
        }
    });
    let blocked_call = format!("/proc/self/task/{}/syscall", gettid());
    thread::spawn(move || {
        for stream in due {
            assert!(
                File::open(&blocked_call)
                    .unwrap()
                    .read(&mut [0; 256])
                    .unwrap()
                    > 0
            );
            connect_unspec(stream).unwrap();
        }
    });
    median_lateness(|mut stream| {
        let (deadline, duplicate) = (Instant::now() + BUDGET, stream.try_clone().unwrap());
        to_timer.send((deadline, duplicate)).unwrap();
        stream.read(&mut [0]).unwrap_err();
        deadline
    })
}
