//! Joins connections to the poller, the timers and the crew.
//!
//! Invariants:
//! 1. Every change to a connection goes through `update`, which leaves it filed no later than it
//!    is due, and carries out its orders.
//! 2. A connection is in `links` until it has closed. Its key may then be reused, so an event or a
//!    timer is only a reason to look.
//!
//! Locks: `poller`, then `listener`, then a link's `state`, then `timers`. `links` is a leaf.

use std::io;
use std::net::SocketAddr;
use std::num::NonZero;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::net::TcpStream;
use mio::{Events, Interest, Poll, Registry, Waker};
use slab::Slab;

use super::builder::Limits;
use super::connection::{Connection, Context, Orders, Readiness, Ticket, Work};
use super::crew::{Crew, Duties};
use super::listener::{Accepted, BACKLOG, Listener};
use super::refusal::Refusal;
use super::stats::{Counters, ServerStats};
use super::timers::Timers;
use super::work::Application;
use crate::Token;
use crate::primitives::{self, Mutex, Signal, Time};

const LISTENER: usize = usize::MAX;
const WAKER: usize = usize::MAX - 1;
/// Small, so that the first request of a batch is answered soon and the poller is seldom free.
const EVENTS_PER_TURN: usize = 64;
const ACCEPTS_PER_TURN: usize = 256;
/// How many connections past `max_connections` may be open, to be told 503. Any more wait in the
/// system's backlog.
const TURNED_AWAY: usize = 64;

pub(super) struct Reactor {
    pub(super) context: Arc<Context>,
    pub(super) application: Application,
    crew: Crew<Reactor>,
    poller: Mutex<(Poll, Events)>,
    registry: Registry,
    waker: Waker,
    /// `None` once a shutdown has begun.
    listener: Mutex<Option<Listener>>,
    links: Mutex<Links>,
    timers: Mutex<Timers>,
    emptied: Signal,
    /// Cancelled when a shutdown has ended.
    serving: Token,
}

#[derive(Default)]
struct Links {
    open: Slab<Arc<Link>>,
    turned_away: usize,
}

pub(super) struct Link {
    key: usize,
    turned_away: bool,
    state: Mutex<Filed>,
}

struct Filed {
    connection: Connection<TcpStream>,
    at: Option<Instant>,
}

pub(super) struct Job {
    pub(super) link: Arc<Link>,
    pub(super) ticket: Ticket,
    pub(super) work: Work,
}

impl Reactor {
    pub(super) fn start(
        mut listener: Listener,
        limits: Limits,
        application: Application,
    ) -> io::Result<Arc<Reactor>> {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        let poll = Poll::new()?;
        listener.register(poll.registry(), LISTENER)?;
        let reactor = Arc::new(Reactor {
            // Quick handlers are bound by the kernel's network code, which needs cores too.
            crew: Crew::new(limits.workers, cores / 2, limits.worker_idle_timeout),
            context: Arc::new(Context {
                limits,
                counters: Counters::default(),
                has_own_reply: application.has_own_reply(),
            }),
            application,
            registry: poll.registry().try_clone()?,
            waker: Waker::new(poll.registry(), mio::Token(WAKER))?,
            poller: Mutex::new((poll, Events::with_capacity(EVENTS_PER_TURN))),
            listener: Mutex::new(Some(listener)),
            links: Mutex::default(),
            timers: Mutex::default(),
            emptied: Signal::default(),
            serving: Token::root(),
        });
        Crew::start(&reactor)?;
        Ok(reactor)
    }

    pub(super) fn stats(&self) -> ServerStats {
        let connections = self.links.lock().open.len();
        self.context.counters.read(self.crew.workers(), connections)
    }

    pub(super) fn wait(&self) {
        self.serving.wait();
    }

    pub(super) fn shutdown(self: &Arc<Self>, grace: Duration) {
        let end = primitives::now().plus(grace);
        let mut listener = self.listener.lock();
        // Their clients may have sent requests already, and closing the listener would reset them.
        self.accept(&mut listener, BACKLOG as usize);
        *listener = None;
        drop(listener);
        for link in self.all_links() {
            self.update(&link, |connection, _| connection.drain());
        }
        (self.emptied).wait_until(end, || self.links.lock().open.is_empty());
        for link in self.all_links() {
            self.update(&link, Connection::abort);
        }
        self.crew.stop(self);
        self.serving.cancel();
    }

    fn all_links(&self) -> Vec<Arc<Link>> {
        let links = self.links.lock();
        links.open.iter().map(|(_, link)| link.clone()).collect()
    }

    /// Changes a connection, and does all that follows from it.
    pub(super) fn update<T>(
        self: &Arc<Self>,
        link: &Arc<Link>,
        change: impl FnOnce(&mut Connection<TcpStream>, Instant) -> T,
    ) -> T {
        let now = Instant::now();
        self.update_at(link, now, |connection| change(connection, now))
    }

    /// For a caller that has just read the clock.
    pub(super) fn update_at<T>(
        self: &Arc<Self>,
        link: &Arc<Link>,
        now: Instant,
        change: impl FnOnce(&mut Connection<TcpStream>) -> T,
    ) -> T {
        let submit = |job| self.crew.submit(self, job);
        self.update_filed(link, now, |it| change(&mut it.connection), submit)
    }

    fn update_filed<T>(
        self: &Arc<Self>,
        link: &Arc<Link>,
        now: Instant,
        change: impl FnOnce(&mut Filed) -> T,
        submit: impl FnOnce(Job),
    ) -> T {
        let mut filed = link.state.lock();
        let was_open = !filed.connection.is_closed();
        let value = change(&mut filed);
        filed.connection.advance(now);
        let closed = was_open && filed.connection.is_closed();
        let due = filed.connection.due();
        let sooner = due.is_some_and(|due| filed.at.is_none_or(|at| due < at));
        let mut oversleeps = false;
        if sooner || closed {
            oversleeps = self.timers.lock().refile(link.key, filed.at, due);
            filed.at = due;
        }
        let orders = filed.connection.take_orders();
        drop(filed);
        if oversleeps {
            self.interrupt();
        }
        self.carry_out(link, orders, submit);
        if closed {
            self.forget(link);
        }
        value
    }

    fn carry_out(self: &Arc<Self>, link: &Arc<Link>, orders: Orders, submit: impl FnOnce(Job)) {
        match orders.cancel {
            Some((scope, Some(reason))) => scope.cancel_with(reason),
            Some((scope, None)) => scope.cancel(),
            None => {}
        }
        if let Some(ticket) = orders.withdraw {
            (self.crew).withdraw(|job| Arc::ptr_eq(&job.link, link) && job.ticket == ticket);
        }
        if let Some((ticket, work)) = orders.work {
            let link = link.clone();
            submit(Job { link, ticket, work });
        }
        if let Some((ticket, head)) = orders.overdue {
            self.make_timeout_reply(link, ticket, head);
        }
    }

    fn forget(&self, link: &Link) {
        let mut links = self.links.lock();
        links.open.remove(link.key);
        links.turned_away -= usize::from(link.turned_away);
        let is_empty = links.open.is_empty();
        drop(links);
        if is_empty {
            self.emptied.notify();
        }
    }

    fn link(&self, key: usize) -> Option<Arc<Link>> {
        self.links.lock().open.get(key).cloned()
    }

    /// Takes up to `most` connections from the backlog. They need an `update` each.
    fn accept(
        &self,
        listener: &mut Option<Listener>,
        most: usize,
    ) -> (Vec<Arc<Link>>, Option<io::Error>) {
        let mut accepted = Vec::new();
        let Some(listener) = listener else {
            return (accepted, None);
        };
        let mut failure = None;
        let retry = loop {
            if accepted.len() == most {
                break Some(Instant::now());
            }
            if self.links.lock().turned_away == TURNED_AWAY {
                break Some(Listener::retry_time(Instant::now()));
            }
            match listener.accept() {
                Accepted::Connection(socket, peer) => match self.adopt(socket, peer) {
                    Ok(link) => accepted.push(link),
                    Err(error) => failure = Some(error),
                },
                Accepted::Nothing => break None,
                Accepted::Failed(error) => {
                    failure = error;
                    break Some(Listener::retry_time(Instant::now()));
                }
            }
        };
        let from = std::mem::replace(&mut listener.filed, retry);
        self.timers.lock().refile(LISTENER, from, retry);
        (accepted, failure)
    }

    fn adopt(&self, mut socket: TcpStream, peer: SocketAddr) -> io::Result<Arc<Link>> {
        socket.set_nodelay(true)?;
        let mut links = self.links.lock();
        let key = links.open.vacant_key();
        let interest = Interest::READABLE | Interest::WRITABLE;
        (self.registry).register(&mut socket, mio::Token(key), interest)?;
        let served = links.open.len() - links.turned_away;
        let turned_away = served >= self.context.limits.max_connections;
        let mut connection = Connection::new(socket, peer, self.context.clone(), Instant::now());
        if turned_away {
            connection.refuse(Refusal::BUSY);
        }
        let at = None;
        let state = Mutex::new(Filed { connection, at });
        let link = Arc::new(Link {
            key,
            turned_away,
            state,
        });
        links.open.insert(link.clone());
        links.turned_away += usize::from(turned_away);
        Ok(link)
    }
}

impl Duties for Reactor {
    type Job = Job;

    fn crew(&self) -> &Crew<Reactor> {
        &self.crew
    }

    fn poll(self: &Arc<Self>, until: Time, found: &mut Vec<Job>) {
        let (poll, events) = &mut *self.poller.lock();
        let until = self.timers.lock().go_to_sleep(until.instant());
        let timeout = until.map(|until| until.saturating_duration_since(Instant::now()));
        // Only a signal makes it fail, and then there are no events.
        let _ = poll.poll(events, timeout);
        let now = Instant::now();
        let due = self.timers.lock().wake_up(now);
        let mut may_accept = due.contains(&LISTENER);
        for event in events.iter() {
            may_accept |= event.token().0 == LISTENER;
            let Some(link) = self.link(event.token().0) else {
                continue;
            };
            let readiness = Readiness {
                readable: event.is_readable(),
                writable: event.is_writable(),
                read_closed: event.is_read_closed(),
                failed: event.is_error(),
            };
            let notice = |filed: &mut Filed| filed.connection.notice(readiness);
            self.update_filed(&link, now, notice, |job| found.push(job));
        }
        for link in due.into_iter().filter_map(|key| self.link(key)) {
            // A later entry is still filed: it was made since, or the key has been reused.
            let unfile = |filed: &mut Filed| {
                let past = filed.at.take_if(|at| *at <= now);
                self.timers.lock().refile(link.key, past, None);
            };
            self.update_filed(&link, now, unfile, |job| found.push(job));
        }
        if may_accept {
            let (accepted, failure) = self.accept(&mut self.listener.lock(), ACCEPTS_PER_TURN);
            for link in accepted {
                self.update_filed(&link, now, |_| (), |job| found.push(job));
            }
            if let Some(error) = failure {
                log::warn!(target: "hardstop", "the server cannot accept a connection: {error}");
            }
        }
    }

    fn interrupt(&self) {
        self.waker.wake().expect("the poller is open");
    }

    fn run(self: &Arc<Self>, job: Job) -> Duration {
        self.work(job)
    }
}
