//! Stoppable sends and receives, on each kind of channel.

mod support;

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use crossbeam_channel::bounded;
use hardstop::channel::{Receiver, RecvError, SendError, Sender, recv, send};
use hardstop::{Token, check, with_timeout};
use support::*;

fn a_stop_loses_nothing(sender: impl Sender<u32>, receiver: impl Receiver<u32>) {
    stops_every_way(|| recv(&receiver));
    let refused = with_timeout(Duration::ZERO, || send(&sender, 1)).unwrap_err();
    assert_eq!(refused.into_inner(), 1);
    send(&sender, 2).unwrap();
    timeout(with_timeout(Duration::ZERO, || recv(&receiver)));
    assert_eq!(recv(&receiver), Ok(2));
    drop(sender);
    assert_eq!(recv(&receiver), Err(RecvError::Disconnected));
    assert_eq!(
        with_timeout(HOUR, || recv(&receiver)),
        Err(RecvError::Disconnected)
    );
}

#[test]
fn a_stopped_receive_takes_no_message() {
    let (sender, receiver) = bounded(1);
    a_stop_loses_nothing(sender, receiver);
    let (sender, receiver) = mpsc::channel();
    a_stop_loses_nothing(sender, receiver);
    let (sender, receiver) = mpsc::sync_channel(1);
    a_stop_loses_nothing(sender, receiver);
}

fn hands_back<R>((sender, receiver): (impl Sender<u32>, R)) {
    stops_every_way(|| {
        send(&sender, 7).inspect_err(|error| assert_eq!(error.clone().into_inner(), 7))
    });
    drop(receiver);
    assert_eq!(send(&sender, 8), Err(SendError::Disconnected(8)));
    assert_eq!(
        with_timeout(HOUR, || send(&sender, 9)),
        Err(SendError::Disconnected(9))
    );
}

#[test]
fn a_send_that_finds_no_room_or_no_receiver_hands_its_value_back() {
    hands_back(bounded(0));
    hands_back(mpsc::sync_channel(0));
}

#[test]
fn an_error_says_why_and_its_chain_does_not_say_so_again() {
    fn says_why_once(error: &(dyn std::error::Error + 'static)) {
        let chain = std::iter::successors(Some(error), |error| error.source());
        let report: String = chain.map(ToString::to_string).collect();
        assert!(error.to_string().contains("the user left"), "{error}");
        assert_eq!(report.matches("the user left").count(), 1, "{report}");
        assert_eq!(hardstop::Error::find(error), check().err().as_ref());
    }
    let ((sender, receiver), token) = (bounded(1), Token::root());
    token.cancel_with("the user left");
    token.run(|| {
        says_why_once(&send(&sender, 1).unwrap_err());
        says_why_once(&recv(&receiver).unwrap_err());
    });
}

fn delivers_once((sender, receiver): (impl Sender<u64> + Send, impl Receiver<u64>)) {
    const MESSAGES: u64 = 1000;
    let budget = |attempt: u64| Duration::from_micros(attempt % 300);
    thread::scope(|threads| {
        threads.spawn(move || {
            let mut next = 0;
            for attempt in 0.. {
                next += u64::from(with_timeout(budget(attempt), || send(&sender, next)).is_ok());
                if next == MESSAGES {
                    break;
                }
            }
        });
        let attempts = (0..).map(|it| with_timeout(budget(it * 7), || recv(&receiver)));
        let received = attempts.take_while(|result| *result != Err(RecvError::Disconnected));
        assert!(received.flatten().eq(0..MESSAGES));
    });
}

#[test]
fn each_message_arrives_once_while_stops_race_both_ends() {
    delivers_once(bounded(1));
    delivers_once(mpsc::sync_channel(1));
}

#[test]
fn both_ends_meet_on_a_channel_with_no_room() {
    fn meet((sender, receiver): (impl Sender<u32> + Send, impl Receiver<u32>)) {
        hardstop::thread::scope(|threads| {
            threads.spawn(move || (0..20).try_for_each(|number| send(&sender, number)));
            assert!(std::iter::from_fn(|| recv(&receiver).ok()).eq(0..20));
        });
    }
    meet(bounded(0));
    meet(mpsc::sync_channel(0));
}

#[test]
fn a_send_with_no_room_meets_each_receiver_that_the_docs_promise() {
    fn meets(sender: impl Sender<u32> + Send, mut poll: impl FnMut() -> Option<u32>) {
        thread::scope(|threads| {
            threads.spawn(move || with_timeout(PATIENCE, || send(&sender, 7)).unwrap());
            eventually(|| poll() == Some(7));
        });
    }
    let (sender, receiver) = bounded(0);
    meets(sender, || receiver.try_recv().ok());
    let (sender, receiver) = mpsc::sync_channel(0);
    meets(sender, || receiver.recv_timeout(MS).ok());
    let (sender, receiver) = mpsc::sync_channel(1);
    meets(sender, || receiver.try_recv().ok());
}

#[test]
#[cfg(target_os = "linux")]
fn a_receive_under_a_deadline_alone_does_not_poll() {
    let sleeps = || {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        let count = status
            .lines()
            .find_map(|it| it.strip_prefix("voluntary_ctxt_switches:"));
        count.unwrap().trim().parse::<u32>().unwrap()
    };
    let (_sender, receiver) = mpsc::channel::<()>();
    let before = sleeps();
    timeout(with_timeout(400 * MS, || recv(&receiver)));
    assert!(sleeps() - before < 20, "polling would sleep 80 times");
}

/// The other end is dropped by a thread that has seen the same stop, which may well wake first.
fn is_stopped_and_not_disconnected<E: std::error::Error + 'static>(
    other_end: impl Send,
    wait: impl FnOnce() -> Result<(), E>,
) {
    let token = Token::root();
    thread::scope(|threads| {
        threads.spawn(|| {
            thread::sleep(2 * MS);
            token.cancel();
            drop(other_end);
        });
        cancelled(token.run(wait));
    });
}

#[test]
fn a_stop_that_ends_the_other_side_is_not_taken_for_the_end_of_the_channel() {
    for _ in 0..20 {
        let (sender, receiver) = mpsc::channel();
        is_stopped_and_not_disconnected(sender, || recv(&receiver));
        let (sender, receiver) = mpsc::sync_channel(0);
        is_stopped_and_not_disconnected(receiver, || send(&sender, ()));
        let (sender, receiver) = bounded(0);
        is_stopped_and_not_disconnected(sender, || recv(&receiver));
        let (sender, receiver) = bounded(0);
        is_stopped_and_not_disconnected(receiver, || send(&sender, ()));
    }
}
