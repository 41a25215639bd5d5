//! Reads and stores the checks that notice events which expire while they are owed. The rules are in
//! the model's module of the same name.

use std::{
    collections::HashSet,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    time::Duration,
};

use bson::{Bson, DateTime, Document, doc};

use super::{
    BACKLOG_COUNT_LIMIT, DeliveryStatus, Result, Store, StoredEvent, Subscription,
    deliveries::{DELIVERY_POSITION, by_events, event_id_of, event_ids_of},
    indexes::{BATCHES_BY_SEQUENCE, BY_ID, DELIVERIES_BY_EVENT, DELIVERIES_BY_STATUS},
    query::{by_key, collect, count_in, merged},
    shared_query::SharedQuery,
};
use crate::model::{
    EventId, ExpiredEvents, ExpiryCheck, ExpiryReading, Lifetime, LockToken, Position,
    SubscriptionKey,
};

/// Half of the settle lag, so that the deliveries made since one check are still there at the next.
pub const EXPIRY_CHECK_INTERVAL: Duration = Duration::from_mins(1);

pub(super) const EXPIRY_CHECK: &str = "expiryCheck";
const EXPIRED: &str = "expired";
/// Names the latest writes of outcomes whose losses have been added to [`EXPIRED`].
const EXPIRED_WRITES: &str = "expiredWrites";
const REMEMBERED_WRITES: i32 = 256;

pub(super) type Renewals = SharedQuery<SubscriptionKey, ()>;

impl Subscription {
    /// The latest loss that is on record, however old.
    pub fn expired_events(&self) -> Option<ExpiredEvents> {
        self.part(EXPIRED)
    }

    fn has_counted(&self, write: i64) -> bool {
        let writes = self.document.get_array(EXPIRED_WRITES).into_iter().flatten();
        writes.flatten().any(|it| it.as_i64() == Some(write))
    }

    /// The last check, unless it tells nothing. Node makes no checks, so while it leads an old one
    /// does not mean that nothing ran. One from the future was restored from another server.
    fn expiry_check(&self, now: DateTime) -> Option<ExpiryCheck> {
        self.part(EXPIRY_CHECK).filter(|check: &ExpiryCheck| {
            let fresh = now.saturating_duration_since(check.at) < 3 * EXPIRY_CHECK_INTERVAL;
            let restored = check.at.saturating_duration_since(now) > EXPIRY_CHECK_INTERVAL;
            (self.lease.ours || fresh) && !restored
        })
    }

    /// Whether the last check is older than `interval`, or than a quarter of the events' retention.
    /// If that is not given, it is taken from the last check.
    pub(crate) fn needs_expiry_check(
        &self,
        now: DateTime,
        interval: Duration,
        retention_ms: Option<i64>,
    ) -> bool {
        self.expiry_check(now).is_none_or(|check| {
            let retention_ms = retention_ms.or(check.retention_ms).unwrap_or(i64::MAX);
            let quarter = Duration::from_millis(retention_ms.max(0) as u64 / 4);
            now.saturating_duration_since(check.at) >= interval.min(quarter)
        })
    }

    /// Matches the document while these fields are as they were read.
    fn unchanged(&self, names: &[&str]) -> Result<Document> {
        let mut guard = Document::new();
        for name in names {
            let stored = self.document.get(name)?.map(Bson::try_from).transpose()?;
            guard.insert(*name, doc! {"$eq": stored});
        }
        Ok(guard)
    }
}

fn lifetime(stored: &StoredEvent) -> Lifetime {
    let expires = stored.event.as_ref().ok().and_then(|event| event.expires_at);
    Lifetime { published: stored.created_at, expires }
}

fn retention_ms(event: &StoredEvent) -> i64 {
    lifetime(event).retention_ms()
}

/// The events that the last check counted, counted again.
struct Recount {
    /// Those that are still stored and still ahead of the cursor.
    ahead: u64,
    vanished: Option<u64>,
}

impl Store {
    /// The loss on record, together with any that a check would find now. Changes nothing.
    pub async fn expired_events(
        &self,
        subscription: &Subscription,
    ) -> Result<Option<ExpiredEvents>> {
        let newest = self.newest_event_times(&subscription.key.topic).await?;
        Ok(self.compare_with_last_check(subscription, newest.as_ref()).await?.1)
    }

    /// Makes a check and stores it, if one is due: every `interval`, or sooner where events expire
    /// quickly. Returns the loss on record. Several processes may call it at once.
    pub async fn check_expiry(
        &self,
        seen: &Subscription,
        interval: Duration,
    ) -> Result<Option<ExpiredEvents>> {
        let newest = self.newest_event_times(&seen.key.topic).await?;
        let retention_ms = newest.as_ref().map(retention_ms);
        let is_due = |it: &Subscription| it.needs_expiry_check(self.now(), interval, retention_ms);
        // The counts need the cursor as it is now.
        let current = if is_due(seen) { self.subscription(&seen.key).await? } else { None };
        let Some(current) = current.filter(is_due) else { return Ok(seen.expired_events()) };
        let (mut check, expired) = self.compare_with_last_check(&current, newest.as_ref()).await?;
        if let Some(newest) = newest {
            self.count_on(&current.key.topic, &mut check, newest.position).await?;
        }
        let mut fields = doc! {EXPIRY_CHECK: bson::serialize_to_bson(&check)?};
        if let Some(expired) = &expired {
            fields.insert(EXPIRED, bson::serialize_to_bson(expired)?);
        }
        let guard = current.unchanged(&[EXPIRY_CHECK, EXPIRED])?;
        let stored = self.update_subscription(&current.key, guard, doc! {"$set": fields}).await?;
        Ok(stored.unwrap_or(current).expired_events())
    }

    /// Within this time, and together with the other subscriptions of this store: if a new check would
    /// differ from the last one in its time alone, this stores that time. No check is then due.
    pub(crate) async fn renew_expiry_check_within(
        &self,
        key: &SubscriptionKey,
        time: Duration,
    ) -> Result<()> {
        let renew = |keys| self.clone().renew_expiry_checks(keys);
        self.routines.expiry_check_renewals.ask(key.clone(), time, renew).await.map(drop)
    }

    async fn renew_expiry_checks(self, keys: Vec<SubscriptionKey>) -> Result<()> {
        let (now, stored) = (self.now(), self.clone().read_subscriptions(keys.clone()).await?);
        let asked = || keys.iter().filter_map(|key| stored.get(key)?.as_ref().ok());
        let with_events = self.clone().with_events(asked().map(Subscription::place).collect());
        let with_events = with_events.await?;
        self.renew_expiry_checks_of(asked().filter(|it| !with_events.contains(&it.place())), now)
            .await
    }

    /// The caller has seen, after `now`, that no event follows the cursors of these subscriptions.
    pub(super) async fn renew_expiry_checks_of(
        &self,
        subscriptions: impl Iterator<Item = &Subscription>,
        now: DateTime,
    ) -> Result<()> {
        let mut ids = Vec::new();
        for subscription @ Subscription { cursor, document, .. } in subscriptions {
            let check = subscription.expiry_check(now);
            if check.is_some_and(|check| check.holds_if_no_event_follows(cursor, now)) {
                ids.extend(document.get_str("_id").ok());
            }
        }
        if !ids.is_empty() {
            let these = doc! {"_id": {"$in": ids}, "expiryCheck.events": 0};
            let update = doc! {"$max": {"expiryCheck.at": now}};
            self.subscriptions.update_many(these, update, BY_ID).await?;
        }
        Ok(())
    }

    /// Returns the loss so far, and a new check that goes no further than the last one. It takes
    /// over the figure that the loss was worked out from, so no event can vanish between two counts.
    async fn compare_with_last_check(
        &self,
        subscription: &Subscription,
        newest: Option<&StoredEvent>,
    ) -> Result<(ExpiryCheck, Option<ExpiredEvents>)> {
        let Subscription { key, cursor, .. } = subscription;
        let now = self.now();
        let previous = subscription.expiry_check(now);
        let next_event = match newest.filter(|newest| newest.position > *cursor) {
            Some(_) => self.read_page(&key.topic, cursor, None, 1, None).await?.events.pop(),
            None => None,
        };
        let mut check = ExpiryCheck {
            at: now,
            events: 0,
            cursor: cursor.clone(),
            through: cursor.clone(),
            complete: true,
            oldest: next_event.as_ref().map(|event| event.position.time()),
            retention_ms: newest
                .map(retention_ms)
                .or(previous.as_ref().and_then(|it| it.retention_ms)),
        };
        let mut reading = ExpiryReading {
            now,
            subscribed_at: subscription.document.get_datetime("createdAt").unwrap_or(now),
            cursor: cursor.time(),
            retention_ms: check.retention_ms,
            next_event: next_event.as_ref().map(lifetime),
            vanished: None,
        };
        if let Some(previous) = &previous {
            let Recount { ahead, vanished } = self.recount(subscription, previous).await?;
            reading.vanished = vanished;
            if (&previous.cursor..&previous.through).contains(&cursor) {
                (check.events, check.through) = (ahead, previous.through.clone());
            }
        }
        let loss = reading.loss_since(previous.as_ref());
        Ok((check, ExpiredEvents::combine(subscription.expired_events(), loss)))
    }

    async fn recount(&self, subscription: &Subscription, check: &ExpiryCheck) -> Result<Recount> {
        let Subscription { key, settled, lease, .. } = subscription;
        let reached = (&subscription.cursor).max(&check.cursor).min(&check.through);
        let ahead = self.count_stored(&key.topic, reached, &check.through).await?;
        let missing = check.events.saturating_sub(ahead);
        let vanished = if missing == 0 || *reached == check.cursor {
            Some(missing)
        } else if self.count_stored(&key.topic, &check.cursor, reached).await? >= missing {
            Some(0)
        } else if lease.ours && *settled <= check.cursor {
            Some(missing.saturating_sub(self.count_discovered(key, check, reached).await?))
        } else {
            None
        };
        Ok(Recount { ahead, vanished })
    }

    async fn count_stored(&self, topic: &str, after: &Position, through: &Position) -> Result<u64> {
        if after < through { self.count_events_between(topic, after, through).await } else { Ok(0) }
    }

    /// How many of the check's events, up to `reached`, have a delivery. Where it is in doubt, it
    /// counts too many, so that no loss is reported that did not happen.
    async fn count_discovered(
        &self,
        key: &SubscriptionKey,
        check: &ExpiryCheck,
        reached: &Position,
    ) -> Result<u64> {
        let any = merged(by_key(key), doc! {"status": {"$in": DeliveryStatus::ALL.as_slice()}});
        let passed = merged(any, DELIVERY_POSITION.between(&check.cursor, Some(reached)));
        let discovered = self.count_held_events(passed, DELIVERIES_BY_STATUS).await?;
        if *reached < check.through {
            return Ok(discovered);
        }
        // A batch or a list is filed under its last event, so the next one may hold some of them too.
        let later =
            doc! {"eventIds": {"$exists": true}, "eventSequence": {"$gt": reached.sequence}};
        let next =
            self.deliveries.find(merged(by_key(key), later)).hint(BATCHES_BY_SEQUENCE.hint());
        let next = next.projection(doc! {"eventId": 1, "eventIds": 1}).limit(1).await?;
        let members = collect(next, |it| Some(event_ids_of(it, &event_id_of(it)?))).await?;
        let mut earlier: Vec<_> = members.iter().flatten().collect();
        earlier.pop();
        let stored = self.load_event_times(&earlier).await?;
        let beyond = stored.iter().filter(|event| event.position > *reached).count();
        Ok(discovered + earlier.len().saturating_sub(beyond) as u64)
    }

    /// Extends a check toward the newest event, as far as the limit of a count allows.
    async fn count_on(&self, topic: &str, check: &mut ExpiryCheck, newest: Position) -> Result<()> {
        if newest <= check.through {
            return Ok(());
        }
        let room = BACKLOG_COUNT_LIMIT.saturating_sub(check.events);
        let end = match room.checked_sub(1) {
            Some(skip) => {
                self.position_after_skipping(topic, &check.through, &newest, skip).await?
            }
            None => Some(check.through.clone()),
        };
        let end = end.unwrap_or(newest.clone());
        check.events += self.count_stored(topic, &check.through, &end).await?;
        (check.complete, check.through) = (end == newest, end);
        Ok(())
    }

    /// Puts on record the events that were gone from these deliveries, if the attempts with these
    /// tokens ended them. A repeat with the same attempts counts nothing twice.
    pub(super) async fn record_expired_members(
        &self,
        key: &SubscriptionKey,
        attempts: &[(&EventId, &LockToken)],
    ) -> Result<()> {
        let Some(first) = attempts.first() else { return Ok(()) };
        let Some(loss) = self.loss_in(key, attempts).await? else { return Ok(()) };
        // An attempt ends in one write, so it can name that write. Only this process repeats it.
        let write = BuildHasherDefault::<DefaultHasher>::new().hash_one(first) as i64;
        while let Some(current) = self.subscription(key).await? {
            if current.has_counted(write) {
                break;
            }
            let sum = ExpiredEvents::combine(current.expired_events(), Some(loss.clone()));
            let update = doc! {
                "$set": {EXPIRED: bson::serialize_to_bson(&sum)?},
                "$push": {EXPIRED_WRITES: {"$each": [write], "$slice": -REMEMBERED_WRITES}},
            };
            let guard = current.unchanged(&[EXPIRED])?;
            if self.update_subscription(key, guard, update).await?.is_some() {
                break;
            }
        }
        Ok(())
    }

    /// The expired members of the deliveries that these attempts ended.
    async fn loss_in(
        &self,
        key: &SubscriptionKey,
        attempts: &[(&EventId, &LockToken)],
    ) -> Result<Option<ExpiredEvents>> {
        let ours: HashSet<_> = attempts.iter().map(|(id, it)| (id.as_str(), it.as_str())).collect();
        let these = by_events(key, attempts.iter().map(|(id, _)| *id));
        let ended = merged(these, doc! {"expiredEventCount": {"$gt": 0}});
        let find = self.deliveries.find(ended).hint(DELIVERIES_BY_EVENT.hint());
        let find = find.projection(doc! {
            "eventId": 1, "expiredEventCount": 1, "eventCreatedAt": 1,
            "endedBy": {"$last": "$attempts.lockToken"},
        });
        let now = self.now();
        let losses = collect(find.await?, |delivery| {
            let attempt = (delivery.get_str("eventId").ok()?, delivery.get_str("endedBy").ok()?);
            let published = delivery.get_datetime("eventCreatedAt").unwrap_or(now);
            ours.contains(&attempt).then(|| ExpiredEvents {
                events: count_in(delivery, "expiredEventCount"),
                maybe_more: false,
                from: published,
                until: published,
                noticed_at: now,
            })
        });
        Ok(losses.await?.into_iter().fold(None, |sum, it| ExpiredEvents::combine(sum, Some(it))))
    }
}
