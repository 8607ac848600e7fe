//! A hierarchical timing wheel over integer ticks. It has no clock and no lock.
//!
//! A tick is read as eleven base-64 digits. An entry lives on the level of the highest digit in
//! which its tick differs from the cursor, in the slot that this digit names.
//!
//! Invariants:
//! 1. No entry is behind the cursor, so no level wraps around.
//! 2. Hence the first occupied slot of the lowest occupied level holds the earliest entries.
//! 3. The cursor enters a slot above level 0 only by spreading its entries over the levels below.

use slab::Slab;

const DIGIT_BITS: u32 = 6;
const SLOTS: usize = 1 << DIGIT_BITS;
const LEVELS: usize = u64::BITS.div_ceil(DIGIT_BITS) as usize;

/// Ends a list.
const NIL: u32 = u32::MAX;
/// The first entry of a list has, as its `previous`, this plus the number of its slot.
const FIRST_SLOT: u32 = NIL - (LEVELS * SLOTS) as u32;
/// An empty wheel keeps room for this many entries.
const KEPT_CAPACITY: usize = 1024;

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

pub(crate) struct Wheel<T> {
    entries: Slab<Entry<T>>,
    /// The first entry of each slot, level by level.
    heads: Box<[u32]>,
    /// One bit per slot.
    occupied: [u64; LEVELS],
    cursor: u64,
}

impl<T> Wheel<T> {
    pub(crate) fn new() -> Wheel<T> {
        Wheel {
            entries: Slab::new(),
            heads: vec![NIL; LEVELS * SLOTS].into(),
            occupied: [0; LEVELS],
            cursor: 0,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Adds an entry. A tick in the past is due at once.
    pub(crate) fn insert(&mut self, tick: u64, value: T) -> Key {
        assert!(self.entries.len() < FIRST_SLOT as usize, "too many timers");
        let index = self.entries.insert(Entry {
            value,
            tick: tick.max(self.cursor),
            previous: NIL,
            next: NIL,
        }) as u32;
        self.link(index);
        Key(index)
    }

    pub(crate) fn get(&self, key: Key) -> Option<&T> {
        self.entries.get(key.0 as usize).map(|entry| &entry.value)
    }

    /// Removes the entry if `is_mine` accepts it. Owners need that test, as their key goes stale
    /// without notice when the entry fires.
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

    /// When [`Wheel::due`] next has work. No entry is earlier than this.
    pub(crate) fn next_tick(&self) -> Option<u64> {
        self.first_slot().map(|(_, start)| start)
    }

    /// The earliest entry that is due at `now`, with its tick. It stays until it is removed.
    pub(crate) fn due(&mut self, now: u64) -> Option<(Key, u64)> {
        while let Some((slot, start)) = self.first_slot().filter(|&(_, start)| start <= now) {
            self.cursor = start;
            if slot < SLOTS {
                return Some((Key(self.heads[slot]), start));
            }
            self.cascade(slot);
        }
        self.cursor = self.cursor.max(now);
        None
    }

    /// The earliest occupied slot, and the first tick that it covers.
    fn first_slot(&self) -> Option<(usize, u64)> {
        let level = self.occupied.iter().position(|&bits| bits != 0)?;
        let digit = self.occupied[level].trailing_zeros();
        let shift = level as u32 * DIGIT_BITS;
        let higher_digits = self.cursor & u64::MAX.unbounded_shl(shift + DIGIT_BITS);
        let start = higher_digits | u64::from(digit) << shift;
        Some((level * SLOTS + digit as usize, start))
    }

    fn cascade(&mut self, slot: usize) {
        let mut index = self.heads[slot];
        self.set_head(slot, NIL);
        while index != NIL {
            let next = self.entries[index as usize].next;
            self.link(index);
            index = next;
        }
    }

    fn link(&mut self, index: u32) {
        let entry = &mut self.entries[index as usize];
        let level = ((entry.tick ^ self.cursor) | 1).ilog2() / DIGIT_BITS;
        let digit = (entry.tick >> (level * DIGIT_BITS)) as usize % SLOTS;
        let slot = level as usize * SLOTS + digit;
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
