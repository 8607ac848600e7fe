//! What only Linux lets a test see or set up: the process's own limits, a fork, and socket queues.

#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;

use hardstop::server::{Body, Server};
use rustix::process::{Pid, Resource, Rlimit, WaitOptions, getrlimit, setrlimit, waitpid};

use crate::client::*;
use crate::support::*;

/// Returns the limit that was set, which the hard limit may have cut.
fn limit_descriptors(wanted: u64) -> usize {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let limit = wanted.min(maximum.unwrap_or(u64::MAX));
    let current = Some(limit);
    setrlimit(Resource::Nofile, Rlimit { current, maximum }).unwrap();
    limit as usize
}

fn hoard_descriptors() -> Vec<File> {
    limit_descriptors(64);
    std::iter::from_fn(|| File::open("/dev/null").ok()).collect()
}

fn refuse_threads() {
    const NOBODY: libc::uid_t = 65534;
    // The limit does not apply to root.
    // SAFETY: neither call takes a pointer.
    assert!(unsafe { libc::getuid() != 0 || libc::setuid(NOBODY) == 0 });
    let (usual, current) = (getrlimit(Resource::Nproc), Some(1));
    setrlimit(Resource::Nproc, Rlimit { current, ..usual }).unwrap();
}

fn resident_bytes() -> usize {
    memory("RssAnon:")
}

fn memory(field: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let (_, rest) = status.split_once(field).unwrap();
    let kib: usize = rest.split_whitespace().next().unwrap().parse().unwrap();
    kib << 10
}

#[test]
fn accepting_backs_off_without_descriptors_and_recovers() {
    in_own_process(|| {
        logged("");
        let server = serve(Server::builder(), echo);
        let mut hoard = hoard_descriptors();
        hoard.pop();
        let mut client = Client::asking(&server, "/waiting");
        eventually(|| !logged("cannot accept").is_empty());
        thread::sleep(100 * MS);
        assert_eq!(logged("cannot accept").len(), 1);
        drop(hoard);
        assert_eq!(client.reply().text(), "/waiting");
    });
}

#[test]
fn a_logger_that_blocks_does_not_stop_the_server() {
    struct Blocking(Gate);

    impl log::Log for Blocking {
        fn enabled(&self, _: &log::Metadata) -> bool {
            true
        }

        fn log(&self, _: &log::Record) {
            self.0.pass();
        }

        fn flush(&self) {}
    }

    in_own_process(|| {
        let gate = Gate::default();
        log::set_logger(Box::leak(Box::new(Blocking(gate.clone())))).unwrap();
        log::set_max_level(log::LevelFilter::Info);
        let server = serve(Server::builder(), echo);
        let mut hoard = hoard_descriptors();
        hoard.pop();
        let mut client = Client::asking(&server, "/waiting");
        eventually(|| gate.arrivals() == 1);
        drop(hoard);
        assert_eq!(client.reply().text(), "/waiting");
    });
}

#[test]
fn the_defaults_serve_a_thousand_busy_connections() {
    in_own_process(|| {
        limit_descriptors(4096);
        let (server, gate) = gated(Server::builder());
        let asking = |_| Client::asking(&server, "/stuck");
        let clients: Vec<Client> = (0..1000).map(asking).collect();
        eventually(|| server.stats().requests == 1000 && gate.arrivals() == 256);
        gate.open();
        assert!(clients.into_iter().all(|mut it| it.reply().status == 200));
        assert_eq!((server.stats().refusals, server.stats().workers), (0, 256));
    });
}

#[test]
fn idle_connections_take_no_thread_and_under_2_kib() {
    in_own_process(|| {
        // This process holds both ends of each.
        let count = (limit_descriptors(20_100) - 100) / 2;
        let server = serve(Server::builder().workers(1).read_timeout(HOUR), echo);
        get(&server, "/");
        let (threads, memory) = (thread_names().len(), resident_bytes());
        let used_once = |_| {
            let mut client = Client::to(&server);
            client.get("/");
            client.0.into_inner()
        };
        let sockets: Vec<_> = (0..count).map(used_once).collect();
        assert_eq!(server.stats().connections, sockets.len());
        assert!(thread_names().len() <= threads);
        let each = (resident_bytes() - memory) / count;
        assert!(each <= 2048, "{each} bytes for each of {count}");
        println!("{each} bytes for each of {count}");
    });
}

#[test]
fn a_dropped_server_leaves_no_thread_or_descriptor() {
    in_own_process(|| {
        let before = (thread_names().len(), descriptors());
        let server = serve(Server::builder().worker_idle_timeout(HOUR), echo);
        assert_eq!(get(&server, "/").status, 200);
        drop(server);
        eventually(|| (thread_names().len(), descriptors()) == before);
    });
}

/// Runs `work` in a forked child.
fn forked(work: impl FnOnce()) -> Pid {
    // SAFETY: the child takes no lock of ours that another thread may hold, and ends in `_exit`.
    let pid = unsafe { libc::fork() };
    if pid == 0 {
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        // SAFETY: it takes no pointer.
        unsafe { libc::_exit(outcome.is_err().into()) }
    }
    Pid::from_raw(pid).unwrap()
}

fn assert_succeeds(pid: Pid) {
    let (_, status) = waitpid(Some(pid), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0));
}

/// `count` clients each announce 1 MiB and send `sent` bytes of it, under an address-space cap.
fn announce_and_stall(count: usize, sent: usize) {
    const MAX_BUFFERED: usize = 16 << 20;
    let count = count.min(limit_descriptors(count as u64 + 100) - 100);
    let builder = Server::builder().max_buffered(MAX_BUFFERED).workers(1);
    let server = serve(builder.read_timeout(HOUR), echo);
    let (address, (mut near, mut far)) = (server.local_addr(), connected());
    far.set_read_timeout(Some(3 * PATIENCE)).unwrap();
    // The clients are in another process, so that both ends of each fit the descriptor limit.
    let clients = forked(|| {
        let head = "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 1048576\r\n\r\n";
        let request = head.to_owned() + &"x".repeat(sent);
        far.read_exact(&mut [0]).unwrap();
        let connect = |_| {
            let mut socket = TcpStream::connect(address).unwrap();
            socket.write_all(request.as_bytes()).unwrap();
            socket
        };
        let _sockets: Vec<TcpStream> = (0..count).map(connect).collect();
        far.write_all(b"!").unwrap();
        let _ = far.read(&mut [0]);
    });
    drop(far);
    // Each new thread reserves address space of its own, so they start before the cap is set.
    let mut last = Client::to(&server);
    assert_eq!(last.get("/").status, 200);
    let (cap, before) = (memory("VmSize:") + (96 << 20), memory("VmData:"));
    let current = Some(cap as u64);
    setrlimit(
        Resource::As,
        Rlimit {
            current,
            ..getrlimit(Resource::As)
        },
    )
    .unwrap();
    near.write_all(b"!").unwrap();
    near.read_exact(&mut [0]).unwrap();

    // This one is accepted and read after all the others.
    let status = get(&server, "/").status;
    let (stats, grown) = (server.stats(), memory("VmData:") - before);
    near.write_all(b"!").unwrap();
    assert_succeeds(clients);
    assert!(stats.buffered <= MAX_BUFFERED + (64 << 10), "{stats:?}");
    assert!(
        grown <= MAX_BUFFERED * 3 / 2 + count * 1024,
        "{grown} bytes"
    );
    if count * sent > MAX_BUFFERED {
        assert!(stats.refusals > 0, "{stats:?}");
    } else {
        assert_eq!((status, stats.refusals), (200, 0), "{stats:?}");
    }
    eventually(|| server.stats().buffered == 0);
    assert_eq!(last.get("/").status, 200);
}

#[test]
fn lengths_announced_by_3000_clients_take_no_memory() {
    in_own_process(|| announce_and_stall(3000, 1));
}

#[test]
fn lengths_announced_by_16000_clients_take_no_memory() {
    in_own_process(|| announce_and_stall(16_000, 1));
}

#[test]
fn bodies_begun_by_3000_clients_take_no_more_than_max_buffered() {
    in_own_process(|| announce_and_stall(3000, 10_000));
}

#[test]
fn a_forked_child_fails_at_once_and_leaves_the_parents_server_alone() {
    in_own_process(|| {
        let (server, gate) = gated(Server::builder());
        let (mut idle, mut busy) = (Client::to(&server), Client::asking(&server, "/stuck"));
        eventually(|| gate.arrivals() == 1);
        let mut inherited = Some(server);
        let child = forked(|| {
            let server = inherited.take().unwrap();
            let reason = cancelled(server.wait_for_shutdown()).unwrap();
            assert!(reason.contains("fork"));
            server.wait();
            assert_eq!(server.stats().connections, 0);
            server.shutdown(HOUR);
            drop(server);
            let own = serve(Server::builder().processing_timeout(10 * MS), until_stopped);
            assert_eq!(get(&own, "/").status, 422);
        });
        assert_succeeds(child);
        gate.open();
        assert_eq!((busy.reply().status, idle.get("/").status), (200, 200));
        assert_eq!(get(&inherited.unwrap(), "/").status, 200);
    });
}

#[test]
fn a_forked_child_keeps_neither_a_connection_nor_the_port_open() {
    in_own_process(|| {
        let server = serve(Server::builder(), echo);
        let (mut idle, (mut near, mut far)) = (Client::to(&server), connected());
        assert_eq!(idle.get("/").status, 200);
        far.set_read_timeout(Some(3 * PATIENCE)).unwrap();
        let child = forked(|| far.read_exact(&mut [0]).unwrap());
        server.shutdown(HOUR);
        idle.assert_closed();
        assert!(TcpStream::connect(server.local_addr()).is_err());
        near.write_all(b"!").unwrap();
        assert_succeeds(child);
    });
}

#[test]
fn a_request_and_its_stream_wait_for_threads_that_the_system_refuses() {
    in_own_process(|| {
        let gate = Gate::default();
        let held = gate.clone();
        let server = serve(Server::builder(), move |_| {
            held.pass();
            ok(Body::from_reader(&b"hello"[..]))
        });
        let usual = getrlimit(Resource::Nproc);
        refuse_threads();
        let mut client = Client::asking(&server, "/");
        eventually(|| server.stats().requests == 1);
        thread::sleep(50 * MS);
        assert_eq!(server.stats().workers, 0);
        setrlimit(Resource::Nproc, usual).unwrap();
        eventually(|| gate.arrivals() == 1);

        refuse_threads();
        gate.open();
        assert_eq!(client.head().unwrap().status, 200);
        thread::sleep(50 * MS);
        setrlimit(Resource::Nproc, usual).unwrap();
        assert_eq!(client.chunk().unwrap(), b"hello");
    });
}

#[test]
fn a_served_request_is_not_counted_as_a_cancel() {
    in_own_process(|| {
        let server = serve(Server::builder(), echo);
        let mut client = Client::to(&server);
        (0..10).for_each(|_| assert_eq!(client.get("/").status, 200));
        assert_eq!(hardstop::stats().cancels, 0);
    });
}

/// Only Linux shows how much a client on loopback has read.
#[test]
fn a_client_that_reads_a_few_bytes_at_a_time_is_not_reset() {
    const SIZE: usize = 48 << 20;
    let server = serve(Server::builder().write_timeout(SECOND), |_| {
        ok(vec![0; SIZE])
    });
    let mut client = Client::asking(&server, "/");
    // Far too little for TCP to open its window again.
    for _ in 0..60 {
        client.socket().read_exact(&mut [0; 100]).unwrap();
        thread::sleep(50 * MS);
    }
    assert_eq!(server.stats().connections, 1);
    eventually(|| server.stats().connections == 0);
    client.assert_reset();
}

/// Linux keeps what had arrived before a reset.
#[test]
fn a_post_runs_though_its_client_resets_right_behind_it() {
    let (sender, bodies) = std::sync::mpsc::channel();
    let server = serve(Server::builder(), move |request| {
        sender.send(request.into_body())?;
        ok("")
    });
    for number in 100..300 {
        let request = format!("POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 3\r\n\r\n{number}");
        let client = Client::sending(&server, request);
        let socket = socket2::SockRef::from(client.socket());
        socket.set_linger(Some(std::time::Duration::ZERO)).unwrap();
        drop(client);
        assert_eq!(
            bodies.recv_timeout(PATIENCE).unwrap(),
            number.to_string().as_bytes()
        );
    }
}

#[test]
fn a_response_that_is_still_in_the_kernel_survives_a_request_sent_after_the_shutdown() {
    const SIZE: usize = 1 << 20;
    let server = serve(Server::builder(), |_| ok(vec![0; SIZE]));
    let mut client = Client::asking(&server, "/");
    client.socket().peek(&mut [0]).unwrap();
    thread::sleep(50 * MS);
    thread::scope(|threads| {
        threads.spawn(|| server.shutdown(HOUR));
        thread::sleep(100 * MS);
        client.ask("/too-late");
        assert_eq!(client.reply().body.len(), SIZE);
        drop(client);
    });
}

#[test]
fn with_no_more_threads_a_worker_that_polls_is_woken_for_a_pipelined_request() {
    in_own_process(|| {
        let (reader, mut writer) = std::io::pipe().unwrap();
        let server = serve(
            Server::builder().worker_idle_timeout(HOUR),
            move |request| match request.uri().path() {
                "/stream" => ok(Body::from_reader(reader.try_clone()?.take(1))),
                _ => echo(request),
            },
        );
        let mut client = Client::asking(&server, "/stream");
        client.ask("/next");
        client.head().unwrap();
        eventually(|| thread_names().iter().any(|name| name == "hardstop-stream"));
        // After this, the worker is the one that polls.
        assert_eq!(get(&server, "/").status, 200);
        eventually(|| server.stats().connections == 1);
        refuse_threads();
        // The stream's thread ends the response, and so it is the one to queue the next request.
        writer.write_all(b"a").unwrap();
        assert_eq!(
            [client.chunk().unwrap(), client.chunk().unwrap()],
            [&b"a"[..], b""]
        );
        assert_eq!(client.reply().text(), "/next");
    });
}
