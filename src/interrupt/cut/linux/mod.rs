//! One look at a thread through `/proc`, and the cut that may follow it.
//!
//! The thread is never paused, so it may wake at any point, close its socket, and see the number go
//! to a neighbour. A look therefore has four steps:
//!
//! 1. Take a snapshot of the thread's system call.
//! 2. Decide what to cut, and take hold of it by something that is not reused: a duplicate of a
//!    socket, the inode of a pipe, or a process's pid with its start time.
//! 3. Prove that the thread has not run since step 1. Then it was in that call throughout step 2,
//!    and the numbers meant what the call meant by them. If it has run, start again.
//! 4. Cut what is held.

mod children;
mod rules;

use std::io;

use rustix::io::Errno;

use super::Outcome;
use crate::sys::socket;
use crate::sys::threads::ThreadId;
use crate::sys::threads::duplicates::Duplicates;
use crate::sys::threads::snapshot::{Snapshot, check_view};
use rules::{Target, Verdict};

/// How often one look starts again. A thread with a dripping peer or a short timeout wakes often,
/// and a try takes microseconds where the wait for the next look takes milliseconds.
const TRIES: usize = 16;

/// Why the system gives no view of what threads wait on, if it gives none.
pub(crate) fn why_blind() -> Option<String> {
    let error = check_view().err()?;
    match Errno::from_io_error(&error) {
        // A shortage passes, so it says nothing of later looks.
        Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM) => None,
        Some(Errno::ACCESS | Errno::PERM) => Some(format!(
            "/proc/self/task/*/syscall is closed to this process, as it is to one that is not \
             dumpable: {error}"
        )),
        _ => Some(format!("/proc/self/task/*/syscall is of no use: {error}")),
    }
}

/// Looks at `thread` once, and cuts what it waits on if the rules allow.
pub(crate) fn cut(thread: ThreadId) -> Outcome {
    try_cut(thread)
        .unwrap_or_else(|error| Outcome::Spared(format!("something out of reach ({error})")))
}

/// What `thread` waits on, without touching it.
pub(crate) fn waiting_on(thread: ThreadId) -> Option<String> {
    let verdict = while_blocked(thread, rules::judge).ok()??;
    Some(match verdict.target {
        Target::Children(links) => children::behind(&links).describe(verdict.description),
        Target::Streams(_) | Target::Nothing => verdict.description,
    })
}

fn try_cut(thread: ThreadId) -> io::Result<Outcome> {
    let judge_and_hold = |snapshot: &Snapshot| {
        let verdict = rules::judge(snapshot)?;
        let duplicates = match &verdict.target {
            Target::Streams(streams) => Some(Duplicates::take(streams)?),
            Target::Children(_) | Target::Nothing => None,
        };
        Ok((verdict, duplicates))
    };
    let Some((verdict, duplicates)) = while_blocked(thread, judge_and_hold)? else {
        return Ok(Outcome::Running);
    };
    let Verdict {
        target,
        description,
    } = verdict;
    if let Some(duplicates) = duplicates {
        return reset(&duplicates, description);
    }
    let Target::Children(links) = target else {
        return Ok(Outcome::Spared(description));
    };
    let found = children::behind(&links);
    let description = found.describe(description);
    if found.kill() {
        Ok(Outcome::Cut(description))
    } else {
        Ok(Outcome::Spared(description))
    }
}

fn reset(duplicates: &Duplicates, description: String) -> io::Result<Outcome> {
    let sockets = duplicates.receive()?;
    let results: Vec<_> = sockets.iter().flatten().map(socket::reset).collect();
    if results.iter().any(Result::is_ok) {
        return Ok(Outcome::Cut(description));
    }
    results.into_iter().collect::<io::Result<()>>()?;
    Ok(Outcome::Running)
}

/// What `inspect` gave in a run during which `thread` stayed blocked, or `None` if it would not.
fn while_blocked<T>(
    thread: ThreadId,
    inspect: impl Fn(&Snapshot) -> io::Result<T>,
) -> io::Result<Option<T>> {
    check_view()?;
    for _ in 0..TRIES {
        if let Some(snapshot) = Snapshot::take(thread)? {
            // An error is no more to be believed than a value, until the proof is in.
            let result = inspect(&snapshot);
            if snapshot.is_current()? {
                return result.map(Some);
            }
        }
    }
    Ok(None)
}
