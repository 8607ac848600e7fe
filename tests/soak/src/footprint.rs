//! Threads, descriptors, children and memory, which must return to where they began.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::error::Error;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

/// The watchdog is the last to go, a minute after its last timer.
const IDLE_EXITS: Duration = Duration::from_secs(75);
/// For what is made once and kept, such as the wheel and the table that parks threads.
const KEPT_BYTES: usize = 256 << 10;

static HEAP: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[derive(Debug)]
pub(crate) struct Footprint {
    threads: usize,
    descriptors: usize,
    children: usize,
    heap_bytes: usize,
}

impl Footprint {
    pub(crate) fn now() -> io::Result<Footprint> {
        // A child's parent is the fourth field, after a name that may hold anything.
        let own_pid = std::process::id().to_string();
        let is_child = |stat: &String| {
            let fields = stat.rsplit(')').next().unwrap_or_default();
            fields.split_whitespace().nth(1) == Some(&own_pid)
        };
        let stats = fs::read_dir("/proc")?
            .filter_map(|it| fs::read_to_string(it.ok()?.path().join("stat")).ok());
        Ok(Footprint {
            children: stats.filter(is_child).count(),
            threads: fs::read_dir("/proc/self/task")?.count(),
            descriptors: fs::read_dir("/proc/self/fd")?.count(),
            heap_bytes: HEAP.load(Relaxed),
        })
    }

    pub(crate) fn await_return(&self) -> Result<(), Box<dyn Error>> {
        let start = Instant::now();
        loop {
            let after = Footprint::now()?;
            let counts = |it: &Footprint| (it.threads, it.descriptors, it.children);
            if counts(&after) == counts(self) && after.heap_bytes <= self.heap_bytes + KEPT_BYTES {
                println!(
                    "from {self:?}\nto   {after:?}, after {:.0?} idle",
                    start.elapsed()
                );
                return Ok(());
            }
            if start.elapsed() > IDLE_EXITS {
                return Err(format!("a leak: from {self:?} to {after:?}").into());
            }
            thread::sleep(Duration::from_millis(500));
        }
    }
}
