//! Sub-tasks that inherit the current scope.
