//! A `ureq` agent that obeys the current scope.
