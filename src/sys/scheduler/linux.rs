//! On Linux a thread inherits its creator's policy, nice value, cores and timer slack. A shared
//! thread is given the ones that the program was started with, so `taskset`, `chrt` and systemd's
//! settings hold, and what one thread did to itself does not spread. If the watchdog has since been
//! moved to other cores, then so has the whole process, and new threads follow it.
//!
//! All of this is optional, and a seccomp filter may answer any of these calls by killing the
//! process. Nothing tells what a filter would do, so under one no such call is made.

use std::cell::Cell;
use std::num::NonZero;
use std::os::unix::thread::JoinHandleExt;
use std::sync::{Arc, Barrier, Mutex, MutexGuard, OnceLock, PoisonError};
use std::{fs, io, mem, thread};

use rustix::process::{getpriority_process, setpriority_process};
use rustix::thread::{CpuSet, Pid, gettid, sched_getaffinity, sched_setaffinity};
use rustix::thread::{current_timer_slack, set_current_timer_slack};

use crate::sys::fork::PerProcess;

/// The shortest time slice that the kernel grants.
const SLICE_NANOS: u64 = 100_000;
const NO_SLACK: Option<NonZero<u64>> = NonZero::new(1);

/// Unset if the program was started under a filter.
static AT_START: OnceLock<Settings> = OnceLock::new();

/// The loader calls this before `main`, when no thread can have changed its settings yet.
#[used]
#[unsafe(link_section = ".init_array")]
static RECORD_AT_START: extern "C" fn() = record_at_start;

/// The watchdog's thread, while there is one.
static WATCHDOG: PerProcess<Mutex<Option<Pid>>> = PerProcess::empty();

thread_local! {
    /// On a thread that has given up its timer slack, the slack that it had.
    static USUAL_SLACK: Cell<Option<NonZero<u64>>> = const { Cell::new(None) };
}

#[derive(Clone, Copy, PartialEq)]
struct Settings {
    policy: libc::c_int,
    priority: libc::c_int,
    nice: i32,
    cores: CpuSet,
    timer_slack: u64,
}

extern "C" fn record_at_start() {
    if let Some(settings) = Settings::of_this_thread() {
        let _ = AT_START.set(settings);
    }
}

fn watchdog() -> MutexGuard<'static, Option<Pid>> {
    let watchdog = WATCHDOG.get_or_init(Mutex::default).lock();
    watchdog.unwrap_or_else(PoisonError::into_inner)
}

/// A filter belongs to a thread, and the threads that it starts inherit it.
fn may_be_filtered() -> bool {
    let Ok(status) = fs::read("/proc/thread-self/status") else {
        return true;
    };
    let mut lines = status.split(|&byte| byte == b'\n');
    let mode = lines.find_map(|line| line.strip_prefix(b"Seccomp:"));
    mode.is_some_and(|mode| mode.trim_ascii() != b"0")
}

fn attributes() -> Option<libc::sched_attr> {
    // SAFETY: `sched_attr` holds only integers, so all zeroes is a value of it.
    let mut attr: libc::sched_attr = unsafe { mem::zeroed() };
    let size = size_of::<libc::sched_attr>() as libc::c_uint;
    // SAFETY: the kernel writes at most `size` bytes to `attr`. Thread 0 is the calling thread.
    let read = unsafe { libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attr, size, 0) };
    (read == 0).then_some(attr)
}

impl Settings {
    fn of_this_thread() -> Option<Settings> {
        if may_be_filtered() {
            return None;
        }
        let attr = attributes()?;
        Some(Settings {
            policy: attr.sched_policy.cast_signed(),
            priority: attr.sched_priority.cast_signed(),
            nice: getpriority_process(None).ok()?,
            cores: sched_getaffinity(None).ok()?,
            timer_slack: current_timer_slack().ok()?,
        })
    }

    /// What a shared thread should have, if the calling thread would pass on something else.
    fn unless_inherited() -> Option<Settings> {
        let (mut wanted, own) = (*AT_START.get()?, Settings::of_this_thread()?);
        if let Some(watchdog) = *watchdog() {
            wanted.cores = sched_getaffinity(Some(watchdog)).unwrap_or(wanted.cores);
        }
        (wanted != own).then_some(wanted)
    }

    /// `thread` must not have exited.
    fn give_policy_to(&self, thread: libc::pthread_t) {
        // SAFETY: `sched_param` holds only integers, so all zeroes is a value of it.
        let mut parameters: libc::sched_param = unsafe { mem::zeroed() };
        parameters.sched_priority = self.priority;
        // SAFETY: the thread is running, and `parameters` is only read.
        unsafe { libc::pthread_setschedparam(thread, self.policy, &raw const parameters) };
    }

    /// Takes on all but the policy, as far as the system allows.
    fn adopt(&self) {
        let _ = sched_setaffinity(None, &self.cores);
        let _ = setpriority_process(None, self.nice);
        let _ = set_current_timer_slack(NonZero::new(self.timer_slack));
    }
}

/// Starts a thread with the settings that the program was started with, and detaches it.
pub(crate) fn spawn_shared(
    builder: thread::Builder,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<()> {
    if let Some(usual) = USUAL_SLACK.get() {
        // This is the watchdog, which has those settings apart from its slack.
        let _ = set_current_timer_slack(Some(usual));
        let started = builder.spawn(work);
        let _ = set_current_timer_slack(NO_SLACK);
        return started.map(drop);
    }
    let Some(wanted) = Settings::unless_inherited() else {
        return builder.spawn(work).map(drop);
    };
    // The policy is set from here, because a new thread of an idle one might wait long for a turn in
    // which to set it. Then this thread waits, because if it is a real-time one that is pinned to a
    // core, the new thread could never run there to move itself away.
    let meeting = Arc::new(Barrier::new(2));
    let other_side = meeting.clone();
    let thread = builder.spawn(move || {
        other_side.wait();
        wanted.adopt();
        other_side.wait();
        work();
    })?;
    wanted.give_policy_to(thread.as_pthread_t() as libc::pthread_t);
    meeting.wait();
    meeting.wait();
    Ok(())
}

/// Whether the calling thread has a lower priority than the program was started with. Without a
/// privilege, it cannot give the threads that it starts a higher one.
pub(crate) fn is_demoted() -> bool {
    let (Some(start), Some(own)) = (AT_START.get(), Settings::of_this_thread()) else {
        return false;
    };
    own.nice > start.nice || (own.policy == libc::SCHED_IDLE && start.policy != libc::SCHED_IDLE)
}

/// Runs the watchdog's life on the calling thread.
pub(crate) fn as_watchdog(life: impl FnOnce()) {
    let own = Some(gettid());
    *watchdog() = own;
    wake_punctually();
    life();
    watchdog().take_if(|current| Some(*current) == own);
}

/// Takes away the calling thread's timer slack (50 µs by default) and shortens its time slice, which
/// lets it preempt busy threads on Linux 6.12 and later. Neither needs a privilege, and without
/// them its wake-ups are only as late as any other thread's.
fn wake_punctually() {
    let Some(own) = Settings::of_this_thread() else {
        return;
    };
    USUAL_SLACK.set(NonZero::new(own.timer_slack));
    let _ = set_current_timer_slack(NO_SLACK);
    // Under other policies `sched_runtime` means something else, and the user has chosen them.
    if own.policy == libc::SCHED_OTHER
        && let Some(mut attr) = attributes()
    {
        attr.sched_runtime = SLICE_NANOS;
        // The threads that this one starts run user code, and should get the usual slice.
        attr.sched_flags |= libc::SCHED_FLAG_RESET_ON_FORK as u64;
        // SAFETY: the kernel reads `attr.size` bytes, which it set itself to no more than the size
        // of `attr`.
        unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attr, 0) };
    }
}
