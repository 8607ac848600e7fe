//! Runs the code in the manual as doctests. The `recipes` crate does so for `docs/recipes.md`.

// Its first example ends only where `interrupt` can cut.
#[cfg(target_os = "linux")]
#[doc = include_str!("../README.md")]
struct Readme;

#[doc = include_str!("../docs/guarantees.md")]
struct Guarantees;

#[doc = include_str!("../docs/testing.md")]
struct Testing;

#[cfg(feature = "fetch")]
#[doc = include_str!("../docs/fetcher.md")]
struct Fetcher;

#[cfg(feature = "server")]
#[doc = include_str!("../docs/server.md")]
struct Server;
