//! Tests on a real Kubernetes node and a real MongoDB replica set. Run them with `e2e/run.sh`.

mod bad_input;
mod chart;
mod main_job;
pub mod support;
