//! Models of the server layer.
