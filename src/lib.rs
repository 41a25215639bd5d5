//! Durable pub/sub on MongoDB.

#[cfg(feature = "kubernetes")]
#[doc(hidden)]
pub mod cli;
pub mod model;
pub mod runtime;
pub mod sink;
#[allow(dead_code, unused_imports)]
pub mod store;
pub mod worker;

pub use store::{Error, Result};
