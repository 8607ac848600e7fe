//! `net::TcpListener`.

mod support;

use std::io::{self, Read};
use std::time::Duration;
use std::{net, thread};

use hardstop::net::TcpListener;
use hardstop::{Token, with_timeout};
use rustix::fd::OwnedFd;
use support::*;

fn bound_and_adopted() -> [TcpListener; 2] {
    let adopted = TcpListener::from_std(net::TcpListener::bind("127.0.0.1:0").unwrap());
    [TcpListener::bind("127.0.0.1:0").unwrap(), adopted.unwrap()]
}

#[test]
fn a_stopped_accept_takes_no_connection_and_leaves_it_listening() {
    for listener in bound_and_adopted() {
        timeout(ends_after(20 * MS, || {
            with_timeout(20 * MS, || listener.accept())
        }));
        let client = net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        timeout(with_timeout(Duration::ZERO, || listener.accept()));
        let (mut stream, from) = listener.accept().unwrap();
        assert_eq!(from, client.local_addr().unwrap());
        timeout(with_timeout(10 * MS, || stream.read(&mut [0])));
    }
}

#[test]
fn threads_that_lose_a_connection_to_another_can_still_be_stopped() {
    for listener in bound_and_adopted() {
        let (token, (accepted, arrivals)) = (Token::root(), crossbeam_channel::unbounded());
        thread::scope(|threads| {
            for _ in 0..4 {
                let serve = || {
                    listener
                        .incoming()
                        .flatten()
                        .for_each(|it| accepted.send(it).unwrap())
                };
                let token = &token;
                threads.spawn(move || token.run(serve));
            }
            for _ in 0..50 {
                let _client = net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
                arrivals.recv_timeout(PATIENCE).unwrap();
            }
            token.cancel();
        });
    }
}

#[test]
fn threads_on_clones_of_a_blocking_listener_can_all_be_stopped() {
    let shared = net::TcpListener::bind("127.0.0.1:0").unwrap();
    for _ in 0..200 {
        let token = Token::root();
        let acceptors = [(); 4].map(|()| {
            let listener = TcpListener::from_std(shared.try_clone().unwrap()).unwrap();
            let token = token.clone();
            thread::spawn(move || token.run(|| listener.accept()).map(|_| token.cancel()))
        });
        thread::sleep(MS);
        let _client = net::TcpStream::connect(shared.local_addr().unwrap()).unwrap();
        eventually(|| acceptors.iter().all(thread::JoinHandle::is_finished));
    }
}

#[cfg(unix)]
#[test]
fn an_adopted_listener_keeps_its_flags() {
    let shared = net::TcpListener::bind("127.0.0.1:0").unwrap();
    let listener = TcpListener::from_std(shared.try_clone().unwrap()).unwrap();
    timeout(with_timeout(MS, || listener.accept()));
    assert!(!socket2::SockRef::from(&shared).nonblocking().unwrap());
}

#[test]
fn an_address_that_is_taken_is_the_systems_error() {
    let first = TcpListener::bind("127.0.0.1:0").unwrap();
    let second = TcpListener::bind(first.local_addr().unwrap());
    assert_eq!(second.unwrap_err().kind(), io::ErrorKind::AddrInUse);
}

#[test]
fn an_accept_that_loses_its_connection_to_other_code_can_still_be_stopped() {
    const ROUNDS: usize = 200;
    let shared = net::TcpListener::bind("127.0.0.1:0").unwrap();
    let listener = TcpListener::from_std(shared.try_clone().unwrap()).unwrap();
    let address = shared.local_addr().unwrap();
    let (accepted, arrivals) = crossbeam_channel::unbounded();
    let (go, rival_may_go) = crossbeam_channel::unbounded();
    let rivals_share = accepted.clone();
    // It looks for a connection just as we do, so that each of us often loses one to the other.
    thread::spawn(move || {
        for () in rival_may_go {
            let _ = hardstop::io::wait_readable(&shared);
            let _ = rivals_share.send(shared.accept().unwrap().1);
        }
    });
    for _ in 0..ROUNDS {
        go.send(()).unwrap();
        let token = Token::root();
        thread::scope(|threads| {
            let ours = threads.spawn(|| {
                while let Ok((_, from)) = token.run(|| listener.accept()) {
                    accepted.send(from).unwrap();
                }
            });
            thread::sleep(MS);
            let client = net::TcpStream::connect(address).unwrap();
            assert_eq!(
                arrivals.recv_timeout(PATIENCE).unwrap(),
                client.local_addr().unwrap()
            );
            token.cancel();
            eventually(|| ours.is_finished());
        });
    }
}

#[test]
fn a_listener_turns_into_a_blocking_std_listener() {
    for listener in bound_and_adopted() {
        let address = listener.local_addr().unwrap();
        let listener = TcpListener::try_from(OwnedFd::try_from(listener).unwrap()).unwrap();
        let listener = listener.into_std().unwrap();
        let late_client = thread::spawn(move || {
            thread::sleep(20 * MS);
            net::TcpStream::connect(address).unwrap()
        });
        let (_stream, from) = listener.accept().unwrap();
        assert_eq!(from, late_client.join().unwrap().local_addr().unwrap());
    }
}
