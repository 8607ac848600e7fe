//! Hooks for work that has a kill switch of its own.
