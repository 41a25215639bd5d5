//! Pieces that the queries share.

use std::collections::BTreeSet;

use bson::{
    Bson, Document, RawArrayBuf, RawBsonRef, RawDocument, RawDocumentBuf, doc, oid::ObjectId,
    rawdoc,
};
use mongodb::options::{Hint, WriteConcern};

use super::{
    Collection, Error, Result, Store,
    collection::Cursor,
    connection::{guarantees, majority},
    error::DUPLICATE_KEY,
    link::{CALL_DEADLINE, LONG_CALL_DEADLINE},
};
use crate::model::{EventId, Position, SubscriptionKey};

/// An index's key pattern. Hints use it, since older installations name some indexes differently.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Keys(pub &'static [&'static str]);

impl Keys {
    pub(super) fn pattern(self) -> Document {
        self.0.iter().map(|key| (key.to_string(), Bson::Int32(1))).collect()
    }

    pub(super) fn hint(self) -> Hint {
        Hint::Keys(self.pattern())
    }
}

pub(super) fn by_key(key: &SubscriptionKey) -> Document {
    doc! {"consumerGroup": &key.consumer_group, "topic": &key.topic}
}

/// The subscription that a document belongs to.
pub(super) fn key_of(document: &RawDocument) -> Option<SubscriptionKey> {
    let name = |field| document.get_str(field).ok();
    Some(SubscriptionKey::new(name("consumerGroup")?, name("topic")?))
}

/// Matches all of these subscriptions, and also other pairs of their groups and topics.
pub(super) fn by_keys<'a>(keys: impl IntoIterator<Item = &'a SubscriptionKey>) -> Document {
    let (groups, topics): (BTreeSet<_>, BTreeSet<_>) =
        keys.into_iter().map(|key| (&key.consumer_group, &key.topic)).unzip();
    doc! {"consumerGroup": {"$in": Vec::from_iter(groups)}, "topic": {"$in": Vec::from_iter(topics)}}
}

pub(super) fn merged(mut document: Document, more: Document) -> Document {
    document.extend(more);
    document
}

pub(super) fn any_of<'a>(ids: impl IntoIterator<Item = &'a EventId>) -> Document {
    doc! {"$in": ids.into_iter().map(EventId::as_str).collect::<Vec<_>>()}
}

/// A string never compares with the id that a driver gives to an event without one.
const LEAST_OBJECT_ID: ObjectId = ObjectId::from_bytes([0; 12]);

/// The names that a collection gives to a position's two fields.
#[derive(Clone, Copy)]
pub(super) struct PositionFields(pub &'static str, pub &'static str);

impl PositionFields {
    /// Matches the positions after `after`, up to and including `through`.
    pub(super) fn between(self, after: &Position, through: Option<&Position>) -> Document {
        let Self(sequence, id) = self;
        let mut range = doc! {"$gte": after.sequence};
        let mut ties = vec![doc! {"$or": [
            {sequence: {"$gt": after.sequence}}, {id: {"$gt": &after.event_id}},
        ]}];
        if let Some(through) = through {
            range.insert("$lte", through.sequence);
            ties.push(doc! {"$or": [
                {sequence: {"$lt": through.sequence}}, {id: {"$lte": &through.event_id}},
                {id: {"$gte": LEAST_OBJECT_ID}},
            ]});
        }
        doc! {sequence: range, "$and": ties}
    }

    /// The same positions, as separate ranges of an index.
    pub(super) fn ranges(self, after: &Position, through: &Position) -> Vec<Document> {
        let (Self(sequence, id), first, last) = (self, after.sequence, through.sequence);
        if first >= last {
            let ids = doc! {"$gt": &after.event_id, "$lte": &through.event_id};
            return vec![doc! {sequence: {"$gte": first, "$lte": last}, id: ids}];
        }
        vec![
            doc! {sequence: first, id: {"$gt": &after.event_id}},
            doc! {sequence: {"$gt": first, "$lt": last}},
            doc! {sequence: last, id: {"$lte": &through.event_id}},
            doc! {sequence: last, id: {"$gte": LEAST_OBJECT_ID}},
        ]
    }

    pub(super) fn ascending(self) -> Document {
        doc! {self.0: 1, self.1: 1}
    }

    pub(super) fn write(self, position: &Position) -> Document {
        doc! {self.0: position.sequence, self.1: &position.event_id}
    }

    pub(super) fn read(self, document: &RawDocument) -> Option<Position> {
        let sequence = document.get_timestamp(self.0).ok()?;
        let event_id = field(document, self.1).map_or_else(|| "".into(), event_id);
        Some(Position { sequence, event_id })
    }
}

/// `None` for a field that is absent, null or unreadable.
pub(super) fn field<'a>(document: &'a RawDocument, name: &str) -> Option<RawBsonRef<'a>> {
    document.get(name).ok().flatten().filter(|value| *value != RawBsonRef::Null)
}

/// A value as text: a string as it is, anything else as JSON.
pub(super) fn text(value: RawBsonRef) -> String {
    match serde_json::to_value(crate::model::json::Plain(value)) {
        Ok(serde_json::Value::String(text)) => text,
        Ok(other) => other.to_string(),
        Err(error) => error.to_string(),
    }
}

/// An id that is no string breaks the format, but must not stop the topic.
pub(super) fn event_id(value: RawBsonRef) -> EventId {
    value.as_str().map_or_else(|| text(value).as_str().into(), EventId::from)
}

/// Node writes a number as whichever of the three types holds it.
pub(super) fn number(value: RawBsonRef) -> Option<f64> {
    match value {
        RawBsonRef::Int32(number) => Some(number.into()),
        RawBsonRef::Int64(number) => Some(number as f64),
        RawBsonRef::Double(number) => Some(number),
        _ => None,
    }
}

/// A number in the type that Node would give it.
pub(super) fn node_number(number: f64) -> Bson {
    if f64::from(number as i32) == number { Bson::Int32(number as i32) } else { number.into() }
}

pub(super) fn count_in(document: &RawDocument, name: &str) -> u64 {
    field(document, name).and_then(number).unwrap_or(0.0) as u64
}

/// Decodes every document of a cursor, passing over those for which `decode` gives `None`.
pub(super) async fn collect<T>(
    mut cursor: Cursor,
    mut decode: impl FnMut(&RawDocument) -> Option<T>,
) -> Result<Vec<T>> {
    let mut items = Vec::new();
    while cursor.advance().await? {
        items.extend(decode(cursor.current()));
    }
    Ok(items)
}

/// One statement of an `update` command, for every document that the filter matches.
pub(super) fn statement(filter: Document, update: impl Into<Bson>, index: Keys) -> Document {
    doc! {"q": filter, "u": update.into(), "multi": true, "hint": index.pattern()}
}

/// The `admin` database of the same server.
pub(super) fn admin(database: &mongodb::Database) -> mongodb::Database {
    database.client().database_with_options("admin", guarantees())
}

impl Store {
    /// Sends independent updates of deliveries in one round trip, and returns how many documents
    /// matched. The driver's own bulk write needs MongoDB 8.0. One that breaks a unique index
    /// counts as no match.
    pub(super) async fn update_deliveries(&self, statements: Vec<Document>) -> Result<u64> {
        self.update_deliveries_on(majority(), statements).await
    }

    /// The same, answered once these members have it.
    pub(super) async fn update_deliveries_on(
        &self,
        members: WriteConcern,
        statements: Vec<Document>,
    ) -> Result<u64> {
        // No statement is this large, so a command stays below 16 MB.
        const COMMAND_BYTES: usize = 4 << 20;
        let (mut statements, mut matched) = (statements.iter().peekable(), 0);
        while statements.peek().is_some() {
            let mut updates = RawArrayBuf::new();
            while let Some(next) = statements.next_if(|_| updates.as_bytes().len() < COMMAND_BYTES)
            {
                updates.push(RawDocumentBuf::try_from(next)?);
            }
            let command = rawdoc! {
                "update": self.deliveries.name(),
                "updates": updates,
                "ordered": false,
                "writeConcern": bson::serialize_to_raw_document_buf(&members)?,
            };
            let update =
                |it: mongodb::Database| async move { it.run_raw_command(command).as_raw().await };
            let reply = self.link.call(update).await?;
            if let Ok(error) = reply.get_document("writeConcernError") {
                return Err(Error::Unconfirmed(error.get_str("errmsg")?.into()));
            }
            for error in reply.get_array("writeErrors").into_iter().flatten() {
                let Some(error) = error?.as_document() else { continue };
                let code = error.get_i32("code")?;
                if code != DUPLICATE_KEY {
                    let message = error.get_str("errmsg")?.into();
                    return Err(Error::WriteRefused { code, message });
                }
            }
            matched += count_in(&reply, "n");
        }
        Ok(matched)
    }

    /// Counts index entries, `limit` at most. The driver's own count runs a slower aggregation.
    pub(super) async fn count(
        &self,
        collection: &Collection,
        filter: Document,
        index: Keys,
        limit: u64,
    ) -> Result<u64> {
        let command = doc! {
            "count": collection.name(), "query": filter, "hint": index.pattern(),
            "limit": i64::try_from(limit).unwrap_or(i64::MAX),
        };
        let deadline = if limit == u64::MAX { LONG_CALL_DEADLINE } else { CALL_DEADLINE };
        let pool = self.link.pool();
        let database = pool.database.clone();
        let count = async move { database.run_command(command).as_raw().await };
        Ok(count_in(&self.link.call_on(pool, deadline, count).await?, "n"))
    }

    pub(super) async fn command(&self, command: Document) -> Result<Document> {
        self.link.call(|database| async move { database.run_command(command).await }).await
    }

    pub(super) async fn admin_command(&self, command: Document) -> Result<RawDocumentBuf> {
        self.link.call(|it| async move { admin(&it).run_command(command).as_raw().await }).await
    }
}
