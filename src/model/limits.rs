//! The default and the bounds of each numeric setting. The resource, the worker and the library
//! all take them from here.

use super::Invalid;

const SECOND_MS: u64 = 1000;
const DAY_MS: u64 = 24 * 60 * 60 * SECOND_MS;
const CENTURY_MS: u64 = 36_500 * DAY_MS;
/// The largest integer that Node reads exactly.
const MAX_NODE_INTEGER: u64 = (1 << 53) - 1;

pub const CONFIG_VERSION: Bounds = Bounds::new("configVersion", 0, MAX_NODE_INTEGER);

pub const DEFAULT_MAX_RETRIES: u32 = 3;
pub const DEFAULT_RETRY_DELAY_MS: u64 = SECOND_MS;
pub const DEFAULT_RETRY_BACKOFF_MULTIPLIER: f64 = 2.0;
pub const RETRY_DELAY_MS: Bounds = Bounds::new("retryDelayMs", 0, MAX_NODE_INTEGER);
pub const RETRY_MAX_DELAY_MS: Bounds = Bounds::new("retryMaxDelayMs", 1, CENTURY_MS);

/// A batch's event ids are stored in one document and looked up in one query.
pub const MAX_BATCH_SIZE: u32 = 10_000;
pub const BATCH_SIZE: Bounds = Bounds::new("batchSize", 1, MAX_BATCH_SIZE as u64);

pub const DEFAULT_MAX_CONCURRENCY: u32 = 16;
pub const MAX_CONCURRENCY: Bounds = Bounds::new("maxConcurrency", 1, 10_000);

pub const DEFAULT_POLL_INTERVAL_MS: u64 = 500;
pub const POLL_INTERVAL_MS: Bounds = Bounds::new("pollIntervalMs", 1, DAY_MS);

pub const DEFAULT_LOCK_TIMEOUT_MS: u64 = 30 * SECOND_MS;
pub const LOCK_TIMEOUT_MS: Bounds = Bounds::new("lockTimeoutMs", SECOND_MS, DAY_MS);

pub const DEFAULT_HISTORY_RETENTION_MS: u64 = 7 * DAY_MS;
/// A manifest may also say 0, which means for ever.
pub const HISTORY_RETENTION_MS: Bounds = Bounds::new("historyRetentionMs", 1, CENTURY_MS);

pub const DEFAULT_SINK_TIMEOUT_MS: u64 = 30 * SECOND_MS;
pub const SINK_TIMEOUT_MS: Bounds = Bounds::new("sink.timeoutMs", 1, DAY_MS);

pub const SETTLE_LAG_MS: Bounds = Bounds::new("settle_lag", 0, DAY_MS);

pub const DEFAULT_CLEANUP_INTERVAL_MS: u64 = 60 * SECOND_MS;
pub const CLEANUP_INTERVAL_MS: Bounds = Bounds::new("cleanup_interval", 1, DAY_MS);

/// The least and the greatest value that a field may have.
#[derive(Debug, Clone, Copy)]
pub struct Bounds {
    field: &'static str,
    pub min: u64,
    pub max: u64,
}

impl Bounds {
    const fn new(field: &'static str, min: u64, max: u64) -> Self {
        Self { field, min, max }
    }

    pub fn check(self, value: impl TryInto<u64>) -> Result<(), Invalid> {
        self.require(value.try_into().is_ok_and(|value| (self.min..=self.max).contains(&value)))
    }

    /// For the fields in which Node may store a fraction.
    pub fn check_float(self, value: f64) -> Result<(), Invalid> {
        self.require((self.min as f64..=self.max as f64).contains(&value))
    }

    fn require(self, holds: bool) -> Result<(), Invalid> {
        let Self { field, min, max } = self;
        Invalid::unless(holds, field, format_args!("must be from {min} to {max}"))
    }
}
