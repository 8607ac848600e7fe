//! How to put a deadline on other libraries.
