//! The list of stored settings. The subscription document, the differences between two versions,
//! the resource's status and its rule about `configVersion` all follow from this one struct.

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value};

use super::{DeliveryMode, OffsetReset, OrderingKey, RetryPolicy, Settings};

/// [`Settings`] without their version, under the names that a manifest and MongoDB use.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "kubernetes", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct StoredSettings {
    /// Where the subscription started.
    pub offset_reset: OffsetReset,
    /// The delivery guarantee.
    pub delivery: DeliveryMode,
    /// Retries before a dead letter.
    #[serde(deserialize_with = "saturating")]
    pub max_retries: u32,
    /// The wait before the first retry.
    #[serde(serialize_with = "integer_if_whole")]
    pub retry_delay_ms: f64,
    /// The growth of that wait.
    pub retry_backoff_multiplier: f64,
    /// The limit of that growth.
    pub retry_max_delay_ms: Option<u64>,
    /// Whether events are delivered one at a time.
    pub ordered: bool,
    /// The key within which they are.
    #[cfg_attr(feature = "kubernetes", schemars(with = "Option<String>"))]
    pub ordering_key: Option<OrderingKey>,
    /// The most events in a batch.
    pub batch_size: Option<u32>,
}

impl From<&Settings> for StoredSettings {
    fn from(settings: &Settings) -> Self {
        Self {
            offset_reset: settings.offset_reset,
            delivery: settings.delivery,
            max_retries: settings.retry.max_retries,
            retry_delay_ms: settings.retry.delay_ms,
            retry_backoff_multiplier: settings.retry.backoff_multiplier,
            retry_max_delay_ms: settings.retry.max_delay_ms.map(|ms| ms as u64),
            ordered: settings.ordered,
            ordering_key: settings.ordering_key.clone(),
            batch_size: settings.batch_size,
        }
    }
}

impl StoredSettings {
    /// These settings as they were stored at `version`.
    pub fn at_version(&self, version: u64) -> Settings {
        Settings {
            config_version: version as i64,
            offset_reset: self.offset_reset,
            delivery: self.delivery,
            retry: RetryPolicy {
                max_retries: self.max_retries,
                delay_ms: self.retry_delay_ms,
                backoff_multiplier: self.retry_backoff_multiplier,
                max_delay_ms: self.retry_max_delay_ms.map(|ms| ms as f64),
            },
            ordered: self.ordered,
            ordering_key: self.ordering_key.clone(),
            batch_size: self.batch_size,
        }
    }
}

impl Settings {
    /// Every stored setting by its name. One that is not set is null.
    pub(crate) fn fields(&self) -> Map<String, Value> {
        match serde_json::json!(StoredSettings::from(self)) {
            Value::Object(fields) => fields,
            _ => unreachable!("a struct is serialized as an object"),
        }
    }
}

/// Node allows more retries than a `u32` holds.
fn saturating<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    f64::deserialize(deserializer).map(|number| number as u32)
}

/// Node may store a fraction of a millisecond, but a manifest has an integer.
fn integer_if_whole<S: Serializer>(number: &f64, serializer: S) -> Result<S::Ok, S::Error> {
    let integer = *number as i64;
    if integer as f64 == *number {
        integer.serialize(serializer)
    } else {
        number.serialize(serializer)
    }
}
