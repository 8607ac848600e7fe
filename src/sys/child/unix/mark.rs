//! What a process inherits that shows which tree it belongs to, after it has lost its parent.
//!
//! A mark is a number that names one spawn, carried in two places, since each can be lost:
//!
//! - An environment variable is there from the child's first instruction. But programs clear their
//!   environment, and servers such as redis and nginx overwrite it to change their name in `ps`.
//! - On Linux, a resource limit that the kernel does not enforce survives both. It is set from
//!   outside, just after the spawn. Setting it in `pre_exec` would stay on the user's command, and
//!   make std `fork` the whole address space where it now uses `posix_spawn`.
//!
//! An inherited descriptor would not do: it would also reach the children that other threads start
//! at the same moment.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::process::{Child, Command};
use std::time::Instant;

use crate::sys::processes::{self, own_pid};

/// The bits above these hold the pid of the spawner, which on Linux has at most 22.
const RANDOM_BITS: u32 = 40;

#[derive(Clone, Copy)]
pub(super) struct Mark(u64);

impl Mark {
    pub(super) fn new() -> Mark {
        let random = RandomState::new().hash_one(Instant::now()) >> (u64::BITS - RANDOM_BITS);
        let spawner = u64::from(std::process::id()) << RANDOM_BITS;
        // As a limit it is too large to bind, and it stays positive as a signed number.
        Mark((1 << 62) | spawner | random)
    }

    /// Spawns `command` with the variable, unless the command has cleared its environment.
    pub(super) fn spawn(self, command: &mut Command) -> io::Result<Child> {
        let name = variable_name();
        // A removal is listed only while the rest of the environment is inherited.
        command.env_remove(&name);
        if !command.get_envs().any(|(listed, _)| *listed == *name) {
            return command.spawn();
        }
        let child = command.env(&name, self.0.to_string()).spawn();
        command.env_remove(&name);
        child
    }

    pub(super) fn is_on(self, pid: i32) -> bool {
        self.is_limit_of(pid).unwrap_or_else(|| {
            processes::has_variable(pid, &format!("{}={}", variable_name(), self.0))
        })
    }
}

/// A name for each process, so that a child which uses this crate keeps our mark beside its own.
fn variable_name() -> String {
    format!("HARDSTOP_TREE_{}", own_pid())
}

#[cfg(not(target_os = "linux"))]
impl Mark {
    pub(super) fn set_limit_of(self, _: i32) -> bool {
        false
    }

    fn is_limit_of(self, _: i32) -> Option<bool> {
        None
    }
}

#[cfg(target_os = "linux")]
mod limit {
    use std::{fs, io, ptr};

    use rustix::process::geteuid;

    use super::{Mark, RANDOM_BITS};

    /// By getrlimit(2), neither has had any effect since Linux 2.4. With two, a child that uses this
    /// crate keeps our mark beside its own.
    const RESOURCES: [i32; 2] = [libc::RLIMIT_LOCKS as _, libc::RLIMIT_RSS as _];

    impl Mark {
        /// Sets the first of the soft limits that is unlimited, and says whether there was one.
        pub(in super::super) fn set_limit_of(self, pid: i32) -> bool {
            let Some(value) = self.as_limit() else {
                return false;
            };
            RESOURCES.into_iter().any(|resource| {
                let Ok(mut limit) = prlimit(pid, resource, None) else {
                    return false;
                };
                if limit.rlim_cur != libc::RLIM_INFINITY {
                    return limit.rlim_cur == value;
                }
                limit.rlim_cur = value;
                prlimit(pid, resource, Some(&limit)).is_ok()
            })
        }

        /// `None` if its limits do not tell.
        pub(in super::super) fn is_limit_of(self, pid: i32) -> Option<bool> {
            let mut has_other_mark = false;
            for resource in RESOURCES {
                match prlimit(pid, resource, None) {
                    Ok(limit) if Some(limit.rlim_cur) == self.as_limit() => return Some(true),
                    Ok(limit) => has_other_mark |= self.is_sibling_of(limit.rlim_cur),
                    // In a container, root may kill another user's process but may not ask this.
                    Err(error) if error.raw_os_error() == Some(libc::EPERM) => {
                        let is_listed = geteuid().is_root() && self.is_listed_in_limits_of(pid);
                        return is_listed.then_some(true);
                    }
                    Err(_) => {}
                }
            }
            // That spares a read of its environment, for each of the trees that are being ended.
            has_other_mark.then_some(false)
        }

        fn is_listed_in_limits_of(self, pid: i32) -> bool {
            let limits = fs::read_to_string(format!("/proc/{pid}/limits"));
            limits.is_ok_and(|limits| limits.contains(&self.0.to_string()))
        }

        /// Whether `limit` is the mark of another child of the same process.
        fn is_sibling_of(self, limit: libc::rlim_t) -> bool {
            let spawner = |value: libc::rlim_t| value.checked_shr(RANDOM_BITS);
            self.as_limit()
                .is_some_and(|own| spawner(own) == spawner(limit))
        }

        /// `None` on a 32-bit system, whose limits are too narrow.
        fn as_limit(self) -> Option<libc::rlim_t> {
            let value = usize::try_from(self.0).ok()?;
            Some(value as libc::rlim_t)
        }
    }

    /// Returns the limit as it was before the call.
    fn prlimit(pid: i32, resource: i32, new: Option<&libc::rlimit>) -> io::Result<libc::rlimit> {
        let mut old = libc::rlimit {
            rlim_cur: 0,
            rlim_max: 0,
        };
        let new = new.map_or(ptr::null(), ptr::from_ref);
        // SAFETY: `new` is null or points to a limit, and `old` can be written.
        if unsafe { libc::prlimit(pid, resource as _, new, &mut old) } != 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(old)
    }
}
