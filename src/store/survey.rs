//! Bounded reads for people: what is there, how fast it moves, and what is wrong with it.

use std::time::Duration;

use bson::{DateTime, Document, RawDocument, doc};

use super::{
    AttemptError, DeliveryStatus, IndexSet, Result, Store, Subscription,
    attempts::{events_held, expiry_of},
    deliveries::by_events,
    indexes::{BY_GROUP_AND_TOPIC, DELIVERIES_BY_EVENT, DELIVERIES_BY_STATUS, EVENTS_BY_POSITION},
    query::{by_key, collect, count_in, field, merged, text},
    take_over::real_deliveries,
};
use crate::model::{EventId, Position, SubscriptionKey};

/// Documents or index entries that one sample reads.
const SAMPLE: i64 = 1000;

/// An index of an older Node Pulse, which no current version uses.
pub(crate) struct ObsoleteIndex {
    pub collection: String,
    pub name: String,
    /// It orders the events that have no sequence.
    pub serves_legacy_events: bool,
}

/// Events per second since `start`, from the times of a sample of the newest.
fn rate(sample: &[(DateTime, u64)], start: DateTime, now: DateTime) -> f64 {
    let recent: Vec<_> = sample.iter().filter(|(time, _)| *time >= start).collect();
    let oldest = recent.iter().map(|(time, _)| *time).min();
    let start = oldest.filter(|_| recent.len() as i64 == SAMPLE).unwrap_or(start);
    let events: u64 = recent.iter().map(|(_, events)| events).sum();
    events as f64 / now.saturating_duration_since(start).as_secs_f64().max(0.001)
}

impl Store {
    /// The subscriptions of a group, a topic or both, in order; each with why it cannot be read,
    /// if so. Uses the unique index, with no hint so that it works where that is missing.
    pub async fn find_subscriptions(
        &self,
        group: Option<&str>,
        topic: Option<&str>,
    ) -> Result<Vec<(SubscriptionKey, Result<Subscription>)>> {
        let named = [("consumerGroup", group), ("topic", topic)].into_iter();
        let filter = named.filter_map(|(name, value)| Some((name.into(), value?.into()))).collect();
        let cursor = self.subscriptions.find(filter).sort(BY_GROUP_AND_TOPIC.pattern()).await?;
        collect(cursor, |document| {
            let name = |name| field(document, name).map(text).unwrap_or_default();
            let key = SubscriptionKey::new(name("consumerGroup"), name("topic"));
            Some((key, Subscription::decode(document.to_owned())))
        })
        .await
    }

    /// Events published per second. Uses the position index alone.
    pub(crate) async fn publish_rate(&self, topic: &str, window: Duration) -> Result<f64> {
        const MOST: u64 = 1_000_000;
        let now = self.now();
        let start = Position::before(now.saturating_add_millis(-(window.as_millis() as i64)));
        let recent = doc! {"topic": topic, "sequence": {"$gte": start.sequence}};
        let events = self.count(&self.events, recent, EVENTS_BY_POSITION, MOST).await?;
        Ok(events as f64 / now.saturating_duration_since(start.time()).as_secs_f64())
    }

    /// Reads from the deliveries of the newest events, by the status index.
    async fn sample_deliveries<T>(
        &self,
        key: &SubscriptionKey,
        (status, size): (DeliveryStatus, i64),
        fields: Document,
        decode: impl FnMut(&RawDocument) -> Option<T>,
    ) -> Result<Vec<T>> {
        let find = self
            .deliveries
            .find(merged(by_key(key), merged(doc! {"status": status}, real_deliveries())))
            .hint(DELIVERIES_BY_STATUS.hint())
            .sort(doc! {"eventSequence": -1})
            .projection(fields)
            .limit(size);
        collect(find.await?, decode).await
    }

    /// Events delivered per second, by Node consumers and ours alike.
    pub(crate) async fn delivery_rate(
        &self,
        key: &SubscriptionKey,
        window: Duration,
    ) -> Result<f64> {
        let (successes, fields) = (
            (DeliveryStatus::Success, SAMPLE),
            doc! {"endedAt": 1, "discardedAt": 1, "events": events_held()},
        );
        let ended = |it: &RawDocument| {
            let time =
                it.get_datetime("endedAt").ok().filter(|_| field(it, "discardedAt").is_none());
            Some((time?, count_in(it, "events")))
        };
        let sample = self.sample_deliveries(key, successes, fields, ended).await?;
        let now = self.now();
        Ok(rate(&sample, now.saturating_add_millis(-(window.as_millis() as i64)), now))
    }

    /// The latest failure among the newest dead letters and queued deliveries.
    pub(crate) async fn last_failure(
        &self,
        key: &SubscriptionKey,
    ) -> Result<Option<(DateTime, AttemptError)>> {
        let mut failures = Vec::new();
        for sample in [(DeliveryStatus::DeadLetter, 20), (DeliveryStatus::Pending, SAMPLE)] {
            let fields = doc! {"_id": 1, "last": {"$last": {"$cond": [{"$isArray": "$attempts"}, "$attempts", []]}}};
            let failure = |it: &RawDocument| {
                let last = it.get_document("last").ok()?;
                Some((last.get_datetime("endedAt").ok()?, AttemptError::of(last)?))
            };
            failures.extend(self.sample_deliveries(key, sample, fields, failure).await?);
        }
        Ok(failures.into_iter().max_by_key(|(time, _)| *time))
    }

    /// How long the newest finished delivery is kept, zero being for ever. `None` if none tells.
    pub(crate) async fn observed_history_retention(
        &self,
        key: &SubscriptionKey,
    ) -> Result<Option<Duration>> {
        let kept = |it: &RawDocument| {
            let ended = it.get_datetime("endedAt").ok()?;
            match field(it, "expiresAt") {
                None => Some((ended, Duration::ZERO)),
                Some(_) => Some((
                    ended,
                    expiry_of(it)?.saturating_duration_since(ended).max(Duration::from_millis(1)),
                )),
            }
        };
        let mut samples = Vec::new();
        for status in [DeliveryStatus::Success, DeliveryStatus::DeadLetter] {
            let fields = doc! {"endedAt": 1, "expiresAt": 1};
            samples.extend(self.sample_deliveries(key, (status, 5), fields, kept).await?);
        }
        Ok(samples.into_iter().max().map(|(_, retention)| retention))
    }

    /// How long the topic's newest event is kept, unless for ever.
    pub(crate) async fn observed_event_retention(&self, topic: &str) -> Result<Option<Duration>> {
        let event = self.newest_event_times(topic).await?.and_then(|it| it.event.ok());
        Ok(event.and_then(|it| Some(it.expires_at?.saturating_duration_since(it.created_at))))
    }

    /// A delivery's stored status, and whether it was discarded. Uses the unique index.
    pub(crate) async fn delivery_state(
        &self,
        key: &SubscriptionKey,
        id: &EventId,
    ) -> Result<Option<(String, bool)>> {
        let find = self.deliveries.find(by_events(key, [id])).hint(DELIVERIES_BY_EVENT.hint());
        let state = |it: &RawDocument| {
            Some((text(field(it, "status")?), field(it, "discardedAt").is_some()))
        };
        Ok(collect(find.await?, state).await?.pop())
    }

    pub(crate) async fn obsolete_indexes(&self) -> Result<Vec<ObsoleteIndex>> {
        let expected = self.inspect_indexes(IndexSet::Ordered).await?;
        let in_use = |name: &str| {
            let name = name.replace("_concurrent_", "_v2_");
            expected.iter().any(|index| index.name == name)
        };
        let mut obsolete = Vec::new();
        for collection in [&self.events, &self.subscriptions, &self.deliveries] {
            for index in self.list_indexes(collection).await? {
                let name = index.get_str("name").unwrap_or_default();
                if name.starts_with("pulse_") && !in_use(name) {
                    let keys = index.get_document("key")?.keys();
                    obsolete.push(ObsoleteIndex {
                        collection: collection.name().into(),
                        name: name.into(),
                        serves_legacy_events: keys.eq(super::legacy::LEGACY_EVENTS.0),
                    });
                }
            }
        }
        Ok(obsolete)
    }

    /// The old history collection's name, if it holds anything.
    pub(crate) async fn leftover_history(&self) -> Result<Option<String>> {
        let history = self.old_history();
        Ok(history.find_one(doc! {}).await?.map(|_| history.name().into()))
    }

    /// For each collection, the actions that the operator and workers need and this login lacks;
    /// then those on the cluster, which only a canary's load check needs. With no login MongoDB
    /// lists no privileges, and nothing is reported.
    pub(crate) async fn missing_privileges(
        &self,
    ) -> Result<(Vec<(String, Vec<&'static str>)>, Vec<&'static str>)> {
        const READ: [&str; 3] = ["find", "listIndexes", "createIndex"];
        const WRITE: [&str; 3] = ["insert", "update", "remove"];
        let status = self.command(doc! {"connectionStatus": 1, "showPrivileges": true}).await?;
        let login = status.get_document("authInfo")?;
        if login.get_array("authenticatedUsers")?.is_empty() {
            return Ok(Default::default());
        }
        let privileges = login.get_array("authenticatedUserPrivileges")?;
        let lacking = |needed: &[&'static str], covers: &dyn Fn(&Document) -> bool| -> Vec<_> {
            let held = privileges.iter().filter_map(|it| it.as_document()).filter(|it| {
                it.get_document("resource")
                    .is_ok_and(|it| it.contains_key("anyResource") || covers(it))
            });
            let held: Vec<_> = held
                .flat_map(|it| it.get_array("actions"))
                .flatten()
                .filter_map(|it| it.as_str())
                .collect();
            needed
                .iter()
                .copied()
                .filter(|it| !held.contains(it) && !held.contains(&"anyAction"))
                .collect()
        };
        let mut missing = Vec::new();
        let (all, published) = ([READ, WRITE].concat(), [&READ[..], &WRITE[..1]].concat());
        for (collection, needed) in [
            (&self.events, &published),
            (&self.subscriptions, &all),
            (&self.deliveries, &all),
            (&self.workers, &all),
        ] {
            let names = |resource: &Document, part, name| {
                resource.get_str(part).is_ok_and(|it| it.is_empty() || it == name)
            };
            let actions = lacking(needed, &|it| {
                names(it, "db", self.database_name()) && names(it, "collection", collection.name())
            });
            if !actions.is_empty() {
                missing.push((collection.name().into(), actions));
            }
        }
        Ok((
            missing,
            lacking(&["serverStatus", "replSetGetStatus", "inprog"], &|it| {
                it.contains_key("cluster")
            }),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_sample_gives_the_rate_of_the_time_that_it_covers() {
        let at = DateTime::from_millis;
        let slow = [(at(50_000), 100), (at(30_000), 20), (at(-1), 500)];
        assert_eq!(rate(&slow, at(0), at(60_000)), 2.0);
        let fast: Vec<_> = (0..SAMPLE).map(|index| (at(59_500 + index / 2), 1)).collect();
        assert_eq!(rate(&fast, at(0), at(60_000)), 2000.0);
    }
}
