//! The recipes that need no server, each against the real library.

#[path = "../../support/mod.rs"]
mod support;

use std::io::{self, BufReader, Write};
use std::net::{TcpListener, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc;
use std::thread;

use hardstop::io::Stoppable;
use hardstop::sync::{Condvar, Mutex};
use hardstop::{Token, check, sleep, with_timeout};
use recipes::*;
use support::*;

/// Runs `work` under a short deadline, which must be what ends it.
#[track_caller]
fn cut_short<T>(work: impl FnOnce() -> T) -> T {
    ends_after(50 * MS, || with_timeout(50 * MS, work))
}

#[test]
fn a_prompt_that_times_out_keeps_what_was_typed() {
    let (keyboard, mut user) = io::pipe().unwrap();
    let (mut input, mut line) = (BufReader::new(Stoppable::new(keyboard)), String::new());
    user.write_all(b"ye").unwrap();
    timeout(ask(&mut input, &mut line, 20 * MS));
    user.write_all(b"s\n").unwrap();
    ask(&mut input, &mut line, HOUR).unwrap();
    assert_eq!(line, "yes\n");
}

#[test]
fn a_datagram_arrives_after_a_timeout() {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let address = socket.local_addr().unwrap();
    timeout(cut_short(|| datagram(&socket, &mut [0; 8])));
    socket.send_to(b"ping", address).unwrap();
    assert_eq!(datagram(&socket, &mut [0; 8]).unwrap(), (4, address));
}

#[test]
fn a_script_is_stopped() {
    timeout(cut_short(|| shell("sleep 60")));
    assert_eq!(shell("echo done").unwrap().stdout, b"done\n");
}

#[test]
fn a_live_replica_beats_a_mute_one() {
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let (live, _) = peer(|mut stream| stream.write_all(b"reply"));
    let (mute_name, live_name) = (mute.local_addr().unwrap().to_string(), live.to_string());
    assert_eq!(
        first_reply(&[&mute_name, &live_name]).unwrap().unwrap(),
        b"reply"
    );
}

#[test]
fn a_websocket_handshake_and_read_are_bounded() {
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let error = cut_short(|| websocket(&mute.local_addr().unwrap().to_string())).unwrap_err();
    assert!(matches!(
        hardstop::Error::find(&*error),
        Some(hardstop::Error::Timeout(_))
    ));

    let (address, server) = peer(|stream| {
        let mut socket = tungstenite::accept(stream).unwrap();
        socket.send("hello".into()).unwrap();
        socket.read().is_err()
    });
    let mut socket = websocket(&address.to_string()).unwrap();
    assert_eq!(socket.read().unwrap(), "hello".into());
    timeout(cut_short(|| socket.read()));
    assert!(server.join().unwrap());
}

#[test]
fn two_requests_that_share_a_rayon_pool_never_stop_each_other() {
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(1)
        .build()
        .unwrap();
    let (doomed, other_is_done) = (Token::root(), AtomicBool::new(false));
    // The pool's one thread runs the other request from inside this stopped job.
    let steals = |_: &u8| {
        doomed.cancel();
        while !other_is_done.load(SeqCst) {
            rayon::yield_now();
        }
        check()
    };
    thread::scope(|threads| {
        let first = threads.spawn(|| doomed.run(|| parallel(&pool, &[0], steals)));
        doomed.wait();
        let doubled = with_timeout(HOUR, || parallel(&pool, &[1, 2, 3], |it| Ok(it * 2)));
        other_is_done.store(true, SeqCst);
        assert_eq!(doubled, Ok(vec![2, 4, 6]));
        cancelled(first.join().unwrap());
    });
}

#[test]
fn a_condvar_wait_ends_by_a_stop_or_by_its_condition() {
    let (flag, changed) = (Mutex::new(false), Condvar::new());
    timeout(cut_short(|| wait_until_set(&flag, &changed)));
    thread::scope(|threads| {
        threads.spawn(|| {
            *flag.lock().unwrap() = true;
            changed.notify_all();
        });
        assert_eq!(
            with_timeout(HOUR, || wait_until_set(&flag, &changed)),
            Ok(())
        );
    });
}

#[test]
fn ctrl_c_cancels_the_root_token() {
    in_own_process(|| {
        let root = until_ctrl_c().unwrap();
        shell(&format!("kill -INT {}", std::process::id())).unwrap();
        assert_eq!(
            cancelled(root.run(|| sleep(PATIENCE))).as_deref(),
            Some("Ctrl-C")
        );
    });
}

#[test]
fn dropping_the_future_stops_the_blocking_work() {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()
        .unwrap();
    let (report, reports) = mpsc::channel();
    runtime.block_on(async {
        assert!(!unblock(Token::inherit).await.unwrap().is_stopped());
        let work = unblock(move || report.send(sleep(PATIENCE)));
        assert!(tokio::time::timeout(20 * MS, work).await.is_err());
    });
    cancelled(reports.recv().unwrap());
}
