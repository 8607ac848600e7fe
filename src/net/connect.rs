//! Connects to whichever of several addresses answers first, in the manner of RFC 8305.
//!
//! A reset that comes before `connect` has begun is lost, so this never blocks in that call.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::fd::AsFd;
use socket2::{Domain, Socket};

use crate::io::wait;
use crate::primitives::{Time, now};
use crate::{scope, sys};

/// How long an attempt runs alone. The RFC's recommended delay.
const HEAD_START: Duration = Duration::from_millis(250);
/// Beyond this many at once, the oldest attempt is given up.
const MAX_ATTEMPTS: usize = 16;

pub(super) fn first_to_answer(addresses: &[SocketAddr]) -> io::Result<Socket> {
    scope::check()?;
    let mut untried = alternate_families(addresses);
    let mut attempts: VecDeque<Socket> = VecDeque::new();
    let mut last_error = None;
    loop {
        if let Some(address) = untried.pop_front() {
            match begin(address) {
                Ok(socket) => attempts.push_back(socket),
                Err(error) => {
                    last_error = Some(error);
                    continue;
                }
            }
        }
        if attempts.len() > MAX_ATTEMPTS {
            attempts.pop_front();
        }
        if attempts.is_empty() {
            let nothing =
                || io::Error::new(io::ErrorKind::InvalidInput, "no address to connect to");
            return Err(last_error.unwrap_or_else(nothing));
        }
        let sources = attempts.iter().map(|it| (it.as_fd(), PollFlags::OUT));
        let ready = wait::for_any(&Vec::from_iter(sources), next_start(untried.len())?)?;
        let first_ready = ready.iter().position(|&is_ready| is_ready);
        if let Some(socket) = first_ready.and_then(|index| attempts.remove(index)) {
            // Writable only means that the attempt is over.
            match socket.take_error()? {
                None => return Ok(socket),
                failure => last_error = failure,
            }
        }
    }
}

/// When to try the next address. On a short budget, each untried one gets a share of the time.
fn next_start(untried: usize) -> io::Result<Time> {
    if untried == 0 {
        return Ok(Time::NEVER);
    }
    let shares = u32::try_from(untried + 2).unwrap_or(u32::MAX);
    let share = scope::remaining()?.map_or(HEAD_START, |left| left / shares);
    Ok(now().plus(share.min(HEAD_START)))
}

fn begin(address: SocketAddr) -> io::Result<Socket> {
    let socket = sys::socket::nonblocking_stream(Domain::for_address(address))?;
    sys::socket::begin_connect(&socket, &address.into())?;
    Ok(socket)
}

/// Keeps the order within each family, so that a dead one costs a single head start.
fn alternate_families(addresses: &[SocketAddr]) -> VecDeque<SocketAddr> {
    let leads = |address: &&SocketAddr| address.is_ipv4() == addresses[0].is_ipv4();
    let mut others = addresses.iter().filter(|address| !leads(address));
    let mut order = VecDeque::with_capacity(addresses.len());
    for address in addresses.iter().filter(leads) {
        order.push_back(*address);
        order.extend(others.next());
    }
    order.extend(others);
    order
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn families_take_turns_and_the_first_address_stays_first() {
        let parse = |list: &str| -> Vec<SocketAddr> {
            list.split(' ').map(|it| it.parse().unwrap()).collect()
        };
        let given = parse("[::1]:1 [::1]:2 127.0.0.1:3 127.0.0.1:4 127.0.0.1:5");
        let tried = parse("[::1]:1 127.0.0.1:3 [::1]:2 127.0.0.1:4 127.0.0.1:5");
        assert_eq!(alternate_families(&given), tried);
        assert!(alternate_families(&[]).is_empty());
    }
}
