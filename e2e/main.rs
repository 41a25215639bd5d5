//! Tests on a real Kubernetes node and a real MongoDB replica set. Run them with `e2e/run.sh`.

mod bad_input;
mod canaries;
mod chart;
mod expiry;
mod failover;
mod gitops;
mod incident;
mod main_job;
mod ownership;
mod packaging;
mod pools;
mod rollouts;
mod security;
mod stalls;
pub mod support;
