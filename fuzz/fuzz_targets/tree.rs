//! Sequences of operations on scopes and tokens, checked against the property test's model.

#![no_main]

#[path = "../../tests/properties/tree.rs"]
mod tree;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| tree::run(bytes.as_chunks().0));
