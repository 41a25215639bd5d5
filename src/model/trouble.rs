//! What a worker has found out about its sink.

use bson::DateTime;
use serde::{Deserialize, Serialize};

use super::EventId;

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

/// A worker's latest answers. Replicas tell each other, since each may get only one event of an outage.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LatestAnswers {
    pub success_at: Option<DateTime>,
    /// The last two events to fail without being known to be bad, and when.
    pub failures: Vec<(EventId, DateTime)>,
}

impl LatestAnswers {
    pub(crate) fn add_failure(&mut self, event: EventId, at: DateTime) {
        self.failures.retain(|(other, _)| *other != event);
        self.failures.push((event, at));
        self.failures.sort_by_key(|(_, at)| std::cmp::Reverse(*at));
        self.failures.truncate(2);
    }

    pub(crate) fn merged(mut self, other: Self) -> Self {
        self.success_at = self.success_at.max(other.success_at);
        other.failures.into_iter().for_each(|(event, at)| self.add_failure(event, at));
        self
    }
}
