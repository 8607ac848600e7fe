//! Decides what may be cut, and puts what a thread waits on into words.

use std::io;

use super::children::{self, Link};
use crate::sys::threads::descriptors::{Descriptor, Peer, Stream};
use crate::sys::threads::duplicates::MAX_DUPLICATES;
use crate::sys::threads::snapshot::Snapshot;
use crate::sys::threads::syscalls::Wait;

/// How many members of a set a description names.
const MAX_NAMED: usize = 3;

pub(super) struct Verdict {
    pub(super) target: Target,
    /// Follows the words "waiting on".
    pub(super) description: String,
}

pub(super) enum Target {
    Streams(Vec<Stream>),
    /// The children that these turn out to lead to, if any.
    Children(Vec<Link>),
    Nothing,
}

pub(super) fn judge(snapshot: &Snapshot) -> io::Result<Verdict> {
    let description = match snapshot.wait()? {
        Wait::Descriptors(fds) => return Ok(judge_set(snapshot.describe(fds)?)),
        Wait::Children(accepted) => {
            let links = children::awaited(snapshot.thread(), accepted);
            return Ok(Verdict {
                target: Target::Children(links),
                description: "a child process".to_owned(),
            });
        }
        // Such a `connect` sleeps on the listener's queue, so nothing done to our socket wakes it.
        Wait::UnixListener(name) => format!("room in the backlog of {}", unix_name(&name)),
        Wait::Lock => "a lock or another thread".to_owned(),
        Wait::FileLock => "a file lock".to_owned(),
        Wait::Sleep => "a sleep".to_owned(),
        Wait::Signal => "a signal".to_owned(),
        Wait::File => "a file".to_owned(),
        Wait::Other(number) => format!("system call {number}"),
    };
    Ok(spare(description))
}

/// A single descriptor is a set of one.
fn judge_set(set: Vec<Descriptor>) -> Verdict {
    let (mut connections, mut attempts, mut others) = (Vec::new(), Vec::new(), Vec::new());
    for descriptor in set {
        match descriptor {
            Descriptor::Connection(stream) => connections.push(stream),
            Descriptor::Attempt(stream) => attempts.push(stream),
            other => others.push(other),
        }
    }
    // A socket may be in the set under two numbers, one for each direction.
    connections.sort_by_key(|stream| stream.inode);
    connections.dedup_by_key(|stream| stream.inode);
    if connections.len() > 1 {
        // It may be an event loop that serves others.
        let (count, peers) = (connections.len(), list(&connections, peer_name));
        return spare(format!("{count} connections at once ({peers})"));
    }
    let description = if !connections.is_empty() {
        list(&connections, peer_name)
    } else if !attempts.is_empty() {
        format!("a connection attempt to {}", list(&attempts, peer_name))
    } else {
        // Children come after streams: one that shares a set with a connection may be a bystander,
        // and is still there for the next look if it is not.
        return Verdict {
            target: Target::Children(others.iter().filter_map(link).collect()),
            description: list(&others, name),
        };
    };
    // Any attempts beyond the limit are left for the next look.
    let streams = connections.into_iter().chain(attempts).take(MAX_DUPLICATES);
    Verdict {
        target: Target::Streams(streams.collect()),
        description,
    }
}

fn spare(description: String) -> Verdict {
    Verdict {
        target: Target::Nothing,
        description,
    }
}

fn link(descriptor: &Descriptor) -> Option<Link> {
    match *descriptor {
        Descriptor::Pipe(pipe) => Some(Link::Pipe(pipe)),
        Descriptor::Process(pid) => Some(children::to_child(pid)),
        _ => None,
    }
}

pub(super) fn list<T>(items: &[T], name: impl Fn(&T) -> String) -> String {
    let names: Vec<String> = items.iter().take(MAX_NAMED).map(name).collect();
    match items.len() {
        0 => "an empty set of descriptors".to_owned(),
        1..=MAX_NAMED => names.join(", "),
        count => format!("{} and {} more", names.join(", "), count - MAX_NAMED),
    }
}

fn name(descriptor: &Descriptor) -> String {
    match descriptor {
        Descriptor::Connection(stream) | Descriptor::Attempt(stream) => peer_name(stream),
        Descriptor::Disconnected => "a closed connection".to_owned(),
        Descriptor::Listener => "a listener".to_owned(),
        Descriptor::Datagram => "a datagram socket".to_owned(),
        Descriptor::SocketPair => "a socket pair".to_owned(),
        Descriptor::OtherSocket => "a socket".to_owned(),
        Descriptor::Standard(name) => (*name).to_owned(),
        Descriptor::Pipe(_) => "a pipe".to_owned(),
        Descriptor::Process(pid) => format!("process {pid}"),
        Descriptor::Other(path) => printable(path.as_os_str().as_encoded_bytes()),
    }
}

fn peer_name(stream: &Stream) -> String {
    match &stream.peer {
        Peer::Tcp(address) => address.to_string(),
        Peer::Unix(name) => unix_name(name),
    }
}

/// An abstract name gets an `@`, as in the output of `ss`. A path ends at its first zero byte.
fn unix_name(name: &[u8]) -> String {
    match name {
        [0, abstract_name @ ..] => format!("@{}", printable(abstract_name)),
        path => printable(path.split(|&byte| byte == 0).next().unwrap_or(path)),
    }
}

/// Names go into errors and logs, where a line break in one could pass for another entry.
pub(super) fn printable(name: &[u8]) -> String {
    let mut text = String::new();
    for character in String::from_utf8_lossy(name).chars() {
        if character.is_control() {
            text.extend(character.escape_default());
        } else {
            text.push(character);
        }
    }
    text
}
