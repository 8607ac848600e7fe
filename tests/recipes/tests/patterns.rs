//! The recipes for retries, hedges, clean-up, files and signals.

#[path = "../../support/mod.rs"]
mod support;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::process::{self, Command};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use hardstop::testing::Clock;
use hardstop::{Pool, Token, check, remaining, shield, sleep, with_timeout};
use recipes::*;
use support::*;

/// A path that is removed when it is dropped.
struct TempPath(PathBuf);

impl TempPath {
    fn new(name: &str) -> TempPath {
        let name = format!("{name}-{}", process::id());
        TempPath(PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name))
    }
}

impl Drop for TempPath {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

fn hang<T>() -> io::Result<T> {
    Err(sleep(Duration::MAX).unwrap_err().into())
}

#[test]
fn an_attempt_that_fails_or_hangs_is_tried_again() {
    let mut attempts = 0;
    let reply = retry(20 * MS, || {
        attempts += 1;
        match attempts {
            1 => Err(io::Error::other("refused")),
            2 => hang(),
            _ => Ok(attempts),
        }
    });
    assert_eq!(reply.unwrap(), 3);
}

#[test]
fn a_stop_during_a_pause_ends_the_retries() {
    let (clock, mut attempts) = (Clock::new(), 0);
    let refused = || {
        attempts += 1;
        Err::<(), _>(io::Error::other("refused"))
    };
    thread::scope(|threads| {
        let caller = threads.spawn(|| clock.run(|| with_timeout(MS, || retry(HOUR, refused))));
        with_timeout(PATIENCE, || clock.wait_for_sleepers(1)).unwrap();
        clock.advance(MS);
        assert_eq!(timeout(caller.join().unwrap()).budget(), MS);
    });
    assert_eq!(attempts, 1);
}

#[test]
fn a_second_copy_is_sent_only_if_the_first_is_slow() {
    let sent = AtomicUsize::new(0);
    assert_eq!(hedged(HOUR, || Ok(sent.fetch_add(1, SeqCst))).unwrap(), 0);
    assert_eq!(sent.swap(0, SeqCst), 1);

    let first_hangs = || match sent.fetch_add(1, SeqCst) {
        0 => hang(),
        copy => Ok(copy),
    };
    let reply = ends_after(20 * MS, || hedged(20 * MS, first_hangs));
    assert_eq!(reply.unwrap(), 1);
}

#[test]
fn clean_up_gets_the_end_of_the_budget_and_runs_after_a_cancel() {
    let (clock, mut left) = (Clock::new(), Vec::new());
    let slow = || {
        clock.advance(8 * SECOND);
        check()
    };
    clock.run(|| {
        with_timeout(10 * SECOND, || {
            let result = with_clean_up(2 * SECOND, slow, || left.push(remaining()));
            assert_eq!(timeout(result.unwrap()).budget(), 8 * SECOND);
            assert_eq!(check(), Ok(()));
        });
        let token = Token::inherit();
        let cancel = || token.cancel();
        let result = token.run(|| with_clean_up(SECOND, cancel, || left.push(remaining())));
        assert_eq!(result, Ok(()));
    });
    assert_eq!(left, [Ok(Some(2 * SECOND)), Ok(Some(SECOND))]);
}

#[test]
fn a_wait_for_a_file_lock_ends_by_a_stop_or_by_its_release() {
    let path = TempPath::new("lock");
    let [holder, waiter] = [(); 2].map(|()| File::create(&path.0).unwrap());
    lock_file(&holder).unwrap();
    timeout(ends_after(30 * MS, || {
        with_timeout(30 * MS, || lock_file(&waiter))
    }));
    drop(holder);
    with_timeout(PATIENCE, || lock_file(&waiter)).unwrap();
    assert!(File::open(&path.0).unwrap().try_lock().is_err());
}

#[test]
fn each_end_of_a_fifo_waits_for_the_other_until_a_stop() {
    let fifo = TempPath::new("fifo");
    let path = &fifo.0;
    assert!(Command::new("mkfifo").arg(path).status().unwrap().success());
    timeout(with_timeout(30 * MS, || fifo_reader(path)));

    // More than the pipe holds, so that both ends have to wait.
    let (sent, mut received) = (vec![7; 1 << 20], Vec::new());
    with_timeout(PATIENCE, || {
        hardstop::thread::scope(|threads| {
            threads.spawn(|| fifo_writer(path).unwrap().write_all(&sent).unwrap());
            let mut reader = fifo_reader(path).unwrap();
            reader.read_to_end(&mut received).unwrap();
        });
    });
    assert!(received == sent);
}

#[test]
fn a_fifo_with_no_reader_keeps_its_writer_waiting_until_a_stop() {
    let fifo = TempPath::new("unread-fifo");
    assert!(
        Command::new("mkfifo")
            .arg(&fifo.0)
            .status()
            .unwrap()
            .success()
    );
    timeout(with_timeout(30 * MS, || fifo_writer(&fifo.0)));
}

#[test]
fn sigterm_lets_jobs_finish_within_the_grace_and_then_clean_up() {
    in_own_process(|| {
        let (submit, jobs) = mpsc::channel::<Job>();
        let (report, reports) = mpsc::channel();
        let stuck_report = report.clone();
        let stuck = move || {
            cancelled(sleep(Duration::MAX));
            shield(|| sleep(20 * MS)).unwrap();
            stuck_report.send("cleaned up").unwrap();
        };
        let brief = move || {
            signal_hook::low_level::raise(signal_hook::consts::SIGTERM).unwrap();
            sleep(20 * MS).unwrap();
            report.send("finished").unwrap();
        };
        submit.send(Box::new(stuck)).unwrap();
        submit.send(Box::new(brief)).unwrap();
        let result = until_sigterm(&Pool::new(2), &jobs, 2 * SECOND);
        assert_eq!(timeout(result).budget(), 2 * SECOND);
        assert!(reports.try_iter().eq(["finished", "cleaned up"]));
    });
}
