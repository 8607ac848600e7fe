//! What the clones of a fetcher share.

use std::sync::{Arc, OnceLock};

use super::error::Error;
use super::http_client::HttpClient;
use super::options::Options;
use super::robots::Robots;
use super::stats::Counters;
use super::turns::Turns;
use crate::Pool;
use crate::primitives::Generation;

pub(super) struct Shared {
    pub(super) options: Options,
    pub(super) http: HttpClient,
    pub(super) robots: Robots,
    pub(super) turns: Turns,
    pub(super) helpers: Pool,
    pub(super) counters: Counters,
    generation: Generation,
    after_fork: OnceLock<Arc<Shared>>,
}

impl Shared {
    pub(super) fn new(options: Options) -> Result<Shared, Error> {
        let helpers = options.helpers.unwrap_or(options.threads.saturating_mul(2));
        Ok(Shared {
            http: HttpClient::new(&options)?,
            robots: Robots::new(&options.user_agent),
            turns: Turns::default(),
            helpers: Pool::builder()
                .name("hardstop-fetch")
                .max_threads(helpers)
                .build(),
            counters: Counters::default(),
            generation: Generation::current(),
            after_fork: OnceLock::new(),
            options,
        })
    }

    /// A forked child starts afresh from the same options. The connections are its parent's, and
    /// locks, turns and lookups may be held by threads that it does not have.
    pub(super) fn in_this_process(self: &Arc<Shared>) -> &Arc<Shared> {
        if self.generation == Generation::current() {
            return self;
        }
        let afresh = || Shared::new(self.options.clone()).expect("these options were accepted");
        self.after_fork
            .get_or_init(|| Arc::new(afresh()))
            .in_this_process()
    }
}
