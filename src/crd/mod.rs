//! The `PulseSubscription` resource: its types, its definition, and what it means to the runtime.

mod convert;
mod definition;
mod requests;
mod rules;
mod sink;
mod spec;
mod status;
#[cfg(test)]
pub(crate) mod tests;
mod validate;
mod workers;

pub use definition::definition_yaml;
pub use requests::{ABORT, PROMOTE, RETRY, Requests, TAKE_OVER};
pub use sink::*;
pub use spec::*;
pub use status::*;
pub use validate::InvalidManifest;
pub use workers::*;

pub use crate::model::StoredSettings;
