//! A client that sends exactly the bytes that it is given, and the handlers that many tests use.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::mpsc;
use std::time::Duration;

use hardstop::server::http::{Request, Response};
use hardstop::server::{Body, BoxError, Server, ServerBuilder};

use crate::support::{Gate, PATIENCE, close_can_reset};

pub(crate) type Outcome = Result<Response<Body>, BoxError>;

pub(crate) fn ok(body: impl Into<Body>) -> Outcome {
    Ok(Response::new(body.into()))
}

pub(crate) fn serve(
    builder: ServerBuilder,
    handler: impl Fn(Request<Vec<u8>>) -> Outcome + Send + Sync + 'static,
) -> Server {
    builder.serve("127.0.0.1:0", handler).unwrap()
}

/// Answers with the path and the body.
pub(crate) fn echo(request: Request<Vec<u8>>) -> Outcome {
    ok([request.uri().path().as_bytes(), request.body()].concat())
}

pub(crate) fn until_stopped(_: Request<Vec<u8>>) -> Outcome {
    hardstop::sleep(Duration::MAX)?;
    unreachable!("only a stop ends that sleep")
}

/// Echoes, but first holds `/stuck` at the gate.
pub(crate) fn gated(builder: ServerBuilder) -> (Server, Gate) {
    let gate = Gate::default();
    let held = gate.clone();
    let server = serve(builder, move |request| {
        if request.uri().path() == "/stuck" {
            held.pass();
        }
        echo(request)
    });
    (server, gate)
}

/// Each handler hands over a child of its scope, and waits for the stop.
pub(crate) fn watched(builder: ServerBuilder) -> (Server, mpsc::Receiver<hardstop::Token>) {
    let (sender, scopes) = mpsc::channel();
    let server = serve(builder, move |request| {
        sender.send(hardstop::Token::inherit())?;
        until_stopped(request)
    });
    (server, scopes)
}

/// Why `scope` stops.
pub(crate) fn stop_of(scope: &hardstop::Token) -> Result<(), hardstop::Error> {
    hardstop::with_timeout(PATIENCE, || scope.wait());
    scope.check()
}

/// An empty reader that calls a function when it is dropped.
pub(crate) struct OnDrop<F: Fn()>(pub(crate) F);

impl<F: Fn()> Read for OnDrop<F> {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Ok(0)
    }
}

impl<F: Fn()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

pub(crate) struct Client(pub(crate) BufReader<TcpStream>);

#[derive(Debug)]
pub(crate) struct Reply {
    pub(crate) status: u16,
    head: String,
    pub(crate) body: Vec<u8>,
}

impl Reply {
    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        let mut fields = self.head.lines().filter_map(|line| line.split_once(": "));
        let value = fields.find(|(it, _)| *it == name).map(|(_, value)| value);
        assert!(fields.all(|(it, _)| it != name), "{name} is repeated");
        value
    }

    pub(crate) fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    pub(crate) fn json(&self) -> serde_json::Value {
        assert_eq!(self.header("content-type"), Some("application/json"));
        serde_json::from_slice(&self.body).unwrap()
    }
}

pub(crate) fn get(server: &Server, path: &str) -> Reply {
    Client::asking(server, path).reply()
}

impl Client {
    pub(crate) fn to(server: &Server) -> Client {
        let socket = TcpStream::connect(server.local_addr()).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.set_nodelay(true).unwrap();
        Client(BufReader::new(socket))
    }

    pub(crate) fn sending(server: &Server, bytes: impl AsRef<[u8]>) -> Client {
        let mut client = Client::to(server);
        client.send(bytes);
        client
    }

    pub(crate) fn asking(server: &Server, path: &str) -> Client {
        let mut client = Client::to(server);
        client.ask(path);
        client
    }

    pub(crate) fn socket(&self) -> &TcpStream {
        self.0.get_ref()
    }

    pub(crate) fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.socket().write_all(bytes.as_ref()).unwrap();
    }

    pub(crate) fn send_in_pieces(&mut self, text: &str, size: usize) {
        for piece in text.as_bytes().chunks(size) {
            self.send(piece);
        }
    }

    pub(crate) fn ask(&mut self, path: &str) {
        self.send(format!("GET {path} HTTP/1.1\r\nHost: a\r\n\r\n"));
    }

    pub(crate) fn get(&mut self, path: &str) -> Reply {
        self.ask(path);
        self.reply()
    }

    pub(crate) fn half_close(&self) {
        self.socket().shutdown(Shutdown::Write).unwrap();
    }

    fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        let line = line.strip_suffix("\r\n").map(str::to_owned);
        line.ok_or(io::ErrorKind::UnexpectedEof.into())
    }

    /// A response up to its body.
    pub(crate) fn head(&mut self) -> io::Result<Reply> {
        let line = self.line()?;
        let status = line.strip_prefix("HTTP/1.1 ").expect(&line)[..3].parse();
        let mut head = String::new();
        while let line = self.line()?
            && !line.is_empty()
        {
            head += &(line + "\n");
        }
        let (status, body) = (status.unwrap(), Vec::new());
        Ok(Reply { status, head, body })
    }

    pub(crate) fn chunk(&mut self) -> io::Result<Vec<u8>> {
        let mut chunk = vec![0; usize::from_str_radix(&self.line()?, 16).unwrap()];
        self.0.read_exact(&mut chunk)?;
        assert_eq!(self.line()?, "");
        Ok(chunk)
    }

    pub(crate) fn try_reply(&mut self) -> io::Result<Reply> {
        let mut reply = self.head()?;
        if let Some(length) = reply.header("content-length") {
            reply.body = vec![0; length.parse().unwrap()];
            self.0.read_exact(&mut reply.body)?;
        } else if reply.header("transfer-encoding") == Some("chunked") {
            while let chunk = self.chunk()?
                && !chunk.is_empty()
            {
                reply.body.extend(chunk);
            }
        } else {
            self.0.read_to_end(&mut reply.body)?;
        }
        Ok(reply)
    }

    #[track_caller]
    pub(crate) fn reply(&mut self) -> Reply {
        self.try_reply().unwrap()
    }

    #[track_caller]
    pub(crate) fn assert_closed(&mut self) {
        assert_eq!(self.0.fill_buf().unwrap(), b"");
    }

    /// Reads up to the reset.
    #[track_caller]
    pub(crate) fn assert_reset(&mut self) {
        let end = io::copy(&mut self.0, &mut io::sink());
        if end.is_err() || close_can_reset() {
            assert_eq!(end.unwrap_err().kind(), io::ErrorKind::ConnectionReset);
        }
    }
}
