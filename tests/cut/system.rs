//! `interrupt` in a process that is set up unlike a test's.

use std::cell::Cell;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{env, iter, process};

use hardstop::with_timeout;
use rustix::fs::{FlockOperation, fcntl_lock, sendfile};
use rustix::process::{DumpableBehavior, Resource, Rlimit, set_dumpable_behavior, setrlimit};

use crate::support::*;
use crate::*;

#[test]
fn a_cut_leaves_no_descriptor_behind() {
    in_own_process(|| {
        let before = descriptors();
        let (near, far) = connected();
        is_cut(far.local_addr().unwrap(), move || read_byte(near)).unwrap_err();
        drop(far);
        assert_eq!(descriptors(), before);
    });
}

#[test]
fn a_file_in_the_same_call_keeps_its_posix_lock() {
    in_own_process(|| {
        let file = File::open(env::current_exe().unwrap()).unwrap();
        fcntl_lock(&file, FlockOperation::LockShared).unwrap();
        let (near, far) = connected();
        let file = is_cut(far.local_addr().unwrap(), move || {
            while sendfile(&near, &file, Some(&mut 0), 1 << 16).is_ok() {}
            file
        });
        assert!(calls::has_posix_lock(file));
    });
}

#[test]
fn without_descriptors_nothing_is_cut_until_two_are_free() {
    in_own_process(|| {
        let (near, far) = connected();
        let limit = Some(far.as_raw_fd() as u64 + 16);
        let (current, maximum) = (limit, limit);
        setrlimit(Resource::Nofile, Rlimit { current, maximum }).unwrap();
        let mut hoard: Vec<File> = iter::from_fn(|| File::open("/dev/null").ok()).collect();
        let stopped = Stopped::start(move || read_byte(near));
        for _ in 0..2 {
            stopped.assert_runs_on();
            hoard.pop();
        }
        stopped.finish().0.unwrap_err();
        assert_reset(&far);
    });
}

#[test]
fn a_process_that_is_not_dumpable_is_told_once_and_nothing_is_cut() {
    in_own_process(|| {
        calls::drop_root();
        set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
        assert!(logged("dumpable").is_empty());
        for _ in 0..2 {
            assert_eq!(with_timeout(HOUR, || interrupt(|| 6)), Ok(6));
            let (near, far) = connected();
            is_spared(move || read_byte(near), || send_byte(&far)).unwrap();
        }
        assert_eq!(logged("dumpable").len(), 1, "{:?}", logged(""));

        // A service that has dropped its privileges gets its view back this way.
        set_dumpable_behavior(DumpableBehavior::Dumpable).unwrap();
        let (near, far) = connected();
        is_cut(far.local_addr().unwrap(), move || read_byte(near)).unwrap_err();
    });
}

#[test]
fn no_system_call_is_made_until_a_stop() {
    in_own_process(|| {
        static RETURNED: AtomicUsize = AtomicUsize::new(0);
        thread::spawn(|| {
            let call = || with_timeout(HOUR, || interrupt(|| RETURNED.fetch_add(1, SeqCst)));
            // The first use starts the watchdog, and learns the thread's number.
            call().unwrap();
            calls::forbid_system_calls();
            for _ in 0..1000 {
                call().unwrap();
            }
            // The filter ends the thread here, before it can take any lock on its way out.
            thread::yield_now();
            RETURNED.store(0, SeqCst);
        });
        eventually(|| RETURNED.load(SeqCst) == 1001);
    });
}

/// It stands for any exit handler, such as one that flushes telemetry.
struct ReadAtExit(TcpStream);

impl Drop for ReadAtExit {
    fn drop(&mut self) {
        self.0.set_read_timeout(Some(300 * MS)).unwrap();
        let error = self.0.read(&mut [0]).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::WouldBlock);
        // The harness never gets to say so.
        println!("test result: 1 passed");
    }
}

#[test]
fn an_exit_from_inside_the_work_leaves_the_exit_handlers_alone() {
    thread_local!(static AT_EXIT: Cell<Option<ReadAtExit>> = const { Cell::new(None) });
    in_own_process(|| {
        let (near, _far) = connected();
        // Destructors run in reverse, so this one follows the crate's.
        AT_EXIT.set(Some(ReadAtExit(near)));
        let _ = with_timeout(100 * MS, || interrupt(|| process::exit(0)));
    });
}

#[test]
fn no_signal_handler_is_installed() {
    in_own_process(|| {
        let handlers = || {
            let status = fs::read_to_string("/proc/self/status").unwrap();
            let line = status.lines().find(|line| line.starts_with("SigCgt:"));
            line.unwrap().to_owned()
        };
        // The C library installs one of its own with the first thread.
        thread::spawn(|| ()).join().unwrap();
        let (before, (near, far)) = (handlers(), connected());
        is_cut(far.local_addr().unwrap(), move || read_byte(near)).unwrap_err();
        assert_eq!(handlers(), before);
    });
}
