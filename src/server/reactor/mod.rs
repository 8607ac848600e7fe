//! Joins connections to the poller, the timers and the crew.
//!
//! Invariants:
//! 1. Every change to a connection goes through `update`, which leaves it filed no later than it
//!    is due, and carries out its orders.
//! 2. A connection is in `links` until it has closed. Its key may then be reused, so an event or a
//!    timer is only a reason to look.
//! 3. The thread that polls keeps the time, so it leaves the user's code to workers and helpers.
//!
//! Locks: `poller`, then `listener`, then a link's `state`, then `timers`. `links` is a leaf.

mod admission;
mod handle;
mod shutdown;
mod stream;

use std::io;
use std::num::NonZero;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::net::TcpStream;
use mio::{Events, Poll, Registry, Waker};

use super::application::Application;
use super::builder::Limits;
use super::connection::{Connection, Context, Orders, Readiness, Ticket, Work};
use super::crew::{Crew, Duties};
use super::listener::Listener;
use super::stats::{Counters, ServerStats};
use super::timers::Timers;
use crate::primitives::{Mutex, Signal, Time};
use crate::{Task, Token};
use admission::Links;

const LISTENER: usize = usize::MAX;
const WAKER: usize = usize::MAX - 1;
/// Small, so that the first request of a batch is answered soon and the poller is seldom free.
const EVENTS_PER_TURN: usize = 64;
const ACCEPTS_PER_TURN: usize = 256;

pub(super) struct Reactor {
    context: Arc<Context>,
    application: Application,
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

struct Link {
    key: usize,
    turned_away: bool,
    state: Mutex<Filed>,
}

struct Filed {
    connection: Connection<TcpStream>,
    at: Option<Instant>,
}

pub(super) struct Job {
    link: Arc<Link>,
    ticket: Ticket,
    work: Work,
}

/// Where the poller collects its jobs. `None` on a thread that is not polling.
type Found<'a> = Option<&'a mut Vec<Job>>;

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

    /// Changes a connection, and does all that follows from it.
    fn update<T>(
        self: &Arc<Self>,
        link: &Arc<Link>,
        change: impl FnOnce(&mut Connection<TcpStream>, Instant) -> T,
    ) -> T {
        let now = Instant::now();
        self.update_at(link, now, |connection| change(connection, now))
    }

    /// For a caller that has just read the clock.
    fn update_at<T>(
        self: &Arc<Self>,
        link: &Arc<Link>,
        now: Instant,
        change: impl FnOnce(&mut Connection<TcpStream>) -> T,
    ) -> T {
        self.update_filed(link, now, |it| change(&mut it.connection), None)
    }

    fn update_filed<T>(
        self: &Arc<Self>,
        link: &Arc<Link>,
        now: Instant,
        change: impl FnOnce(&mut Filed) -> T,
        found: Found<'_>,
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
        self.carry_out(link, orders, found);
        if closed {
            self.forget(link);
        }
        value
    }

    fn carry_out(self: &Arc<Self>, link: &Arc<Link>, orders: Orders, found: Found<'_>) {
        let is_polling = found.is_some();
        if let Some(ticket) = orders.withdraw {
            (self.crew).withdraw(|job| Arc::ptr_eq(&job.link, link) && job.ticket == ticket);
        }
        if let Some((ticket, work)) = orders.work {
            let link = link.clone();
            let job = Job { link, ticket, work };
            match found {
                Some(found) => found.push(job),
                None => self.crew.submit(self, job),
            }
        }
        if let Some((ticket, head)) = orders.overdue {
            self.make_timeout_reply(link, ticket, head);
        }
        if let Some((scope, reason)) = orders.cancel {
            let cancel = move || match reason {
                Some(reason) => scope.cancel_with(reason),
                None => scope.cancel(),
            };
            match is_polling {
                true => self.off_the_poller(cancel),
                false => cancel(),
            }
        }
    }

    /// Has a helper do what may reach the user's code. With no helper to be had, it is done here.
    fn off_the_poller(&self, chore: impl FnOnce() + Clone + Send + 'static) {
        let task = self.application.chores.spawn(chore.clone());
        task.map_or_else(|_| chore(), Task::detach);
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
            self.update_filed(&link, now, notice, Some(found));
        }
        for link in due.into_iter().filter_map(|key| self.link(key)) {
            // A later entry is still filed: it was made since, or the key has been reused.
            let unfile = |filed: &mut Filed| {
                let past = filed.at.take_if(|at| *at <= now);
                self.timers.lock().refile(link.key, past, None);
            };
            self.update_filed(&link, now, unfile, Some(found));
        }
        if may_accept {
            let (accepted, failure) = self.accept(&mut self.listener.lock(), ACCEPTS_PER_TURN);
            for link in accepted {
                self.update_filed(&link, now, |_| (), Some(found));
            }
            if let Some(error) = failure.map(Arc::new) {
                self.off_the_poller(move || {
                    log::warn!(target: "hardstop", "the server cannot accept a connection: {error}");
                });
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
