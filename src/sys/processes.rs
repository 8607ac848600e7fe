//! The system's table of processes: `/proc` on Linux, and `ps` elsewhere.

use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process};

/// Names one process, even after its pid has been reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Identity {
    pub(crate) pid: i32,
    /// Clock ticks from boot, or 0 where that is not known.
    pub(crate) started: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Process {
    pub(crate) identity: Identity,
    pub(crate) parent: i32,
    /// The pids of its parent, its group's leader and its session's leader.
    pub(crate) elders: [i32; 3],
    pub(crate) has_exited: bool,
    is_runnable: bool,
}

pub(crate) use os::{all, exit_handle, find, output_pipes, variable};

/// Whether this process could open nothing now. On Linux, nothing here needs more than one
/// descriptor at a time.
pub(crate) fn lacks_descriptors() -> bool {
    let refusal = std::fs::File::open("/").err();
    matches!(
        refusal.as_ref().and_then(Errno::from_io_error),
        Some(Errno::MFILE | Errno::NFILE)
    )
}

impl Identity {
    fn now(self) -> Option<Process> {
        find(self.pid).filter(|process| process.identity == self)
    }

    pub(crate) fn is_running(self) -> bool {
        self.now().is_some_and(|process| !process.has_exited)
    }

    /// Whether its main thread is on a processor, or waits for one.
    pub(crate) fn is_runnable(self) -> bool {
        self.now().is_some_and(|process| process.is_runnable)
    }

    /// `false` if it is gone, or is not ours to signal.
    pub(crate) fn signal(self, signal: Signal) -> bool {
        let Some(pid) = Pid::from_raw(self.pid) else {
            return false;
        };
        // Opened before the check, so it cannot name a later owner of the pid.
        let mut handle: Option<OwnedFd> = exit_handle(pid);
        if self.now().is_none() {
            // The handle may have taken the last descriptor, which the check needs.
            handle = None;
            if self.now().is_none() {
                return false;
            }
        }
        match handle {
            #[cfg(target_os = "linux")]
            Some(handle) => rustix::process::pidfd_send_signal(handle, signal).is_ok(),
            _ => kill_process(pid, signal).is_ok(),
        }
    }
}

#[cfg(target_os = "linux")]
mod os {
    use std::fs::{self, File};
    use std::io::Read;
    use std::os::fd::OwnedFd;
    use std::thread;
    use std::time::Duration;

    use rustix::process::{Pid, PidfdFlags, pidfd_open};

    use super::{Identity, Process};

    const EXEC_PAUSE: Duration = Duration::from_micros(200);
    const EXEC_PAUSES: u32 = 500;

    /// A descriptor that is readable once the process has exited. Linux has them from 5.3.
    pub(crate) fn exit_handle(pid: Pid) -> Option<OwnedFd> {
        pidfd_open(pid, PidfdFlags::empty()).ok()
    }

    /// `false` if `/proc` is missing, or is that of another pid namespace, where our numbers would
    /// name strangers.
    fn is_ours() -> bool {
        let own_pid = std::process::id().to_string();
        fs::read_link("/proc/self").is_ok_and(|link| link.as_os_str() == own_pid.as_str())
    }

    pub(crate) fn all() -> Vec<Process> {
        let entries = fs::read_dir("/proc").ok().filter(|_| is_ours());
        let entries = entries.into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        // Closes the directory before a file is opened.
        let pids: Vec<i32> = pids.collect();
        pids.into_iter().filter_map(read).collect()
    }

    pub(crate) fn find(pid: i32) -> Option<Process> {
        is_ours().then(|| read(pid))?
    }

    fn read(pid: i32) -> Option<Process> {
        let mut stat = [0; 1024];
        let mut file = File::open(format!("/proc/{pid}/stat")).ok()?;
        let length = file.read(&mut stat).ok()?;
        parse(pid, &stat[..length])
    }

    /// The fields from the third on, numbered as in proc_pid_stat(5).
    fn fields<'a>(stat: &'a [u8]) -> Option<impl Fn(usize) -> Option<&'a str>> {
        // Field 2 is the program's name in brackets, and may hold any byte.
        let rest = stat.rsplit(|&byte| byte == b')').next()?;
        let fields: Vec<&str> = str::from_utf8(rest).ok()?.split_whitespace().collect();
        Some(move |number: usize| fields.get(number - 3).copied())
    }

    fn parse(pid: i32, stat: &[u8]) -> Option<Process> {
        let field = fields(stat)?;
        let elder = |number| field(number)?.parse().ok();
        let started = field(22)?.parse().ok()?;
        Some(Process {
            identity: Identity { pid, started },
            parent: elder(4)?,
            elders: [elder(4)?, elder(5)?, elder(6)?],
            // The state is the main thread's, which others may outlive.
            has_exited: matches!(field(3)?, "Z" | "X") && matches!(field(20)?, "0" | "1"),
            is_runnable: field(3)? == "R",
        })
    }

    /// The value that `name` had in its environment when it was started.
    pub(crate) fn variable(pid: i32, name: &str) -> Option<String> {
        read_variable(pid, name).or_else(|| {
            // An `exec` cuts a read short, and leaves nothing to read until the program is loaded.
            for _ in (0..EXEC_PAUSES).take_while(|_| is_loading(pid) == Some(true)) {
                thread::sleep(EXEC_PAUSE);
            }
            read_variable(pid, name)
        })
    }

    /// Whether it has memory but no code yet.
    fn is_loading(pid: i32) -> Option<bool> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let field = fields(&stat)?;
        Some(field(23)? != "0" && field(26)? == "0")
    }

    fn read_variable(pid: i32, name: &str) -> Option<String> {
        let environment = fs::read(format!("/proc/{pid}/environ")).ok()?;
        let mut entries = environment.split(|&byte| byte == 0);
        let value = entries.find_map(|it| it.strip_prefix(name.as_bytes())?.strip_prefix(b"="))?;
        String::from_utf8(value.to_vec()).ok()
    }

    /// The inode numbers of its stdout and stderr, where they are pipes.
    ///
    /// Its other descriptors prove nothing: a server may have been sent the pipe, and a child of
    /// another thread holds all of ours until it has called `exec`.
    pub(crate) fn output_pipes(pid: i32) -> [Option<u64>; 2] {
        let inode = |fd: i32| {
            let link = fs::read_link(format!("/proc/{pid}/fd/{fd}")).ok()?;
            link.to_str()?
                .strip_prefix("pipe:[")?
                .strip_suffix(']')?
                .parse()
                .ok()
        };
        [1, 2].map(inode)
    }

    #[cfg(test)]
    mod tests {
        use super::*;

        #[test]
        fn a_name_that_looks_like_fields_is_skipped() {
            let stat = b"7 (\xff) Z 1 1 1) S 4 5 6 0 -1 0 0 0 0 0 0 0 0 0 20 0 1 0 99 0 0\n";
            let process = parse(7, stat).unwrap();
            assert_eq!((process.elders, process.identity.started), ([4, 5, 6], 99));
            assert!(!process.has_exited);
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod os {
    use std::os::fd::OwnedFd;
    use std::process::Command;

    use super::{Identity, Pid, Process};

    pub(crate) fn exit_handle(_: Pid) -> Option<OwnedFd> {
        None
    }

    pub(crate) fn all() -> Vec<Process> {
        list(&["-A"])
    }

    pub(crate) fn find(pid: i32) -> Option<Process> {
        list(&["-p", &pid.to_string()]).pop()
    }

    fn list(selection: &[&str]) -> Vec<Process> {
        let columns = ["-o", "pid=", "-o", "ppid=", "-o", "pgid=", "-o", "stat="];
        let output = Command::new("/bin/ps")
            .args(selection)
            .args(columns)
            .output();
        let table = output.map(|output| output.stdout).unwrap_or_default();
        let parse = |line: &str| {
            let mut fields = line.split_whitespace();
            let mut number = || fields.next()?.parse::<i32>().ok();
            let (pid, parent, group) = (number()?, number()?, number()?);
            let state = fields.next()?;
            Some(Process {
                identity: Identity { pid, started: 0 },
                parent,
                elders: [parent, group, group],
                has_exited: state.starts_with('Z'),
                is_runnable: state.starts_with('R'),
            })
        };
        String::from_utf8_lossy(&table)
            .lines()
            .filter_map(parse)
            .collect()
    }

    pub(crate) fn variable(_: i32, _: &str) -> Option<String> {
        None
    }

    pub(crate) fn output_pipes(_: i32) -> [Option<u64>; 2] {
        [None; 2]
    }
}
