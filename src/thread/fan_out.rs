//! Spreads items over threads that are started for one call: what `try_map` and `race` share.
//!
//! The iterator need not be `Send` or finite, so the caller feeds it into a bounded queue. Once it
//! has ended, the caller runs items too. Until then, [`WhenFull`] says what it does at a full queue.
//!
//! These threads are not a `Pool`'s helpers, because their work borrows from the caller.
//!
//! Invariant: below `max_threads`, there is a thread for each item that has been fed and is not
//! done. So items that wait for each other do run at once, and quick ones need few threads.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use crossbeam_channel::{Receiver, Sender, TrySendError};
use crossbeam_utils::CachePadded;

use super::group::{Member, TaskGroup};
use crate::diagnostics::Span;
use crate::error::Error;
use crate::panics::{self, Payload};
use crate::primitives::Mutex;
use crate::scope::check_now;

/// The usual capacity of the queue.
const READ_AHEAD: usize = 1024;
/// The most small items that are queued all at once.
const READ_AHEAD_SMALL: usize = 1 << 18;
const SMALL_ITEM_BYTES: usize = 64;

/// What came of one item.
pub(super) enum ItemResult<K, D> {
    Keep(K),
    Skip,
    /// Ends the whole call.
    Decide(D),
}

/// What came of the whole call.
pub(super) enum FanOutResult<K, D> {
    Decided(D),
    /// Every item ran. What was kept, in the items' order.
    Exhausted(Vec<K>),
}

/// What the caller does when the queue is full.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum WhenFull {
    /// Runs an item. Nothing is fed meanwhile.
    RunItem,
    /// Starts one more thread in its own place, so that an item that hangs cannot starve the rest.
    KeepFeeding,
}

/// A value with the position of its item in the iterator.
type Indexed<T> = (usize, T);

/// What the threads of one call share.
struct FanOut<D, F> {
    group: TaskGroup<D>,
    first_panic: Mutex<Option<Payload>>,
    /// Items that ran and decided nothing. A stale count only starts a thread too many.
    done: CachePadded<AtomicUsize>,
    max_threads: usize,
    when_full: WhenFull,
    work: F,
}

/// What each thread has to itself.
struct PerThread<K> {
    member: Member,
    kept: Vec<Indexed<K>>,
}

/// Calls `work` on each item. Fails if the scope's stop left an item undone.
#[track_caller]
pub(super) fn run<I: Send, K: Send, D: Send>(
    items: impl IntoIterator<Item = I>,
    max_threads: usize,
    when_full: WhenFull,
    work: impl Fn(I) -> ItemResult<K, D> + Sync,
) -> Result<FanOutResult<K, D>, Error> {
    assert!(max_threads > 0, "max_threads must be at least 1");
    check_now()?;
    let fan_out = FanOut {
        group: TaskGroup::new(),
        first_panic: Mutex::new(None),
        done: CachePadded::default(),
        max_threads,
        when_full,
        work,
    };
    let span = Span::current();
    let mut total = None;
    let kept = thread::scope(|threads| {
        let mut handles = Vec::new();
        let start_thread = |queue: &Receiver<_>| {
            let (fan_out, span, queue) = (&fan_out, &span, queue.clone());
            let drain = move |own: &mut _| {
                span.in_scope(|| fan_out.drain(own, queue));
            };
            let spawned = thread::Builder::new()
                .name("hardstop-task".to_owned())
                .spawn_scoped(threads, move || fan_out.run_as_member(drain));
            spawned.map(|handle| handles.push(handle)).is_ok()
        };
        let mut kept = vec![fan_out.run_as_member(|own| {
            total = fan_out.feed(own, items.into_iter(), start_thread);
        })];
        for handle in handles {
            kept.push(handle.join().unwrap_or_else(|panic| resume_unwind(panic)));
        }
        kept
    });
    let first_panic = fan_out.first_panic.lock().take();
    if let Some(payload) = first_panic {
        resume_unwind(payload);
    }
    if let Some(outcome) = fan_out.group.take_outcome() {
        return Ok(FanOutResult::Decided(outcome));
    }
    if total != Some(fan_out.done.load(Relaxed)) {
        return Err(check_now().expect_err("only an outcome, a panic or a stop skips an item"));
    }
    Ok(FanOutResult::Exhausted(in_order(kept)))
}

// The methods that return an `Option` give `None` once the call is decided or stopped.
impl<D, F> FanOut<D, F> {
    /// Runs one thread's whole part under its token, and returns what it kept. A panic in it cancels
    /// the others.
    fn run_as_member<K>(&self, part: impl FnOnce(&mut PerThread<K>)) -> Vec<Indexed<K>> {
        let mut own = PerThread {
            member: self.group.add_member(),
            kept: Vec::new(),
        };
        let token = own.member.token.clone();
        let part = AssertUnwindSafe(|| token.run_isolated(|| part(&mut own)));
        if let Err(payload) = catch_unwind(part) {
            // It is stored before the cancel, which may make others panic in turn.
            let not_first = keep_first(&self.first_panic, payload);
            self.group.cancel_after_panic();
            if let Some(payload) = not_first {
                panics::report("a sub-task", payload);
            }
        }
        own.kept
    }

    fn run_item<I, K>(&self, own: &mut PerThread<K>, (index, item): Indexed<I>) -> Option<()>
    where
        F: Fn(I) -> ItemResult<K, D>,
    {
        own.member.token.check().ok()?;
        match (self.work)(item) {
            ItemResult::Keep(value) => own.kept.push((index, value)),
            ItemResult::Skip => {}
            ItemResult::Decide(outcome) => {
                self.group.decide(&own.member, outcome);
                return None;
            }
        }
        self.done.fetch_add(1, Relaxed);
        Some(())
    }

    /// Runs items until the queue is empty and nobody feeds it.
    fn drain<I, K>(&self, own: &mut PerThread<K>, queue: Receiver<Indexed<I>>) -> Option<()>
    where
        F: Fn(I) -> ItemResult<K, D>,
    {
        queue.iter().try_for_each(|item| self.run_item(own, item))
    }

    /// The caller's part. Returns the number of items, if it came to the end of them.
    ///
    /// `start_thread` returns `false` if the system refuses one.
    fn feed<I, K>(
        &self,
        own: &mut PerThread<K>,
        mut items: impl Iterator<Item = I>,
        mut start_thread: impl FnMut(&Receiver<Indexed<I>>) -> bool,
    ) -> Option<usize>
    where
        F: Fn(I) -> ItemResult<K, D>,
    {
        let (sender, queue) = crossbeam_channel::bounded(queue_capacity(&items));
        let mut max_started = self.max_threads - 1;
        let mut started = 0;
        let mut total = 0;
        loop {
            let may_have_more = items.size_hint().1 != Some(0);
            let Some(item) = items.next() else {
                if may_have_more {
                    // A stop that ends a wait in the iterator looks like the end of its items.
                    own.member.token.check().ok()?;
                }
                break;
            };
            own.member.token.check().ok()?;
            let item = (total, item);
            total += 1;
            // The caller is free to run the last item itself.
            let is_last = || items.size_hint().1 == Some(0);
            if started < max_started && started < total - self.done.load(Relaxed) && !is_last() {
                if start_thread(&queue) {
                    started += 1;
                } else {
                    max_started = started;
                }
            }
            if started == 0 {
                self.run_item(own, item)?;
            } else if let Err(TrySendError::Full(item)) = sender.try_send(item) {
                if started < max_started {
                    // By the invariant, each queued item has a thread on its way to take it.
                    sender.send(item).ok()?;
                } else if self.when_full == WhenFull::KeepFeeding {
                    start_thread(&queue);
                    // Without this receiver, a send fails once the other threads have left.
                    drop(queue);
                    return feed_rest(&sender, item, items, &own.member);
                } else {
                    // Nobody else feeds, so there is room after this, whoever has made it.
                    let oldest = queue.try_recv();
                    sender.send(item).ok()?;
                    if let Ok(oldest) = oldest {
                        self.run_item(own, oldest)?;
                    }
                }
            }
        }
        drop(sender);
        self.drain(own, queue)?;
        Some(total)
    }
}

/// Items that own nothing cost only their place in the queue. With all of them in it, the other
/// threads never run out while the caller is in a slow one.
fn queue_capacity<I>(items: &impl Iterator<Item = I>) -> usize {
    let is_small = !mem::needs_drop::<I>() && size_of::<I>() <= SMALL_ITEM_BYTES;
    let limit = if is_small {
        READ_AHEAD_SMALL
    } else {
        READ_AHEAD
    };
    let length = items.size_hint().1.filter(|&length| length <= limit);
    length.unwrap_or(READ_AHEAD).max(1)
}

/// Queues `next` and all of `rest`, and returns the number of items in the whole call.
fn feed_rest<I>(
    sender: &Sender<Indexed<I>>,
    next: Indexed<I>,
    rest: impl Iterator<Item = I>,
    caller: &Member,
) -> Option<usize> {
    let mut total = next.0 + 1;
    sender.send(next).ok()?;
    for item in rest {
        caller.token.check().ok()?;
        sender.send((total, item)).ok()?;
        total += 1;
    }
    Some(total)
}

/// Stores `value` if it is the first. If not, hands it back to be dropped outside the lock.
pub(super) fn keep_first<T>(slot: &Mutex<Option<T>>, value: T) -> Option<T> {
    let mut slot = slot.lock();
    if slot.is_some() {
        return Some(value);
    }
    *slot = Some(value);
    None
}

/// Merges what the threads kept. Each list is in order already.
fn in_order<K>(lists: Vec<Vec<Indexed<K>>>) -> Vec<K> {
    let ends = lists.iter().filter_map(|list| list.last());
    let length = ends.map(|(index, _)| index + 1).max().unwrap_or(0);
    let mut slots: Vec<Option<K>> = Vec::new();
    slots.resize_with(length, || None);
    for (index, value) in lists.into_iter().flatten() {
        slots[index] = Some(value);
    }
    slots.into_iter().flatten().collect()
}
