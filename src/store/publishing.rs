//! Writing events.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use bson::{RawDocument, RawDocumentBuf, Timestamp, doc, raw::cstr, rawdoc};
use mongodb::{ClientSession, error::ErrorKind, options::ReadConcern};

use super::{
    Error, Result, Store,
    error::DUPLICATE_KEY,
    indexes::BY_ID,
    query::{any_of, collect},
};
use crate::model::{EventId, Invalid, MAX_EVENT_BYTES, NewEvent, check_name, json::field_name};

/// A valid event in the stored format.
#[derive(Debug, Clone)]
pub struct EventDocument {
    id: EventId,
    /// Shared, so that a clone is cheap.
    bytes: Arc<RawDocumentBuf>,
}

impl EventDocument {
    pub fn id(&self) -> &EventId {
        &self.id
    }

    pub fn size(&self) -> usize {
        self.bytes.as_bytes().len()
    }
}

impl Store {
    /// Checks an event and encodes it. With no retention it never expires.
    pub fn encode_event(
        &self,
        event: &NewEvent,
        publisher: Option<&str>,
        retention: Option<Duration>,
    ) -> Result<EventDocument, Invalid> {
        check_name("topic", &event.topic)?;
        check_name("id", event.id.as_str())?;
        let now = self.now();
        let mut bytes = rawdoc! {
            "_id": event.id.as_str(),
            "topic": event.topic.as_str(),
            // The server puts its own stamp in place of an empty one.
            "sequence": Timestamp { time: 0, increment: 0 },
            "createdAt": now,
        };
        if let Some(retention) = retention {
            bytes.append(cstr!("expiresAt"), now.saturating_add_duration(retention));
        }
        if let Some(publisher) = publisher {
            bytes.append(cstr!("publisher"), publisher);
        }
        if !event.headers.is_empty() {
            let mut headers = RawDocumentBuf::new();
            for (name, value) in &event.headers {
                headers.append(field_name("headers", name)?, value.as_str());
            }
            bytes.append(cstr!("headers"), headers);
        }
        bytes.append(cstr!("data"), &event.data);
        let size = bytes.as_bytes().len();
        let too_large = format_args!("the event is {size} bytes; the limit is {MAX_EVENT_BYTES}");
        Invalid::unless(size <= MAX_EVENT_BYTES, "data", too_large)?;
        Ok(EventDocument { id: event.id.clone(), bytes: Arc::new(bytes) })
    }

    /// Stores events in order, and answers for each whether it is new. One whose id is already
    /// stored in its topic is not. The outer error leaves open which events were stored.
    pub async fn insert_events(&self, events: &[EventDocument]) -> Result<Vec<Result<bool>>> {
        let collection = self.events.clone_with_type::<RawDocumentBuf>();
        let mut results = vec![Ok(true); events.len()];
        let mut waiting: VecDeque<_> = events.iter().zip(&mut results).collect();
        // An ordered insert stops at a refusal. Halving what follows keeps a run of them linear.
        let mut window = events.len();
        while !waiting.is_empty() {
            let mut sent: Vec<_> = waiting.drain(..window.min(waiting.len())).collect();
            let Err(error) = collection.insert_many(sent.iter().map(|(it, _)| &*it.bytes)).await
            else {
                window *= 2;
                continue;
            };
            let refusal = match &*error.kind {
                ErrorKind::InsertMany(failure) if failure.write_concern_error.is_none() => {
                    failure.write_errors.iter().flatten().next()
                }
                _ => None,
            };
            let Some(refusal) = refusal else { return Err(error.into()) };
            let mut unstored = sent.split_off(refusal.index);
            *unstored[0].1 = match refusal.code {
                DUPLICATE_KEY => Ok(false),
                code => Err(Error::WriteRefused { code, message: refusal.message.clone() }),
            };
            // One repeat suggests more, as when a file is published again.
            let topics = self.stored_topics(unstored.iter().map(|(it, _)| &it.id)).await?;
            for (index, (event, result)) in unstored.into_iter().enumerate().rev() {
                match topics.get(&event.id) {
                    Some(topic) if topic == event.bytes.get_str("topic")? => *result = Ok(false),
                    Some(_) => *result = Err(Error::EventIdTaken(event.id.clone())),
                    None if index > 0 => waiting.push_front((event, result)),
                    None => {}
                }
            }
            window = window.div_ceil(2);
        }
        Ok(results)
    }

    /// Of those of the events that a majority has. Uses the `_id` index.
    async fn stored_topics(
        &self,
        ids: impl Iterator<Item = &EventId>,
    ) -> Result<HashMap<EventId, String>> {
        /// With ids of the greatest length, the query stays below 16 MB.
        const MOST: usize = 10_000;
        let find = self.events.find(doc! {"_id": any_of(ids.take(MOST))}).hint(BY_ID.hint());
        let stored =
            find.projection(doc! {"topic": 1}).read_concern(ReadConcern::majority()).await?;
        let topic = |it: &RawDocument| {
            Some((it.get_str("_id").ok()?.into(), it.get_str("topic").unwrap_or_default().into()))
        };
        Ok(collect(stored, topic).await?.into_iter().collect())
    }

    /// Those of the events whose ids are stored with other data. Uses the `_id` index.
    pub async fn differing_repeats(&self, events: &[&EventDocument]) -> Result<Vec<EventId>> {
        let by_id: HashMap<_, _> = events.iter().map(|it| (it.id.as_str(), &it.bytes)).collect();
        let filter = doc! {"_id": any_of(events.iter().map(|it| &it.id))};
        let stored = self.events.find(filter).hint(BY_ID.hint()).projection(doc! {"data": 1});
        // As bytes, since NaN differs from itself.
        let data = |event: &RawDocument| Some(rawdoc! {"data": event.get("data").ok()??});
        collect(stored.await?, |stored| {
            let id = stored.get_str("_id").ok()?;
            (data(stored) != data(by_id.get(id)?)).then(|| id.into())
        })
        .await
    }

    /// Stores events as part of the caller's transaction. The driver's error is kept whole, with
    /// the labels that say whether to run the transaction again.
    pub async fn insert_events_in(
        &self,
        session: &mut ClientSession,
        events: &[EventDocument],
    ) -> mongodb::error::Result<()> {
        if !events.is_empty() {
            let collection = self.events.clone_with_type::<RawDocumentBuf>();
            collection.insert_many(events.iter().map(|it| &*it.bytes)).session(session).await?;
        }
        Ok(())
    }
}
