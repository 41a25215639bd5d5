//! Writing events.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use bson::{Bson, RawDocument, RawDocumentBuf, Timestamp, doc, raw::cstr, rawdoc};
use mongodb::{ClientSession, options::ReadConcern};

use super::{
    Error, Result, Store,
    connection::guarantees,
    error::DUPLICATE_KEY,
    indexes::BY_ID,
    query::{any_of, collect},
};
use crate::model::{
    EventId, Invalid, MAX_EVENT_BYTES, NewEvent, check_headers, check_name, json::field_name,
};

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

    /// `other` has the same id. To pass over an event that differs from it would lose the event.
    fn repeats(&self, other: &RawDocument) -> Result<()> {
        let both = |name| [&**self.bytes, other].map(|event| event.get(name).ok().flatten());
        let ([topic, other_topic], data) = (both("topic"), both("data"));
        if topic != other_topic {
            return Err(Error::EventIdTaken(self.id.clone()));
        }
        // By bytes, in which NaN equals itself, or else by value, in which keys have no order.
        let [bytes, other_bytes] = data.map(|data| data.map(|data| rawdoc! {"": data}));
        let value = |index: usize| Bson::try_from(data[index]?).ok();
        if bytes == other_bytes || value(0).is_some_and(|own| Some(own) == value(1)) {
            Ok(())
        } else {
            Err(Error::EventIdReused(self.id.clone()))
        }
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
        check_headers(&event.headers)?;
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

    /// Stores events in order, and answers for each whether it is new. One that is already stored,
    /// with the same id, topic and data, is not. The outer error leaves open which events were stored.
    pub async fn insert_events(&self, events: &[EventDocument]) -> Result<Vec<Result<bool>>> {
        self.require_stamps().await?;
        let mut results = vec![Ok(true); events.len()];
        let mut waiting: VecDeque<_> = events.iter().zip(&mut results).collect();
        // An ordered insert stops at a refusal. Halving what follows keeps a run of them linear.
        let mut window = events.len();
        while !waiting.is_empty() {
            let mut sent: Vec<_> = waiting.drain(..window.min(waiting.len())).collect();
            let documents = sent.iter().map(|(event, _)| event.bytes.clone()).collect();
            let Err(error) = self.events.insert_many(documents, true).await else {
                window *= 2;
                continue;
            };
            let Some([refusal, ..]) = error.refused_documents() else { return Err(error) };
            let mut unstored = sent.split_off(refusal.index);
            *unstored[0].1 = match refusal.code {
                DUPLICATE_KEY => Ok(false),
                code => Err(Error::WriteRefused { code, message: refusal.message.clone() }),
            };
            // One repeat suggests more, as when a file is published again.
            let suspects: Vec<_> = unstored.iter().map(|(event, _)| *event).collect();
            let stored = self.compare_with_stored(&suspects).await?;
            for (index, ((event, result), stored)) in
                unstored.into_iter().zip(stored).enumerate().rev()
            {
                match stored {
                    Some(repeats) => *result = repeats.map(|()| false),
                    None if index > 0 => waiting.push_front((event, result)),
                    None => {}
                }
            }
            window = window.div_ceil(2);
        }
        Ok(results)
    }

    /// For each event whose id a majority has stored, whether it repeats that event. Uses the
    /// `_id` index.
    async fn compare_with_stored(
        &self,
        events: &[&EventDocument],
    ) -> Result<Vec<Option<Result<()>>>> {
        /// With ids of the greatest length, the query stays below 16 MB.
        const MOST: usize = 10_000;
        let (asked, mut places) = (&events[..events.len().min(MOST)], HashMap::<_, Vec<_>>::new());
        for (place, event) in asked.iter().enumerate() {
            places.entry(event.id.as_str()).or_default().push(place);
        }
        let find = self.events.find(doc! {"_id": any_of(asked.iter().map(|it| &it.id))});
        let find = find.hint(BY_ID.hint()).projection(doc! {"topic": 1, "data": 1});
        let mut verdicts = vec![None; events.len()];
        collect(find.read_concern(ReadConcern::majority()).await?, |stored| {
            for &place in places.get(stored.get_str("_id").ok()?)? {
                verdicts[place] = Some(events[place].repeats(stored));
            }
            Some(())
        })
        .await?;
        Ok(verdicts)
    }

    /// The place of the first event whose id belongs to another, stored or among these.
    pub async fn first_reused_id(&self, events: &[EventDocument]) -> Result<Option<usize>> {
        let stored = self.compare_with_stored(&Vec::from_iter(events)).await?;
        let mut firsts = HashMap::new();
        Ok(events.iter().zip(stored).position(|(event, stored)| {
            let first = firsts.entry(&event.id).or_insert(event);
            stored.unwrap_or_else(|| event.repeats(&first.bytes)).is_err()
        }))
    }

    /// Stores events as part of the caller's transaction. The driver's error is kept whole, with
    /// the labels that say whether to run the transaction again.
    pub async fn insert_events_in(
        &self,
        session: &mut ClientSession,
        events: &[EventDocument],
    ) -> Result<()> {
        self.require_stamps().await?;
        if !events.is_empty() {
            let database =
                session.client().database_with_options(self.database_name(), guarantees());
            let collection = database.collection::<RawDocumentBuf>(self.events.name());
            let insert = collection.insert_many(events.iter().map(|it| &*it.bytes));
            insert.session(session).await.map_err(Error::Mongo)?;
        }
        Ok(())
    }
}
