//! The load that each key puts on a pool. A key with none takes no memory.

use std::collections::HashMap;
use std::sync::Arc;

use super::PoolBuilder;
use crate::error::{Error, Resource};

pub(super) type CallKey = Option<Arc<str>>;

#[derive(Default)]
pub(super) struct Keys(HashMap<Arc<str>, Load>);

#[derive(Clone, Copy, Default)]
struct Load {
    /// Running, stuck or queued.
    calls: usize,
    stuck: usize,
}

impl Keys {
    pub(super) fn admit(&self, key: &CallKey, options: &PoolBuilder) -> Result<(), Error> {
        self.check_stuck(key, options)?;
        if self.load(key).calls >= options.max_per_key {
            return Err(Error::saturated(Resource::CallsForKey, options.max_per_key));
        }
        Ok(())
    }

    pub(super) fn check_stuck(&self, key: &CallKey, options: &PoolBuilder) -> Result<(), Error> {
        let limit = options.stuck_limit();
        if self.stuck(key) >= limit {
            return Err(Error::saturated(Resource::StuckForKey, limit));
        }
        Ok(())
    }

    pub(super) fn stuck(&self, key: &CallKey) -> usize {
        self.load(key).stuck
    }

    pub(super) fn add(&mut self, key: &CallKey) {
        self.change(key, |load| load.calls += 1);
    }

    pub(super) fn mark_stuck(&mut self, key: &CallKey) {
        self.change(key, |load| load.stuck += 1);
    }

    pub(super) fn remove(&mut self, key: &CallKey, was_stuck: bool) {
        self.change(key, |load| {
            load.calls -= 1;
            load.stuck -= usize::from(was_stuck);
        });
    }

    fn load(&self, key: &CallKey) -> Load {
        let load = key.as_ref().and_then(|key| self.0.get(key));
        load.copied().unwrap_or_default()
    }

    fn change(&mut self, key: &CallKey, change: impl FnOnce(&mut Load)) {
        let Some(key) = key else { return };
        let load = self.0.entry(key.clone()).or_default();
        change(load);
        if load.calls == 0 {
            self.0.remove(key);
        }
    }
}
