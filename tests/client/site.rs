//! Scripted HTTP servers on loopback, shared by the client's and the fetcher's tests.

#![allow(dead_code, unreachable_pub)]

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use rustls::pki_types::PrivateKeyDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::support::PATIENCE;

/// A server that calls its script for each request. Dropping it stops it accepting.
pub struct Site {
    pub address: SocketAddr,
    /// The PEM certificate of a TLS site.
    pub certificate: Option<String>,
    log: Arc<Log>,
}

#[derive(Default)]
struct Log {
    heads: Mutex<Vec<String>>,
    connections: AtomicUsize,
    closed: AtomicBool,
}

trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

/// One request, and the connection to answer it on.
pub struct Call {
    pub head: String,
    /// How many requests came before this one on its connection.
    pub earlier: usize,
    pub socket: TcpStream,
    stream: Box<dyn Stream>,
    is_over: bool,
}

impl Site {
    pub fn new(script: impl Fn(&mut Call) + Send + Sync + 'static) -> Site {
        Site::start(None, script)
    }

    pub fn tls(script: impl Fn(&mut Call) + Send + Sync + 'static) -> Site {
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let key = PrivateKeyDer::Pkcs8(identity.signing_key.serialize_der().into());
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![identity.cert.der().clone()], key)
            .unwrap();
        let mut site = Site::start(Some(Arc::new(config)), script);
        site.certificate = Some(identity.cert.pem());
        site
    }

    fn start(
        tls: Option<Arc<ServerConfig>>,
        script: impl Fn(&mut Call) + Send + Sync + 'static,
    ) -> Site {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let site = Site {
            address: listener.local_addr().unwrap(),
            certificate: None,
            log: Arc::default(),
        };
        let (log, script) = (site.log.clone(), Arc::new(script));
        thread::spawn(move || {
            // On some systems, accepting a connection that has already been reset fails.
            let sockets = listener.incoming().take_while(|_| !log.closed.load(SeqCst));
            for socket in sockets.flatten() {
                log.connections.fetch_add(1, SeqCst);
                let mut call = Call::new(socket, tls.clone());
                let (log, script) = (log.clone(), script.clone());
                thread::spawn(move || {
                    while !call.is_over && call.read_head().is_ok() {
                        log.heads.lock().unwrap().push(call.head.clone());
                        script(&mut call);
                        call.earlier += 1;
                    }
                });
            }
        });
        site
    }

    pub fn url(&self, path: &str) -> String {
        let tls = if self.certificate.is_some() { "s" } else { "" };
        format!("http{tls}://{}{path}", self.address)
    }

    pub fn heads(&self) -> Vec<String> {
        self.log.heads.lock().unwrap().clone()
    }

    pub fn paths(&self) -> Vec<String> {
        self.heads().iter().map(|it| path(it).to_owned()).collect()
    }

    pub fn connections(&self) -> usize {
        self.log.connections.load(SeqCst)
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        self.log.closed.store(true, SeqCst);
        let _ = TcpStream::connect(self.address);
    }
}

impl Call {
    fn new(socket: TcpStream, tls: Option<Arc<ServerConfig>>) -> Call {
        let _ = socket.set_nodelay(true);
        let plain = socket.try_clone().unwrap();
        let stream: Box<dyn Stream> = match tls {
            Some(tls) => Box::new(StreamOwned::new(ServerConnection::new(tls).unwrap(), plain)),
            None => Box::new(plain),
        };
        Call {
            head: String::new(),
            earlier: 0,
            socket,
            stream,
            is_over: false,
        }
    }

    fn read_head(&mut self) -> io::Result<()> {
        self.head.clear();
        while !self.head.ends_with("\r\n\r\n") {
            let byte = self.read(1)?[0];
            self.head.push(byte.into());
        }
        Ok(())
    }

    pub fn read(&mut self, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.stream.read_exact(&mut bytes).map(|()| bytes)
    }

    pub fn path(&self) -> &str {
        path(&self.head)
    }

    /// A client that has gone is no failure of the script.
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.is_over |= self.stream.write_all(bytes.as_ref()).is_err();
    }

    /// `headers` is whole lines.
    pub fn reply(&mut self, status: u16, headers: &str, body: impl AsRef<[u8]>) {
        let (body, length) = (body.as_ref(), body.as_ref().len());
        let head = format!("HTTP/1.1 {status} X\r\n{headers}Content-Length: {length}\r\n\r\n");
        self.send([head.as_bytes(), body].concat());
    }

    pub fn ok(&mut self, body: impl AsRef<[u8]>) {
        self.reply(200, "", body);
    }

    pub fn echo_path(&mut self) {
        let path = self.path().to_owned();
        self.ok(path);
    }

    pub fn redirect(&mut self, location: &str) {
        self.reply(302, &format!("Location: {location}\r\n"), "moved");
    }

    /// Sends a byte after every `gap`, for longer than any test waits.
    pub fn dribble(&mut self, gap: Duration) {
        for _ in 0..2 * PATIENCE.as_nanos() / gap.as_nanos() {
            if !self.is_over {
                self.send("x");
                thread::sleep(gap);
            }
        }
    }

    /// Says nothing until the client leaves.
    pub fn hang(&mut self) {
        let _ = io::copy(&mut self.stream, &mut io::sink());
        self.close();
    }

    /// Closes the socket when the script returns. TLS sends no close notice.
    pub fn close(&mut self) {
        self.is_over = true;
    }

    pub fn reset(&mut self) {
        let socket = socket2::SockRef::from(&self.socket);
        socket.set_linger(Some(Duration::ZERO)).unwrap();
        self.close();
    }
}

fn path(head: &str) -> &str {
    head.split(' ').nth(1).unwrap()
}

/// The value of the header `name` in a request's head.
pub fn header<'a>(head: &'a str, name: &str) -> Option<&'a str> {
    let mut fields = head.lines().filter_map(|line| line.split_once(": "));
    Some(fields.find(|field| field.0.eq_ignore_ascii_case(name))?.1)
}

/// A proxy that tunnels to `target` alone, and answers forwarded requests by itself.
pub fn proxy_to(target: SocketAddr) -> Site {
    Site::new(move |call| {
        if !call.head.starts_with("CONNECT") {
            return call.ok("forwarded");
        }
        let far = TcpStream::connect(target).unwrap();
        call.send("HTTP/1.1 200 OK\r\n\r\n");
        let pump = |mut from: &TcpStream, mut to: &TcpStream| {
            let _ = io::copy(&mut from, &mut to);
            let _ = to.shutdown(std::net::Shutdown::Both);
        };
        thread::scope(|threads| {
            threads.spawn(|| pump(&far, &call.socket));
            pump(&call.socket, &far);
        });
        call.close();
    })
}
