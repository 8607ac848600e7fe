//! The server: the real `ConnectionTable::update` and `Scheduler`, with a fake socket and poller.

#![cfg(feature = "server")]

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::Response;

use super::{Event, MS, explore, reach, reach_within, spawn_with, words};
use crate::Token;
use crate::primitives::{Condvar, Mutex, Time};
use crate::server::connection::ServerConnection;
use crate::server::connection::effects::RequestId;
use crate::server::connection::exchange::HandlerOutcome;
use crate::server::connection::socket::{ClientSocket, SocketEvents};
use crate::server::limits::{Limits, ServerContext};
use crate::server::scheduler::{Driver, Scheduler};
use crate::server::table::{ConnectionTable, Entry};

const START: Time = Time(0);
const DEADLINE: Time = Time(1_000_000_000);

/// A client that has pipelined some requests.
struct FakeClient {
    requests: usize,
    received: Arc<parking_lot::Mutex<Vec<u8>>>,
}

impl ClientSocket for FakeClient {
    fn receive(&mut self, buffer: &mut Vec<u8>, _: usize) -> io::Result<usize> {
        buffer.extend(
            b"POST / HTTP/1.1\r\nHost: a\r\n\r\n".repeat(std::mem::take(&mut self.requests)),
        );
        Ok(buffer.len())
    }

    fn send(&mut self, front: &[u8], back: &[u8]) -> io::Result<usize> {
        let bytes = [front, back].concat();
        self.received.lock().extend(&bytes);
        Ok(bytes.len())
    }
}

/// A table with one connection, whose first request is queued.
struct OneClient {
    table: ConnectionTable<FakeClient>,
    entry: Arc<Entry<FakeClient>>,
    context: Arc<ServerContext>,
    received: Arc<parking_lot::Mutex<Vec<u8>>>,
    queued: parking_lot::Mutex<Option<RequestId>>,
    poller_woken: Event,
}

impl OneClient {
    fn sending(requests: usize) -> Arc<OneClient> {
        let context = Arc::new(ServerContext {
            limits: Limits::new(),
            has_on_timeout: false,
            counters: Default::default(),
        });
        let (table, received) = (ConnectionTable::new(), Arc::default());
        let socket = FakeClient {
            requests,
            received: Arc::clone(&received),
        };
        let connection =
            ServerConnection::new(socket, ([127, 0, 0, 1], 1).into(), context.clone(), START);
        let client = Arc::new(OneClient {
            entry: table.insert(0, connection, false),
            table,
            context,
            received,
            queued: Default::default(),
            poller_woken: Event::default(),
        });
        let readable = SocketEvents {
            readable: true,
            ..SocketEvents::default()
        };
        client.update(START, |it| it.note_events(readable, START));
        client
    }

    fn update<T>(
        &self,
        now: Time,
        change: impl FnOnce(&mut ServerConnection<FakeClient>) -> T,
    ) -> T {
        self.table
            .update(&self.entry, now, change, |effects, wake_poller| {
                if let Some(request) = effects.enqueue {
                    *self.queued.lock() = Some(request.id);
                }
                if wake_poller {
                    self.poller_woken.set();
                }
            })
    }

    /// Picks up the queued request, if there is one and it is to run.
    fn begin(&self, deadline: Time) -> Option<RequestId> {
        let id = self.queued.lock().take()?;
        self.update(START, |it| it.begin(id, Token::root(), deadline, START))
            .then_some(id)
    }

    fn finish(&self, id: RequestId, status: u16, now: Time) {
        let (head, ()) = Response::builder()
            .status(status)
            .body(())
            .unwrap()
            .into_parts();
        let outcome = HandlerOutcome::Response(&head, Vec::new().into());
        self.update(now, |it| it.finish(id, outcome, false, now));
    }

    fn fire_timers(&self, now: Time) {
        let due = self.table.timers.lock().end_wait(now);
        for _id in due {
            self.update(now, |_| ());
        }
    }

    fn statuses(&self) -> String {
        let received = String::from_utf8(self.received.lock().clone()).unwrap();
        let statuses: Vec<&str> = received
            .split("HTTP/1.1 ")
            .skip(1)
            .map(|it| &it[..3])
            .collect();
        statuses.join(" ")
    }
}

/// Races the first request's handler against its timeout, and gives the statuses that were sent.
fn race_the_first_of(requests: usize) -> String {
    let (client, overdue) = (OneClient::sending(requests), DEADLINE.plus(100 * MS));
    let first = client.begin(DEADLINE).unwrap();
    let worker = spawn_with(&client, move |client| client.finish(first, 200, overdue));
    client.fire_timers(overdue);
    let second = client.begin(Time::NEVER);
    worker.join().unwrap();
    if let Some(second) = second.or_else(|| client.begin(Time::NEVER)) {
        client.finish(second, 201, overdue);
    }
    let (statuses, counters) = (client.statuses(), &client.context.counters);
    assert_eq!(
        counters.timeouts.load(Relaxed),
        u64::from(statuses.starts_with("422"))
    );
    assert_eq!(counters.stuck.load(Relaxed), 0);
    statuses
}

#[test]
fn a_handler_racing_its_timeout_gives_one_response() {
    reach(words(["200", "422"]), || race_the_first_of(1));
}

#[test]
fn a_late_response_never_answers_the_next_request() {
    reach(words(["200 201", "422 201"]), || race_the_first_of(2));
}

#[test]
fn the_poller_never_sleeps_through_a_deadline_that_is_set_as_it_begins_to_wait() {
    reach(words(["in time", "woken"]), || {
        let (client, overdue) = (OneClient::sending(1), DEADLINE.plus(100 * MS));
        let worker = spawn_with(&client, |client| client.begin(DEADLINE).unwrap());
        let wakes = client.table.timers.lock().start_wait(Time::NEVER);
        if wakes > overdue {
            client.poller_woken.wait();
        }
        worker.join().unwrap();
        client.fire_timers(overdue);
        assert_eq!(client.statuses(), "422");
        let outcome = if wakes > overdue { "woken" } else { "in time" };
        outcome.to_owned()
    });
}

#[test]
fn a_post_runs_whether_its_client_leaves_before_or_after_it_is_picked_up() {
    explore(|| {
        let client = OneClient::sending(1);
        let worker = spawn_with(&client, |client| {
            let id = client.begin(Time::NEVER).expect("it is to run");
            client.finish(id, 200, START);
        });
        let reset = SocketEvents {
            write_closed: true,
            ..SocketEvents::default()
        };
        client.update(START, |it| it.note_events(reset, START));
        worker.join().unwrap();
        assert!(client.update(START, |it| it.is_closed()));
        assert_eq!(client.context.counters.stuck.load(Relaxed), 0);
    });
}

type Job = Box<dyn FnOnce() + Send>;

/// A poller whose events are jobs.
struct FakePoller {
    scheduler: Scheduler<FakePoller>,
    /// The events, and whether a wake-up is pending.
    arrived: Mutex<(Vec<Job>, bool)>,
    changed: Condvar,
}

impl FakePoller {
    fn start(workers: usize) -> Arc<FakePoller> {
        let poller = Arc::new(FakePoller {
            scheduler: Scheduler::new(workers, 1, Duration::MAX),
            arrived: Mutex::default(),
            changed: Condvar::default(),
        });
        Scheduler::start(&poller).unwrap();
        poller
    }

    fn arrive(&self, job: impl FnOnce() + Send + 'static) {
        self.arrived.lock().0.push(Box::new(job));
        self.changed.notify_one();
    }
}

impl Driver for FakePoller {
    type Job = Job;

    fn scheduler(&self) -> &Scheduler<FakePoller> {
        &self.scheduler
    }

    fn poll(self: &Arc<Self>, until: Time, found: &mut Vec<Job>) {
        let mut arrived = self.arrived.lock();
        if arrived.0.is_empty() && !arrived.1 {
            self.changed.wait_until(&mut arrived, until);
        }
        found.append(&mut std::mem::take(&mut *arrived).0);
    }

    fn wake_poller(&self) {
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
        let (poller, [warm, freed]) = (FakePoller::start(2), <[Event; 2]>::default());
        poller.arrive(setting(&warm));
        warm.wait();
        let (waiting, inner) = (freed.clone(), poller.clone());
        poller.arrive(move || {
            inner.arrive(setting(&waiting));
            waiting.wait();
        });
        freed.wait();
        poller.scheduler.stop(&poller);
    });
}

#[test]
fn jobs_submitted_together_do_not_wait_for_each_other() {
    reach_within(2, [()], || {
        let (poller, freed) = (FakePoller::start(2), Event::default());
        let waiting = freed.clone();
        poller
            .scheduler
            .submit(&poller, Box::new(move || waiting.wait()));
        poller.scheduler.submit(&poller, Box::new(setting(&freed)));
        freed.wait();
        poller.scheduler.stop(&poller);
    });
}

#[test]
fn a_job_submitted_while_the_only_worker_polls_is_run() {
    explore(|| {
        let (poller, [warm, done]) = (FakePoller::start(1), <[Event; 2]>::default());
        poller.arrive(setting(&warm));
        warm.wait();
        poller.scheduler.submit(&poller, Box::new(setting(&done)));
        done.wait();
        poller.scheduler.stop(&poller);
    });
}
