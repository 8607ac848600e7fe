//! Cutting a connection while threads begin to wait on it.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use loom::thread::spawn;
use rustix::event::PollFlags;

use super::explore;
use crate::Error;
use crate::net::connection::Connection;
use crate::sys::readiness::poll;

#[test]
fn no_thread_polls_through_a_cut() {
    explore(|| {
        let (socket, _peer) = UnixStream::pair().unwrap();
        let connection = Arc::new(Connection::new(socket.into()));
        let waiters = [(); 2].map(|()| {
            let connection = connection.clone();
            spawn(move || connection.subscribe())
        });
        connection.cut(&Error::cancelled(None)).unwrap();
        for waiter in waiters {
            // One that did not see the cause goes on to poll this descriptor.
            if let Ok(wakeup) = waiter.join().unwrap() {
                let wakeup = wakeup.unwrap();
                let ready = poll(&[(wakeup.fd(), PollFlags::IN)], Some(Duration::ZERO));
                assert!(ready.unwrap()[0], "it would sleep through the cut");
            }
        }
    });
}
