//! An HTTP/1.1 server whose handlers run in a scope.
