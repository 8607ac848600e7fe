//! A bounded cache in which simultaneous callers share one lookup.
//!
//! Invariants:
//! 1. A key has at most one lookup at a time, because a caller adds the key to `running` under the
//!    same lock under which it found it absent. That caller, the leader, runs the lookup on its own
//!    thread and in its own scope.
//! 2. The leader stores its value before it leaves `running` and wakes the others. They then look
//!    again, so they find that value, or if nothing was stored, one of them leads the next lookup.
//! 3. `bytes` is the size of all the keys and values, and `keys` lists each key once.
//!
//! Locks: `state` is a leaf. No lookup runs under it, and no value is dropped under it.

use std::collections::HashMap;
use std::sync::Arc;

use crate::primitives::Mutex;
use crate::{Error, Token};

/// A value for the cache. It is cloned under the lock, so that must be cheap.
pub(crate) trait Cached: Clone {
    /// The memory that it counts for.
    fn bytes(&self) -> usize;
}

pub(crate) struct Cache<V> {
    max_bytes: usize,
    state: Mutex<State<V>>,
}

struct State<V> {
    /// The first caller to wait for a lookup adds a token, which the leader cancels to wake it.
    running: HashMap<String, Option<Token>>,
    values: HashMap<Arc<str>, V>,
    keys: Vec<Arc<str>>,
    bytes: usize,
}

impl<V: Cached> Cache<V> {
    pub(crate) fn new(max_bytes: usize) -> Cache<V> {
        let state = Mutex::new(State {
            running: HashMap::new(),
            values: HashMap::new(),
            keys: Vec::new(),
            bytes: 0,
        });
        Cache { max_bytes, state }
    }

    /// The value for `key` if it is fresh, or else what `look_up` makes of the stale one. An error
    /// is not stored. Fails too if the current scope stops during somebody else's lookup.
    pub(crate) fn get_or_look_up<E: From<Error>>(
        &self,
        key: &str,
        is_fresh: impl Fn(&V) -> bool,
        look_up: impl FnOnce(Option<V>) -> Result<V, E>,
    ) -> Result<V, E> {
        let stale = loop {
            let mut state = self.state.lock();
            if let Some(value) = state.values.get(key).filter(|value| is_fresh(value)) {
                return Ok(value.clone());
            }
            let Some(ended) = state.running.get_mut(key) else {
                state.running.insert(key.to_owned(), None);
                break state.values.get(key).cloned();
            };
            let ended = ended.get_or_insert_with(Token::root).clone();
            drop(state);
            ended.wait();
            crate::remaining()?;
        };
        let _lookup = RunningLookup { cache: self, key };
        let value = look_up(stale)?;
        self.insert(key, value.clone());
        Ok(value)
    }

    /// Makes room by dropping values at random. Dropping the oldest would make every lookup a miss
    /// for a caller that goes round a few more keys than fit.
    pub(crate) fn insert(&self, key: &str, value: V) {
        let (key, mut dropped) = (Arc::<str>::from(key), Vec::new());
        let mut state = self.state.lock();
        while state.bytes + key.len() + value.bytes() > self.max_bytes && !state.keys.is_empty() {
            let victim = fastrand::usize(..state.keys.len());
            let victim = state.keys.swap_remove(victim);
            let old = state.values.remove(&victim).expect("invariant 3");
            state.bytes -= victim.len() + old.bytes();
            dropped.push(old);
        }
        state.bytes += key.len() + value.bytes();
        if let Some(old) = state.values.insert(key.clone(), value) {
            state.bytes -= key.len() + old.bytes();
            dropped.push(old);
        } else {
            state.keys.push(key);
        }
        drop(state);
    }
}

/// Ends a lookup when it is dropped, so also if the lookup fails or panics.
struct RunningLookup<'a, V> {
    cache: &'a Cache<V>,
    key: &'a str,
}

impl<V> Drop for RunningLookup<'_, V> {
    fn drop(&mut self) {
        let ended = self.cache.state.lock().running.remove(self.key).flatten();
        if let Some(ended) = ended {
            ended.cancel();
        }
    }
}
