//! A blocking HTTP/1.1 server whose processing timeout always answers.
//!
//! Each handler runs on a worker thread, in a scope that stops at the request's deadline or when
//! the client leaves. If the handler ignores the stop, the server answers without it.
//!
//! ```
//! use hardstop::server::{Server, http::Response};
//! use std::io::{Read, Write};
//! use std::{net::TcpStream, time::Duration};
//!
//! let server = Server::builder()
//!     .processing_timeout(Duration::from_millis(20))
//!     .serve("127.0.0.1:0", |_request| {
//!         hardstop::sleep(Duration::from_secs(3600))?;
//!         Ok(Response::new("done".into()))
//!     })?;
//!
//! let mut client = TcpStream::connect(server.local_addr())?;
//! client.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
//! let mut reply = String::new();
//! client.read_to_string(&mut reply)?;
//! assert!(reply.starts_with("HTTP/1.1 422") && reply.contains("PROCESSING_TIMEOUT"));
//! # Ok::<(), std::io::Error>(())
//! ```

mod application;
mod body;
mod builder;
pub(crate) mod connection;
mod error_reply;
mod handle;
pub(crate) mod limits;
mod reactor;
pub(crate) mod scheduler;
mod stats;
pub(crate) mod table;
mod tcp;
pub mod timeout_reply;
mod timers;

pub use body::{Body, BoxError};
pub use builder::ServerBuilder;
pub use handle::Server;
pub use http;
pub use stats::ServerStats;
