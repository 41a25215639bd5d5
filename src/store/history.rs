//! Attempts, read from the deliveries that hold them.
//!
//! No index orders attempts, since one would tax every delivery. A search therefore reads a bounded
//! number of deliveries: all that can match where they are few, and else the newest.

use std::collections::BTreeMap;

use bson::{DateTime, Document, RawDocument, doc};

use super::{
    DeliveryStatus::{self, Pending, Processing},
    Result, Store,
    attempts::{AttemptRecord, AttemptStatus, LockState, is_list},
    indexes::{BY_ID, DELIVERIES_BY_EVENT, DELIVERIES_BY_STATUS},
    query::{Keys, by_key, collect, merged},
    take_over::real_deliveries,
};
use crate::model::{EventId, Invalid, Position, SubscriptionKey};

/// Deliveries read through the status index in one search, and again through `_id` if that many
/// were not enough.
pub const HISTORY_BUDGET: u64 = 25_000;
pub const MAX_HISTORY_LIMIT: u32 = 500;
/// How far the clock that made an attempt's id may be behind the server's.
const CLOCK_SLACK_MS: i64 = 300_000;

/// Every filter that is set must match.
#[derive(Debug, Clone, Default)]
pub struct HistoryQuery {
    pub topic: Option<String>,
    /// Also matches the batch that holds the event.
    pub event_id: Option<EventId>,
    pub consumer_group: Option<String>,
    pub status: Option<AttemptStatus>,
    /// Implies the status `Pending`.
    pub lock_state: Option<LockState>,
    /// Inclusive, on the attempt's `created_at`.
    pub from: Option<DateTime>,
    pub to: Option<DateTime>,
    /// The `next_cursor` of the page before.
    pub cursor: Option<String>,
    /// From 1 to 500; 100 if not set.
    pub limit: Option<u32>,
}

/// Attempts, newest first.
#[derive(Debug, Clone, Default, PartialEq, serde::Serialize)]
#[serde(rename_all = "camelCase")]
pub struct HistoryPage {
    pub records: Vec<AttemptRecord>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_cursor: Option<String>,
    /// Too many deliveries could match, so attempts of the older ones may be missing. A cursor or
    /// `to` moves the search back, and more filters narrow it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub partial: bool,
}

/// Deliveries to take records from: the stages that choose them, and the index for those.
struct Source(Vec<Document>, Keys);

impl HistoryQuery {
    fn delivery_statuses(&self) -> &'static [DeliveryStatus] {
        match (self.lock_state, self.status) {
            (Some(LockState::Queued), _) => &[Pending],
            (Some(_), _) => &[Processing],
            (None, Some(AttemptStatus::Pending)) => &[Pending, Processing],
            (None, Some(AttemptStatus::Success)) => &[DeliveryStatus::Success],
            (None, Some(AttemptStatus::Error) | None) => &DeliveryStatus::ALL,
        }
    }

    fn delivery_filter(&self) -> Document {
        let mut filter = doc! {"status": {"$in": self.delivery_statuses()}};
        filter.extend(self.topic.iter().map(|it| ("topic".into(), it.into())));
        filter.extend(self.consumer_group.iter().map(|it| ("consumerGroup".into(), it.into())));
        if (self.lock_state, self.status) == (None, Some(AttemptStatus::Error)) {
            filter.insert("attempts.status", "error");
        }
        filter
    }

    fn record_filter(&self, now: DateTime) -> Document {
        let state = match (self.lock_state, self.status) {
            (Some(LockState::Queued), _) => doc! {"status": "pending", "lockedUntil": null},
            (Some(LockState::Active), _) => doc! {"status": "pending", "lockedUntil": {"$gt": now}},
            (Some(LockState::Expired), _) => {
                doc! {"status": "pending", "lockedUntil": {"$lte": now}}
            }
            (None, Some(status)) => doc! {"status": status.as_str()},
            (None, None) => doc! {},
        };
        let mut all = vec![state, doc! {"_id": {"$type": "string"}}];
        all.extend(self.cursor.iter().map(|cursor| doc! {"_id": {"$lt": cursor}}));
        all.extend(self.from.map(|from| doc! {"createdAt": {"$gte": from}}));
        all.extend(self.to.map(|to| doc! {"createdAt": {"$lte": to}}));
        doc! {"$and": all}
    }

    /// A UUIDv7 above those of the deliveries that matter: each is made before its attempts.
    fn ceiling(&self) -> Option<String> {
        let after_to = self.to.map(|to| {
            let millis = to.timestamp_millis().saturating_add(1000).clamp(0, (1 << 48) - 1);
            format!("{:08x}-{:04x}", millis >> 16, millis & 0xffff)
        });
        self.cursor.iter().cloned().chain(after_to).min()
    }
}

pub(super) fn time_of_uuid(id: &str) -> Option<DateTime> {
    i64::from_str_radix(&id.get(..13)?.replace('-', ""), 16).ok().map(DateTime::from_millis)
}

impl Store {
    pub async fn history(&self, query: &HistoryQuery) -> Result<HistoryPage> {
        let limit = query.limit.unwrap_or(100);
        let bounds = format!("must be from 1 to {MAX_HISTORY_LIMIT}");
        Invalid::unless((1..=MAX_HISTORY_LIMIT).contains(&limit), "limit", bounds)?;
        let is_an_id = query.cursor.as_deref().is_none_or(|it| uuid::Uuid::try_parse(it).is_ok());
        Invalid::unless(is_an_id, "cursor", "must be the one that the page before gave")?;
        let (sources, partial) = match &query.event_id {
            Some(id) => (self.sources_of_event(query, id).await?, false),
            None => self.sources_within_budget(query).await?,
        };
        let (now, limit) = (self.now(), limit as usize);
        let mut newest = BTreeMap::new();
        for Source(mut stages, index) in sources {
            stages.push(doc! {"$match": query.delivery_filter()});
            stages.extend(AttemptRecord::stages());
            stages.push(doc! {"$match": query.record_filter(now)});
            stages.extend([doc! {"$sort": {"_id": -1}}, doc! {"$limit": limit as i64 + 1}]);
            let cursor = self.deliveries.aggregate(stages).hint(index.hint()).await?;
            let decode = |it: &RawDocument| Some((AttemptRecord::decode(it, now)?, is_list(it)));
            for (record, is_list) in collect(cursor, decode).await? {
                newest.insert(record.id.clone(), (record, is_list));
                if newest.len() > limit + 1 {
                    newest.pop_first();
                }
            }
        }
        let mut records =
            self.expand_success_lists(newest.into_values().rev(), query, limit + 1).await?;
        let more = records.len() > limit;
        records.truncate(limit);
        let next_cursor = records.last().filter(|_| more).map(|last| last.id.clone());
        Ok(HistoryPage { records, next_cursor, partial })
    }

    /// The pairs that have deliveries, with or without a subscription document. MongoDB skips
    /// through the status index for these.
    pub(super) async fn keys_with_deliveries(
        &self,
        group: Option<&str>,
        topic: Option<&str>,
    ) -> Result<Vec<SubscriptionKey>> {
        let distinct = async |name: &'static str,
                              given: Option<&str>,
                              filter|
               -> Result<Vec<String>> {
            if let Some(given) = given {
                return Ok(vec![given.into()]);
            }
            let values =
                self.deliveries.call(|it| async move { it.distinct(name, filter).await }).await?;
            Ok(values.iter().filter_map(|value| value.as_str().map(Into::into)).collect())
        };
        let mut keys = Vec::new();
        for group in distinct("consumerGroup", group, doc! {}).await? {
            let topics = distinct("topic", topic, doc! {"consumerGroup": &group}).await?;
            keys.extend(topics.into_iter().map(|topic| SubscriptionKey::new(&group, topic)));
        }
        Ok(keys)
    }

    /// Shares the budget among subscriptions and statuses, so that a few dead letters are read in
    /// full beside a million successes. True if some deliveries are left out.
    async fn sources_within_budget(&self, query: &HistoryQuery) -> Result<(Vec<Source>, bool)> {
        let ceiling = query.ceiling();
        let published_by = ceiling.as_deref().and_then(time_of_uuid);
        let mut slices = Vec::new();
        let (group, topic) = (query.consumer_group.as_deref(), query.topic.as_deref());
        for key in self.keys_with_deliveries(group, topic).await? {
            for status in query.delivery_statuses() {
                let filter = merged(by_key(&key), doc! {"status": status});
                let most = HISTORY_BUDGET + 1;
                match self
                    .count(&self.deliveries, filter.clone(), DELIVERIES_BY_STATUS, most)
                    .await?
                {
                    0 => {}
                    count => slices.push((count, filter)),
                }
            }
        }
        slices.sort_by_key(|(count, _)| *count);
        let (mut sources, mut budget, mut partial) = (Vec::new(), HISTORY_BUDGET, false);
        let shares = (1..=slices.len() as u64).rev();
        for ((count, mut filter), sharers) in slices.into_iter().zip(shares) {
            let share = count.min(budget / sharers).max(1);
            budget = budget.saturating_sub(share);
            partial |= share < count;
            if let Some(time) = published_by.filter(|_| share < count) {
                let last = Position::before(time.saturating_add_millis(CLOCK_SLACK_MS));
                filter.insert("eventSequence", doc! {"$lte": last.sequence});
            }
            // One that is read whole may have grown since it was counted.
            let stages =
                newest(filter, "eventSequence", if share < count { share } else { HISTORY_BUDGET });
            sources.push(Source(stages, DELIVERIES_BY_STATUS));
        }
        if partial {
            let filter = ceiling.map_or_else(Document::new, |id| doc! {"_id": {"$lt": id}});
            sources.push(Source(newest(filter, "_id", HISTORY_BUDGET), BY_ID));
        }
        Ok((sources, partial))
    }

    async fn sources_of_event(&self, query: &HistoryQuery, id: &EventId) -> Result<Vec<Source>> {
        let event = match (&query.consumer_group, &query.topic) {
            (Some(group), Some(topic)) => {
                self.event_or_copy(&SubscriptionKey::new(group, topic), id).await?
            }
            _ => self.event(id).await?,
        };
        let topic = query.topic.as_deref().or(event.as_ref().map(|(event, _)| &*event.topic));
        let mut sources = Vec::new();
        for key in self.keys_with_deliveries(query.consumer_group.as_deref(), topic).await? {
            let position = event.as_ref().and_then(|(_, position)| position.as_ref());
            if let Some(holder) = self.delivery_holding(&key, id, position).await? {
                let filter = merged(by_key(&key), doc! {"eventId": holder});
                sources.push(Source(vec![doc! {"$match": filter}], DELIVERIES_BY_EVENT));
            }
        }
        Ok(sources)
    }

    /// The `eventId` of the delivery that holds an event: its own, or the last of a batch or a list. Uses the
    /// unique index, then the status index, since a database of Node's has none for batches.
    pub(crate) async fn delivery_holding(
        &self,
        key: &SubscriptionKey,
        id: &EventId,
        position: Option<&Position>,
    ) -> Result<Option<EventId>> {
        // A delivery from before the event is that of an expired event with the same id.
        let from = position.map_or(Position::start().sequence, |it| it.sequence);
        let own = doc! {"eventId": id, "eventSequence": {"$not": {"$lt": from}}};
        let own = merged(by_key(key), own);
        if self.count(&self.deliveries, own, DELIVERIES_BY_EVENT, 1).await? > 0 {
            return Ok(Some(id.clone()));
        }
        let mut later =
            merged(by_key(key), doc! {"status": {"$in": DeliveryStatus::ALL.as_slice()}});
        later
            .extend(position.map(|it| ("eventSequence".into(), doc! {"$gte": it.sequence}.into())));
        let stages = [
            doc! {"$match": later},
            doc! {"$sort": {"eventSequence": 1}},
            doc! {"$limit": HISTORY_BUDGET as i64 / 10},
            doc! {"$match": merged(doc! {"eventIds": id}, real_deliveries())},
            doc! {"$limit": 1},
            doc! {"$project": {"eventId": 1}},
        ];
        let cursor = self.deliveries.aggregate(stages).hint(DELIVERIES_BY_STATUS.hint()).await?;
        Ok(collect(cursor, super::deliveries::event_id_of).await?.pop())
    }
}

fn newest(filter: Document, by: &str, limit: u64) -> Vec<Document> {
    vec![doc! {"$match": filter}, doc! {"$sort": {by: -1}}, doc! {"$limit": limit as i64}]
}
