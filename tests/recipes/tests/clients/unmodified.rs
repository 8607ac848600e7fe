//! Calls into clients that know nothing of scopes, each of which hangs on a listener that never
//! accepts. The `lateness` example times them.

#![allow(unsafe_code)]

use std::ffi::CString;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::Command;

use pq_sys::{ConnStatusType, PGconn, PQclear, PQconnectdb, PQexec, PQfinish, PQstatus};

type Client = fn(&TcpListener);

pub(crate) const CLIENTS: [(&str, Client); 11] = [
    ("std, read", |mute| _ = connect(mute).read(&mut [0])),
    ("std, write", |mute| {
        let mut stream = connect(mute);
        while stream.write_all(&[0; 1 << 16]).is_ok() {}
    }),
    ("std, connect", |mute| {
        // With no backlog, the listener answers one attempt and then no more.
        rustix::net::listen(mute, 0).unwrap();
        let mut streams = Vec::new();
        while let Ok(stream) = TcpStream::connect(address(mute)) {
            streams.push(stream);
        }
    }),
    ("std, `Command::output`", |_| {
        Command::new("sleep").arg("60").output().unwrap();
    }),
    ("redis", |mute| {
        let client = redis::Client::open(format!("redis://{}", address(mute))).unwrap();
        let ping = |mut connection| redis::cmd("PING").exec(&mut connection);
        client.get_connection().and_then(ping).unwrap_err();
    }),
    ("postgres", |mute| {
        assert!(postgres::Client::connect(&postgres_url(mute), postgres::NoTls).is_err());
    }),
    ("lettre", |mute| {
        let mailer = lettre::SmtpTransport::builder_dangerous("127.0.0.1");
        let mailer = mailer.port(address(mute).port()).build();
        mailer.test_connection().unwrap_err();
    }),
    ("ureq", |mute| {
        let request = ureq::get(format!("http://{}/", address(mute)));
        request.config().proxy(None).build().call().unwrap_err();
    }),
    ("tungstenite", |mute| {
        tungstenite::connect(format!("ws://{}/", address(mute))).unwrap_err();
    }),
    ("libpq", |mute| {
        assert!(!Libpq::connect(&postgres_url(mute)).is_ok());
    }),
    ("libcurl", |mute| {
        let mut easy = curl::easy::Easy::new();
        easy.noproxy("*").unwrap();
        easy.url(&format!("http://{}/", address(mute))).unwrap();
        easy.perform().unwrap_err();
    }),
];

fn address(listener: &TcpListener) -> SocketAddr {
    listener.local_addr().unwrap()
}

fn connect(listener: &TcpListener) -> TcpStream {
    TcpStream::connect(address(listener)).unwrap()
}

fn postgres_url(listener: &TcpListener) -> String {
    format!("postgresql://nobody@{}", address(listener))
}

/// A connection of PostgreSQL's C library.
pub(crate) struct Libpq(*mut PGconn);

impl Libpq {
    pub(crate) fn connect(url: &str) -> Libpq {
        let url = CString::new(url).unwrap();
        // SAFETY: the string outlives the call. libpq's other functions accept a null connection.
        Libpq(unsafe { PQconnectdb(url.as_ptr()) })
    }

    pub(crate) fn is_ok(&self) -> bool {
        // SAFETY: the connection lives until it is dropped.
        unsafe { PQstatus(self.0) == ConnStatusType::CONNECTION_OK }
    }

    pub(crate) fn execute(&self, sql: &str) {
        let sql = CString::new(sql).unwrap();
        // SAFETY: the connection and the string outlive the call, and the result is freed once.
        unsafe { PQclear(PQexec(self.0, sql.as_ptr())) };
    }
}

impl Drop for Libpq {
    fn drop(&mut self) {
        // SAFETY: nothing uses the connection after this.
        unsafe { PQfinish(self.0) };
    }
}
