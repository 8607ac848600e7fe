//! Spreads items over threads that are started for one call: what `try_map` and `race` share.
//!
//! The iterator need not be `Send` or finite, so the caller feeds it into a bounded queue. Once it
//! has ended, the caller works too. While it has not, the caller takes no item if another thread
//! can, since an item that blocked would starve the rest.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::thread::{self, ScopedJoinHandle};

use crossbeam_channel::{Receiver, Sender, TrySendError};

use super::contest::{Contest, Entrant};
use crate::error::Error;
use crate::panics::{self, Payload};
use crate::primitives::Mutex;
use crate::scope::look;

const READ_AHEAD: usize = 1024;

/// What came of one item.
pub(super) enum Step<K, D> {
    Keep(K),
    Skip,
    /// Ends the whole call.
    Decide(D),
}

pub(super) enum Ending<K, D> {
    Decided(D),
    /// Every item ran. What was kept, in the items' order.
    Exhausted(Vec<K>),
}

/// One thread's part of the result.
struct Share<K> {
    kept: Vec<(usize, K)>,
    done: usize,
}

struct Crew<D, F> {
    contest: Contest<D>,
    first_panic: Mutex<Option<Payload>>,
    step: F,
}

/// Fails if the scope's stop left an item undone.
#[track_caller]
pub(super) fn run<I: Send, K: Send, D: Send>(
    items: impl IntoIterator<Item = I>,
    max_threads: usize,
    step: impl Fn(I) -> Step<K, D> + Sync,
) -> Result<Ending<K, D>, Error> {
    assert!(max_threads > 0, "max_threads must be at least 1");
    look()?;
    let crew = Crew {
        contest: Contest::new(),
        first_panic: Mutex::new(None),
        step,
    };
    let (total, shares) = thread::scope(|threads| {
        let (mut workers, mut total) = (Vec::new(), None);
        let own = crew.contained(|entrant, share| {
            let hire = |queue: &Receiver<_>| {
                let (crew, queue) = (&crew, queue.clone());
                let work = move || crew.contained(|it, share| crew.work(it, share, queue));
                let builder = thread::Builder::new().name("hardstop-task".to_owned());
                (builder
                    .spawn_scoped(threads, work)
                    .map(|it| workers.push(it)))
                .is_ok()
            };
            total = crew.lead(entrant, share, items.into_iter(), max_threads, hire);
        });
        let join =
            |worker: ScopedJoinHandle<'_, _>| worker.join().unwrap_or_else(|it| resume_unwind(it));
        let shares = workers.into_iter().map(join).chain([own]);
        (total, shares.collect::<Vec<_>>())
    });
    let first_panic = crew.first_panic.lock().take();
    if let Some(payload) = first_panic {
        resume_unwind(payload);
    }
    if let Some(outcome) = crew.contest.take_outcome() {
        return Ok(Ending::Decided(outcome));
    }
    if total != Some(shares.iter().map(|share| share.done).sum()) {
        return Err(look().expect_err("only an outcome, a panic or a stop skips an item"));
    }
    Ok(Ending::Exhausted(in_order(shares)))
}

impl<D, F> Crew<D, F> {
    /// Runs one thread's whole part. A panic in it cancels the others.
    fn contained<K>(&self, part: impl FnOnce(&Entrant, &mut Share<K>)) -> Share<K> {
        let (kept, done) = (Vec::new(), 0);
        let mut share = Share { kept, done };
        let entrant = self.contest.enter();
        if let Err(payload) = catch_unwind(AssertUnwindSafe(|| part(&entrant, &mut share))) {
            // Before the cancel, which may make others panic in turn.
            let later = keep_first(&self.first_panic, payload);
            self.contest.abandon();
            later
                .into_iter()
                .for_each(|it| panics::report("a sub-task", it));
        }
        share
    }

    /// Runs items until they end, or the call is decided or stopped.
    fn work<I, K>(
        &self,
        entrant: &Entrant,
        share: &mut Share<K>,
        items: impl IntoIterator<Item = (usize, I)>,
    ) where
        F: Fn(I) -> Step<K, D>,
    {
        entrant.token.run_isolated(|| {
            for (index, item) in items {
                if entrant.token.is_stopped() {
                    return;
                }
                match (self.step)(item) {
                    Step::Keep(value) => share.kept.push((index, value)),
                    Step::Skip => {}
                    Step::Decide(outcome) => return self.contest.decide(entrant, outcome),
                }
                share.done += 1;
            }
        });
    }

    /// The caller's part. Returns the number of items, if it came to the end of them.
    fn lead<I, K>(
        &self,
        entrant: &Entrant,
        share: &mut Share<K>,
        mut items: impl Iterator<Item = I>,
        max_threads: usize,
        mut hire: impl FnMut(&Receiver<(usize, I)>) -> bool,
    ) -> Option<usize>
    where
        F: Fn(I) -> Step<K, D>,
    {
        let room = items.size_hint().1.unwrap_or(READ_AHEAD);
        let (feed, queue) = crossbeam_channel::bounded(room.clamp(1, READ_AHEAD));
        let (mut hired, mut may_hire, mut total) = (0, max_threads > 1, 0);
        while let Some(item) = items.next() {
            let item = (total, item);
            total += 1;
            if may_hire && hired + 1 < max_threads && items.size_hint().1 != Some(0) {
                may_hire = hire(&queue);
                hired += usize::from(may_hire);
            }
            if hired == 0 {
                self.work(entrant, share, [item]);
                if share.done < total {
                    return None;
                }
            } else if entrant.token.is_stopped() {
                return None;
            } else if let Err(TrySendError::Full(item)) = feed.try_send(item) {
                hire(&queue);
                // So that the feed fails once the workers have left.
                drop(queue);
                return feed_rest(&feed, item, items, entrant);
            }
        }
        drop(feed);
        self.work(entrant, share, queue);
        Some(total)
    }
}

fn feed_rest<I>(
    feed: &Sender<(usize, I)>,
    next: (usize, I),
    rest: impl Iterator<Item = I>,
    entrant: &Entrant,
) -> Option<usize> {
    let mut total = next.0 + 1;
    feed.send(next).ok()?;
    for item in rest {
        entrant.token.check().ok()?;
        feed.send((total, item)).ok()?;
        total += 1;
    }
    Some(total)
}

/// Stores `value` if it is the first. If not, hands it back to be dropped outside the lock.
pub(super) fn keep_first<T>(slot: &Mutex<Option<T>>, value: T) -> Option<T> {
    let mut slot = slot.lock();
    match *slot {
        None => slot.replace(value),
        Some(_) => Some(value),
    }
}

fn in_order<K>(shares: Vec<Share<K>>) -> Vec<K> {
    let ends = shares.iter().filter_map(|share| share.kept.last());
    let mut slots: Vec<Option<K>> = Vec::new();
    slots.resize_with(ends.map(|last| last.0 + 1).max().unwrap_or(0), || None);
    for (index, value) in shares.into_iter().flat_map(|share| share.kept) {
        slots[index] = Some(value);
    }
    slots.into_iter().flatten().collect()
}
