//! Tests on real MongoDB. Run them with `make test-mongodb`.

mod admin;
mod connections;
mod core;
mod crashes;
mod examples;
mod failing_sinks;
mod faults;
mod gateway;
mod http_sink;
mod interop;
mod limits;
mod new_sinks;
mod query_plans;
mod quiet;
mod retry_max_delay;
mod sink_connections;
mod stalls;
mod support;
mod topologies;
mod traces;
mod worker;
