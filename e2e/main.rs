//! Tests on a real Kubernetes node and a real MongoDB replica set. Run them with `e2e/run.sh`.

mod chart;
pub mod support;
