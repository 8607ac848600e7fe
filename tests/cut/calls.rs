//! Blocking system calls as C libraries make them.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::{io, mem, ptr};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

pub(crate) type Set<'a> = &'a [&'a dyn AsFd];
/// Waits until a member of the set is readable.
pub(crate) type SetWait = fn(Set<'_>);

pub(crate) const SET_WAITS: [SetWait; 8] = [
    |set| _ = poll(set, -1),
    ppoll,
    select,
    pselect,
    |set| epoll_wait(&epoll_of(set)),
    epoll_pwait,
    |set| epoll_wait(&epoll_of(&[&epoll_of(set)])),
    |set| _ = poll(&[&epoll_of(set)], -1),
];

#[track_caller]
fn checked(result: libc::c_int) -> libc::c_int {
    assert!(result >= 0, "{}", io::Error::last_os_error());
    result
}

/// The set, after an entry that is switched off, as libraries leave them.
fn poll_entries(set: Set<'_>) -> Vec<libc::pollfd> {
    let numbers = set.iter().map(|fd| fd.as_fd().as_raw_fd());
    let entry = |fd| libc::pollfd {
        fd,
        events: libc::POLLIN,
        revents: 0,
    };
    [-1].into_iter().chain(numbers).map(entry).collect()
}

/// Whether a member became readable in time.
pub(crate) fn poll(set: Set<'_>, millis: i32) -> bool {
    let mut entries = poll_entries(set);
    // SAFETY: the pointer and the length are the vector's.
    checked(unsafe { libc::poll(entries.as_mut_ptr(), entries.len() as _, millis) }) > 0
}

fn ppoll(set: Set<'_>) {
    let mut entries = poll_entries(set);
    let (first, count) = (entries.as_mut_ptr(), entries.len() as _);
    // SAFETY: the pointer and the length are the vector's, and the rest may be null.
    checked(unsafe { libc::ppoll(first, count, ptr::null(), ptr::null()) });
}

fn fd_set(set: Set<'_>) -> (libc::c_int, libc::fd_set) {
    // SAFETY: all zeroes is the empty set.
    let (mut count, mut bits) = (0, unsafe { mem::zeroed() });
    for fd in set.iter().map(|fd| fd.as_fd().as_raw_fd()) {
        assert!((fd as usize) < libc::FD_SETSIZE);
        // SAFETY: the number is within the set.
        unsafe { libc::FD_SET(fd, &mut bits) };
        count = count.max(fd + 1);
    }
    (count, bits)
}

fn select(set: Set<'_>) {
    let ((count, mut readable), none) = (fd_set(set), ptr::null_mut::<libc::fd_set>());
    // The C library would turn this call into `pselect6`.
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the set is valid, and the rest may be null.
    checked(
        unsafe { libc::syscall(libc::SYS_select, count, &mut readable, none, none, none) } as _,
    );
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: the set is valid, and the rest may be null.
    checked(unsafe { libc::select(count, &mut readable, none, none, ptr::null_mut()) });
}

/// Lists each member twice: for reading, and for exceptions.
fn pselect(set: Set<'_>) {
    let ((count, mut readable), (_, mut failed)) = (fd_set(set), fd_set(set));
    let (writable, timeout, mask) = (ptr::null_mut(), ptr::null(), ptr::null());
    // SAFETY: the sets are valid, and the rest may be null.
    checked(unsafe { libc::pselect(count, &mut readable, writable, &mut failed, timeout, mask) });
}

pub(crate) fn epoll_of(set: Set<'_>) -> OwnedFd {
    let epoll = epoll::create(CreateFlags::CLOEXEC).unwrap();
    for member in set {
        epoll::add(&epoll, member, EventData::new_u64(0), EventFlags::IN).unwrap();
    }
    epoll
}

pub(crate) fn epoll_wait(epoll: &OwnedFd) {
    let mut event = libc::epoll_event { events: 0, u64: 0 };
    // SAFETY: there is room for one event.
    checked(unsafe { libc::epoll_wait(epoll.as_raw_fd(), &mut event, 1, -1) });
}

fn epoll_pwait(set: Set<'_>) {
    let (epoll, mut event) = (epoll_of(set), libc::epoll_event { events: 0, u64: 0 });
    // SAFETY: there is room for one event, and the mask may be null.
    checked(unsafe { libc::epoll_pwait(epoll.as_raw_fd(), &mut event, 1, -1, ptr::null()) });
}

/// Whether this process has a POSIX lock on `file`. Only a lock of another kind can see that.
pub(crate) fn has_posix_lock(file: impl AsFd) -> bool {
    // SAFETY: `flock` holds only integers. Zeroes stand for the whole file.
    let mut lock: libc::flock = unsafe { mem::zeroed() };
    lock.l_type = libc::F_WRLCK as _;
    // SAFETY: this command reads and writes one `flock`.
    checked(unsafe { libc::fcntl(file.as_fd().as_raw_fd(), libc::F_OFD_GETLK, &mut lock) });
    lock.l_type != libc::F_UNLCK as libc::c_short
}

/// Runs `work` with `replacement` as the descriptor `number`.
pub(crate) fn with_replaced(number: i32, replacement: impl AsFd, work: impl FnOnce()) {
    // SAFETY: the number is that of a standard stream, which stays open throughout.
    let replace = |fd| checked(unsafe { libc::dup2(fd, number) });
    // SAFETY: as above.
    let original = checked(unsafe { libc::dup(number) });
    replace(replacement.as_fd().as_raw_fd());
    work();
    replace(original);
}

/// Makes the root user an ordinary one, to whom the permissions of `/proc` apply.
pub(crate) fn drop_root() {
    const NOBODY: libc::uid_t = 65534;
    if rustix::process::geteuid().is_root() {
        // SAFETY: it takes no pointer.
        checked(unsafe { libc::setuid(NOBODY) });
    }
}

/// From now on, a system call of this thread kills the thread. Reading the clock is exempt, since
/// on some machines that takes one.
pub(crate) fn forbid_system_calls() {
    let instruction = |code: u32, jf, k| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let mut filter = [
        // The call's number is the first word that a filter is given.
        instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        instruction(
            libc::BPF_JMP | libc::BPF_JEQ,
            1,
            libc::SYS_clock_gettime as _,
        ),
        instruction(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        instruction(libc::BPF_RET, 0, libc::SECCOMP_RET_KILL_THREAD),
    ];
    let program = libc::sock_fprog {
        len: filter.len() as _,
        filter: filter.as_mut_ptr(),
    };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the kernel copies the program before it returns.
    checked(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) });
}
