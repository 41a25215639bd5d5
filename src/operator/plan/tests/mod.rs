//! The planner against a small model of Kubernetes and MongoDB.

mod losses;
mod new_sinks;
mod pools;
mod properties;
mod rollouts;
mod statuses;
mod upgrades;
mod world;
