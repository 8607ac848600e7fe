//! TCP listeners.
