//! The server: a handler against its timeout, and the crew that runs handlers.

#![cfg(all(unix, feature = "server"))]

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::Response;

use super::{Event, MS, explore, reach, reach_within, spawn_with, words};
use crate::Token;
use crate::primitives::{Condvar, Mutex, Time};
use crate::server::builder::Limits;
use crate::server::connection::{Answer, Begin, Connection, Context, Readiness, Ticket};
use crate::server::crew::{Crew, Duties};
use crate::server::wire::Wire;

/// A client that has pipelined some requests.
struct Pipeliner {
    requests: usize,
    received: Arc<parking_lot::Mutex<Vec<u8>>>,
}

impl Wire for Pipeliner {
    fn receive(&mut self, buffer: &mut Vec<u8>) -> io::Result<usize> {
        buffer.extend(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n".repeat(self.requests));
        Ok(buffer.len())
    }

    fn send(&mut self, front: &[u8], back: &[u8]) -> io::Result<usize> {
        let bytes = [front, back].concat();
        self.received.lock().extend(&bytes);
        Ok(bytes.len())
    }

    fn finish(&mut self) {}

    fn reset(self) {}

    fn has_failed(&self) -> bool {
        false
    }
}

type Link = Arc<Mutex<Connection<Pipeliner>>>;

/// As the reactor does it. A request that this queues is picked up at once.
fn update(
    link: &Link,
    now: Instant,
    change: impl FnOnce(&mut Connection<Pipeliner>),
) -> Option<Ticket> {
    let mut connection = link.lock();
    change(&mut connection);
    connection.advance(now);
    let (ticket, _) = connection.take_orders().work?;
    drop(connection);
    let (scope, deadline) = (Token::root(), Some(now + 1000 * MS));
    assert!(link.lock().begin(ticket, Begin { scope, deadline }, now));
    Some(ticket)
}

fn answer(link: &Link, now: Instant, ticket: Ticket, status: u16) -> Option<Ticket> {
    let (head, ()) = Response::builder()
        .status(status)
        .body(())
        .unwrap()
        .into_parts();
    update(link, now, |connection| {
        connection.finish(ticket, Answer::Response(&head, Vec::new().into()), now);
    })
}

/// Races the first request's handler against its timeout, and gives the statuses that were sent.
fn race_the_first_of(requests: usize) -> String {
    let context = Arc::new(Context {
        limits: Limits::new(),
        counters: Default::default(),
        has_own_reply: false,
    });
    let (sent, start, peer) = (Arc::default(), Instant::now(), ([127, 0, 0, 1], 1).into());
    let received = Arc::clone(&sent);
    let wire = Pipeliner { requests, received };
    let connection = Connection::new(wire, peer, context.clone(), start);
    let link = Arc::new(Mutex::new(connection));
    let readable = Readiness {
        readable: true,
        ..Readiness::default()
    };
    let first = update(&link, start, |it| it.notice(readable)).unwrap();
    let overdue = link.lock().due().unwrap();

    let worker = spawn_with(&link, move |link| answer(&link, overdue, first, 200));
    let by_timer = update(&link, overdue, |_| ());
    if let Some(second) = by_timer.or(worker.join().unwrap()) {
        answer(&link, overdue, second, 201);
    }

    let sent = String::from_utf8(sent.lock().clone()).unwrap();
    let statuses: Vec<&str> = sent.split("HTTP/1.1 ").skip(1).map(|it| &it[..3]).collect();
    let stats = context.counters.read(0, 0);
    assert_eq!(stats.timeouts, u64::from(statuses[0] == "422"));
    assert_eq!(stats.stuck, 0);
    statuses.join(" ")
}

#[test]
fn a_handler_racing_its_timeout_gives_one_response() {
    reach(words(["200", "422"]), || race_the_first_of(1));
}

#[test]
fn a_late_response_never_answers_the_next_request() {
    reach(words(["200 201", "422 201"]), || race_the_first_of(2));
}

type Job = Box<dyn FnOnce() + Send>;

/// A poller whose events are jobs.
struct Desk {
    crew: Crew<Desk>,
    /// The events, and whether an interrupt is pending.
    arrived: Mutex<(Vec<Job>, bool)>,
    changed: Condvar,
}

impl Desk {
    fn start(workers: usize) -> Arc<Desk> {
        let desk = Arc::new(Desk {
            crew: Crew::new(workers, 1, Duration::MAX),
            arrived: Mutex::default(),
            changed: Condvar::default(),
        });
        Crew::start(&desk).unwrap();
        desk
    }

    fn arrive(&self, job: impl FnOnce() + Send + 'static) {
        self.arrived.lock().0.push(Box::new(job));
        self.changed.notify_one();
    }
}

impl Duties for Desk {
    type Job = Job;

    fn crew(&self) -> &Crew<Desk> {
        &self.crew
    }

    fn poll(self: &Arc<Self>, until: Time, found: &mut Vec<Job>) {
        let mut arrived = self.arrived.lock();
        if arrived.0.is_empty() && !arrived.1 {
            self.changed.wait_until(&mut arrived, until);
        }
        found.append(&mut std::mem::take(&mut *arrived).0);
    }

    fn interrupt(&self) {
        self.arrived.lock().1 = true;
        self.changed.notify_one();
    }

    fn run(self: &Arc<Self>, job: Job) -> Duration {
        job();
        Duration::ZERO
    }
}

fn setting(event: &Event) -> impl FnOnce() + Send + use<> {
    let event = event.clone();
    move || event.set()
}

#[test]
fn a_stuck_worker_never_keeps_the_next_event_from_another() {
    reach_within(2, [()], || {
        let (desk, [warm, freed]) = (Desk::start(2), <[Event; 2]>::default());
        desk.arrive(setting(&warm));
        warm.wait();
        let (waiting, inner) = (freed.clone(), desk.clone());
        desk.arrive(move || {
            inner.arrive(setting(&waiting));
            waiting.wait();
        });
        freed.wait();
        desk.crew.stop(&desk);
    });
}

#[test]
fn jobs_submitted_together_do_not_wait_for_each_other() {
    reach_within(2, [()], || {
        let (desk, freed) = (Desk::start(2), Event::default());
        let waiting = freed.clone();
        desk.crew.submit(&desk, Box::new(move || waiting.wait()));
        desk.crew.submit(&desk, Box::new(setting(&freed)));
        freed.wait();
        desk.crew.stop(&desk);
    });
}

#[test]
fn a_job_submitted_while_the_only_worker_polls_is_run() {
    explore(|| {
        let (desk, [warm, done]) = (Desk::start(1), <[Event; 2]>::default());
        desk.arrive(setting(&warm));
        warm.wait();
        desk.crew.submit(&desk, Box::new(setting(&done)));
        done.wait();
        desk.crew.stop(&desk);
    });
}

#[test]
fn a_job_that_is_queued_at_the_stop_is_still_run() {
    explore(|| {
        let (desk, done) = (Desk::start(1), Event::default());
        desk.crew.submit(&desk, Box::new(setting(&done)));
        desk.crew.stop(&desk);
        done.wait();
    });
}
