//! A success list is one finished delivery for many events, each of which succeeded at its first call.
//!
//! It has the shape of a batch, so Node and earlier releases take its events as done. It differs from
//! a batch in two ways: a replay may begin in the middle of it, and history shows each of its events.

use std::collections::HashMap;

use bson::{Bson, Document, RawDocument, RawDocumentBuf, doc};

use super::{
    AttemptRecord, HistoryQuery, Result, Store,
    deliveries::{DELIVERY_POSITION, event_id_of, event_ids_of},
    indexes::{BATCHES_BY_SEQUENCE, BY_ID},
    query::{by_key, collect, merged},
};
use crate::model::{Position, SubscriptionKey, new_uuid};

pub(super) const SUCCESS_LIST: &str = "successList";

/// The last four digits of a list's id are zero. In history, they count the list's events.
const SHARED_DIGITS: usize = 32;

pub(super) fn new_list_id() -> String {
    member_id(&new_uuid(), 0)
}

fn member_id(list: &str, index: usize) -> String {
    format!("{}{index:04x}", list.get(..SHARED_DIGITS).unwrap_or(list))
}

impl Store {
    /// Before a replay deletes the list that spans its target, this lists the earlier events anew. They
    /// would otherwise be taken for late commits. It may be repeated. Uses the index of batches.
    pub(super) async fn split_success_list(
        &self,
        key: &SubscriptionKey,
        target: &Position,
    ) -> Result<()> {
        let later = merged(by_key(key), DELIVERY_POSITION.between(target, None));
        let lists = merged(later, doc! {"eventIds": {"$exists": true}, SUCCESS_LIST: true});
        let find = self.deliveries.find(lists).hint(BATCHES_BY_SEQUENCE.hint());
        let first = find.sort(doc! {"eventSequence": 1}).limit(1).await?;
        let decode = |it: &RawDocument| {
            Some((event_ids_of(it, &event_id_of(it)?), Document::try_from(it).ok()?))
        };
        let Some((members, mut list)) = collect(first, decode).await?.pop() else { return Ok(()) };
        let mut kept = self.load_event_times(&members.iter().collect::<Vec<_>>()).await?;
        kept.retain(|event| event.position <= *target);
        kept.sort_by(|left, right| left.position.cmp(&right.position));
        let Some(last) = kept.last() else { return Ok(()) };
        let ids: Bson = kept.iter().map(|event| event.position.event_id.clone()).collect();
        list.extend(DELIVERY_POSITION.write(&last.position));
        // The id stays close to the old one, since history finds deliveries by the time in their ids.
        let id = member_id(list.get_str("_id")?, kept.len());
        list.extend(doc! {"_id": id, "eventIds": ids, "eventCreatedAt": last.created_at});
        match self.deliveries.insert_many(vec![RawDocumentBuf::try_from(&list)?], true).await {
            Err(error) if !error.is_duplicate_key() => Err(error),
            _ => Ok(()),
        }
    }

    /// Puts a record for each event in the place of a list's one record, until there are `limit`. The
    /// records come newest first, each with whether it is a list's. Uses the `_id` index.
    pub(super) async fn expand_success_lists(
        &self,
        records: impl Iterator<Item = (AttemptRecord, bool)>,
        query: &HistoryQuery,
        limit: usize,
    ) -> Result<Vec<AttemptRecord>> {
        let (mut needed, mut count) = (Vec::new(), 0);
        for (record, is_list) in records {
            // The cursor may lie in the first list, and then not all of its events count.
            let is_whole = is_list && !needed.is_empty() && query.event_id.is_none();
            count += record.event_count.filter(|_| is_whole).unwrap_or(1) as usize;
            needed.push((record, is_list));
            if count >= limit {
                break;
            }
        }
        let lists = needed.iter().filter(|(_, is_list)| *is_list);
        let ids: Vec<_> = lists.map(|(record, _)| record.delivery_id.as_str()).collect();
        let mut members = HashMap::new();
        if !ids.is_empty() {
            let find = self.deliveries.find(doc! {"_id": {"$in": ids}}).hint(BY_ID.hint());
            let decode = |it: &RawDocument| {
                Some((it.get_str("_id").ok()?.to_owned(), event_ids_of(it, &event_id_of(it)?)))
            };
            let find = find.projection(doc! {"eventId": 1, "eventIds": 1});
            members.extend(collect(find.await?, decode).await?);
        }
        let mut expanded = Vec::new();
        for (record, is_list) in needed {
            if !is_list {
                expanded.push(record);
                continue;
            }
            let events = members.remove(&record.delivery_id).unwrap_or_default();
            // The times are those of the first call's start and the last one's end.
            let duration_ms = record.duration_ms.filter(|_| events.len() == 1);
            let events = events.into_iter().enumerate().rev();
            let wanted = events
                .filter(|(_, event)| query.event_id.as_ref().is_none_or(|wanted| wanted == event))
                .map(|(index, event)| (member_id(&record.id, index), event))
                .filter(|(id, _)| query.cursor.as_ref().is_none_or(|cursor| id < cursor));
            expanded.extend(wanted.take(limit).map(|(id, event_id)| AttemptRecord {
                id,
                event_id,
                event_count: None,
                duration_ms,
                ..record.clone()
            }));
        }
        Ok(expanded)
    }
}
