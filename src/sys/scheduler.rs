//! Asks the scheduler to wake a thread on time.

/// Takes away the calling thread's timer slack (50 µs by default) and shortens its time slice, which
/// lets it preempt busy threads on Linux 6.12 and later. Neither needs a privilege, and a refusal
/// only makes wake-ups as late as any other thread's.
#[cfg(all(target_os = "linux", not(hardstop_loom), not(miri)))]
pub(crate) fn wake_punctually() {
    /// The shortest that the kernel grants.
    const SLICE_NANOS: u64 = 100_000;

    let _ = rustix::thread::set_current_timer_slack(std::num::NonZero::new(1));

    // SAFETY: `sched_attr` holds only integers, so all zeroes is a value of it.
    let mut attr: libc::sched_attr = unsafe { std::mem::zeroed() };
    let size = size_of::<libc::sched_attr>() as libc::c_uint;
    // SAFETY: the kernel writes at most `size` bytes to `attr`. Thread 0 is the calling thread.
    let read = unsafe { libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attr, size, 0) };
    // Under other policies `sched_runtime` means something else, and the user has chosen them.
    if read == 0 && attr.sched_policy == libc::SCHED_OTHER.cast_unsigned() {
        attr.sched_runtime = SLICE_NANOS;
        // The threads that this one starts run user code, and should get the usual slice.
        attr.sched_flags |= libc::SCHED_FLAG_RESET_ON_FORK as u64;
        // SAFETY: the kernel reads `attr.size` bytes, which it set itself to no more than `size`.
        unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attr, 0) };
    }
}

#[cfg(not(all(target_os = "linux", not(hardstop_loom), not(miri))))]
pub(crate) fn wake_punctually() {}
