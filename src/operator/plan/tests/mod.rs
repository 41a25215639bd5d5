//! The planner against a small model of Kubernetes and MongoDB.

mod losses;
mod properties;
mod rollouts;
mod statuses;
mod world;
