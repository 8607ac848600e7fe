//! Fetches pages within one budget.
