//! Channel operations that obey the current scope.
