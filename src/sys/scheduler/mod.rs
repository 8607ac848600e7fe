//! How the system schedules the threads that the whole process shares.

#[cfg(all(target_os = "linux", not(hardstop_loom), not(miri)))]
#[path = "linux.rs"]
mod os;

/// Elsewhere a new thread is left as the system makes it.
#[cfg(not(all(target_os = "linux", not(hardstop_loom), not(miri))))]
mod os {
    #[cfg(not(hardstop_loom))]
    pub(crate) fn spawn_shared(
        builder: std::thread::Builder,
        work: impl FnOnce() + Send + 'static,
    ) -> std::io::Result<()> {
        builder.spawn(work).map(drop)
    }

    #[cfg(not(hardstop_loom))]
    pub(crate) fn is_demoted() -> bool {
        false
    }

    pub(crate) fn as_watchdog(life: impl FnOnce()) {
        life();
    }
}

pub(crate) use os::*;
