//! The resources `PulseSubscription` and `PulseWorkerPool`: their types, their definitions, and what they
//! mean to the runtime.

mod convert;
mod definition;
mod kinds;
mod pool;
mod requests;
mod rules;
mod sink;
mod spec;
mod status;
#[cfg(test)]
pub(crate) mod tests;
mod validate;
mod workers;

pub use definition::definitions_yaml;
pub use kinds::PulseResource;
pub use pool::*;
pub use requests::{ABORT, PROMOTE, RETRY, Requests, TAKE_OVER};
pub use sink::*;
pub use spec::*;
pub use status::*;
pub use validate::InvalidManifest;
pub use workers::*;

pub use crate::model::StoredSettings;
