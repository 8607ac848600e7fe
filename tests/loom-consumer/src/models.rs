use std::time::Duration;

use hardstop::testing::Clock;
use hardstop::{Error, Pool, Token, check, sleep, with_timeout};
use loom::thread;

use crate::Account;

const SECOND: Duration = Duration::from_secs(1);

fn charge_as_time_runs_out(charge: fn(&Account, &Pool, Duration) -> Result<(), Error>) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(2);
    builder.check(move || {
        let (account, clock) = (Account::default(), Clock::new());
        let pool = Pool::builder().max_threads(1).queue(1).build();
        let mover = thread::spawn({
            let clock = clock.clone();
            move || clock.advance(SECOND)
        });
        clock.run(|| charge(&account, &pool, SECOND)).unwrap();
        assert!(account.charges() == 1, "charged twice");
        mover.join().unwrap();
    });
}

#[test]
#[should_panic = "charged twice"]
fn loom_finds_the_planted_race() {
    charge_as_time_runs_out(Account::charge_and_retry);
}

#[test]
fn loom_passes_the_cure() {
    charge_as_time_runs_out(Account::charge_once);
}

#[test]
#[should_panic = "cancelled first"]
fn a_failure_inside_scopes_is_an_ordinary_panic() {
    loom::model(|| {
        let token = Token::root();
        let canceller = token.clone();
        let canceller = thread::spawn(move || canceller.cancel());
        token.run(|| with_timeout(SECOND, check).expect("cancelled first"));
        canceller.join().unwrap();
    });
}

#[test]
fn tokens_and_scopes_work_in_a_plain_model() {
    loom::model(|| {
        let token = Token::root();
        let child = token.child();
        let sleeper = thread::spawn(move || child.run(|| with_timeout(SECOND, || sleep(SECOND))));
        token.cancel();
        assert!(matches!(sleeper.join().unwrap(), Err(Error::Cancelled(_))));
    });
}

#[test]
fn pools_work_in_a_plain_model() {
    loom::model(|| assert_eq!(Pool::new(1).call(SECOND, || 7), Ok(7)));
    loom::model(|| assert_eq!(hardstop::call(SECOND, || 7), Ok(7)));
}

#[test]
fn a_clock_works_in_a_plain_model() {
    loom::model(|| {
        let clock = Clock::new();
        let token = clock.run(|| Token::root().child_with_timeout(SECOND));
        let waiter = thread::spawn(move || token.wait());
        clock.advance(SECOND);
        assert!(matches!(waiter.join().unwrap(), Error::Timeout(_)));
    });
}
