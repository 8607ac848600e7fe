//! `net::TcpListener`.

#![cfg(unix)]

mod support;

use std::io::{self, Read};
use std::time::Duration;
use std::{net, thread};

use hardstop::net::TcpListener;
use hardstop::{Token, with_timeout};
use socket2::SockRef;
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

#[test]
fn an_adopted_listener_keeps_its_flags() {
    let shared = net::TcpListener::bind("127.0.0.1:0").unwrap();
    let listener = TcpListener::from_std(shared.try_clone().unwrap()).unwrap();
    timeout(with_timeout(MS, || listener.accept()));
    assert!(!SockRef::from(&shared).nonblocking().unwrap());
}

#[test]
fn an_address_that_is_taken_is_the_systems_error() {
    let first = TcpListener::bind("127.0.0.1:0").unwrap();
    let second = TcpListener::bind(first.local_addr().unwrap());
    assert_eq!(second.unwrap_err().kind(), io::ErrorKind::AddrInUse);
}
