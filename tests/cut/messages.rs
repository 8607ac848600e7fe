//! What errors and warnings say. The pool's own warning is tested with the pool.

use std::net::{TcpListener, UdpSocket};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use hardstop::{Pool, check, shield, with_timeout};

use crate::support::*;
use crate::*;

const UNCUT: &str = "cannot cut";
const UNSEEN: &str = "nothing in it saw the stop";

#[test]
fn the_error_gives_the_budget_the_line_and_the_peer() {
    let (near, far) = connected();
    let (file, line, peer) = (file!(), line!() + 1, far.local_addr().unwrap().to_string());
    let error = with_timeout(200 * MS, || interrupt(|| read_byte(&near))).unwrap_err();
    assert_eq!(
        error.to_string(),
        format!("timed out after 200ms (set at {file}:{line}:17) while waiting on {peer}")
    );
    assert_eq!(error.waiting_on(), Some(peer.as_str()));
}

#[test]
fn each_call_under_one_scope_names_its_own_peer() {
    let (token, gate) = (Token::root(), Gate::default());
    let read = || {
        let (near, far) = connected();
        let work = || {
            gate.pass();
            read_byte(near)
        };
        let error = token.run(|| interrupt(work)).unwrap_err();
        let peer = far.local_addr().unwrap().to_string();
        assert_eq!(error.waiting_on(), Some(peer.as_str()));
    };
    thread::scope(|threads| {
        threads.spawn(read);
        threads.spawn(read);
        eventually(|| gate.arrivals() == 2);
        token.cancel();
        gate.open();
    });
    assert_eq!(token.run(check).unwrap_err().waiting_on(), None);
}

#[test]
fn a_wait_that_cannot_be_cut_is_named_in_a_warning_at_a_bounded_rate() {
    in_own_process(|| {
        assert!(logged(UNCUT).is_empty());
        let (near, far) = UnixStream::pair().unwrap();
        let read = |_| {
            let near = near.try_clone().unwrap();
            Stopped::start(move || read_byte(near))
        };
        let calls: Vec<_> = (0..10).map(read).collect();
        eventually(|| !logged(UNCUT).is_empty());
        calls[0].assert_runs_on();
        drop(far);
        calls.into_iter().for_each(|call| drop(call.finish()));
        let lines = logged(UNCUT);
        assert!(lines.len() < 5, "{lines:?}");
        assert!(lines[0].contains("waiting on a socket pair"), "{lines:?}");
    });
}

#[test]
fn a_cut_and_a_long_shielded_wait_are_not_warned_of() {
    in_own_process(|| {
        assert!(logged("").is_empty());
        let (near, far) = connected();
        is_cut(far.local_addr().unwrap(), move || {
            let _ = read_byte(near);
            shield(|| thread::sleep(SECOND));
        });
        assert_eq!(logged(""), [""; 0]);
    });
}

#[test]
fn a_scope_that_is_left_long_after_an_unseen_deadline_is_warned_of() {
    in_own_process(|| {
        assert!(logged(UNSEEN).is_empty());
        let overrun = || thread::sleep(SECOND / 2);
        let seen_by_a_check = || {
            overrun();
            check()
        };
        timeout(with_timeout(10 * MS, seen_by_a_check));
        timeout(with_timeout(10 * MS, || interrupt(overrun)));
        with_timeout(HOUR, overrun);
        assert_eq!(logged(UNSEEN), [""; 0]);

        let place = format!("{}:{}:", file!(), line!() + 1);
        with_timeout(10 * MS, overrun);
        let [line] = &logged(UNSEEN)[..] else {
            panic!("{:?}", logged(""))
        };
        for part in [&place, "hardstop::interrupt", "hardstop::call"] {
            assert!(line.contains(part), "{line}");
        }
    });
}

#[test]
fn each_kind_of_wait_is_put_into_words() {
    /// `work` is left stuck on a helper.
    #[track_caller]
    fn is_described<T: Send + 'static>(text: &str, work: impl FnOnce() -> T + Send + 'static) {
        let (pool, token) = (Pool::new(1), Token::root());
        let canceller = token.clone();
        let stop_and_work = move || {
            canceller.cancel();
            work()
        };
        cancelled(token.run(|| pool.call(HOUR, stop_and_work)));
        eventually(|| pool.stuck().iter().any(|it| it.waiting_on() == Some(text)));
    }

    in_own_process(|| {
        is_described("a sleep", || thread::sleep(HOUR));
        is_described("a lock or another thread", Gate::default().work());
        is_described("a listener", || TcpListener::bind("127.0.0.1:0")?.accept());
        is_described("a datagram socket", || {
            UdpSocket::bind("127.0.0.1:0")?.recv(&mut [0])
        });
        is_described("a pipe", || read_byte(&io::pipe()?.0));

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let peer = listener.local_addr().unwrap();
        let [one, other] = [(); 2].map(|()| TcpStream::connect(peer).unwrap());
        let several = format!("2 connections at once ({peer}, {peer})");
        is_described(&several, move || calls::poll(&[&one, &other], -1));

        let mut command = Command::new("cat");
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let stdout = child.stdout.take().unwrap();
        is_described(&format!("child process {} (cat)", child.id()), || {
            read_byte(stdout)
        });
        assert!(child.wait().unwrap().success());
    });
}
