//! How long after its deadline each unmodified client returns from a peer that never answers:
//! `cargo run -p recipes --example lateness`.

#[allow(dead_code)]
#[path = "../tests/clients/unmodified.rs"]
mod unmodified;

use std::net::TcpListener;
use std::time::{Duration, Instant};

use hardstop::{interrupt, with_deadline};

const BUDGET: Duration = Duration::from_millis(25);
const SAMPLES: usize = 31;

fn main() {
    println!("| Client | Median | Worst |\n|---|--:|--:|");
    for (name, client) in unmodified::CLIENTS {
        let mut samples = [(); SAMPLES].map(|()| {
            let mute = TcpListener::bind("127.0.0.1:0").unwrap();
            let deadline = Instant::now() + BUDGET;
            with_deadline(deadline, || interrupt(|| client(&mute))).unwrap_err();
            deadline.elapsed().as_secs_f64() * 1e3
        });
        samples.sort_by(f64::total_cmp);
        let (median, worst) = (samples[SAMPLES / 2], samples[SAMPLES - 1]);
        println!("| {name} | {median:.2} ms | {worst:.2} ms |");
    }
}
