//! Cutting a connection while threads begin to wait on it.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use loom::thread::spawn;
use rustix::event::PollFlags;

use super::reach;
use crate::Error;
use crate::net::connection::Connection;
use crate::sys::readiness::poll;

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
