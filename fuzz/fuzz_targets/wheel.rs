//! Sequences of operations on the timing wheel, checked against the property test's model.

#![no_main]

#[path = "../../tests/properties/wheel.rs"]
mod wheel;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| wheel::run(bytes.as_chunks().0));
