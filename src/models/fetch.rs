//! Models of the fetch layer.
