//! A loopback server that misbehaves on request. It uses only std, so it shares no fault with us.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

/// The first two finish their reply. The others never do.
pub(crate) const FAULTS: [&str; 6] = ["prompt", "late", "dribble", "hang", "reset", "half-close"];

/// Answers `GET /FAULT/ID` with `ID`.
pub(crate) struct Peer {
    pub(crate) address: SocketAddr,
    closing: Arc<AtomicBool>,
}

impl Peer {
    pub(crate) fn start() -> Peer {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, closing) = (listener.local_addr().unwrap(), Arc::<AtomicBool>::default());
        let is_closing = closing.clone();
        thread::spawn(move || {
            for stream in listener.incoming().take_while(|_| !is_closing.load(SeqCst)) {
                thread::spawn(move || serve(&stream?));
            }
        });
        Peer { address, closing }
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.closing.store(true, SeqCst);
        // Wakes the accept, unless another connection already has.
        let _ = TcpStream::connect(self.address);
    }
}

fn serve(mut stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut lines = BufReader::new(stream).lines();
    while let Some(request) = lines.next().transpose()? {
        while lines
            .next()
            .transpose()?
            .is_some_and(|header| !header.is_empty())
        {}
        let mut words = request.split([' ', '/']).skip(2);
        let (fault, id) = (words.next().unwrap_or(""), words.next().unwrap_or(""));
        let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", id.len());
        match fault {
            "prompt" | "late" => {
                thread::sleep(Duration::from_millis(if fault == "late" { 5 } else { 0 }));
                stream.write_all((head + id).as_bytes())?;
            }
            "dribble" => {
                // With no length, only the end of the connection would end this body.
                stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
                loop {
                    stream.write_all(b".")?;
                    thread::sleep(Duration::from_millis(1));
                }
            }
            "hang" => {}
            "reset" => {
                stream.write_all(head.as_bytes())?;
                return socket2::SockRef::from(stream).set_linger(Some(Duration::ZERO));
            }
            "half-close" => {
                stream.write_all(head.as_bytes())?;
                stream.shutdown(Shutdown::Write)?;
            }
            _ => stream.write_all(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")?,
        }
    }
    Ok(())
}
