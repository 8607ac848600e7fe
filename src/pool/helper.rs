//! A helper thread, and the mailbox that it is handed work through.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::{io, ptr};

use super::job::Job;
use super::shared::{Next, Shared};
use super::spin::Spinner;
use crate::primitives::{self, Condvar, Mutex, Time, now, per_thread};

per_thread! {
    static EMPLOYER: Cell<*const Shared> = const { Cell::new(ptr::null()) };
}

pub(super) enum Letter {
    Job(Arc<dyn Job>),
    Dismissal,
}

#[derive(Default)]
pub(super) struct Mailbox {
    slot: Mutex<Slot>,
    delivered: Condvar,
    /// A hint for the spin, so that it does not fight for the lock.
    has_letter: std::sync::atomic::AtomicBool,
}

#[derive(Default)]
struct Slot {
    letter: Option<Letter>,
    is_asleep: bool,
}

impl Mailbox {
    /// Says whether the helper was awake.
    pub(super) fn deliver(&self, letter: Letter) -> bool {
        let mut slot = self.slot.lock();
        slot.letter = Some(letter);
        let is_asleep = slot.is_asleep;
        self.has_letter.store(true, Relaxed);
        drop(slot);
        if is_asleep {
            self.delivered.notify_one();
        }
        !is_asleep
    }

    fn receive(&self, until: impl FnOnce() -> Time) -> Option<Letter> {
        let mut slot = self.slot.lock();
        if slot.letter.is_none() {
            let until = until();
            slot.is_asleep = true;
            while slot.letter.is_none() && (until == Time::NEVER || now() < until) {
                self.delivered.wait_until(&mut slot, until);
            }
            slot.is_asleep = false;
        }
        self.has_letter.store(false, Relaxed);
        slot.letter.take()
    }
}

/// Starts the helper for `seat`. It waits for its first letter however long that takes.
pub(super) fn start(pool: &Arc<Shared>, seat: usize) -> io::Result<Arc<Mailbox>> {
    let mailbox = Arc::new(Mailbox::default());
    let helper = Helper {
        pool: pool.clone(),
        seat,
        mailbox: mailbox.clone(),
        spinner: Spinner::default(),
    };
    let options = &pool.options;
    primitives::spawn(&options.name, options.stack_size, move || helper.serve())?;
    Ok(mailbox)
}

pub(super) fn is_working_for(pool: &Shared) -> bool {
    EMPLOYER
        .try_with(|employer| ptr::eq(employer.get(), pool))
        .unwrap_or(false)
}

struct Helper {
    pool: Arc<Shared>,
    seat: usize,
    mailbox: Arc<Mailbox>,
    spinner: Spinner,
}

impl Helper {
    fn serve(self) {
        EMPLOYER.with(|employer| employer.set(Arc::as_ptr(&self.pool)));
        let mut letter = self.mailbox.receive(|| Time::NEVER);
        while let Some(Letter::Job(job)) = letter {
            let next = self.pool.finish(self.seat, &*job, job.run());
            drop(job);
            letter = match next {
                Next::Run(job) => Some(Letter::Job(job)),
                Next::Refuse(job, refusal) => {
                    job.ticket().token.stop(refusal);
                    Some(Letter::Job(job))
                }
                Next::Idle => self.idle(),
                Next::Exit => None,
            };
        }
    }

    fn idle(&self) -> Option<Letter> {
        self.spinner.spin(&self.pool.contention, || {
            self.mailbox.has_letter.load(Relaxed)
        });
        match self
            .mailbox
            .receive(|| now().plus(self.pool.options.idle_timeout))
        {
            None if !self.pool.retire(self.seat) => self.mailbox.receive(|| Time::NEVER),
            letter => letter,
        }
    }
}
