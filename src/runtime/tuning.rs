//! How one process runs a subscription. None of this is stored.

use std::time::Duration;

use crate::model::Invalid;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Debug, Clone, PartialEq)]
pub struct Tuning {
    /// Calls in flight. 16.
    pub max_concurrency: usize,
    /// The longest wait between polls. 500 ms.
    pub poll_interval: Duration,
    /// Wake at once through a change stream. Off, because each open one taxes every write.
    pub change_stream: bool,
    /// How long a claim outlives its worker. 30 s.
    pub lock_timeout: Duration,
    /// How long dead letters stay; `None` is for ever. 7 days.
    pub history_retention: Option<Duration>,
    /// How long after its stamp an event may commit and still be delivered. 120 s, which is twice
    /// MongoDB's limit on a transaction: that limit is enforced late.
    pub settle_lag: Duration,
    /// How often settled successes are deleted. 60 s.
    pub cleanup_interval: Duration,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            max_concurrency: 16,
            poll_interval: Duration::from_millis(500),
            change_stream: false,
            lock_timeout: Duration::from_secs(30),
            history_retention: Some(7 * DAY),
            settle_lag: crate::model::SETTLE_LAG,
            cleanup_interval: Duration::from_secs(60),
        }
    }
}

impl Tuning {
    pub fn validate(&self) -> Result<(), Invalid> {
        let within = |field, value: Duration, least_ms, most: Duration| {
            let range = format_args!("must be from {least_ms} to {} ms", most.as_millis());
            Invalid::unless((Duration::from_millis(least_ms)..=most).contains(&value), field, range)
        };
        let concurrency = (1..=10_000).contains(&self.max_concurrency);
        Invalid::unless(concurrency, "maxConcurrency", "must be from 1 to 10000")?;
        within("pollIntervalMs", self.poll_interval, 1, DAY)?;
        within("lockTimeoutMs", self.lock_timeout, 1000, DAY)?;
        within("historyRetentionMs", self.history_retention.unwrap_or(DAY), 1, 36_500 * DAY)?;
        within("settle_lag", self.settle_lag, 0, DAY)?;
        within("cleanup_interval", self.cleanup_interval, 1, DAY)
    }
}
