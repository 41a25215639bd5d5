//! The planner against a small model of Kubernetes and MongoDB.

mod properties;
mod rollouts;
mod statuses;
mod world;
