//! The code of `docs/recipes.md`, extracted by `build.rs` and tested against the real libraries.

// The page explains each function in prose.
#![allow(missing_docs, clippy::missing_errors_doc)]

include!(concat!(env!("OUT_DIR"), "/recipes.rs"));
