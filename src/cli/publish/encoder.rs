//! From JSON text to events in the stored format.

use std::io::{BufReader, Read};

use bson::{Bson, RawBson};
use serde_json::{Value, json};

use super::{Failure, Stamps};
use crate::{
    model::{
        Headers, Invalid, Lines, NewEvent,
        json::{parse, to_bson},
    },
    store::{EventDocument, Store},
};

/// Events sent in one insert. Past these, a larger one is no faster.
const CHUNK_EVENTS: usize = 1000;
const CHUNK_BYTES: usize = 4 << 20;

#[derive(Clone)]
pub struct Encoder {
    pub store: Store,
    pub topic: String,
    pub headers: Headers,
    pub id: Option<String>,
    pub extended_json: bool,
    pub publisher: Option<String>,
    pub stamps: Stamps,
}

impl Encoder {
    /// `ordinal` counts a file's events, not its lines, so that a blank line changes no id.
    pub fn encode(&self, json: &str, ordinal: Option<u64>) -> Result<EventDocument, Failure> {
        let value: Value = parse(json.as_bytes()).map_err(|error| {
            format!("not valid JSON: {}", error.to_string().replace(" at line 1 ", " at "))
        })?;
        let plain = to_bson(&value)?;
        let data = if self.extended_json { from_extended_json(value)? } else { plain };
        let mut event = NewEvent::from_bson(&self.topic, data);
        event.headers = self.headers.clone();
        event = match (&self.id, ordinal) {
            (Some(id), Some(ordinal)) => event.id(&format!("{id}-{ordinal}")),
            (Some(id), None) => event.id(id),
            (None, _) => event,
        };
        if let Some(envelope) = self.stamps.envelope() {
            event = event.envelope(envelope);
        }
        let publisher = self.publisher.as_deref();
        Ok(self.store.encode_event(&event, publisher, self.stamps.retention())?)
    }

    /// Encodes `limit` events at most, in chunks. A chunk also ends where the input pauses, so a
    /// slow pipe's events do not wait. Those before a broken line are passed on too.
    pub fn read(
        &self,
        input: impl Read,
        limit: u64,
        mut take: impl FnMut(Vec<EventDocument>) -> Result<(), Failure>,
    ) -> Result<u64, Failure> {
        let mut lines = Lines::new(BufReader::with_capacity(1 << 20, input));
        let (mut chunk, mut bytes, mut count) = (Vec::new(), 0, 0);
        while count < limit {
            let next = lines
                .read()
                .map_err(Failure::from)
                .and_then(|line| line.map(|line| self.encode(line, Some(count + 1))).transpose());
            let event = match next {
                Ok(Some(event)) => event,
                Ok(None) => break,
                Err(problem) => {
                    take(chunk)?;
                    return Err(format!("line {}: {problem}", lines.number()).into());
                }
            };
            (bytes, count) = (bytes + event.size(), count + 1);
            chunk.push(event);
            if chunk.len() >= CHUNK_EVENTS || bytes >= CHUNK_BYTES || !lines.is_ready() {
                take(std::mem::take(&mut chunk))?;
                bytes = 0;
            }
        }
        take(chunk).map(|()| count)
    }
}

fn from_extended_json(mut value: Value) -> Result<RawBson, Invalid> {
    /// BSON has no unsigned integer, and the parser would round one to a double.
    fn keep_digits(value: &mut Value) {
        match value {
            Value::Number(number) if number.is_u64() && !number.is_i64() => {
                *value = json!({"$numberDecimal": number.to_string()});
            }
            Value::Array(items) => items.iter_mut().for_each(keep_digits),
            Value::Object(fields) => fields.values_mut().for_each(keep_digits),
            _ => {}
        }
    }
    keep_digits(&mut value);
    let parsed = Bson::try_from(value).and_then(RawBson::try_from);
    parsed.map_err(|error| Invalid::new("data", format!("is not valid Extended JSON: {error}")))
}
