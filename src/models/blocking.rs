//! Models of the blocking layer.
