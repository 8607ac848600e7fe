//! Child processes that end with the current scope.
