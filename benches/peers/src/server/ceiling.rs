//! An epoll loop that parses nothing and answers each read with fixed bytes. It shows the rate at
//! which wrk and the kernel, and not the server, are the limit.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

const REPLY: &[u8] = b"HTTP/1.1 200 OK\r\ncontent-type: text/plain; charset=utf-8\r\n\
    date: Thu, 01 Jan 1970 00:00:00 GMT\r\ncontent-length: 13\r\n\r\nHello, world!";
const LISTENER: u64 = u64::MAX;

pub(super) fn start() -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let poller = epoll::create(CreateFlags::CLOEXEC).unwrap();
    epoll::add(
        &poller,
        &listener,
        EventData::new_u64(LISTENER),
        EventFlags::IN,
    )
    .unwrap();
    thread::spawn(move || {
        let mut streams: Vec<Option<TcpStream>> = Vec::new();
        let (mut events, mut request) = (Vec::with_capacity(64), [0; 4096]);
        loop {
            let _ = epoll::wait(&poller, spare_capacity(&mut events), None);
            for key in events.drain(..).map(|event| event.data.u64()) {
                if key == LISTENER {
                    let (stream, _) = listener.accept().unwrap();
                    stream.set_nodelay(true).unwrap();
                    let key = EventData::new_u64(streams.len() as u64);
                    epoll::add(&poller, &stream, key, EventFlags::IN | EventFlags::ET).unwrap();
                    streams.push(Some(stream));
                } else {
                    streams[key as usize].take_if(|stream| {
                        let is_open = matches!(stream.read(&mut request), Ok(1..));
                        !is_open || stream.write_all(REPLY).is_err()
                    });
                }
            }
        }
    });
    address
}
