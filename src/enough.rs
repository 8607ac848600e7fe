//! `enough::Stop` for tokens.
