//! Processes as `/proc` shows them.

use std::fs::{self, File};
use std::io::Read;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::time::Duration;

use rustix::buffer::spare_capacity;

use super::{Identity, Process, own_pid};
use crate::sys::child::pause_while;

/// How long to wait for a process to finish an `exec`.
const LONGEST_EXEC: Duration = Duration::from_millis(100);

// The fields of `/proc/PID/stat`, numbered as in proc_pid_stat(5).
const STATE: usize = 3;
const PARENT: usize = 4;
const GROUP: usize = 5;
const SESSION: usize = 6;
const THREADS: usize = 20;
const START_TIME: usize = 22;
const MEMORY_SIZE: usize = 23;
const START_OF_CODE: usize = 26;
const EXIT_SIGNAL: usize = 38;

/// The fields of `/proc/PID/stat` from [`STATE`] on.
struct Stat(String);

impl Stat {
    fn read(pid: i32) -> Option<Stat> {
        let mut line = [0; 1024];
        let mut file = File::open(format!("/proc/{pid}/stat")).ok()?;
        let length = file.read(&mut line).ok()?;
        Stat::parse(&line[..length])
    }

    fn parse(line: &[u8]) -> Option<Stat> {
        // Field 2 is the program's name in brackets, and may hold any byte.
        let rest = line.rsplit(|&byte| byte == b')').next()?;
        Some(Stat(String::from_utf8(rest.to_vec()).ok()?))
    }

    fn field<T: FromStr>(&self, number: usize) -> Option<T> {
        let text = self.0.split_ascii_whitespace().nth(number - STATE)?;
        text.parse().ok()
    }

    /// `None` for a thread, which `/proc` does not list but does answer for.
    fn process(&self, pid: i32) -> Option<Process> {
        if self.field(EXIT_SIGNAL) == Some(-1) {
            return None;
        }
        let started = self.field(START_TIME)?;
        // The state is the main thread's, which other threads may outlive.
        let has_exited = matches!(self.field(STATE)?, 'Z' | 'X') && self.field::<u32>(THREADS)? < 2;
        Some(Process {
            identity: Identity { pid, started },
            parent: self.field(PARENT)?,
            group: self.field(GROUP)?,
            session: self.field(SESSION)?,
            has_exited,
        })
    }
}

/// `false` if `/proc` is missing, or is that of another pid namespace, where our numbers would name
/// strangers.
fn is_ours() -> bool {
    /// The pid for which that was last confirmed. A forked copy has another.
    static CONFIRMED: AtomicI32 = AtomicI32::new(0);

    let pid = own_pid();
    if CONFIRMED.load(Relaxed) == pid {
        return true;
    }
    let is_ours =
        fs::read_link("/proc/self").is_ok_and(|link| *link.as_os_str() == *pid.to_string());
    if is_ours {
        CONFIRMED.store(pid, Relaxed);
    }
    is_ours
}

/// The entries of `directory` that are numbers. The directory is closed on return, so that one free
/// descriptor is enough for the caller.
fn numbers_in(directory: &str) -> Vec<i32> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let numbers = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    numbers.collect()
}

fn number_in(path: &str) -> Option<i32> {
    let mut text = [0; 16];
    let length = File::open(path).ok()?.read(&mut text).ok()?;
    str::from_utf8(&text[..length]).ok()?.trim().parse().ok()
}

pub(crate) fn pids() -> Vec<i32> {
    if is_ours() {
        numbers_in("/proc")
    } else {
        Vec::new()
    }
}

pub(crate) fn all() -> Vec<Process> {
    let read = |pid| Stat::read(pid)?.process(pid);
    pids().into_iter().filter_map(read).collect()
}

pub(crate) fn find(pid: i32) -> Option<Process> {
    Stat::read(pid)?.process(pid).filter(|_| is_ours())
}

/// No process that starts from now on has a lower [`Identity::started`].
pub(crate) fn start_time_now() -> u64 {
    /// gVisor gives every process a start time of 0.
    static IS_SHOWN: LazyLock<bool> =
        LazyLock::new(|| find(own_pid()).is_some_and(|own| own.identity.started > 0));

    if !*IS_SHOWN {
        return 0;
    }
    // SAFETY: the call takes no pointer.
    let ticks_per_second = unsafe { libc::sysconf(libc::_SC_CLK_TCK) }.max(0) as u64;
    let since_boot = read_clock(libc::CLOCK_BOOTTIME).unwrap_or_default();
    let millis = since_boot.as_millis() as u64;
    // A tick early, in case the kernel rounds differently.
    (millis * ticks_per_second / 1000).saturating_sub(1)
}

/// The pid that was given out last. The kernel counts upwards from it, and wraps at [`pid_max`].
pub(crate) fn last_pid() -> Option<i32> {
    number_in("/proc/sys/kernel/ns_last_pid")
}

pub(crate) fn pid_max() -> Option<i32> {
    number_in("/proc/sys/kernel/pid_max")
}

/// The pids of its children, at a cost that does not depend on the size of the table. `None` if
/// they could not be listed: a kernel can be built without these lists.
pub(crate) fn children(pid: i32) -> Option<Vec<i32>> {
    let threads = numbers_in(&format!("/proc/{pid}/task"));
    let list = |thread| fs::read_to_string(format!("/proc/{pid}/task/{thread}/children")).ok();
    let lists: Vec<String> = threads.into_iter().filter_map(list).collect();
    let pids = lists.iter().flat_map(|list| list.split_ascii_whitespace());
    (!lists.is_empty()).then(|| pids.filter_map(|pid| pid.parse().ok()).collect())
}

/// `false` only if the system shows that it has no handler for `SIGTERM`.
pub(crate) fn may_handle_term(pid: i32) -> bool {
    let Ok(status) = fs::read(format!("/proc/{pid}/status")) else {
        return false;
    };
    let status = String::from_utf8_lossy(&status);
    let caught = status.lines().find_map(|it| it.strip_prefix("SigCgt:"));
    let caught = caught.and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok());
    caught.is_none_or(|mask| mask & (1 << (libc::SIGTERM - 1)) != 0)
}

/// Whether its main thread is running, or is in a call that only `SIGKILL` could interrupt.
pub(crate) fn is_busy(pid: i32) -> bool {
    Stat::read(pid).is_some_and(|stat| matches!(stat.field(STATE), Some('R' | 'D')))
}

/// The processor time that it has used.
pub(crate) fn cpu_time(pid: i32) -> Option<Duration> {
    let mut clock = 0;
    // SAFETY: the pointer is to a local.
    let has_clock = unsafe { libc::clock_getcpuclockid(pid, &mut clock) } == 0;
    has_clock.then(|| read_clock(clock))?
}

fn read_clock(clock: libc::clockid_t) -> Option<Duration> {
    // SAFETY: all zeroes is a time.
    let mut time: libc::timespec = unsafe { std::mem::zeroed() };
    // SAFETY: the pointer is to a local.
    let was_read = unsafe { libc::clock_gettime(clock, &mut time) } == 0;
    was_read.then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// What each of its descriptors refers to: a path, or a name such as `pipe:[1234]`.
pub(crate) fn open_files(pid: i32) -> Vec<(i32, PathBuf)> {
    let target = |fd| Some((fd, fs::read_link(format!("/proc/{pid}/fd/{fd}")).ok()?));
    let descriptors = numbers_in(&format!("/proc/{pid}/fd"));
    descriptors.into_iter().filter_map(target).collect()
}

/// Whether the environment that it was started with has `entry`, which is `NAME=value`.
pub(crate) fn has_variable(pid: i32, entry: &str) -> bool {
    let mut environment = read_environment(pid);
    if environment.as_ref().is_some_and(Vec::is_empty) {
        // There is nothing to read during an `exec`, until the program is loaded. gVisor shows every
        // process as loading, this one included.
        pause_while(LONGEST_EXEC, || is_loading(pid) && !is_loading(own_pid()));
        environment = read_environment(pid);
    }
    let environment = environment.unwrap_or_default();
    let mut entries = environment.split(|&byte| byte == 0);
    entries.any(|it| it == entry.as_bytes())
}

fn read_environment(pid: i32) -> Option<Vec<u8>> {
    let file = File::open(format!("/proc/{pid}/environ")).ok()?;
    // All of it in one read, since an `exec` between two would cut it short.
    let mut environment = Vec::with_capacity(64 << 10);
    while rustix::io::pread(&file, spare_capacity(&mut environment), 0).ok()?
        == environment.capacity()
    {
        environment = Vec::with_capacity(environment.capacity() * 4);
    }
    Some(environment)
}

/// Whether it has memory but no code yet.
fn is_loading(pid: i32) -> bool {
    Stat::read(pid).is_some_and(|stat| {
        stat.field(MEMORY_SIZE) != Some(0_u64) && stat.field(START_OF_CODE) == Some(0_u64)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_looks_like_fields_is_skipped() {
        let line = b"7 (\xff) Z 1 1 1) S 4 5 6 0 -1 0 0 0 0 0 0 0 0 0 20 0 1 0 99 0 0\n";
        let process = Stat::parse(line).unwrap().process(7).unwrap();
        assert_eq!([process.parent, process.group, process.session], [4, 5, 6]);
        assert_eq!((process.identity.started, process.has_exited), (99, false));
    }

    #[test]
    fn a_thread_is_not_a_process() {
        let look = || find(rustix::thread::gettid().as_raw_pid());
        assert_eq!(std::thread::spawn(look).join().unwrap(), None);
        assert!(find(own_pid()).is_some());
    }
}
