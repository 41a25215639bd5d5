//! Tests on real MongoDB. Run them with `make test-mongodb`.

mod admin;
mod core;
mod faults;
mod http_sink;
mod query_plans;
mod support;
mod topologies;
mod worker;
