//! Tests on real MongoDB. Run them with `make test-mongodb`.

mod core;
#[allow(dead_code)]
mod support;
