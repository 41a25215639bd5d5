//! How one process runs a subscription. None of this is stored.

use std::time::Duration;

use crate::model::{Invalid, limits};

#[derive(Debug, Clone, PartialEq)]
pub struct Tuning {
    /// Calls in flight. 16.
    pub max_concurrency: usize,
    /// The longest wait between polls. 500 ms.
    pub poll_interval: Duration,
    /// Always wake at once through a change stream. Off, because each open one slows every write a little.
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
            max_concurrency: limits::DEFAULT_MAX_CONCURRENCY as usize,
            poll_interval: Duration::from_millis(limits::DEFAULT_POLL_INTERVAL_MS),
            change_stream: false,
            lock_timeout: Duration::from_millis(limits::DEFAULT_LOCK_TIMEOUT_MS),
            history_retention: Some(Duration::from_millis(limits::DEFAULT_HISTORY_RETENTION_MS)),
            settle_lag: crate::model::SETTLE_LAG,
            cleanup_interval: Duration::from_millis(limits::DEFAULT_CLEANUP_INTERVAL_MS),
        }
    }
}

impl Tuning {
    pub fn validate(&self) -> Result<(), Invalid> {
        limits::MAX_CONCURRENCY.check(self.max_concurrency)?;
        limits::POLL_INTERVAL_MS.check(self.poll_interval.as_millis())?;
        limits::LOCK_TIMEOUT_MS.check(self.lock_timeout.as_millis())?;
        if let Some(retention) = self.history_retention {
            limits::HISTORY_RETENTION_MS.check(retention.as_millis())?;
        }
        limits::SETTLE_LAG_MS.check(self.settle_lag.as_millis())?;
        limits::CLEANUP_INTERVAL_MS.check(self.cleanup_interval.as_millis())
    }
}
