//! Reading events. Reads by position see only what a majority has, so nothing is delivered that a
//! failover could take back.

use std::collections::{HashMap, HashSet};

use bson::{Bson, DateTime, Document, RawBson, RawBsonRef, RawDocument, doc, oid::ObjectId};
use mongodb::options::ReadConcern;

use super::{
    Result, Store,
    collection::{Cursor, Find},
    indexes::{BY_ID, EVENTS_BY_POSITION},
    query::{PositionFields, collect, count_in, event_id, field, merged, text},
};
use crate::model::{
    Event, EventId, HeadKey, NewDelivery, Ordering, OrderingKey, Position, SubscriptionKey,
    json::Plain,
};

pub(super) const EVENT_POSITION: PositionFields = PositionFields("sequence", "_id");

/// A read of whole events stops once it holds this much.
pub(crate) const READ_BUDGET_BYTES: usize = 8 << 20;

/// An event as discovery and claims read it.
#[derive(Debug)]
pub(crate) struct StoredEvent {
    pub position: Position,
    pub created_at: DateTime,
    pub size: usize,
    /// Why it cannot be delivered, if so. Without its data unless that was asked for.
    pub event: Result<Event, String>,
    /// Its ordering key, if that was asked for.
    pub key: Option<HeadKey>,
}

impl StoredEvent {
    fn decode(document: &RawDocument) -> Self {
        let position = EVENT_POSITION.read(document).unwrap_or_else(|| Position {
            event_id: field(document, "_id").map_or_else(|| "".into(), event_id),
            ..Position::start()
        });
        let created_at = document.get_datetime("createdAt").unwrap_or(position.time());
        let event = decode_event(document, position.event_id.clone(), created_at);
        let (size, event) = (document.as_bytes().len(), event.map_err(|error| error.to_string()));
        Self { position, created_at, size, event, key: None }
    }

    /// A pending delivery of this event alone.
    pub fn delivery(&self, due: DateTime) -> NewDelivery {
        NewDelivery {
            head_key: self.key.clone(),
            events_expire_at: self.event.as_ref().ok().and_then(|event| event.expires_at),
            ..NewDelivery::single(self.position.clone(), self.created_at, due)
        }
    }
}

fn blank_event(id: EventId, created_at: DateTime) -> Event {
    let (topic, headers) = Default::default();
    Event { id, topic, data: RawBson::Null, publisher: None, headers, created_at, expires_at: None }
}

/// Lenient about all but the data: an odd header is no reason to withhold an event.
fn decode_event(
    document: &RawDocument,
    id: EventId,
    created_at: DateTime,
) -> bson::error::Result<Event> {
    let mut event = blank_event(id, created_at);
    for element in document {
        let (name, value) = element?;
        match (name.as_str(), value) {
            ("topic", RawBsonRef::String(topic)) => event.topic = topic.into(),
            ("data", data) => event.data = data.into(),
            ("publisher", RawBsonRef::String(group)) => event.publisher = Some(group.into()),
            ("expiresAt", RawBsonRef::DateTime(time)) => event.expires_at = Some(time),
            ("headers", RawBsonRef::Document(headers)) => {
                for header in headers {
                    let (name, value) = header?;
                    if value != RawBsonRef::Null {
                        event.headers.insert(name.as_str().into(), text(value));
                    }
                }
            }
            _ => {}
        }
    }
    Ok(event)
}

fn shown(document: &RawDocument) -> (Event, Option<Position>) {
    let StoredEvent { position, created_at, event, .. } = StoredEvent::decode(document);
    let printable = event.and_then(|event| {
        let written = serde_json::to_writer(std::io::sink(), &Plain(event.payload(None)));
        written.map(|()| event).map_err(|error| error.to_string())
    });
    let event = printable.unwrap_or_else(|cause| Event {
        topic: document.get_str("topic").unwrap_or_default().into(),
        data: format!("(it cannot be read: {cause})").into(),
        ..blank_event(position.event_id.clone(), created_at)
    });
    (event, Some(position).filter(|position| !position.is_start()))
}

fn without_data() -> Document {
    doc! {"sequence": 1, "createdAt": 1, "expiresAt": 1}
}

/// A driver gives an ObjectId to an event inserted without an id. We know it by its hex.
pub(super) fn with_ids(ids: &[&EventId]) -> Document {
    let objects = ids.iter().filter_map(|id| ObjectId::parse_str(id.as_str()).ok());
    let stored = ids.iter().map(|id| id.as_str().into()).chain(objects.map(Bson::from));
    doc! {"_id": {"$in": stored.collect::<Bson>()}}
}

pub(crate) struct Loaded {
    pub events: Vec<StoredEvent>,
    /// False if the read stopped at its budget, so that an absent event may yet exist.
    pub complete: bool,
}

/// Asks for events with their data.
#[derive(Clone, Copy)]
pub(crate) struct WithData<'a> {
    /// The read keeps no further event once it has this many bytes.
    pub budget: usize,
    pub keys: Option<&'a Ordering>,
}

async fn read_within(mut cursor: Cursor, budget: usize, keys: Option<&Ordering>) -> Result<Loaded> {
    let (mut events, mut bytes) = (Vec::new(), 0);
    while bytes < budget && cursor.advance().await? {
        let mut event = StoredEvent::decode(cursor.current());
        event.key = keys.map(|it| it.key_of(&event.position.event_id, cursor.current()));
        bytes += event.size;
        events.push(event);
    }
    Ok(Loaded { events, complete: bytes < budget })
}

impl Store {
    fn find_events_in_order(&self, filter: Document, limit: usize) -> Find {
        self.events
            .find(filter)
            .hint(EVENTS_BY_POSITION.hint())
            .sort(EVENT_POSITION.ascending())
            .limit(limit as i64)
            .batch_size(limit as u32 + 1)
            .read_concern(ReadConcern::majority())
    }

    /// The next events of a topic, in order. Uses the position index.
    pub(crate) async fn read_page(
        &self,
        topic: &str,
        after: &Position,
        through: Option<&Position>,
        limit: usize,
        data: Option<WithData<'_>>,
    ) -> Result<Loaded> {
        let filter = merged(doc! {"topic": topic}, EVENT_POSITION.between(after, through));
        let mut find = self.find_events_in_order(filter, limit);
        if data.is_none() {
            find = find.projection(without_data());
        }
        let (budget, keys) = data.map_or((READ_BUDGET_BYTES, None), |it| (it.budget, it.keys));
        read_within(find.await?, budget, keys).await
    }

    /// Positions alone, read from the position index without touching a document.
    pub(crate) async fn read_positions(
        &self,
        topic: &str,
        after: &Position,
        through: &Position,
        limit: usize,
    ) -> Result<Vec<Position>> {
        let cursor = self.find_positions(topic, after, through, limit).await?;
        collect(cursor, |document| EVENT_POSITION.read(document)).await
    }

    pub(super) fn find_positions(
        &self,
        topic: &str,
        after: &Position,
        through: &Position,
        limit: usize,
    ) -> Find {
        // MongoDB fetches each document for an `$or`, unless that is the whole filter.
        let ranges = EVENT_POSITION.ranges(after, through).into_iter();
        let ranges: Vec<_> = ranges.map(|range| merged(doc! {"topic": topic}, range)).collect();
        self.find_events_in_order(doc! {"$or": ranges}, limit).projection(doc! {"sequence": 1})
    }

    /// `None` if there are no more than `skip` events between the two positions.
    pub(crate) async fn position_after_skipping(
        &self,
        topic: &str,
        after: &Position,
        through: &Position,
        skip: u64,
    ) -> Result<Option<Position>> {
        let cursor = self.find_positions(topic, after, through, 1).skip(skip).await?;
        Ok(collect(cursor, |document| EVENT_POSITION.read(document)).await?.pop())
    }

    fn find_newest(&self, topic: &str) -> Find {
        self.events
            .find(doc! {"topic": topic, "sequence": {"$gte": Position::start().sequence}})
            .hint(EVENTS_BY_POSITION.hint())
            .sort(doc! {"sequence": -1, "_id": -1})
            .limit(1)
            .read_concern(ReadConcern::majority())
    }

    /// The newest event's position, from the position index.
    pub async fn newest_position(&self, topic: &str) -> Result<Option<Position>> {
        let cursor = self.find_newest(topic).projection(doc! {"sequence": 1}).await?;
        Ok(collect(cursor, |document| EVENT_POSITION.read(document)).await?.pop())
    }

    /// The newest event, without its data.
    pub(super) async fn newest_event_times(&self, topic: &str) -> Result<Option<StoredEvent>> {
        let cursor = self.find_newest(topic).projection(without_data()).await?;
        Ok(collect(cursor, |document| Some(StoredEvent::decode(document))).await?.pop())
    }

    fn find_events_by_id(&self, ids: &[&EventId]) -> Find {
        self.events.find(with_ids(ids)).hint(BY_ID.hint()).batch_size(ids.len() as u32 + 1)
    }

    /// Whole events by id, in no order: as many as fit the budget of bytes. One that has
    /// expired is read from the copy that this subscription keeps for a dead letter, if it has one.
    pub(crate) async fn load_events(
        &self,
        key: &SubscriptionKey,
        ids: &[&EventId],
        budget: usize,
    ) -> Result<Loaded> {
        let mut loaded = read_within(self.find_events_by_id(ids).await?, budget, None).await?;
        if loaded.complete && loaded.events.len() < ids.len() {
            let found: HashSet<_> = loaded.events.iter().map(|it| &it.position.event_id).collect();
            let gone: Vec<_> = ids.iter().copied().filter(|id| !found.contains(id)).collect();
            let room = budget - loaded.events.iter().map(|event| event.size).sum::<usize>();
            let copies = read_within(self.find_copies(key, &gone).await?, room, None).await?;
            loaded.events.extend(copies.events);
            loaded.complete = copies.complete;
        }
        Ok(loaded)
    }

    /// An event to show, and its position if it has a sequence. In place of data that cannot be read,
    /// it has a text that says why.
    pub(crate) async fn event(&self, id: &EventId) -> Result<Option<(Event, Option<Position>)>> {
        Ok(collect(self.find_events_by_id(&[id]).await?, |it| Some(shown(it))).await?.pop())
    }

    /// The same, or else the copy that this subscription keeps for a dead letter.
    pub(crate) async fn event_or_copy(
        &self,
        key: &SubscriptionKey,
        id: &EventId,
    ) -> Result<Option<(Event, Option<Position>)>> {
        match self.event(id).await? {
            None => {
                Ok(collect(self.find_copies(key, &[id]).await?, |it| Some(shown(it))).await?.pop())
            }
            stored => Ok(stored),
        }
    }

    /// When each of these events was made and expires, and its size, without its data.
    pub(crate) async fn load_event_times(&self, ids: &[&EventId]) -> Result<Vec<StoredEvent>> {
        let times =
            doc! {"sequence": 1, "createdAt": 1, "expiresAt": 1, "size": {"$bsonSize": "$$ROOT"}};
        collect(self.find_events_by_id(ids).projection(times).await?, |document| {
            Some(StoredEvent {
                size: count_in(document, "size") as usize,
                ..StoredEvent::decode(document)
            })
        })
        .await
    }

    /// The ordering key of each of these events that has one.
    pub(crate) async fn load_ordering_keys(
        &self,
        ids: &[&EventId],
        key: &OrderingKey,
    ) -> Result<HashMap<EventId, HeadKey>> {
        // A projection reads `$` and array indexes in its own way, so it gets plain names only.
        let plain = |name: &&str| !name.starts_with(|c: char| c == '$' || c.is_ascii_digit());
        let path = match key {
            OrderingKey::Header(_) => vec!["headers"],
            OrderingKey::Data(path) => {
                ["data"].into_iter().chain(path.split('.').take_while(plain)).collect()
            }
        };
        let cursor = self.find_events_by_id(ids).projection(doc! {path.join("."): 1}).await?;
        let keys = collect(cursor, |it| Some((event_id(field(it, "_id")?), key.read(it)?))).await?;
        Ok(keys.into_iter().collect())
    }
}
