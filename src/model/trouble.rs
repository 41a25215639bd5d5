//! What a worker has found to be wrong with its sink.

use bson::DateTime;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct SinkTrouble {
    /// Set while the sink fails for every event.
    pub outage: Option<Trouble>,
    /// Set while, under `ordered`, the sink rejects one event after another.
    pub rejecting: Option<Trouble>,
    /// The worker makes fewer calls than it may, because the sink said it was busy or timed out.
    pub throttled: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Trouble {
    pub since: DateTime,
    /// The latest failure.
    pub cause: String,
}
