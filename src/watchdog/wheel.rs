//! A hierarchical timing wheel over integer ticks. It has no clock and no lock.
//!
//! A slot spans 64 times as many ticks as one on the level below. Each level is a ring of the 128
//! slots from the cursor on, and an entry goes into the lowest ring that reaches it. Since a ring
//! spans two slots of the level above, a slot's entries fit below a whole span before they can be
//! due. [`Wheel::prepare`] uses that time to move them a few at once, so a crowd delays nobody.
//!
//! Invariants:
//! 1. No entry is behind the cursor or a whole ring ahead of it, so a slot never mixes two laps.
//! 2. Above level 0, every occupied slot starts after the cursor: the cursor enters a slot only by
//!    moving all that is left in it to the levels below.
//! 3. Hence the entries at the cursor, on level 0, are the earliest.

use slab::Slab;

const LEVEL_BITS: u32 = 6;
const SLOTS: usize = 2 << LEVEL_BITS;
const LEVELS: usize = u64::BITS.div_ceil(LEVEL_BITS) as usize;

/// Ends a list.
const NIL: u32 = u32::MAX;
/// The first entry of a list has, as its `previous`, this plus the index of its slot.
const FIRST_SLOT: u32 = NIL - (LEVELS * SLOTS) as u32;
/// A key that names an entry fits in this many bits, which leaves the others to the wheel's owner.
pub(crate) const KEY_BITS: u32 = 27;
/// An empty wheel keeps room for this many entries.
const KEPT_CAPACITY: usize = 256;

/// Names an entry until it is removed. After that it may name a newer one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key(pub(crate) u32);

impl Key {
    /// Never names an entry.
    pub(crate) const NONE: Key = Key(NIL);
}

struct Entry<T> {
    value: T,
    tick: u64,
    previous: u32,
    next: u32,
}

#[derive(Clone, Copy)]
struct Slot {
    level: usize,
    /// Counted from tick 0, not around the ring.
    number: u64,
}

impl Slot {
    fn holding(tick: u64, level: usize) -> Slot {
        let number = tick >> (level as u32 * LEVEL_BITS);
        Slot { level, number }
    }

    fn index(self) -> usize {
        self.level * SLOTS + self.number as usize % SLOTS
    }

    fn start(self) -> u64 {
        self.number << (self.level as u32 * LEVEL_BITS)
    }

    /// When its entries fit on the level below or, on level 0, are due.
    fn ready_at(self) -> u64 {
        let number = self.number - u64::from(self.level > 0);
        Slot { number, ..self }.start()
    }
}

pub(crate) struct Wheel<T> {
    entries: Slab<Entry<T>>,
    /// The first entry of each slot, level by level. It is empty until the first insert.
    heads: Vec<u32>,
    /// One bit per slot.
    occupied: [u128; LEVELS],
    cursor: u64,
}

impl<T> Wheel<T> {
    pub(crate) fn new() -> Wheel<T> {
        Wheel {
            entries: Slab::new(),
            heads: Vec::new(),
            occupied: [0; LEVELS],
            cursor: 0,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Adds an entry. A tick in the past is due at once. Also gives what [`Wheel::next_tick`] would
    /// be if it were the only one.
    #[inline]
    pub(crate) fn insert(&mut self, tick: u64, value: T) -> (Key, u64) {
        assert!(self.entries.len() < 1 << KEY_BITS, "too many timers");
        if self.heads.is_empty() {
            self.heads = vec![NIL; LEVELS * SLOTS];
        }
        let tick = tick.max(self.cursor);
        let index = self.entries.insert(Entry {
            value,
            tick,
            previous: NIL,
            next: NIL,
        }) as u32;
        let slot = self.slot_for(tick);
        self.link(index, slot.index());
        (Key(index), slot.ready_at())
    }

    pub(crate) fn get(&self, key: Key) -> Option<&T> {
        self.entries.get(key.0 as usize).map(|entry| &entry.value)
    }

    /// Removes the entry if `is_mine` accepts it. Owners need that test, as their key goes stale
    /// without notice when the entry fires.
    #[inline]
    pub(crate) fn remove_if(&mut self, key: Key, is_mine: impl FnOnce(&T) -> bool) -> Option<T> {
        if !is_mine(self.get(key)?) {
            return None;
        }
        let entry = self.entries.remove(key.0 as usize);
        if entry.next != NIL {
            self.entries[entry.next as usize].previous = entry.previous;
        }
        match entry.previous.checked_sub(FIRST_SLOT) {
            Some(slot) => self.set_head(slot as usize, entry.next),
            None => self.entries[entry.previous as usize].next = entry.next,
        }
        if self.entries.is_empty() && self.entries.capacity() > KEPT_CAPACITY {
            self.entries = Slab::new();
        }
        Some(entry.value)
    }

    /// When [`Wheel::due`] or [`Wheel::prepare`] next has work. No entry is earlier than this.
    pub(crate) fn next_tick(&self) -> Option<u64> {
        self.first_slots().map(Slot::ready_at).min()
    }

    /// The earliest entry that is due at `now`, with its tick. It stays until it is removed.
    pub(crate) fn due(&mut self, now: u64) -> Option<(Key, u64)> {
        if self.is_empty() {
            self.cursor = self.cursor.max(now);
            return None;
        }
        let head = self.heads[Slot::holding(self.cursor, 0).index()];
        if head != NIL {
            return (self.cursor <= now).then_some((Key(head), self.cursor));
        }
        // Of slots that start together the highest is first, which keeps invariant 2.
        while let Some(slot) = self.first_slots().rev().min_by_key(|slot| slot.start())
            && slot.start() <= now
        {
            self.cursor = slot.start();
            if slot.level == 0 {
                return Some((Key(self.heads[slot.index()]), self.cursor));
            }
            self.move_down(slot, usize::MAX);
        }
        self.cursor = self.cursor.max(now);
        None
    }

    /// Does up to `limit` entries' worth of the work that [`Wheel::due`] would later have to do all
    /// at once, the most urgent first. `false` if there was none.
    pub(crate) fn prepare(&mut self, limit: usize) -> bool {
        let is_ready = |slot: &Slot| slot.level > 0 && slot.ready_at() <= self.cursor;
        let Some(slot) = self.first_slots().find(is_ready) else {
            return false;
        };
        self.move_down(slot, limit);
        true
    }

    /// The earliest occupied slot of each level that has one, lowest level first.
    fn first_slots(&self) -> impl DoubleEndedIterator<Item = Slot> {
        let levels = self.occupied.iter().enumerate();
        levels.filter(|&(_, &bits)| bits != 0).map(|(level, bits)| {
            let mut slot = Slot::holding(self.cursor, level);
            let from_cursor = bits.rotate_right((slot.number % SLOTS as u64) as u32);
            slot.number += u64::from(from_cursor.trailing_zeros());
            slot
        })
    }

    fn slot_for(&self, tick: u64) -> Slot {
        // No lower ring is long enough. This one may end just short, but then the next does not.
        let distance = (tick - self.cursor) >> 1;
        let slot = Slot::holding(tick, ((distance | 1).ilog2() / LEVEL_BITS) as usize);
        if slot.number - Slot::holding(self.cursor, slot.level).number < SLOTS as u64 {
            slot
        } else {
            Slot::holding(tick, slot.level + 1)
        }
    }

    fn move_down(&mut self, slot: Slot, limit: usize) {
        let mut index = self.heads[slot.index()];
        for _ in 0..limit {
            let Entry { tick, next, .. } = self.entries[index as usize];
            self.link(index, self.slot_for(tick).index());
            index = next;
            if index == NIL {
                return self.set_head(slot.index(), NIL);
            }
        }
        self.entries[index as usize].previous = FIRST_SLOT + slot.index() as u32;
        self.set_head(slot.index(), index);
    }

    #[inline(always)]
    fn link(&mut self, index: u32, slot: usize) {
        let entry = &mut self.entries[index as usize];
        let next = self.heads[slot];
        entry.previous = FIRST_SLOT + slot as u32;
        entry.next = next;
        if next != NIL {
            self.entries[next as usize].previous = index;
        }
        self.set_head(slot, index);
    }

    fn set_head(&mut self, slot: usize, index: u32) {
        self.heads[slot] = index;
        let bit = 1 << (slot % SLOTS);
        match index {
            NIL => self.occupied[slot / SLOTS] &= !bit,
            _ => self.occupied[slot / SLOTS] |= bit,
        }
    }
}
