//! Steps that make a pool of their own.

use std::io::Read;
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use fastrand::Rng;
use hardstop::{Error, Pool, shield, sleep, with_timeout};

use crate::bound::{bounded, span};
use crate::{LOST, World};

/// Waits for the pool to empty, and checks that it counted each of its `jobs` once.
fn expect_drained(pool: &Pool, jobs: Option<u64>) {
    shield(|| with_timeout(LOST, || pool.drain())).expect("a job outlived its stop");
    let stats = pool.stats();
    assert_eq!((stats.busy, stats.stuck, stats.queued), (0, 0, 0));
    assert!(pool.stuck().is_empty());
    let counted = stats.completed + stats.timed_out + stats.cancelled + stats.rejected;
    assert!(jobs.is_none_or(|jobs| jobs == counted), "{stats:?}");
}

/// A task that respawns itself for ever ends at the stop of the scope that began the chain.
pub(crate) fn respawning_task(world: &World, rng: &mut Rng) {
    fn respawn(pool: &Pool, alive: &Arc<()>) {
        loop {
            let (next_pool, next_alive) = (pool.clone(), alive.clone());
            match pool.spawn(move || respawn(&next_pool, &next_alive)) {
                Ok(task) => return task.detach(),
                // Every helper is still in an earlier link.
                Err(Error::Saturated(_)) => thread::yield_now(),
                Err(_) => return,
            }
        }
    }

    let pool = Pool::builder().max_threads(3).queue(rng.usize(..2)).build();
    let alive = Arc::new(());
    bounded(world, rng, |bound, _| {
        respawn(&pool, &alive);
        // The chain may end, and the drain with it, only once the scope has stopped.
        let cause = pool.drain().and_then(|()| hardstop::remaining());
        bound.explains(&cause.expect_err("the chain ended early"));
    });
    expect_drained(&pool, None);
}

/// A drain that succeeds leaves no job running, whether or not a shutdown came first.
pub(crate) fn drain(world: &World, rng: &mut Rng) {
    const JOBS: u64 = 6;
    let pool = Pool::builder().max_threads(3).queue(3).build();
    let mut tasks = Vec::new();
    for number in 0..JOBS {
        let (nap, clean_up) = (span(rng) / 4, span(rng) / 8);
        let work = move || {
            let _ = sleep(nap);
            thread::sleep(clean_up);
        };
        let key = number.to_string();
        tasks.push(pool.spawn_keyed(&key, work).expect("there is room"));
    }
    if rng.bool() {
        pool.shutdown();
    }
    bounded(world, rng, |bound, _| match pool.drain() {
        Ok(()) => assert!(tasks.iter().all(|task| task.is_finished())),
        Err(cause) => bound.explains(&cause),
    });
    drop(tasks);
    expect_drained(&pool, Some(JOBS));
}

/// A pool with `interrupt` gets its helper back from a peer that never answers.
pub(crate) fn interrupting_pool(world: &World, rng: &mut Rng) {
    let pool = Pool::builder().max_threads(1).interrupt(true).build();
    let mute_peer = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = mute_peer.local_addr().unwrap();
    let work = move || TcpStream::connect(address)?.read(&mut [0]);
    bounded(world, rng, |bound, rng| {
        let result = if rng.bool() {
            pool.call(LOST, work).map(drop)
        } else {
            let task = pool.spawn(work);
            task.map(|task| task.detach()).and_then(|()| sleep(LOST))
        };
        bound.explains(&result.expect_err("the peer never answers"));
    });
    expect_drained(&pool, Some(1));
}
