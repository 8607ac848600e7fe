//! Names this process's threads to the system, and on Linux shows what one of them is blocked on.

#[cfg(all(target_os = "linux", not(hardstop_loom), not(miri)))]
pub(crate) mod descriptors;
#[cfg(all(target_os = "linux", not(hardstop_loom), not(miri)))]
pub(crate) mod duplicates;
#[cfg(all(target_os = "linux", not(hardstop_loom), not(miri)))]
pub(crate) mod snapshot;
#[cfg(all(target_os = "linux", not(hardstop_loom), not(miri)))]
pub(crate) mod syscalls;

/// The kernel's number for a thread. Systems other than Linux show nothing by it, so there it is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ThreadId(pub(crate) i32);

impl ThreadId {
    /// Makes a system call, so keep the answer. It changes in a forked child.
    pub(crate) fn current() -> ThreadId {
        #[cfg(all(target_os = "linux", not(hardstop_loom)))]
        return ThreadId(rustix::thread::gettid().as_raw_pid());
        #[cfg(not(all(target_os = "linux", not(hardstop_loom))))]
        ThreadId(0)
    }
}
