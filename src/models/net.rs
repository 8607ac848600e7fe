//! Cutting a connection while threads begin to wait on it, and stopping an `accept` on its helper.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use loom::thread::spawn;
use rustix::event::PollFlags;

use super::{reach, reach_within, spawn_with};
use crate::net::acceptor::Acceptor;
use crate::net::connection::Connection;
use crate::sys::readiness::poll;
use crate::{Error, Token};

#[test]
fn no_thread_polls_through_a_cut() {
    reach(["saw the cause", "was woken"], || {
        let (socket, _peer) = UnixStream::pair().unwrap();
        let connection = Arc::new(Connection::new(socket.into()));
        let (to_cut, to_wait_on) = (connection.clone(), connection.clone());
        let cutter = spawn(move || to_cut.cut(&Error::cancelled(None)).unwrap());
        // This one may open the descriptor first, or close it early.
        let other_waiter = spawn(move || drop(to_wait_on.subscribe()));
        let subscribed = connection.subscribe();
        cutter.join().unwrap();
        other_waiter.join().unwrap();
        let Ok(wakeup) = subscribed else {
            return "saw the cause";
        };
        let wakeup = wakeup.unwrap();
        let ready = poll(&[(wakeup.fd(), PollFlags::IN)], Some(Duration::ZERO));
        assert!(ready.unwrap()[0], "it would sleep through the cut");
        "was woken"
    });
}

/// A stream stands in for a blocking listener, and each of its bytes for a connection. It is always
/// ready, since loom cannot see a thread that waits in `poll`.
#[test]
fn a_stop_loses_no_connection_that_a_helper_is_accepting() {
    reach_within(2, [(Some(1), 2), (None, 1)], || {
        let (listener, mut clients) = UnixStream::pair().unwrap();
        clients.write_all(&[1, 2, 3]).unwrap();
        let accept = |mut listener: &UnixStream| {
            let mut connection = [0];
            listener.read_exact(&mut connection).map(|()| connection[0])
        };
        let (acceptor, token) = (Acceptor::adopt(listener, accept).unwrap(), Token::root());
        let canceller = spawn_with(&token, |token| token.cancel());
        let first = token.run(|| acceptor.accept()).ok();
        let second = acceptor.accept().unwrap();
        canceller.join().unwrap();
        (first, second)
    });
}
