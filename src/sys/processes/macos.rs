//! Processes as libproc and `sysctl` show them.

use std::ffi::{c_int, c_void};
use std::{mem, ptr};

use super::{Identity, Process};

/// More than the system's highest `kern.maxproc`.
const MOST_PROCESSES: usize = 100_000;

/// Runs one of libproc's calls that fill a buffer with pids and return their count.
fn list(call: impl FnOnce(*mut c_void, c_int) -> c_int) -> Option<Vec<i32>> {
    let mut pids = vec![0_i32; MOST_PROCESSES];
    let bytes = size_of_val(pids.as_slice()) as c_int;
    let count = usize::try_from(call(pids.as_mut_ptr().cast(), bytes)).ok()?;
    pids.truncate(count);
    pids.retain(|&pid| pid > 0);
    Some(pids)
}

pub(crate) fn all() -> Vec<Process> {
    // SAFETY: `list` passes a buffer that has that many bytes.
    let pids = list(|buffer, bytes| unsafe { libc::proc_listallpids(buffer, bytes) });
    pids.into_iter().flatten().filter_map(find).collect()
}

/// This system does not show handlers.
pub(crate) fn may_handle_term(_: i32) -> bool {
    true
}

/// Start times here are on the wall clock, which may be set back, so nothing can be ruled out.
pub(crate) fn start_time_now() -> u64 {
    0
}

pub(crate) fn children(pid: i32) -> Option<Vec<i32>> {
    // SAFETY: `list` passes a buffer that has that many bytes.
    list(|buffer, bytes| unsafe { libc::proc_listchildpids(pid, buffer, bytes) })
}

pub(crate) fn find(pid: i32) -> Option<Process> {
    // SAFETY: the structure holds only integers, so all zeroes is a value.
    let mut info: libc::proc_bsdinfo = unsafe { mem::zeroed() };
    let (buffer, bytes) = (ptr::from_mut(&mut info).cast(), size_of_val(&info) as c_int);
    // SAFETY: the buffer has that many bytes.
    let written = unsafe { libc::proc_pidinfo(pid, libc::PROC_PIDTBSDINFO, 0, buffer, bytes) };
    if written != bytes {
        return None;
    }
    let started = info.pbi_start_tvsec * 1_000_000 + info.pbi_start_tvusec;
    Some(Process {
        identity: Identity { pid, started },
        parent: info.pbi_ppid.cast_signed(),
        group: info.pbi_pgid.cast_signed(),
        // SAFETY: the call takes no pointer.
        session: unsafe { libc::getsid(pid) }.max(0),
        has_exited: info.pbi_status == libc::SZOMB,
    })
}

/// Whether the environment that it was started with has `entry`, which is `NAME=value`.
pub(crate) fn has_variable(pid: i32, entry: &str) -> bool {
    // SAFETY: the call takes no pointer.
    let longest = unsafe { libc::sysconf(libc::_SC_ARG_MAX) };
    let mut strings = vec![0_u8; usize::try_from(longest).unwrap_or(0)];
    let mut length = strings.len();
    let mut name = [libc::CTL_KERN, libc::KERN_PROCARGS2, pid];
    let buffer = strings.as_mut_ptr().cast();
    // SAFETY: the name has three parts, and the buffer has `length` bytes.
    let result = unsafe {
        libc::sysctl(
            name.as_mut_ptr(),
            3,
            buffer,
            &mut length,
            ptr::null_mut(),
            0,
        )
    };
    strings.truncate(length);
    // The program's path and its arguments come first, each ended by a zero as the variables are.
    let mut entries = strings.split(|&byte| byte == 0);
    result == 0 && entries.any(|it| it == entry.as_bytes())
}
