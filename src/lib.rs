//! Durable pub/sub on nothing but MongoDB, in the stored format of Node's `@orion-js/pulse`.
//!
//! ```no_run
//! use pulse::{HandlerError, Listener, Options, Pulse, Received};
//!
//! #[derive(serde::Serialize, serde::Deserialize)]
//! struct Order {
//!     customer: String,
//!     total: i64,
//! }
//!
//! #[tokio::main]
//! async fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     let pulse = Pulse::connect(Options::new("mongodb://localhost/shop", "billing")).await?;
//!
//!     let listener = Listener::new("order.created").ordering_key("data.customer".parse()?);
//!     let bill = async |order: Received<Order>| {
//!         if order.data.total < 0 {
//!             return Err(HandlerError::reject("a negative total"));
//!         }
//!         println!("billing {} (attempt {})", order.data.customer, order.attempt);
//!         Ok(())
//!     };
//!     pulse.subscribe(listener, bill).await?;
//!
//!     pulse.publish("order.created", &Order { customer: "c-7".into(), total: 120 }).await?;
//!
//!     pulse::worker::shutdown_signal().await;
//!     pulse.close().await;
//!     Ok(())
//! }
//! ```
//!
//! Start at [`Pulse`]. With `default-features = false` the crate is this library alone, with no
//! Kubernetes crate in its tree.

pub mod admin;
#[cfg(feature = "kubernetes")]
#[doc(hidden)]
pub mod cli;
pub mod client;
pub mod consumer;
#[cfg(feature = "kubernetes")]
pub mod crd;
#[cfg(feature = "kubernetes")]
mod gateway;
mod grouping;
pub mod model;
#[cfg(feature = "kubernetes")]
mod operator;
pub mod sink;
pub mod store;
pub mod worker;

pub use client::{
    HandlerError, Listener, Options, Pulse, Received, Subscription, batch_handler, handler,
};
pub use model::{Envelope, Event, EventId, NewEvent};
pub use mongodb;
pub use store::{Error, Result};

#[cfg(doctest)]
#[doc = include_str!("../docs/library.md")]
struct Manual;
