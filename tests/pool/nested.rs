//! Calls to a pool from work that one of its own jobs has set going.

use std::sync::mpsc;
use std::thread;

use hardstop::{Error, Pool, Token, shield};

use crate::support::*;

type Call<'a> = &'a (dyn Fn() -> Result<u8, Error> + Sync);
/// A way for a job to make a call, and to wait for it.
type Route = fn(Call<'_>) -> Result<u8, Error>;

const ROUTES: [(&str, Route); 9] = [
    ("directly", |call| call()),
    ("from a scoped thread", from_a_scoped_thread),
    ("from try_map", from_try_map),
    ("from a thread with a token", from_a_thread_with_a_token),
    ("from a shielded sub-task", |call| {
        from_a_scoped_thread(&|| shield(call))
    }),
    ("from a sub-task of a shield", |call| {
        shield(|| from_a_scoped_thread(call))
    }),
    ("from a thread with a token of a shield", |call| {
        shield(|| from_a_thread_with_a_token(call))
    }),
    ("from a sub-task of a sub-task", |call| {
        from_a_scoped_thread(&|| shield(|| from_try_map(call)))
    }),
    ("under an unrelated token", |call| {
        let token = thread::spawn(Token::root).join().unwrap();
        token.run(|| from_a_scoped_thread(call))
    }),
];

fn from_a_scoped_thread(call: Call<'_>) -> Result<u8, Error> {
    let (sender, result) = mpsc::channel();
    hardstop::thread::scope(|threads| _ = threads.spawn(|| sender.send(call())));
    result.recv().unwrap()
}

/// Makes the call on the one item of two that a thread other than the caller's runs.
fn from_try_map(call: Call<'_>) -> Result<u8, Error> {
    let (caller, both) = (thread::current().id(), std::sync::Barrier::new(2));
    let values = hardstop::thread::try_map(0..2, 2, |_| {
        both.wait();
        if thread::current().id() == caller {
            Ok(0)
        } else {
            call()
        }
    })?;
    Ok(values.iter().sum())
}

fn from_a_thread_with_a_token(call: Call<'_>) -> Result<u8, Error> {
    let token = Token::inherit();
    thread::scope(|threads| threads.spawn(|| token.run(call)).join().unwrap())
}

fn with_a_queue(max_threads: usize) -> Pool {
    Pool::builder().max_threads(max_threads).queue(8).build()
}

fn call_back(pool: &Pool, route: Route) -> impl FnOnce() -> Result<u8, Error> + use<> {
    let pool = pool.clone();
    move || route(&|| pool.call(PATIENCE, || 7))
}

#[test]
fn a_job_that_holds_the_last_helper_is_refused_by_every_route() {
    let pool = with_a_queue(1);
    for (name, route) in ROUTES {
        let result = pool.call(HOUR, call_back(&pool, route)).unwrap();
        assert!(
            matches!(result, Err(Error::Saturated(_))),
            "{name}: {result:?}"
        );
    }
}

#[test]
fn a_job_gets_a_free_helper_by_every_route() {
    let pool = with_a_queue(2);
    for (name, route) in ROUTES {
        let result = pool.call(HOUR, call_back(&pool, route));
        assert_eq!(result, Ok(Ok(7)), "{name}");
    }
}

#[test]
fn a_job_on_another_pool_that_calls_back_is_refused() {
    let pool = with_a_queue(1);
    for other in [Pool::new(1), with_a_queue(1), Pool::global().clone()] {
        for (name, route) in ROUTES {
            let (other, work) = (other.clone(), call_back(&pool, route));
            let result = pool.call(HOUR, || shield(move || other.spawn(work)?.join()?));
            assert!(
                matches!(result, Ok(Err(Error::Saturated(_)))),
                "{name}: {result:?}"
            );
        }
    }
}

#[test]
fn a_call_back_is_refused_even_after_the_job_in_between_has_ended() {
    let (pool, other) = (with_a_queue(1), with_a_queue(1));
    let inner = pool.clone();
    let result = pool.call(HOUR, move || {
        let token = other.call(HOUR, Token::inherit).unwrap();
        let call = move || token.run(|| inner.call(PATIENCE, || ()));
        thread::spawn(call).join().unwrap()
    });
    saturated(result.unwrap());
}

#[test]
fn a_token_from_a_finished_job_may_queue() {
    let (pool, gate) = (with_a_queue(1), Gate::default());
    let token = pool.call(HOUR, Token::inherit).unwrap();
    pool.spawn(gate.work()).unwrap().detach();
    let queued = token.run(|| pool.spawn(|| 7)).unwrap();
    gate.open();
    assert_eq!(queued.join(), Ok(7));
}

#[test]
fn a_job_may_fill_the_queue_of_another_pool() {
    let (pool, other, gate) = (with_a_queue(1), with_a_queue(1), Gate::default());
    let fan_out = move || {
        let tasks = [(); 9].map(|()| other.spawn(gate.work()).unwrap());
        gate.open();
        tasks.into_iter().try_for_each(|task| task.join())
    };
    assert_eq!(pool.call(HOUR, fan_out), Ok(Ok(())));
}
