//! The settings that MongoDB holds, as the status shows them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Delivery, OffsetReset};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StoredSettings {
    /// Where the subscription started.
    pub offset_reset: OffsetReset,
    /// The delivery guarantee.
    pub delivery: Delivery,
    /// Retries before a dead letter.
    pub max_retries: u32,
    /// The wait before the first retry.
    pub retry_delay_ms: u64,
    /// The growth of that wait.
    pub retry_backoff_multiplier: f64,
    /// Whether events are delivered one at a time.
    pub ordered: bool,
    /// The key within which they are.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ordering_key: Option<String>,
    /// The most events in a batch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub batch_size: Option<u32>,
}
