//! The durable settings of a subscription: stored in MongoDB, guarded by `configVersion`.

use serde::{Deserialize, Serialize};

use super::{Invalid, Ordering, OrderingKey, RetryPolicy, limits};

/// Where a new subscription starts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "kubernetes", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum OffsetReset {
    #[default]
    Latest,
    Earliest,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "kubernetes", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum DeliveryMode {
    #[default]
    AtLeastOnce,
    AtMostOnce,
}

/// Settings as they are stored.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Settings {
    pub config_version: i64,
    pub offset_reset: OffsetReset,
    pub delivery: DeliveryMode,
    pub retry: RetryPolicy,
    pub ordered: bool,
    pub ordering_key: Option<OrderingKey>,
    /// Set on a batch receiver.
    pub batch_size: Option<u32>,
}

impl Settings {
    pub fn at_most_once(&self) -> bool {
        self.delivery == DeliveryMode::AtMostOnce
    }

    pub fn ordering(&self) -> Option<Ordering> {
        match (self.ordered, &self.ordering_key, self.batch_size) {
            (true, ..) => Some(Ordering::Total),
            // Node can store a batch size over our key, which it does not know. A batch mixes
            // keys, so only one order for all keeps each key's.
            (false, Some(_), Some(_)) => Some(Ordering::Total),
            (false, Some(key), None) => Some(Ordering::ByKey(key.clone())),
            (false, None, _) => None,
        }
    }
}

/// Settings as a manifest or a program states them. `None` means the default.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct DeclaredSettings {
    pub config_version: i64,
    pub offset_reset: OffsetReset,
    pub delivery: DeliveryMode,
    /// The default is 0 under at-most-once.
    pub max_retries: Option<u32>,
    pub retry_delay_ms: Option<f64>,
    pub retry_backoff_multiplier: Option<f64>,
    /// No limit by default.
    pub retry_max_delay_ms: Option<f64>,
    /// The stored value; false when new.
    pub ordered: Option<bool>,
    pub ordering_key: Option<OrderingKey>,
    pub batch_size: Option<u32>,
}

impl DeclaredSettings {
    pub fn validate(&self) -> Result<(), Invalid> {
        limits::CONFIG_VERSION.check(self.config_version)?;
        Invalid::unless(
            self.delivery == DeliveryMode::AtLeastOnce || self.max_retries.unwrap_or(0) == 0,
            "maxRetries",
            "at-most-once never retries: leave it out, or set it to 0",
        )?;
        self.batch_size.map_or(Ok(()), |size| limits::BATCH_SIZE.check(size))?;
        Invalid::unless(
            self.ordering_key.is_none() || self.ordered != Some(true) && self.batch_size.is_none(),
            "orderingKey",
            "cannot be combined with batchSize, or with ordered: true",
        )?;
        self.resolve(None).retry.validate()
    }

    /// What would be stored in place of `stored`.
    pub fn resolve(&self, stored: Option<&Settings>) -> Settings {
        let default = RetryPolicy::default();
        let stays_ordered = self.ordering_key.is_none() && stored.is_some_and(|s| s.ordered);
        Settings {
            config_version: self.config_version,
            offset_reset: self.offset_reset,
            delivery: self.delivery,
            retry: RetryPolicy {
                max_retries: match self.delivery {
                    DeliveryMode::AtLeastOnce => self.max_retries.unwrap_or(default.max_retries),
                    DeliveryMode::AtMostOnce => 0,
                },
                delay_ms: self.retry_delay_ms.unwrap_or(default.delay_ms),
                backoff_multiplier: self
                    .retry_backoff_multiplier
                    .unwrap_or(default.backoff_multiplier),
                max_delay_ms: self.retry_max_delay_ms,
            },
            ordered: self.ordered.unwrap_or(stays_ordered),
            ordering_key: self.ordering_key.clone(),
            batch_size: self.batch_size,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_broken_rule_names_its_field() {
        let base = DeclaredSettings::default;
        let keyed = || DeclaredSettings { ordering_key: "data.id".parse().ok(), ..base() };
        let at_most_once = || DeclaredSettings { delivery: DeliveryMode::AtMostOnce, ..base() };
        for valid in [base(), keyed(), at_most_once()] {
            assert_eq!(valid.validate(), Ok(()));
        }
        for (field, declared) in [
            ("configVersion", DeclaredSettings { config_version: -1, ..base() }),
            ("maxRetries", DeclaredSettings { max_retries: Some(1), ..at_most_once() }),
            ("maxRetries", DeclaredSettings { max_retries: Some(500), ..base() }),
            ("retryDelayMs", DeclaredSettings { retry_delay_ms: Some(f64::NAN), ..base() }),
            ("retryMaxDelayMs", DeclaredSettings { retry_max_delay_ms: Some(0.0), ..base() }),
            ("batchSize", DeclaredSettings { batch_size: Some(0), ..base() }),
            ("orderingKey", DeclaredSettings { ordered: Some(true), ..keyed() }),
            ("orderingKey", DeclaredSettings { batch_size: Some(2), ..keyed() }),
        ] {
            assert_eq!(declared.validate().unwrap_err().field, field);
        }
    }
}
