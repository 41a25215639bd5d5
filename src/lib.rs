//! Durable pub/sub on MongoDB.

pub mod admin;
#[cfg(feature = "kubernetes")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "kubernetes")]
pub mod crd;
pub mod model;
#[cfg(feature = "kubernetes")]
pub mod operator;
pub mod runtime;
pub mod sink;
#[allow(dead_code, unused_imports)]
pub mod store;
pub mod worker;

pub use store::{Error, Result};
