//! A place in a topic.

use bson::{DateTime, Timestamp};

use super::EventId;

/// How long after its stamp an event may commit and still be delivered, by default.
pub const SETTLE_LAG: std::time::Duration = std::time::Duration::from_mins(2);

/// Events are ordered by the sequence that the server stamped on them, then by id.
#[derive(
    Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
#[serde(rename_all = "camelCase")]
pub struct Position {
    pub sequence: Timestamp,
    pub event_id: EventId,
}

impl Position {
    /// Before every event.
    pub fn start() -> Self {
        Self::before(DateTime::from_millis(0))
    }

    /// Before every event stamped in the second of `time`, or later.
    pub fn before(time: DateTime) -> Self {
        let seconds = (time.timestamp_millis() / 1000).clamp(0, u32::MAX.into());
        Self { sequence: Timestamp { time: seconds as u32, increment: 0 }, event_id: "".into() }
    }

    pub fn is_start(&self) -> bool {
        self.sequence == Timestamp { time: 0, increment: 0 }
    }

    /// The second in which the sequence was stamped.
    pub fn time(&self) -> DateTime {
        DateTime::from_millis(i64::from(self.sequence.time) * 1000)
    }
}
