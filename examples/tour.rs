//! Six ways that work ends on time: `cargo run --example tour`.

use std::error::Error;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::thread;
use std::time::{Duration, Instant};

use hardstop::net::TcpStream;
use hardstop::{Pool, Token, check, interrupt, with_timeout};

const BUDGET: Duration = Duration::from_millis(100);

type Outcome = Result<(), Box<dyn Error>>;

fn main() {
    let pool = Pool::new(1);
    if cfg!(target_os = "linux") {
        show("Somebody else's read", foreign_read);
    }
    show("A busy loop", busy_loop);
    show("A dribbling peer", dribbling_peer);
    show("A cancel from another thread", cancel);
    show("A stuck call", || stuck_call(&pool));
    show("A full pool", || stuck_call(&pool));
}

fn show(title: &str, step: impl FnOnce() -> Outcome) {
    let start = Instant::now();
    let error = step().expect_err("only a stop ends each step");
    let millis = start.elapsed().as_secs_f64() * 1e3;
    println!("{title:<29} {millis:>6.1} ms  {error}");
}

/// std's stream stands for any client that hides its socket, and the listener never answers.
fn foreign_read() -> Outcome {
    let silent = TcpListener::bind("127.0.0.1:0")?;
    let mut client = std::net::TcpStream::connect(silent.local_addr()?)?;
    with_timeout(BUDGET, || interrupt(|| client.read_exact(&mut [0])))??;
    Ok(())
}

fn busy_loop() -> Outcome {
    with_timeout(BUDGET, || {
        loop {
            check()?;
        }
    })
}

/// A byte every 10 ms defeats a per-read timeout, but not a deadline.
fn dribbling_peer() -> Outcome {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?;
    thread::spawn(move || -> std::io::Result<()> {
        let (mut peer, _) = listener.accept()?;
        loop {
            peer.write_all(b".")?;
            thread::sleep(Duration::from_millis(10));
        }
    });
    with_timeout(BUDGET, || {
        TcpStream::connect(address)?.read_to_end(&mut Vec::new())
    })?;
    Ok(())
}

fn cancel() -> Outcome {
    let token = Token::root();
    let canceller = token.clone();
    thread::spawn(move || {
        thread::sleep(BUDGET / 2);
        canceller.cancel_with("the user pressed stop");
    });
    Ok(token.run(|| hardstop::sleep(Duration::MAX))?)
}

/// Not even `interrupt` can end std's sleep. The caller leaves, and the pool's only helper is lost.
fn stuck_call(pool: &Pool) -> Outcome {
    Ok(pool.call(BUDGET, || thread::sleep(Duration::MAX))?)
}
