//! A reading of the table of processes, shared by the trees that are being ended at the same time.
//!
//! One deadline often stops many calls. With a reading each, the work would grow as their square.
//!
//! Invariant: the reading that a caller gets began after it asked, so it lists every process that a
//! member had started by then.
//!
//! Locks: a round, then `Rounds::turn`, then `Rounds::next`.

use std::collections::HashMap;
use std::process;
use std::sync::{Arc, OnceLock};

use crate::primitives::{Global, Mutex};
use crate::sys::processes::{self, Identity};

static READINGS: Global<Rounds<Census>> = Global::new(Rounds::new);

/// Every process but this one.
pub(super) struct Census {
    entries: Vec<Entry>,
    /// By the pid of their parent, their group's leader and their session's leader.
    juniors: HashMap<i32, Vec<Identity>>,
}

/// The traces are read on demand, since most processes are too old to be anyone's descendant.
pub(super) struct Entry {
    pub(super) identity: Identity,
    mark: OnceLock<Option<String>>,
    pipes: OnceLock<[Option<u64>; 2]>,
}

impl Census {
    pub(super) fn fresh() -> Arc<Census> {
        READINGS.get().join(Census::read)
    }

    fn read() -> Census {
        let own_pid = process::id().cast_signed();
        let (mut entries, mut juniors) = (Vec::new(), HashMap::<_, Vec<_>>::new());
        for process in processes::all() {
            let identity = process.identity;
            if identity.pid == own_pid {
                continue;
            }
            for elder in process.elders {
                juniors.entry(elder).or_default().push(identity);
            }
            entries.push(Entry {
                identity,
                mark: OnceLock::new(),
                pipes: OnceLock::new(),
            });
        }
        Census { entries, juniors }
    }

    pub(super) fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// May repeat some, and a leader is its own junior.
    pub(super) fn juniors(&self, elder: Identity) -> &[Identity] {
        self.juniors.get(&elder.pid).map_or(&[], Vec::as_slice)
    }
}

impl Entry {
    pub(super) fn has_mark(&self, mark: &str) -> bool {
        let read = || processes::variable(self.identity.pid, &super::command::mark_name());
        self.mark.get_or_init(read).as_deref() == Some(mark)
    }

    pub(super) fn writes_to(&self, pipe: u64) -> bool {
        let read = || processes::output_pipes(self.identity.pid);
        self.pipes.get_or_init(read).contains(&Some(pipe))
    }
}

/// Callers that arrive while one reading is under way share the next.
pub(crate) struct Rounds<T> {
    next: Mutex<Arc<Mutex<Option<Arc<T>>>>>,
    turn: Mutex<()>,
}

impl<T> Rounds<T> {
    pub(crate) fn new() -> Rounds<T> {
        Rounds {
            next: Mutex::default(),
            turn: Mutex::default(),
        }
    }

    pub(crate) fn join(&self, read: impl FnOnce() -> T) -> Arc<T> {
        let round = self.next.lock().clone();
        let mut reading = round.lock();
        let lead = || {
            let _turn = self.turn.lock();
            // Closed before it is read, or a late caller would get news older than its question.
            *self.next.lock() = Arc::default();
            Arc::new(read())
        };
        reading.get_or_insert_with(lead).clone()
    }
}
