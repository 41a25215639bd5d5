//! Ending attempts. Each is one atomic update of the delivery, fenced by its lock token.

use std::{collections::HashMap, hash::Hash, mem::discriminant, time::Duration};

use bson::{Bson, DateTime, Document, bson, doc};

use super::{
    DeliveryStatus::{self, DeadLetter, Pending, Processing, Success},
    Lock, Result, Store,
    deliveries::{by_events, own_value},
    indexes::{BY_ID, DELIVERIES_BY_EVENT},
    query::{merged, statement},
};
use crate::model::{
    Blame, EventId, Failing, Failure, FailureCode, LockToken, Outcome, SubscriptionKey, new_uuid,
};

/// The `expiresAt` of a delivery that must not expire yet: 9999-12-31. If one vanished before its
/// event while above the settled mark, a sweep would deliver that event again. Cleanup ends this.
pub(super) const EXPIRY_HELD: DateTime = DateTime::from_millis(253_402_214_400_000);

/// The `expiresAt` of a delivery that ends now.
pub(super) fn expiry(
    now: DateTime,
    retention: Option<Duration>,
    events_expire_at: Option<DateTime>,
) -> Option<DateTime> {
    let expiry = now.saturating_add_duration(retention?);
    let events_go_first = events_expire_at.is_some_and(|time| time <= expiry);
    Some(if events_go_first { expiry } else { EXPIRY_HELD })
}

const OPEN_FIELDS: [&str; 6] =
    ["attemptId", "attemptCreatedAt", "nextAttemptAt", "headKey", "failingSince", "blame"];

#[derive(Debug, Clone)]
pub(crate) struct Completion {
    pub event_id: EventId,
    pub token: LockToken,
    pub outcome: Outcome,
    /// Members of the delivery that were gone.
    pub expired_events: u32,
    /// When the last of its events expires, if that is known and happens at all.
    pub events_expire_at: Option<DateTime>,
    /// Applies only if the lock has run out.
    pub reaping: bool,
}

impl Completion {
    pub fn new(event_id: EventId, token: LockToken, outcome: Outcome) -> Self {
        Self { event_id, token, outcome, expired_events: 0, events_expire_at: None, reaping: false }
    }

    /// A batch that dies of another cause may be replayed, and its expired members are counted then.
    fn loses_events(&self) -> bool {
        self.expired_events > 0
            && match &self.outcome {
                Outcome::Success => true,
                Outcome::DeadLetter(failure) => failure.code == FailureCode::EventExpired,
                _ => false,
            }
    }

    fn expiry(&self, now: DateTime, retention: Option<Duration>) -> Option<DateTime> {
        expiry(now, retention, self.events_expire_at)
    }

    /// Completions that agree in this can share an update.
    fn kind(&self) -> impl Hash + Eq {
        let (failure, retry) = match &self.outcome {
            Outcome::Success | Outcome::HandBack => (None, None),
            Outcome::DeadLetter(failure) => (Some(failure), None),
            Outcome::Retry { failure, refund, failing, .. } => {
                (Some(failure), Some((*refund, failing.map(|it| it.blame.map(Blame::as_str)))))
            }
        };
        let failure = failure.map(|it| (it.code.as_str(), &it.name, &it.message));
        (discriminant(&self.outcome), failure, retry, self.expired_events, self.reaping)
    }

    /// When a retry is due, and since when its delivery has been failing.
    fn retry_times(&self) -> Option<(DateTime, Option<DateTime>)> {
        let Outcome::Retry { at, failing, .. } = &self.outcome else { return None };
        Some((*at, failing.map(|failing| failing.since)))
    }

    /// The update for all of `group`, which are of this one's kind.
    fn update(&self, group: &[&Self], now: DateTime, expiry: Option<DateTime>) -> Bson {
        let own =
            |value: fn(&Self) -> Bson| own_value(group.iter().map(|it| (&it.event_id, value(it))));
        let (mut fields, failure) = match &self.outcome {
            Outcome::HandBack => {
                let unset: Document =
                    Lock::field_names().iter().map(|it| (it.to_string(), "".into())).collect();
                let queued = doc! {"status": Pending, "updatedAt": now};
                return bson!({"$set": queued, "$inc": {"attempt": -1}, "$unset": unset});
            }
            Outcome::Success => (terminal(Success, now, expiry), None),
            Outcome::DeadLetter(failure) => {
                let error = doc! {"error": error_literal(failure)};
                (merged(terminal(DeadLetter, now, expiry), error), Some(failure))
            }
            Outcome::Retry { failure, refund, failing, .. } => {
                let mut fields = doc! {
                    "status": Pending, "updatedAt": now,
                    "attemptId": own(|_| new_uuid().into()), "attemptCreatedAt": now,
                    "nextAttemptAt": own(|it| it.retry_times().map(|(due, _)| due).into()),
                };
                if *refund {
                    fields.insert("attempt", doc! {"$subtract": ["$attempt", 1]});
                }
                if let Some(Failing { blame, .. }) = failing {
                    fields.insert(
                        "failingSince",
                        own(|it| it.retry_times().and_then(|(_, since)| since).into()),
                    );
                    fields.insert("blame", blame.map_or("$$REMOVE", |blame| blame.as_str()));
                }
                (fields, Some(failure))
            }
        };
        let ends = !matches!(self.outcome, Outcome::Retry { .. });
        let mut entry = attempt_entry(now, failure);
        if self.expired_events > 0 {
            entry.insert("expiredEventCount", self.expired_events as i32);
            if ends {
                fields.insert("expiredEventCount", self.expired_events as i32);
            }
        }
        let earlier =
            doc! {"$cond": [{"$isArray": "$attempts"}, {"$slice": ["$attempts", -9]}, []]};
        fields.insert("attempts", doc! {"$concatArrays": [earlier, [entry]]});
        let open: &[&str] = if ends { &OPEN_FIELDS } else { &[] };
        bson!([{"$set": fields}, {"$unset": lock_fields_and(open)}])
    }
}

fn lock_fields_and(more: &[&'static str]) -> Vec<&'static str> {
    [&Lock::field_names(), more].concat()
}

fn terminal(status: DeliveryStatus, now: DateTime, expiry: Option<DateTime>) -> Document {
    let mut fields =
        doc! {"status": status, "finalAttempt": "$attempt", "endedAt": now, "updatedAt": now};
    if let Some(expiry) = expiry {
        fields.insert("expiresAt", expiry);
    }
    fields
}

/// In a pipeline, text that starts with `$` would otherwise be read as a field.
fn error_literal(failure: &Failure) -> Document {
    let Failure { code, name, message, .. } = failure;
    doc! {"$literal": {"code": code.as_str(), "name": name, "message": message}}
}

/// Builds the entry of `attempts` from the delivery's own fields, so one statement serves many.
fn attempt_entry(now: DateTime, failure: Option<&Failure>) -> Document {
    let mut entry = doc! {
        "_id": "$attemptId",
        "attempt": "$attempt",
        "status": if failure.is_some() { "error" } else { "success" },
        "createdAt": "$attemptCreatedAt",
        "nextAttemptAt": "$nextAttemptAt",
    };
    entry.extend(Lock::field_names().map(|name| (name.to_string(), format!("${name}").into())));
    entry.insert("endedAt", now);
    entry.insert("durationMs", doc! {"$max": [0, {"$subtract": [now, "$startedAt"]}]});
    if let Some(failure) = failure {
        entry.insert("error", error_literal(failure));
    }
    entry
}

impl Store {
    /// Safe to repeat. Uses the unique index. Like outcomes share a statement, but never across
    /// tokens: crossing ids with tokens would let a stale handler end a newer claim.
    pub(crate) async fn complete(
        &self,
        key: &SubscriptionKey,
        completions: &[Completion],
        retention: Option<Duration>,
    ) -> Result<()> {
        let now = self.now();
        let mut groups = HashMap::<_, Vec<_>>::new();
        for it in completions {
            groups.entry((&it.token, it.kind(), it.expiry(now, retention))).or_default().push(it);
        }
        let statements = groups.into_values().map(|group| {
            let (like, ids) = (group[0], group.iter().map(|it| &it.event_id));
            let mut filter = merged(by_events(key, ids), doc! {"lockToken": &like.token});
            if like.reaping {
                filter.insert("lockedUntil", doc! {"$lte": now});
            }
            let update = like.update(&group, now, like.expiry(now, retention));
            statement(filter, update, DELIVERIES_BY_EVENT)
        });
        self.update_deliveries(statements.collect()).await?;
        let losses = completions.iter().filter(|it| it.loses_events());
        let losses: Vec<_> = losses.map(|it| (&it.event_id, &it.token)).collect();
        self.record_expired_members(key, &losses).await
    }

    /// Makes a dead letter, with no expiry, of an open delivery whose `field` cannot be read.
    pub(super) async fn bury_unreadable(
        &self,
        key: &SubscriptionKey,
        id: Bson,
        field: &str,
    ) -> Result<()> {
        tracing::warn!(subscription = %key, delivery = %id, field, "a delivery cannot be read");
        let failure = Failure::new("UndecodableDelivery", format!("its {field} cannot be read"));
        let mut fields = terminal(DeadLetter, self.now(), None);
        fields.insert("error", error_literal(&failure));
        let update = bson!([{"$set": fields}, {"$unset": lock_fields_and(&OPEN_FIELDS)}]);
        let filter = doc! {
            "_id": {"$eq": id}, "consumerGroup": &key.consumer_group,
            "status": {"$in": [Pending, Processing]},
        };
        self.update_deliveries(vec![statement(filter, update, BY_ID)]).await.map(drop)
    }
}
