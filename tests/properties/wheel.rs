//! The timing wheel against a sorted map.

// The wheel is private to the crate, and depends on nothing in it.
#[path = "../../src/watchdog/wheel.rs"]
mod shipped;

use std::collections::BTreeMap;

use shipped::{Key, Wheel};

/// What to do, then three bytes that make a tick or pick an entry.
pub(crate) type Operation = [u8; 4];

pub(crate) fn run(operations: &[Operation]) {
    let mut checked = Checked::new();
    for &[kind, scale, count, offset] in operations {
        // Within a few ticks of a multiple of a power of two, which is where slots and rings end.
        // Small scales are the likelier, so that time does not run out at once.
        let bit = scale % [8, 14, 26, 64][usize::from(scale >> 6)];
        let distance = u64::from(count).saturating_mul(1 << bit);
        let exact = checked.now.saturating_add(distance);
        let tick = [exact, exact >> bit << bit][usize::from(offset >> 7)];
        let tick = tick.saturating_add_signed(i64::from(offset % 5) - 2);
        match kind % 16 {
            0..7 => checked.insert(tick),
            7..9 => checked.remove(usize::from(count)),
            9 => checked.advance(tick, usize::MAX),
            10 => checked.advance(tick, usize::from(offset % 3)),
            11..14 => checked.advance(checked.next_tick().unwrap_or(0), usize::MAX),
            _ => _ = checked.prepare(usize::from(count % 4) + 1),
        }
    }
    checked.finish();
}

/// A wheel whose every answer is compared with a map's.
pub(crate) struct Checked {
    wheel: Wheel<usize>,
    /// By the tick at which an entry is due, and its value.
    pending: BTreeMap<(u64, usize), Key>,
    /// The key and tick of each value that was ever inserted.
    inserted: Vec<(Key, u64)>,
    /// The latest tick that the wheel has passed or given an entry for.
    now: u64,
}

impl Checked {
    pub(crate) fn new() -> Checked {
        Checked {
            wheel: Wheel::new(),
            pending: BTreeMap::new(),
            inserted: Vec::new(),
            now: 0,
        }
    }

    pub(crate) fn earliest(&self) -> Option<u64> {
        self.pending.keys().next().map(|&(tick, _)| tick)
    }

    pub(crate) fn next_tick(&self) -> Option<u64> {
        let next = self.wheel.next_tick();
        assert_eq!(self.wheel.is_empty(), self.pending.is_empty());
        assert_eq!(next.is_none(), self.pending.is_empty());
        assert!(next <= self.earliest(), "it would oversleep");
        next
    }

    pub(crate) fn insert(&mut self, tick: u64) {
        let before = self.next_tick();
        let value = self.inserted.len();
        let (key, own) = self.wheel.insert(tick, value);
        assert_ne!(key, Key::NONE);
        let tick = tick.max(self.now);
        self.inserted.push((key, tick));
        self.pending.insert((tick, value), key);
        assert_eq!(self.next_tick(), Some(own.min(before.unwrap_or(own))));
    }

    /// Any entry, even one that has gone and whose key now names another.
    fn remove(&mut self, choice: usize) {
        let Some(value) = choice.checked_rem(self.inserted.len()) else {
            return;
        };
        let (key, tick) = self.inserted[value];
        let expected = self.pending.remove(&(tick, value)).map(|_| value);
        assert_eq!(self.wheel.remove_if(key, |&it| it == value), expected);
    }

    /// Takes up to `limit` of the entries that are due at `now`, and looks at one more.
    pub(crate) fn advance(&mut self, now: u64, limit: usize) {
        for taken in 0.. {
            let due = self.wheel.due(now);
            let expected = self.earliest().filter(|&tick| tick <= now);
            assert_eq!(due.map(|(_, tick)| tick), expected);
            self.now = self.now.max(expected.unwrap_or(now));
            let Some((key, tick)) = due.filter(|_| taken < limit) else {
                break;
            };
            let value = *self.wheel.get(key).expect("a due entry exists");
            assert_eq!(self.pending.remove(&(tick, value)), Some(key));
            assert_eq!(self.wheel.remove_if(key, |_| true), Some(value));
        }
    }

    pub(crate) fn prepare(&mut self, limit: usize) -> bool {
        let had_work = self.wheel.prepare(limit);
        if !had_work && self.earliest().is_some_and(|tick| tick > self.now) {
            assert!(self.next_tick() > Some(self.now), "it would spin");
        }
        had_work
    }

    /// Empties the wheel as the watchdog would.
    pub(crate) fn finish(mut self) {
        while let Some(wakes_at) = self.next_tick() {
            self.advance(wakes_at.max(self.now), usize::MAX);
            while self.prepare(usize::MAX) {}
        }
    }
}
