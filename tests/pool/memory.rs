//! What calls allocate, and what finished jobs keep, over all the threads of a process.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Sender};
use std::thread;

use hardstop::{Error, Pool, Token, sleep};

use crate::support::*;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);

struct ProcessWideCount;

// SAFETY: it only counts, and leaves the work to the system's allocator.
unsafe impl GlobalAlloc for ProcessWideCount {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        LIVE_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: `System` asks nothing more of `layout` than this method does.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: `pointer` came from `System`, in `alloc` above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: ProcessWideCount = ProcessWideCount;

#[test]
fn a_call_allocates_only_its_job_and_its_token() {
    const CALLS: usize = 200;
    in_own_process(|| {
        for queue in [0, 8] {
            let pool = Pool::builder().max_threads(1).queue(queue).build();
            // The second is slow enough that the caller goes to sleep.
            for work in [|| (), || thread::sleep(MS)] {
                let calls = || (0..CALLS).for_each(|_| pool.call(HOUR, work).unwrap());
                calls();
                let before = ALLOCATIONS.load(Relaxed);
                calls();
                let made = ALLOCATIONS.load(Relaxed) - before;
                // The job, the token, and the token's list of watchers if the caller sleeps. The
                // margin is for the watchdog, whose thread may still be starting.
                assert!(made <= 3 * CALLS + 20, "{made} with a queue of {queue}");
            }
        }
    });
}

/// Making a new cutter also costs a system call, which `interrupt` must not make until a stop.
#[test]
fn an_interrupt_inside_an_interrupting_pool_allocates_nothing() {
    const CALLS: usize = 200;
    in_own_process(|| {
        let pool = Pool::builder().max_threads(1).interrupt(true).build();
        // They are counted within one job, because what a job itself allocates depends on whether
        // its caller has gone to sleep.
        let work = || {
            hardstop::interrupt(|| ()).unwrap();
            let before = ALLOCATIONS.load(Relaxed);
            (0..CALLS).for_each(|_| hardstop::interrupt(|| ()).unwrap());
            ALLOCATIONS.load(Relaxed) - before
        };
        let made = pool.call(HOUR, work).unwrap();
        // The margin is for that caller, and for the watchdog, whose thread may still be starting.
        assert!(made <= CALLS / 4, "{made}");
    });
}

#[derive(Clone)]
struct Chain {
    pool: Pool,
    key: Option<&'static str>,
    /// The last link sends the bytes in use, and then how its sleep ended.
    report: Sender<Result<usize, Error>>,
}

impl Chain {
    fn respawn(self, left: usize) {
        if left == 0 {
            self.report.send(Ok(LIVE_BYTES.load(Relaxed))).unwrap();
            return self.report.send(sleep(HOUR).map(|()| 0)).unwrap();
        }
        loop {
            let chain = self.clone();
            let work = move || chain.respawn(left - 1);
            let spawned = match self.key {
                Some(key) => self.pool.spawn_keyed(key, work),
                None => self.pool.spawn(work),
            };
            match spawned {
                Ok(task) => return task.detach(),
                Err(_all_helpers_are_in_earlier_links) => thread::yield_now(),
            }
        }
    }
}

#[test]
fn a_task_that_respawns_itself_keeps_nothing_of_its_past_and_can_still_be_cancelled() {
    const LINKS: usize = 20_000;
    in_own_process(|| {
        for (queue, key) in [(0, None), (8, None), (8, Some("key"))] {
            let pool = Pool::builder().max_threads(8).queue(queue).build();
            let (root, (report, reports)) = (Token::root(), mpsc::channel());
            let before = LIVE_BYTES.load(Relaxed);
            root.run(|| Chain { pool, key, report }.respawn(LINKS));
            let kept = reports.recv().unwrap().unwrap().saturating_sub(before);
            assert!(kept < 16 * LINKS, "{kept} bytes, with {queue} and {key:?}");
            root.cancel();
            cancelled(reports.recv_timeout(PATIENCE).unwrap());
        }
    });
}
