//! Reads a blocked thread's system call from `/proc`, and later proves that it is still in that call.
//!
//! A descriptor number or a pid means something only while the call that names it lasts. So whatever
//! is learned from a [`Snapshot`] counts only if [`Snapshot::is_current`] holds afterwards.
//!
//! Each file is closed before the next is opened, so that one free descriptor is enough to look.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::process;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::ThreadId;
use crate::primitives::Global;

/// A system call, as the thread's registers gave it to the kernel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Syscall {
    /// -1 if the thread is blocked outside any call, as it is in a page fault.
    pub(super) number: libc::c_long,
    pub(super) arguments: [u64; 6],
}

/// One moment at which a thread was blocked.
pub(crate) struct Snapshot {
    thread: ThreadId,
    pub(super) syscall: Syscall,
    /// Read before `syscall`, so it covers all the time since then.
    runs: u64,
}

impl Snapshot {
    /// `None` if the thread is running, or is waiting for a processor.
    pub(crate) fn take(thread: ThreadId) -> io::Result<Option<Snapshot>> {
        let runs = count_runs(thread)?;
        let snapshot = read_syscall(thread)?.map(|syscall| Snapshot {
            thread,
            syscall,
            runs,
        });
        Ok(snapshot)
    }

    /// Whether the thread has not run since the snapshot was taken.
    ///
    /// Equal calls alone prove nothing: the thread may have closed its socket, opened another under
    /// the same number, and be reading that into the same buffer.
    pub(crate) fn is_current(&self) -> io::Result<bool> {
        let is_same_call = read_syscall(self.thread)? == Some(self.syscall);
        Ok(is_same_call && count_runs(self.thread)? == self.runs)
    }

    pub(crate) fn thread(&self) -> ThreadId {
        self.thread
    }

    /// The thread's file of that name in `/proc`.
    pub(super) fn path(&self, name: &str) -> String {
        path(self.thread, name)
    }

    pub(super) fn read(&self, name: &str) -> io::Result<String> {
        read(self.thread, name)
    }

    /// Copies memory that an argument points to. If it has been unmapped, that is only an error.
    pub(super) fn read_memory(&self, address: u64, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        if length > 0 {
            File::open(self.path("mem"))?.read_exact_at(&mut bytes, address)?;
        }
        Ok(bytes)
    }
}

/// Fails, with the reason, unless `/proc` shows what this process's threads are blocked in.
pub(crate) fn check_view() -> io::Result<()> {
    // A forked child may be in another namespace, so it asks again.
    static HAS_VIEW: Global<AtomicBool> = Global::new(AtomicBool::default);

    if HAS_VIEW.get().load(Relaxed) {
        return Ok(());
    }
    // In the `/proc` of another pid namespace, one thread's number may name a different thread.
    let own_pid = process::id().to_string();
    if fs::read_link("/proc/self")?.as_os_str() != own_pid.as_str() {
        return Err(io::Error::other("it belongs to another pid namespace"));
    }
    // A thread that reads its own entry is in `read`. An emulator shows the host's numbers.
    let own_call = read_syscall(ThreadId::current())?;
    if own_call.is_none_or(|call| call.number != libc::SYS_read) {
        return Err(io::Error::other("it shows another processor's calls"));
    }
    HAS_VIEW.get().store(true, Relaxed);
    Ok(())
}

/// The child processes that `thread` started, or inherited from a thread that has exited.
pub(crate) fn started_by(thread: ThreadId) -> io::Result<Vec<i32>> {
    let list = read(thread, "children")?;
    let pids = list.split_whitespace().filter_map(|pid| pid.parse().ok());
    Ok(pids.collect())
}

fn path(thread: ThreadId, name: &str) -> String {
    format!("/proc/self/task/{}/{name}", thread.0)
}

fn read(thread: ThreadId, name: &str) -> io::Result<String> {
    // `fs::read` would ask for the size, which `/proc` does not know, and then read in small steps.
    let mut bytes = Vec::with_capacity(4096);
    let file = File::open(path(thread, name))?;
    file.take(u64::MAX).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn read_syscall(thread: ThreadId) -> io::Result<Option<Syscall>> {
    Ok(parse_syscall(&read(thread, "syscall")?))
}

/// The three forms of the line are in proc_pid_syscall(5).
fn parse_syscall(line: &str) -> Option<Syscall> {
    let mut words = line.split_whitespace();
    let number = words.next()?.parse().ok()?;
    let mut arguments = [0; 6];
    for (argument, word) in arguments.iter_mut().zip(words) {
        *argument = u64::from_str_radix(word.strip_prefix("0x")?, 16).ok()?;
    }
    Some(Syscall { number, arguments })
}

/// A count that is different once the thread has run and blocked again.
fn count_runs(thread: ThreadId) -> io::Result<u64> {
    // The third figure is the number of time slices. Some kernels give 0, and some have no such file.
    let time_slices = match read(thread, "schedstat") {
        Ok(line) => line
            .split_whitespace()
            .nth(2)
            .and_then(|it| it.parse().ok()),
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        Err(error) => return Err(error),
    };
    match time_slices {
        Some(count @ 1..) => Ok(count),
        _ => parse_context_switches(&read(thread, "status")?)
            .ok_or_else(|| io::Error::other("it does not count context switches")),
    }
}

fn parse_context_switches(status: &str) -> Option<u64> {
    let count = |name: &str| {
        let value = status.lines().find_map(|line| line.strip_prefix(name))?;
        value.trim().parse::<u64>().ok()
    };
    Some(count("voluntary_ctxt_switches:")? + count("nonvoluntary_ctxt_switches:")?)
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::sync::mpsc;
    use std::thread;
    use std::time::Duration;

    use super::*;

    #[test]
    fn each_form_of_the_line_is_understood() {
        assert_eq!(parse_syscall("running\n"), None);
        assert_eq!(parse_syscall("-1 0x7ffc 0x55aa\n").unwrap().number, -1);
        let call = parse_syscall("7 0x10 0x2 0xffffffff 0x0 0x0 0x6 0x7ffc 0x55aa\n").unwrap();
        assert_eq!(call.arguments, [16, 2, 0xffff_ffff, 0, 0, 6]);
    }

    #[test]
    fn a_thread_that_ran_and_made_the_same_call_again_has_moved() {
        let (mut reader, mut writer) = io::pipe().unwrap();
        let (report, reports) = mpsc::channel();
        thread::spawn(move || {
            report.send(ThreadId::current()).unwrap();
            while reader.read(&mut [0]).unwrap() > 0 {
                report.send(ThreadId::current()).unwrap();
            }
        });
        let next_read = || {
            let thread = reports.recv().unwrap();
            loop {
                thread::sleep(Duration::from_millis(1));
                let is_reading = |it: &Snapshot| it.syscall.number == libc::SYS_read;
                let snapshot = Snapshot::take(thread).unwrap().filter(is_reading);
                if let Some(snapshot) = snapshot.filter(|it| it.is_current().unwrap()) {
                    let switches = parse_context_switches(&snapshot.read("status").unwrap());
                    return (snapshot, switches.unwrap());
                }
            }
        };
        let (mut first, switches_before) = next_read();
        writer.write_all(b".").unwrap();
        let (second, switches_after) = next_read();
        // The registers that `read` does not use may differ.
        first.syscall = second.syscall;
        assert!(!first.is_current().unwrap());
        assert!(switches_after > switches_before);
    }
}
