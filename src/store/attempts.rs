//! One attempt as history shows it, in the shape that Node's `history.find()` gives.

use bson::{DateTime, Document, RawDocument, doc};
use serde::{Serialize, Serializer};

use super::{
    DeliveryStatus::{Pending, Processing},
    query::{count_in, event_id, field, number, text},
    success_lists::SUCCESS_LIST,
};
use crate::model::{EventId, json::Plain};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "kubernetes", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum AttemptStatus {
    Pending,
    Success,
    Error,
}

impl AttemptStatus {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Success => "success",
            Self::Error => "error",
        }
    }
}

/// Where a pending attempt stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "kubernetes", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum LockState {
    Queued,
    Active,
    Expired,
}

/// A stored failure. Unlike [`crate::model::Failure`], it may carry any code.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct AttemptError {
    pub code: String,
    pub name: String,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stack: Option<String>,
}

impl AttemptError {
    /// The `error` of a delivery or an attempt.
    pub(super) fn of(holder: &RawDocument) -> Option<Self> {
        let error = holder.get_document("error").ok()?;
        let part = |name| field(error, name).map(text);
        Some(Self {
            code: part("code").unwrap_or_default(),
            name: part("name").unwrap_or_default(),
            message: part("message").unwrap_or_default(),
            stack: part("stack"),
        })
    }
}

impl std::fmt::Display for AttemptError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}: {}", self.name, self.message)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AttemptRecord {
    pub id: String,
    pub delivery_id: String,
    /// For a batch, its last event.
    pub event_id: EventId,
    /// Set for a batch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub event_count: Option<u64>,
    pub consumer_group: String,
    pub topic: String,
    pub attempt: u64,
    pub status: AttemptStatus,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lock_state: Option<LockState>,
    #[serde(serialize_with = "as_rfc3339")]
    pub created_at: DateTime,
    #[serde(serialize_with = "as_rfc3339", skip_serializing_if = "Option::is_none")]
    pub next_attempt_at: Option<DateTime>,
    #[serde(serialize_with = "as_rfc3339", skip_serializing_if = "Option::is_none")]
    pub started_at: Option<DateTime>,
    #[serde(serialize_with = "as_rfc3339", skip_serializing_if = "Option::is_none")]
    pub locked_at: Option<DateTime>,
    #[serde(serialize_with = "as_rfc3339", skip_serializing_if = "Option::is_none")]
    pub locked_until: Option<DateTime>,
    #[serde(serialize_with = "as_rfc3339", skip_serializing_if = "Option::is_none")]
    pub heartbeat_at: Option<DateTime>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lock_owner: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lock_token: Option<String>,
    #[serde(serialize_with = "as_rfc3339", skip_serializing_if = "Option::is_none")]
    pub ended_at: Option<DateTime>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration_ms: Option<i64>,
    #[serde(serialize_with = "as_rfc3339", skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<DateTime>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<AttemptError>,
    /// Members of the batch that were gone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expired_event_count: Option<u64>,
}

/// For `serialize_with`, on a time or an optional one.
pub(crate) fn as_rfc3339<S: Serializer>(
    time: &(impl Into<Option<DateTime>> + Copy),
    out: S,
) -> Result<S::Ok, S::Error> {
    (*time).into().map(|time| Plain(time.into())).serialize(out)
}

/// An expression for how many events a delivery holds.
pub(super) fn events_held() -> Document {
    doc! {"$cond": [{"$isArray": "$eventIds"}, {"$size": "$eventIds"}, 1]}
}

impl AttemptRecord {
    /// Turns each delivery into its finished attempts and, if it is open, the current one.
    pub(super) fn stages() -> [Document; 3] {
        let mut current = doc! {
            "_id": "$attemptId",
            "status": "pending",
            "createdAt": "$attemptCreatedAt",
            "nextAttemptAt": "$nextAttemptAt",
            "attempt": "$attempt",
        };
        for name in super::Lock::field_names() {
            current.insert(name, format!("${name}"));
        }
        let open = doc! {"$cond": [{"$in": ["$status", [Pending, Processing]]}, [current], []]};
        let finished = doc! {"$cond": [{"$isArray": "$attempts"}, "$attempts", []]};
        let delivery = doc! {
            "id": "$_id", "eventId": "$eventId", "consumerGroup": "$consumerGroup",
            "topic": "$topic", "expiresAt": "$expiresAt", "status": "$status",
            SUCCESS_LIST: format!("${SUCCESS_LIST}"),
            "events": {"$cond": [{"$isArray": "$eventIds"}, events_held(), "$$REMOVE"]},
        };
        let entry = doc! {"$cond": [{"$eq": [{"$type": "$entry"}, "object"]}, "$entry", {}]};
        [
            doc! {"$project": {"delivery": delivery, "entry": {"$concatArrays": [finished, open]}}},
            doc! {"$unwind": "$entry"},
            doc! {"$replaceWith": {"$mergeObjects": [entry, {"delivery": "$delivery"}]}},
        ]
    }

    pub(super) fn decode(entry: &RawDocument, now: DateTime) -> Option<Self> {
        let delivery = entry.get_document("delivery").ok()?;
        let time = |name| entry.get_datetime(name).ok();
        let word = |name| field(entry, name).map(text);
        let status = match entry.get_str("status").ok()? {
            "pending" => AttemptStatus::Pending,
            "success" => AttemptStatus::Success,
            _ => AttemptStatus::Error,
        };
        let pending = status == AttemptStatus::Pending;
        let unclaimed = pending && delivery.get_str("status").ok() == Some(Pending.as_str());
        Some(Self {
            id: word("_id")?,
            delivery_id: text(field(delivery, "id")?),
            event_id: event_id(field(delivery, "eventId")?),
            event_count: field(delivery, "events").and_then(number).map(|count| count as u64),
            consumer_group: text(field(delivery, "consumerGroup")?),
            topic: text(field(delivery, "topic")?),
            attempt: count_in(entry, "attempt") + u64::from(unclaimed),
            status,
            lock_state: pending.then(|| match time("lockedUntil") {
                None => LockState::Queued,
                Some(until) if until > now => LockState::Active,
                Some(_) => LockState::Expired,
            }),
            created_at: time("createdAt").unwrap_or(DateTime::from_millis(0)),
            next_attempt_at: time("nextAttemptAt"),
            started_at: time("startedAt"),
            locked_at: time("lockedAt"),
            locked_until: time("lockedUntil"),
            heartbeat_at: time("heartbeatAt"),
            lock_owner: word("lockOwner"),
            lock_token: word("lockToken"),
            ended_at: time("endedAt"),
            duration_ms: field(entry, "durationMs").and_then(number).map(|millis| millis as i64),
            expires_at: expiry_of(delivery),
            error: AttemptError::of(entry),
            expired_event_count: Some(count_in(entry, "expiredEventCount")).filter(|it| *it > 0),
        })
    }
}

/// Whether this result of [`AttemptRecord::stages`] stands for all the events of a success list.
pub(super) fn is_list(entry: &RawDocument) -> bool {
    entry.get_document("delivery").is_ok_and(|delivery| field(delivery, SUCCESS_LIST).is_some())
}

/// `None` also while the expiry is held back.
pub(super) fn expiry_of(delivery: &RawDocument) -> Option<DateTime> {
    delivery.get_datetime("expiresAt").ok().filter(|time| *time != super::outcomes::EXPIRY_HELD)
}
