//! Joins the connections to the system's poller and to the server's threads.
//!
//! The thread that polls keeps the time for every connection, so it must never block. It leaves
//! all user code, loggers and wakers included, to workers and helpers.
//!
//! Locks: `poller`, then `listener`, then those of the table, the scheduler or a pool.

mod accept;
mod request;
mod shutdown;
mod stream;

use std::io;
use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Registry, Waker};

use super::application::{Callbacks, Handler};
use super::connection::ServerConnection;
use super::connection::effects::{Effects, QueuedRequest};
use super::connection::socket::SocketEvents;
use super::limits::{Limits, ServerContext, ServerCounters};
use super::scheduler::{Driver, Scheduler, spawn_detached};
use super::stats::ServerStats;
use super::table::{self, ConnectionTable};
use crate::primitives::{Mutex, Time, now};
use crate::watchdog::dispatch;
use crate::{Pool, Token, panics};

const LISTENER: mio::Token = mio::Token(usize::MAX);
const WAKER: mio::Token = mio::Token(usize::MAX - 1);
/// Small, so that the first request of a batch is answered soon and the poller is seldom free.
const EVENTS_PER_TURN: usize = 64;
/// A request with a body this large ends the turn, so its handler runs before more are read. Freeing
/// many at once would make the allocator return their memory, and the next turn would fault it back in.
const LARGE_BODY: usize = 64 << 10;
const ACCEPTS_PER_TURN: usize = 256;
/// Every worker's request can time out at once, so there are as many helpers, or else this many.
const MIN_HELPERS: usize = 16;

type Entry = Arc<table::Entry<TcpStream>>;
type Job = (Entry, Box<QueuedRequest>);

pub(super) struct Reactor {
    context: Arc<ServerContext>,
    handler: Box<Handler>,
    callbacks: Callbacks,
    table: ConnectionTable<TcpStream>,
    scheduler: Scheduler<Reactor>,
    /// Reads streamed responses.
    stream_readers: Pool,
    /// Runs `on_timeout`, and whatever else must not wait for a worker.
    helpers: Pool,
    poller: Mutex<Poller>,
    registry: Registry,
    waker: Waker,
    /// `None` once a shutdown has begun.
    listener: Mutex<Option<Acceptor>>,
    /// Cancelled when a shutdown has ended.
    pub(super) serving: Token,
}

struct Poller {
    poll: Poll,
    events: Events,
    /// How many of `events` have been handled.
    handled: usize,
    /// When to accept again, even if no event asks for it.
    accept_at: Time,
}

struct Acceptor {
    socket: TcpListener,
    last_id: usize,
    /// Whether the last accept failed, so that a lasting failure is logged once.
    is_failing: bool,
}

impl Reactor {
    pub(super) fn start(
        mut socket: TcpListener,
        limits: Limits,
        handler: Box<Handler>,
        callbacks: Callbacks,
    ) -> io::Result<Arc<Reactor>> {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        let poll = Poll::new()?;
        let registry = poll.registry().try_clone()?;
        registry.register(&mut socket, LISTENER, Interest::READABLE)?;
        let pool = |name: &str, threads| {
            let pool = Pool::builder()
                .name(name)
                .max_threads(threads)
                .independent_jobs();
            let pool = pool.queue(limits.max_connections.max(limits.queue));
            pool.idle_timeout(limits.worker_idle_timeout).build()
        };
        let reactor = Arc::new(Reactor {
            table: ConnectionTable::new(),
            // Quick handlers are bound by the kernel's network code, which needs cores too.
            scheduler: Scheduler::new(limits.workers, cores / 2, limits.worker_idle_timeout),
            // The threads beyond `max_streams` are for streams that resume while it is reached.
            stream_readers: pool(
                "hardstop-stream",
                limits.max_streams.saturating_add(limits.workers),
            ),
            helpers: pool("hardstop-reply", limits.workers.max(MIN_HELPERS)),
            context: Arc::new(ServerContext {
                limits,
                has_on_timeout: callbacks.on_timeout.is_some(),
                counters: ServerCounters::default(),
            }),
            handler,
            callbacks,
            waker: Waker::new(&registry, WAKER)?,
            registry,
            poller: Mutex::new(Poller {
                poll,
                events: Events::with_capacity(EVENTS_PER_TURN),
                handled: 0,
                accept_at: Time::NEVER,
            }),
            listener: Mutex::new(Some(Acceptor {
                socket,
                last_id: 0,
                is_failing: false,
            })),
            serving: Token::root(),
        });
        Scheduler::start(&reactor)?;
        Ok(reactor)
    }

    pub(super) fn stats(&self) -> ServerStats {
        let counters = &self.context.counters;
        let (served, rejected) = self.table.counts();
        ServerStats {
            requests: counters.requests.load(Relaxed),
            timeouts: counters.timeouts.load(Relaxed),
            refusals: counters.refusals.load(Relaxed),
            clients_gone: counters.clients_gone.load(Relaxed),
            stuck: counters.stuck.load(Relaxed),
            workers: self.scheduler.workers.stats().threads,
            streams: counters.streams.load(Relaxed),
            connections: served + rejected,
            buffered: counters.buffered.load(Relaxed),
        }
    }

    /// Changes a connection, and does all that follows from it.
    fn update<T>(
        self: &Arc<Self>,
        entry: &Entry,
        now: Time,
        change: impl FnOnce(&mut ServerConnection<TcpStream>) -> T,
    ) -> T {
        self.table
            .update(entry, now, change, |effects, wake_poller| {
                if wake_poller {
                    self.wake_poller();
                }
                if let Some(job) = self.apply(entry, effects) {
                    self.scheduler.submit(self, job);
                }
            })
    }

    /// Carries out the effects, but for a request to queue, which it returns.
    fn apply(self: &Arc<Self>, entry: &Entry, effects: Effects) -> Option<Job> {
        if let Some((scope, reason)) = effects.cancel {
            dispatch::without_wakers(|| match reason {
                Some(reason) => scope.cancel_with(reason),
                None => scope.cancel_uncounted(),
            });
        }
        if let Some(id) = effects.dequeue {
            let is_it = |(queued, request): &Job| Arc::ptr_eq(queued, entry) && request.id == id;
            self.scheduler.remove(is_it);
        }
        if let Some((id, head)) = effects.on_timeout {
            self.spawn_on_timeout(entry, id, head);
        }
        if let Some(id) = effects.read_stream {
            self.spawn_stream_reader(entry, id);
        }
        if let Some(stream) = effects.drop_stream {
            // If the system refuses a thread, it is dropped here as the last resort.
            panics::contain("dropping a stream", || {
                spawn_detached(&self.stream_readers, move || drop(stream));
            });
        }
        effects.enqueue.map(|request| (entry.clone(), request))
    }
}

impl Driver for Reactor {
    type Job = Job;

    fn scheduler(&self) -> &Scheduler<Reactor> {
        &self.scheduler
    }

    fn poll(self: &Arc<Self>, until: Time, found: &mut Vec<Job>) {
        let Poller {
            poll,
            events,
            handled,
            accept_at,
        } = &mut *self.poller.lock();
        let has_leftovers = events.iter().nth(*handled).is_some();
        if !has_leftovers {
            let until = self.table.timers.lock().start_wait(until.min(*accept_at));
            let timeout = (until != Time::NEVER).then(|| until.since(now()));
            // Only a signal makes it fail, and then there are no events.
            let _ = poll.poll(events, timeout);
            *handled = 0;
        }
        let now = now();
        let due = self.table.timers.lock().end_wait(now);
        let update = |id, events, found: &mut Vec<Job>| {
            if let Some(entry) = self.table.get(id) {
                let change =
                    |connection: &mut ServerConnection<_>| connection.note_events(events, now);
                let apply = |effects, _| found.extend(self.apply(&entry, effects));
                self.table.update(&entry, now, change, apply);
            }
        };
        for event in events.iter().skip(*handled) {
            *handled += 1;
            if event.token() == LISTENER {
                *accept_at = now;
            }
            let events = SocketEvents {
                readable: event.is_readable(),
                writable: event.is_writable(),
                read_closed: event.is_read_closed(),
                write_closed: event.is_write_closed() || event.is_error(),
            };
            update(event.token().0, events, found);
            let is_large = |(_, request): &Job| request.body.len() >= LARGE_BODY;
            if due.is_empty() && found.last().is_some_and(is_large) {
                break;
            }
        }
        // A timer must not overtake bytes that came in time, so it fires only just after a poll.
        if !has_leftovers {
            for id in due {
                update(id, SocketEvents::default(), found);
            }
        }
        if *accept_at <= now {
            let mut listener = self.listener.lock();
            let accept = |listener| self.accept(listener, ACCEPTS_PER_TURN);
            *accept_at = listener.as_mut().map_or(Time::NEVER, accept);
        }
    }

    fn wake_poller(&self) {
        self.waker.wake().expect("the poller is open");
    }

    fn run(self: &Arc<Self>, (entry, request): Job) -> Duration {
        self.run_request(&entry, *request)
    }
}
