//! Pulse's vocabulary and rules, with no I/O.

mod delivery;
mod event;
mod expiry;
mod ids;
pub mod json;
pub mod limits;
mod lines;
mod ordering;
mod position;
mod retry;
mod settings;
mod stored_settings;
#[cfg(test)]
mod testing;
mod trouble;
mod verdict;
mod version;

pub(crate) use delivery::{
    Among, Blame, Failing, LOOK_AHEAD, NewDelivery, OpenDelivery, Outcome, Selection, Shape, Stage,
};
pub(crate) use event::check_headers;
pub use event::{
    DEFAULT_EVENT_RETENTION, Envelope, Event, Headers, MAX_EVENT_BYTES, NewEvent, is_near_expiry,
};
pub use expiry::{ExpiredEvents, LOSS_IS_RECENT_FOR};
pub(crate) use expiry::{ExpiryCheck, ExpiryReading, Lifetime};
pub(crate) use ids::new_uuid;
pub use ids::{EventId, LockToken, MAX_NAME_BYTES, SubscriptionKey, WorkerId, check_name};
pub use limits::MAX_BATCH_SIZE;
pub use lines::Lines;
pub use ordering::{HeadKey, Ordering, OrderingKey};
pub use position::{Position, SETTLE_LAG};
pub use retry::RetryPolicy;
pub use settings::{DeclaredSettings, DeliveryMode, OffsetReset, Settings};
pub use stored_settings::StoredSettings;
#[cfg(test)]
pub(crate) use testing::{damaged, seeded};
pub use trouble::{LatestAnswers, SinkTrouble, Trouble};
pub(crate) use verdict::truncate;
pub use verdict::{Cause, Failure, FailureCode, Verdict};
pub use version::{Difference, VersionDecision, decide_version};

/// A value that breaks one of Pulse's rules.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {problem}")]
pub struct Invalid {
    /// The field's name as a manifest spells it.
    pub field: String,
    pub problem: String,
}

impl Invalid {
    pub fn new(field: impl Into<String>, problem: impl ToString) -> Self {
        Self { field: field.into(), problem: problem.to_string() }
    }

    /// `Ok` if the rule holds.
    pub fn unless(holds: bool, field: &str, problem: impl ToString) -> Result<(), Self> {
        if holds { Ok(()) } else { Err(Self::new(field, problem)) }
    }
}
