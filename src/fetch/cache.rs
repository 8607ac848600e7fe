//! A bounded cache in which simultaneous callers share one lookup.
//!
//! Invariants:
//! 1. A key has at most one lookup in `running`. Its leader runs it, on its own thread and scope.
//! 2. However a lookup ends, its value is stored and it leaves `running` in one step, and then its
//!    waiters are woken. They look again, so if nothing was kept one of them leads the next.
//! 3. `bytes` is the sum over `kept`, and `ages` lists exactly the keys of `kept`.
//!
//! Locks: `state` is a leaf. No lookup runs under it, and no value is dropped under it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Instant;

use crate::primitives::Mutex;
use crate::{Error, Token};

/// `V` is cloned under the lock, so it should be an `Arc` or as simple.
pub(crate) struct Cache<V> {
    max_bytes: usize,
    state: Mutex<State<V>>,
}

/// How long a value is kept, and what it counts for.
pub(crate) struct Keep {
    pub(crate) until: Instant,
    pub(crate) bytes: usize,
}

struct State<V> {
    /// The first waiter adds a token, which the leader cancels.
    running: HashMap<Arc<str>, Option<Token>>,
    kept: HashMap<Arc<str>, Entry<V>>,
    /// The oldest is first, and is the first to go.
    ages: BTreeMap<u64, Arc<str>>,
    bytes: usize,
}

struct Entry<V> {
    value: V,
    keep: Keep,
    age: u64,
}

impl<V: Clone> Cache<V> {
    pub(crate) fn new(max_bytes: usize) -> Cache<V> {
        let state = Mutex::new(State {
            running: HashMap::new(),
            kept: HashMap::new(),
            ages: BTreeMap::new(),
            bytes: 0,
        });
        Cache { max_bytes, state }
    }

    /// Fails if the current scope stops while it waits for somebody else's lookup.
    pub(crate) fn get_or_look_up(
        &self,
        key: &str,
        now: Instant,
        look_up: impl FnOnce() -> (V, Option<Keep>),
    ) -> Result<V, Error> {
        let mut lead = loop {
            let mut state = self.state.lock();
            if let Some(entry) = state.kept.get(key).filter(|entry| now < entry.keep.until) {
                return Ok(entry.value.clone());
            }
            let Some(ended) = state.running.get_mut(key) else {
                let key = Arc::<str>::from(key);
                state.running.insert(key.clone(), None);
                break Lead {
                    cache: self,
                    key,
                    found: None,
                };
            };
            let ended = ended.get_or_insert_with(Token::root).clone();
            drop(state);
            ended.wait();
            crate::remaining()?;
        };
        let (value, keep) = look_up();
        lead.found = keep.map(|keep| (value.clone(), keep));
        Ok(value)
    }
}

/// Ends a lookup when it is dropped, so also if the lookup panics.
struct Lead<'a, V> {
    cache: &'a Cache<V>,
    key: Arc<str>,
    found: Option<(V, Keep)>,
}

impl<V> Drop for Lead<'_, V> {
    fn drop(&mut self) {
        let mut state = self.cache.state.lock();
        let mut evicted = Vec::from_iter(state.remove(&self.key));
        if let Some((value, keep)) = self.found.take() {
            let age = state.ages.last_key_value().map_or(0, |(age, _)| age + 1);
            state.bytes += keep.bytes;
            state.ages.insert(age, self.key.clone());
            state
                .kept
                .insert(self.key.clone(), Entry { value, keep, age });
        }
        while state.bytes > self.cache.max_bytes
            && let Some((_, oldest)) = state.ages.pop_first()
        {
            evicted.extend(state.remove(&oldest));
        }
        let ended = state.running.remove(&self.key).flatten();
        drop(state);
        if let Some(ended) = ended {
            ended.cancel();
        }
    }
}

impl<V> State<V> {
    fn remove(&mut self, key: &str) -> Option<V> {
        let entry = self.kept.remove(key)?;
        self.ages.remove(&entry.age);
        self.bytes -= entry.keep.bytes;
        Some(entry.value)
    }
}

#[cfg(all(test, not(hardstop_loom)))]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_oldest_values_make_room_and_expired_ones_are_replaced() {
        let (cache, start) = (Cache::new(30), Instant::now());
        let later = start + Duration::from_secs(1);
        let get = |key, now: Instant, value| {
            let until = now + Duration::from_secs(1);
            cache
                .get_or_look_up(key, now, || (value, Some(Keep { until, bytes: 10 })))
                .unwrap()
        };
        assert_eq!(["a", "b", "c", "d"].map(|key| get(key, start, 1)), [1; 4]);
        assert_eq!(
            ["b", "c", "d", "a"].map(|key| get(key, start, 2)),
            [1, 1, 1, 2]
        );
        assert_eq!(get("d", later, 3), 3);
        let state = cache.state.lock();
        assert_eq!(
            (state.kept.len(), state.ages.len(), state.bytes),
            (3, 3, 30)
        );
    }
}
