//! Spreads items over threads that are started for one call: what `try_map` and `race` share.
//!
//! The iterator need not be `Send` or finite, so the caller feeds it into a bounded queue. Once it
//! has ended, the caller works too. Until then, [`WhenAhead`] says what it does at a full queue.
//!
//! Invariant: below `max_threads`, there is a worker for each item that has been fed and is not
//! done. So items that wait for each other do run at once, and quick ones need few threads.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::{self, ScopedJoinHandle};

use crossbeam_channel::{Receiver, Sender, TrySendError};
use crossbeam_utils::CachePadded;

use super::contest::{Contest, Entrant};
use crate::error::Error;
use crate::panics::{self, Payload};
use crate::primitives::Mutex;
use crate::scope::check_now;

const READ_AHEAD: usize = 1024;
const READ_WHOLE: usize = 1 << 18;
const SMALL_ITEM: usize = 64;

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

/// What the caller does when it has read as far ahead as it may.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum WhenAhead {
    /// Runs an item. Nothing is fed meanwhile.
    Work,
    /// Gives its place to one more thread, so that an item that hangs cannot starve the rest.
    Feed,
}

type Numbered<T> = (usize, T);

struct Crew<D, F> {
    contest: Contest<D>,
    first_panic: Mutex<Option<Payload>>,
    /// Items that ran and decided nothing. A stale count only hires a thread too many.
    done: CachePadded<AtomicUsize>,
    max_threads: usize,
    when_ahead: WhenAhead,
    step: F,
}

/// One thread of the crew.
struct Hand<K> {
    entrant: Entrant,
    kept: Vec<Numbered<K>>,
}

/// Fails if the scope's stop left an item undone.
#[track_caller]
pub(super) fn run<I: Send, K: Send, D: Send>(
    items: impl IntoIterator<Item = I>,
    max_threads: usize,
    when_ahead: WhenAhead,
    step: impl Fn(I) -> Step<K, D> + Sync,
) -> Result<Ending<K, D>, Error> {
    assert!(max_threads > 0, "max_threads must be at least 1");
    check_now()?;
    let crew = Crew {
        contest: Contest::new(),
        first_panic: Mutex::new(None),
        done: CachePadded::default(),
        max_threads,
        when_ahead,
        step,
    };
    let (total, shares) = thread::scope(|threads| {
        let (mut workers, mut total) = (Vec::new(), None);
        let hire = |queue: &Receiver<_>| {
            let (crew, queue) = (&crew, queue.clone());
            let work = move || crew.contained(|hand| _ = crew.drain(hand, queue));
            let builder = thread::Builder::new().name("hardstop-task".to_owned());
            let worker = builder.spawn_scoped(threads, work);
            worker.map(|worker| workers.push(worker)).is_ok()
        };
        let own = crew.contained(|hand| total = crew.lead(hand, items.into_iter(), hire));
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
    if total != Some(crew.done.load(Relaxed)) {
        return Err(check_now().expect_err("only an outcome, a panic or a stop skips an item"));
    }
    Ok(Ending::Exhausted(in_order(shares)))
}

impl<D, F> Crew<D, F> {
    /// Runs one thread's whole part under its token, and returns what it kept. A panic in it cancels
    /// the others.
    fn contained<K>(&self, part: impl FnOnce(&mut Hand<K>)) -> Vec<Numbered<K>> {
        let (entrant, kept) = (self.contest.enter(), Vec::new());
        let token = entrant.token.clone();
        let mut hand = Hand { entrant, kept };
        let part = AssertUnwindSafe(|| token.run_isolated(|| part(&mut hand)));
        if let Err(payload) = catch_unwind(part) {
            // Before the cancel, which may make others panic in turn.
            let later = keep_first(&self.first_panic, payload);
            self.contest.abandon();
            if let Some(payload) = later {
                panics::report("a sub-task", payload);
            }
        }
        hand.kept
    }

    /// Runs one item. `None` once the call is decided or stopped.
    fn work<I, K>(&self, hand: &mut Hand<K>, (index, item): Numbered<I>) -> Option<()>
    where
        F: Fn(I) -> Step<K, D>,
    {
        hand.entrant.token.check().ok()?;
        match (self.step)(item) {
            Step::Keep(value) => hand.kept.push((index, value)),
            Step::Skip => {}
            Step::Decide(outcome) => {
                self.contest.decide(&hand.entrant, outcome);
                return None;
            }
        }
        self.done.fetch_add(1, Relaxed);
        Some(())
    }

    fn drain<I, K>(&self, hand: &mut Hand<K>, queue: Receiver<Numbered<I>>) -> Option<()>
    where
        F: Fn(I) -> Step<K, D>,
    {
        queue.iter().try_for_each(|item| self.work(hand, item))
    }

    /// The caller's part. Returns the number of items, if it came to the end of them.
    fn lead<I, K>(
        &self,
        hand: &mut Hand<K>,
        mut items: impl Iterator<Item = I>,
        mut hire: impl FnMut(&Receiver<Numbered<I>>) -> bool,
    ) -> Option<usize>
    where
        F: Fn(I) -> Step<K, D>,
    {
        let (feed, queue) = crossbeam_channel::bounded(room_for(&items));
        let (mut hired, mut most, mut total) = (0, self.max_threads - 1, 0);
        while let Some(item) = items.next() {
            hand.entrant.token.check().ok()?;
            let item = (total, item);
            total += 1;
            let is_last = || items.size_hint().1 == Some(0);
            if hired < most && hired < total - self.done.load(Relaxed) && !is_last() {
                match hire(&queue) {
                    true => hired += 1,
                    false => most = hired,
                }
            }
            if hired == 0 {
                self.work(hand, item)?;
            } else if let Err(TrySendError::Full(item)) = feed.try_send(item) {
                if hired < most {
                    // The queue holds only items whose workers are on their way.
                    feed.send(item).ok()?;
                } else if self.when_ahead == WhenAhead::Feed {
                    hire(&queue);
                    // So that the feed fails once the workers have left.
                    drop(queue);
                    return feed_rest(&feed, item, items, &hand.entrant);
                } else {
                    // Nobody else feeds, so there is room after this, whoever has made it.
                    let oldest = queue.try_recv();
                    feed.send(item).ok()?;
                    oldest.map_or(Some(()), |oldest| self.work(hand, oldest))?;
                }
            }
        }
        drop(feed);
        self.drain(hand, queue).map(|()| total)
    }
}

/// Items that own nothing cost only their place in the queue. With all of them in it, the others
/// never run dry while the caller is in a slow one.
fn room_for<I>(items: &impl Iterator<Item = I>) -> usize {
    let is_cheap = !mem::needs_drop::<I>() && size_of::<I>() <= SMALL_ITEM;
    let most = if is_cheap { READ_WHOLE } else { READ_AHEAD };
    let length = items.size_hint().1.filter(|&length| length <= most);
    length.unwrap_or(READ_AHEAD).max(1)
}

fn feed_rest<I>(
    feed: &Sender<Numbered<I>>,
    next: Numbered<I>,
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

fn in_order<K>(shares: Vec<Vec<Numbered<K>>>) -> Vec<K> {
    let ends = shares.iter().filter_map(|share| share.last());
    let mut slots: Vec<Option<K>> = Vec::new();
    slots.resize_with(ends.map(|last| last.0 + 1).max().unwrap_or(0), || None);
    for (index, value) in shares.into_iter().flatten() {
        slots[index] = Some(value);
    }
    slots.into_iter().flatten().collect()
}
