//! A polite web fetcher that always ends on time.
//!
//! One budget covers a fetch's robots.txt lookup, every redirect and the body. Built-in HTTP runs on
//! the calling thread. Only a [`Protocol`] that cannot keep a deadline is given a helper.

mod address;
mod attempt;
mod batch;
mod body;
mod builder;
pub(crate) mod cache;
mod error;
mod fetcher;
mod http_client;
mod limits;
mod options;
mod page;
mod robots;
mod rules;
mod schedule;
mod shared;
mod stats;
pub(crate) mod turns;
mod urls;
pub(crate) mod workers;

pub use http;
pub use url::Url;

pub use address::is_private;
pub use batch::Frontier;
pub use builder::FetcherBuilder;
pub use error::{Cause, Error};
pub use fetcher::Fetcher;
pub use page::{Page, Protocol, Trimmed};
pub use stats::FetchStats;
