//! Publishing and consuming.

mod handler;
mod tuning;

pub use handler::{Call, Handler};
pub use tuning::Tuning;
