//! A thread that waits in `poll`, `select` or `epoll_wait`.

use std::io::{self, Read};
use std::net::{TcpListener, UdpSocket};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{self, Command};

use rustix::event::epoll::{self, EventData, EventFlags};

use crate::calls::{self, SET_WAITS};
use crate::support::*;
use crate::*;

#[test]
fn one_connection_and_the_attempts_are_cut_and_other_kinds_survive() {
    let full = FullListener::new();
    for wait in SET_WAITS {
        let (near, far) = connected();
        let attempts = [full.attempt(), full.attempt()];
        let (pair, pair_far) = UnixStream::pair().unwrap();
        let datagrams = UdpSocket::bind("127.0.0.1:0").unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (pipe, _writer) = io::pipe().unwrap();
        let work = move || {
            let [first, second] = &attempts;
            wait(&[&pair, first, &datagrams, &near, &listener, second, &pipe]);
            (attempts, pair, datagrams, listener)
        };
        let (attempts, pair, datagrams, listener) = is_cut(far.local_addr().unwrap(), work);
        assert_reset(&far);
        for attempt in attempts {
            assert!(attempt.take_error().unwrap().is_some());
        }
        assert!(!calls::poll(&[&pair, &datagrams, &listener], 0));
        send_byte(pair_far);
        assert_eq!(read_byte(pair).unwrap(), 7);
    }
}

#[test]
fn a_set_with_several_connections_is_left_alone() {
    let full = FullListener::new();
    let runs = SET_WAITS.map(|wait| {
        let ((first, first_far), (second, second_far)) = (connected(), connected());
        let attempt = full.attempt();
        let stopped = Stopped::start(move || {
            wait(&[&first, &second, &attempt]);
            (first, second, attempt)
        });
        (stopped, first_far, second_far)
    });
    runs[0].0.assert_runs_on();
    for (stopped, first_far, second_far) in runs {
        send_byte(&first_far);
        let ((first, second, attempt), _) = stopped.finish();
        assert_works(&(first, first_far));
        assert_works(&(second, second_far));
        assert!(attempt.take_error().unwrap().is_none());
    }
}

#[test]
fn connections_in_a_nested_epoll_set_count() {
    let ((outer, outer_far), inner) = (connected(), connected());
    let nested = calls::epoll_of(&[&inner.0]);
    let wait = move || calls::poll(&[&outer, &nested], -1);
    is_spared(wait, || send_byte(&outer_far));
    assert_works(&inner);
}

#[test]
fn one_connection_under_two_numbers_is_one() {
    let (near, far) = connected();
    let duplicate = near.try_clone().unwrap();
    let wait = move || calls::poll(&[&near, &duplicate], -1);
    is_cut(far.local_addr().unwrap(), wait);
    assert_reset(&far);
}

#[test]
fn connections_that_were_reset_and_left_in_the_set_do_not_count() {
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = mute.local_addr().unwrap();
    is_cut(address, move || {
        let (epoll, mut streams) = (calls::epoll_of(&[]), Vec::new());
        for _ in 0..3 {
            let stream = TcpStream::connect(address).unwrap();
            let once = EventFlags::IN | EventFlags::ONESHOT;
            epoll::add(&epoll, &stream, EventData::new_u64(0), once).unwrap();
            calls::epoll_wait(&epoll);
            streams.push(stream);
        }
    });
}

#[test]
fn a_number_that_was_reused_since_it_joined_an_epoll_set_is_not_cut() {
    let ((member, member_far), neighbour) = (connected(), connected());
    let mut number = OwnedFd::from(member.try_clone().unwrap());
    let epoll = calls::epoll_of(&[&number]);
    // The set keeps the member, since `member` is still open, and goes on showing the old number.
    rustix::io::dup3(&neighbour.0, &mut number, rustix::io::DupFlags::CLOEXEC).unwrap();
    is_spared(move || calls::epoll_wait(&epoll), || send_byte(&member_far));
    assert_works(&neighbour);
}

#[test]
fn a_poll_with_a_short_timeout_is_cut() {
    let (mut near, far) = connected();
    let read = move || {
        while !calls::poll(&[&near], 1) {}
        near.read(&mut [0])
    };
    is_cut(far.local_addr().unwrap(), read).unwrap_err();
}

#[test]
fn a_poll_is_cut_after_the_process_was_stopped_and_continued() {
    in_own_process(|| {
        let ((near, far), token) = (connected(), Token::root());
        let (report, reports) = mpsc::channel();
        let wait = || {
            report.send(rustix::thread::gettid().as_raw_pid()).unwrap();
            calls::poll(&[&near], 2 * PATIENCE.as_millis() as i32)
        };
        thread::scope(|threads| {
            threads.spawn(|| token.run(|| interrupt(wait)));
            let path = format!("/proc/self/task/{}/wchan", reports.recv().unwrap());
            eventually(|| std::fs::read_to_string(&path).unwrap().contains("poll"));
            let script = format!("kill -STOP {0}; sleep 0.1; kill -CONT {0}", process::id());
            Command::new("sh").args(["-c", &script]).status().unwrap();
            token.cancel();
            assert_reset(&far);
        });
    });
}
