//! Reads as little of the table of processes as a search needs.
//!
//! Linux gives out pids in ascending order. So the processes that have started since some recent
//! moment are among a few known numbers, and only those need to be read. That serves a young child,
//! whose descendants are all recent. It also lets the trees that one deadline ends share one reading
//! of the whole table, each adding what is newer: with a reading each, the work would grow as the
//! square of their number.

use std::sync::Arc;

use crate::primitives::{Global, Mutex, Time, now};
use crate::sys::processes::{self, Process};

pub(super) use cursor::Cursor;

/// The last reading of the whole table.
static LATEST: Global<Mutex<Option<Dated>>> = Global::new(Mutex::default);

/// A reading, and when it began.
type Dated = (Time, Arc<Reading>);

pub(super) struct Reading {
    pub(super) processes: Vec<Process>,
    /// Leads to the processes that may have started too late to be listed here.
    pub(super) newer: Option<Cursor>,
}

/// The whole table. Either the reading began after this call did, or it is recent enough for
/// [`Reading::newer`] to bring it up to date.
pub(super) fn whole() -> Arc<Reading> {
    let (asked, latest) = (now(), LATEST.get());
    // The lock is held while the table is read, so that those who ask meanwhile share a result.
    let mut latest = latest.lock();
    if let Some((began, reading)) = &*latest
        && (*began > asked || reading.newer.is_some_and(Cursor::is_usable))
    {
        return reading.clone();
    }
    let (began, cursor) = (now(), Cursor::now());
    let processes = processes::all();
    let newer = cursor.map(Cursor::after_reading);
    let reading = Arc::new(Reading { processes, newer });
    *latest = Some((began, reading.clone()));
    reading
}

#[cfg(target_os = "linux")]
mod cursor {
    use std::sync::LazyLock;
    use std::time::Duration;

    use super::Reading;
    use crate::primitives::{Time, now};
    use crate::sys::processes;

    /// Past this many new pids, the whole table is likely to be the shorter read.
    const MOST_NEW_PIDS: i32 = 1024;
    /// A pid is given out a moment before `/proc` shows it, so a reading may lack its last few.
    const UNFINISHED_FORKS: i32 = 16;
    /// Every fork and exit takes one lock in the kernel, so no machine uses pids up faster.
    const TIME_PER_PID: Duration = Duration::from_micros(3);

    /// Within this time, the pids cannot go all the way round.
    static LIFETIME: LazyLock<Duration> =
        LazyLock::new(|| TIME_PER_PID * processes::pid_max().unwrap_or(0).cast_unsigned());

    /// A place in the sequence of pids.
    #[derive(Clone, Copy)]
    pub(in super::super) struct Cursor {
        last_pid: i32,
        at: Time,
    }

    impl Cursor {
        /// The place of a child whose spawn began at `at`.
        pub(in super::super) fn of_child(pid: i32, at: Time) -> Cursor {
            Cursor { last_pid: pid, at }
        }

        pub(super) fn now() -> Option<Cursor> {
            Some(Cursor::of_child(processes::last_pid()?, now()))
        }

        pub(super) fn after_reading(self) -> Cursor {
            Cursor {
                last_pid: (self.last_pid - UNFINISHED_FORKS).max(0),
                at: now(),
            }
        }

        pub(super) fn is_usable(self) -> bool {
            self.advanced().is_some()
        }

        /// The processes that have started since. `None` if only the whole table can tell.
        pub(in super::super) fn read(self) -> Option<Reading> {
            let newer = self.advanced()?;
            let pids = self.last_pid + 1..=newer.last_pid;
            Some(Reading {
                processes: pids.filter_map(processes::find).collect(),
                newer: Some(newer),
            })
        }

        /// Like `read`, but where that fails it assumes that the pids have wrapped once at most.
        pub(in super::super) fn read_or_guess(self) -> Reading {
            self.read().unwrap_or_else(|| {
                let pids = processes::pids().into_iter();
                let wrapped_to = processes::last_pid().filter(|&last| last < self.last_pid);
                let later = pids.filter(|&pid| pid > self.last_pid || Some(pid) <= wrapped_to);
                Reading {
                    processes: later.filter_map(processes::find).collect(),
                    newer: None,
                }
            })
        }

        fn advanced(self) -> Option<Cursor> {
            let newer = Cursor::now()?;
            let is_near = (0..=MOST_NEW_PIDS).contains(&(newer.last_pid - self.last_pid));
            (is_near && newer.at.since(self.at) < *LIFETIME).then_some(newer)
        }
    }

    #[cfg(all(test, not(hardstop_loom)))]
    mod tests {
        use super::*;

        #[test]
        fn a_guess_includes_the_low_pids_once_the_pids_have_wrapped() {
            let highest = processes::pid_max().unwrap();
            let reading = Cursor::of_child(highest, now()).read_or_guess();
            let has_lowest = reading.processes.iter().any(|it| it.identity.pid == 1);
            let can_tell = processes::last_pid().is_some() && processes::find(1).is_some();
            assert_eq!(has_lowest, can_tell);
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod cursor {
    use super::Reading;

    /// Other systems do not say which pid they gave out last.
    #[derive(Clone, Copy)]
    pub(in super::super) enum Cursor {}

    impl Cursor {
        pub(super) fn now() -> Option<Cursor> {
            None
        }

        pub(super) fn after_reading(self) -> Cursor {
            self
        }

        pub(super) fn is_usable(self) -> bool {
            match self {}
        }

        pub(in super::super) fn read(self) -> Option<Reading> {
            match self {}
        }
    }
}
