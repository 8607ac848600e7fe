//! A pool's verdicts and counters against a list of its calls.
//!
//! All work waits at a gate, so between two operations the pool comes to rest in one known state.

use std::collections::VecDeque;
use std::thread;
use std::time::Instant;

use hardstop::testing::Clock;
use hardstop::{Error, Pool, PoolStats, Task};

use crate::support::{Gate, HOUR, PATIENCE, cancelled, saturated, timeout};

/// Helpers, places in the queue, and stuck helpers per key.
pub(crate) type Limits = [u8; 3];
/// What to do, and which call or key to do it to.
pub(crate) type Operation = [u8; 2];

const KEYS: [&str; 2] = ["a", "b"];

pub(crate) fn run([threads, queue, stuck]: Limits, operations: &[Operation]) {
    let [threads, queue, stuck] = [threads % 3 + 1, queue % 3, stuck % 2 + 1].map(usize::from);
    let pool = Pool::builder().max_threads(threads).queue(queue);
    let mut machine = Machine {
        pool: pool.max_stuck_per_key(stuck).build(),
        max_threads: threads,
        max_queued: queue,
        max_stuck_per_key: stuck,
        running: Vec::new(),
        queued: VecDeque::new(),
        expected: PoolStats::default(),
        is_shut_down: false,
    };
    for &[kind, choice] in operations {
        let choice = usize::from(choice);
        match kind % 32 {
            0..11 => machine.spawn(),
            11..17 => machine.overrun(KEYS[choice % KEYS.len()]),
            17..26 => machine.release(choice),
            26..31 => machine.cancel(choice),
            _ => machine.shut_down(),
        }
        machine.come_to_rest();
    }
    while !machine.running.is_empty() {
        machine.release(0);
        machine.come_to_rest();
    }
}

struct Call {
    gate: Gate,
    /// `None` once its caller has given up.
    task: Option<Task<()>>,
    key: Option<&'static str>,
}

struct Machine {
    pool: Pool,
    max_threads: usize,
    max_queued: usize,
    max_stuck_per_key: usize,
    running: Vec<Call>,
    queued: VecDeque<Call>,
    expected: PoolStats,
    is_shut_down: bool,
}

impl Machine {
    fn is_full(&self) -> bool {
        self.running.len() == self.max_threads
    }

    fn spawn(&mut self) {
        let gate = Gate::default();
        let started = self.pool.spawn(gate.work());
        let full = self.is_full() && self.queued.len() == self.max_queued;
        let Some(started) = self.admitted(started, full.then_some(self.max_threads)) else {
            return;
        };
        let (task, key) = (Some(started.unwrap()), None);
        if self.is_full() {
            self.queued.push_back(Call { gate, task, key });
        } else {
            self.running.push(Call { gate, task, key });
        }
    }

    /// A call whose work uses up its time and then sticks.
    fn overrun(&mut self, key: &'static str) {
        let stuck = self.running.iter().filter(|call| call.key == Some(key));
        let limit = if stuck.count() >= self.max_stuck_per_key {
            Some(self.max_stuck_per_key)
        } else if !self.is_full() {
            None
        } else if self.queued.len() == self.max_queued {
            Some(self.max_threads)
        } else {
            // It would wait in the queue, with nobody to move the clock.
            return;
        };
        let (clock, gate) = (Clock::new(), Gate::default());
        let (mover, stick) = (clock.clone(), gate.work());
        let work = move || {
            mover.advance(HOUR);
            stick();
        };
        let result = clock.run(|| self.pool.call_keyed(key, HOUR, work));
        if let Some(result) = self.admitted(result, limit) {
            assert_eq!(timeout(result).budget(), HOUR);
            self.expected.timed_out += 1;
            let (task, key) = (None, Some(key));
            self.running.push(Call { gate, task, key });
        }
    }

    /// Gives `result` back unless the call should have been refused, as it is at `limit`.
    fn admitted<T>(
        &mut self,
        result: Result<T, Error>,
        limit: Option<usize>,
    ) -> Option<Result<T, Error>> {
        if self.is_shut_down {
            cancelled(result);
            self.expected.cancelled += 1;
        } else if let Some(limit) = limit {
            assert_eq!(saturated(result), limit);
            self.expected.rejected += 1;
        } else {
            return Some(result);
        }
        None
    }

    fn release(&mut self, choice: usize) {
        let Some(index) = choice.checked_rem(self.running.len()) else {
            return;
        };
        let call = self.running.remove(index);
        call.gate.open();
        if let Some(task) = call.task {
            assert_eq!(task.join(), Ok(()));
            self.expected.completed += 1;
        }
        self.running.extend(self.queued.pop_front());
    }

    fn cancel(&mut self, choice: usize) {
        let Some(index) = choice.checked_rem(self.running.len() + self.queued.len()) else {
            return;
        };
        let task = match index.checked_sub(self.running.len()) {
            Some(index) => self.queued.remove(index).unwrap().task,
            None => self.running[index].task.take(),
        };
        // Dropping a task cancels it.
        self.expected.cancelled += u64::from(task.is_some());
    }

    fn shut_down(&mut self) {
        self.pool.shutdown();
        self.is_shut_down = true;
        let calls = self.running.iter_mut().chain(&mut self.queued);
        for task in calls.filter_map(|call| call.task.take()) {
            cancelled(task.join());
            self.expected.cancelled += 1;
        }
        assert!(self.queued.drain(..).all(|call| call.gate.arrivals() == 0));
    }

    fn come_to_rest(&mut self) {
        let expected = &mut self.expected;
        expected.busy = self.running.len();
        expected.stuck = self.running.iter().filter(|it| it.task.is_none()).count();
        expected.queued = self.queued.len();
        expected.threads = if self.is_shut_down {
            expected.busy
        } else {
            expected.busy.max(expected.threads)
        };
        let has_begun = |call: &Call| call.gate.arrivals() == 1;
        let start = Instant::now();
        while self.pool.stats() != *expected || !self.running.iter().all(has_begun) {
            let stats = self.pool.stats();
            assert!(start.elapsed() < PATIENCE, "{stats:?} is not {expected:?}");
            thread::yield_now();
        }
        assert!(!self.queued.iter().any(has_begun));
    }
}
