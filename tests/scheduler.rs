//! Shared threads take nothing from the thread that happens to start them, and make no optional
//! call under a seccomp filter. Each test runs in a process of its own.

#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

mod support;

use std::num::NonZero;
use std::sync::mpsc;
use std::{fs, thread};

use hardstop::{Token, call, check, interrupt_with, with_timeout};
use rustix::process::{
    Resource, Rlimit, getpriority_process, getrlimit, setpriority_process, setrlimit,
};
use rustix::thread::{CpuSet, Pid, sched_getaffinity, sched_setaffinity};
use support::*;

/// The policy, nice value and cores of a thread, or with `None` of this one.
fn settings(thread: Option<Pid>) -> (i32, i32, CpuSet) {
    // SAFETY: it takes no pointer.
    let policy = unsafe { libc::sched_getscheduler(Pid::as_raw(thread)) };
    let (nice, cores) = (getpriority_process(thread), sched_getaffinity(thread));
    (
        policy & !libc::SCHED_RESET_ON_FORK,
        nice.unwrap(),
        cores.unwrap(),
    )
}

fn own_settings() -> ((i32, i32, CpuSet), u64) {
    (
        settings(None),
        rustix::thread::current_timer_slack().unwrap(),
    )
}

fn threads_named(prefix: &str) -> Vec<Pid> {
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    let is_named = |task: &fs::DirEntry| {
        fs::read_to_string(task.path().join("comm")).is_ok_and(|name| name.starts_with(prefix))
    };
    let pid = |task: fs::DirEntry| Pid::from_raw(task.file_name().to_str()?.parse().ok()?);
    tasks.filter(is_named).filter_map(pid).collect()
}

fn watchdogs() -> Vec<(i32, i32, CpuSet)> {
    let threads = threads_named("hardstop-watchd");
    threads.into_iter().map(|it| settings(Some(it))).collect()
}

fn set_policy(policy: i32, sched_priority: i32) -> bool {
    // SAFETY: the parameters are only read.
    unsafe { libc::sched_setscheduler(0, policy, &libc::sched_param { sched_priority }) == 0 }
}

fn one_core() -> CpuSet {
    let mut cores = CpuSet::new();
    cores.set(rustix::thread::sched_getcpu());
    cores
}

fn spin_until_stopped() -> Result<(), hardstop::Error> {
    loop {
        check()?;
    }
}

/// Runs `hook` for a deadline, so on a thread that the watchdog has started.
fn in_hook<T: Send + 'static>(hook: fn() -> T) -> T {
    let ((send, receive), mut value) = (mpsc::channel(), None);
    let hook = move || _ = send.send(hook());
    timeout(with_timeout(200 * MS, || {
        interrupt_with(hook, || value = receive.recv().ok())
    }));
    value.unwrap()
}

#[test]
fn shared_threads_have_the_programs_settings_whoever_starts_them() {
    in_own_process(|| {
        let usual = own_settings();
        let odd_thread = thread::spawn(move || {
            sched_setaffinity(None, &one_core()).unwrap();
            rustix::thread::set_current_timer_slack(NonZero::new(50_000_000)).unwrap();
            // Without the privilege for a real-time policy, one that needs none.
            assert!(set_policy(libc::SCHED_FIFO, 1) || set_policy(libc::SCHED_BATCH, 0));
            timeout(ends_after(10 * MS, || {
                with_timeout(10 * MS, spin_until_stopped)
            }));
            assert_eq!(call(HOUR, own_settings), Ok(usual));
            assert_eq!(in_hook(own_settings), usual);
        });
        odd_thread.join().unwrap();
        assert_eq!(watchdogs(), [usual.0]);
    });
}

#[test]
fn a_watchdog_that_an_unprivileged_idle_thread_started_is_replaced() {
    in_own_process(|| {
        // SAFETY: neither call takes a pointer.
        assert!(unsafe { libc::getuid() != 0 || libc::setuid(65534) == 0 });
        let usual = settings(None);
        let idle_thread = thread::spawn(|| {
            setpriority_process(None, 19).unwrap();
            assert!(set_policy(libc::SCHED_IDLE, 0));
            Token::root().child_with_timeout(200 * MS)
        });
        let first = idle_thread.join().unwrap();
        timeout(with_timeout(MS, spin_until_stopped));
        eventually(|| threads_named("hardstop-watchd").len() == 1 && first.is_stopped());
        assert_eq!(watchdogs(), [usual]);
    });
}

#[test]
fn a_thread_that_has_set_deadlines_before_replaces_a_demoted_watchdog_too() {
    in_own_process(|| {
        // SAFETY: neither call takes a pointer.
        assert!(unsafe { libc::getuid() != 0 || libc::setuid(65534) == 0 });
        let (usual, threads) = (settings(None), getrlimit(Resource::Nproc));
        // This deadline is refused its watchdog, which leaves the start to the next.
        let no_threads = Rlimit {
            current: Some(0),
            ..threads
        };
        setrlimit(Resource::Nproc, no_threads).unwrap();
        saturated(with_timeout(HOUR, check));
        setrlimit(Resource::Nproc, threads).unwrap();
        let lowly = thread::spawn(|| {
            setpriority_process(None, 19).unwrap();
            Token::root().child_with_timeout(HOUR)
        });
        let _pending = lowly.join().unwrap();
        timeout(with_timeout(MS, spin_until_stopped));
        eventually(|| threads_named("hardstop-watchd").len() == 1);
        assert_eq!(watchdogs(), [usual]);
    });
}

#[test]
fn new_threads_follow_a_process_that_has_been_moved_as_a_whole() {
    in_own_process(|| {
        timeout(with_timeout(MS, spin_until_stopped));
        let cores = one_core();
        for thread in threads_named("") {
            sched_setaffinity(Some(thread), &cores).unwrap();
        }
        assert_eq!(call(HOUR, || settings(None).2), Ok(cores));
    });
}

/// Has the kernel kill the process if this thread, or one that it starts, makes one of `calls`.
fn kill_on(calls: &[libc::c_long]) {
    let step = |code: u32, k: u32, jf: u8| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let mut filter = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for &call in calls {
        filter.push(step(libc::BPF_JMP | libc::BPF_JEQ, call as u32, 1));
        filter.push(step(libc::BPF_RET, libc::SECCOMP_RET_KILL_PROCESS, 0));
    }
    filter.push(step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0));
    let program = libc::sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_mut_ptr(),
    };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the kernel copies the program, which is valid for the length that it gives.
    let set = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) };
    assert_eq!(set, 0);
}

#[test]
fn a_filter_that_kills_on_scheduler_calls_is_never_set_off() {
    in_own_process(|| {
        sched_setaffinity(None, &one_core()).unwrap();
        kill_on(&[
            libc::SYS_sched_getattr,
            libc::SYS_sched_setattr,
            libc::SYS_sched_setaffinity,
            libc::SYS_sched_setparam,
            libc::SYS_sched_setscheduler,
            libc::SYS_setpriority,
        ]);
        timeout(with_timeout(MS, spin_until_stopped));
        assert_eq!((call(HOUR, || 7), in_hook(|| 8)), (Ok(7), 8));
    });
}
