//! Events, before and after they are stored.

use std::{collections::BTreeMap, time::Duration};

use bson::{Bson, DateTime, RawBson, RawBsonRef, rawdoc};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{EventId, Invalid, json};

/// MongoDB's 16 MiB, less room for the command around the document.
pub const MAX_EVENT_BYTES: usize = 16 * 1024 * 1024 - 16 * 1024;

pub const DEFAULT_EVENT_RETENTION: Duration = Duration::from_hours(168);

/// True in the last tenth of an event's life: 17 hours, of the default 7 days.
pub fn is_near_expiry(published: DateTime, expires: DateTime, now: DateTime) -> bool {
    expires.saturating_duration_since(now) <= expires.saturating_duration_since(published) / 10
}

pub type Headers = BTreeMap<String, String>;

/// A sink gets them as HTTP headers, perhaps twice over, and common servers stop at 100 or 16 KiB.
pub(crate) fn check_headers(headers: &Headers) -> Result<(), Invalid> {
    const MOST: usize = 64;
    const MOST_BYTES: usize = 4096;
    let encoded = |byte: u8| if byte.is_ascii_graphic() && !b"\"%".contains(&byte) { 1 } else { 3 };
    let bytes = headers.iter().flat_map(|(name, value)| name.bytes().chain(value.bytes()));
    Invalid::unless(
        headers.len() <= MOST && bytes.map(encoded).sum::<usize>() <= MOST_BYTES,
        "headers",
        format_args!(
            "an event may have {MOST} headers and attributes, of {MOST_BYTES} bytes in all once percent-encoded"
        ),
    )
}

/// A wrapper around the payload in `data`. Echoes publishes and expects `{params: payload}`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "kubernetes", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum Envelope {
    Echoes,
}

/// An event to publish.
#[derive(Debug, Clone)]
pub struct NewEvent {
    /// Publishing an event again with its id stores nothing new.
    pub id: EventId,
    pub topic: String,
    pub data: RawBson,
    pub headers: Headers,
}

impl NewEvent {
    pub fn new(topic: impl Into<String>, data: &impl Serialize) -> Result<Self, Invalid> {
        #[derive(Serialize)]
        struct Holder<T> {
            data: T,
        }
        let invalid = |error| Invalid::new("data", error);
        let holder = bson::serialize_to_raw_document_buf(&Holder { data }).map_err(invalid)?;
        let data = holder.get("data").map_err(invalid)?.map_or(RawBson::Null, RawBson::from);
        Ok(Self::from_bson(topic, data))
    }

    pub fn from_bson(topic: impl Into<String>, data: RawBson) -> Self {
        Self { id: EventId::generate(), topic: topic.into(), data, headers: Headers::new() }
    }

    pub fn id(self, id: &str) -> Self {
        Self { id: id.into(), ..self }
    }

    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.insert(name.into(), value.into());
        self
    }

    pub fn envelope(self, envelope: Envelope) -> Self {
        match envelope {
            Envelope::Echoes => Self { data: rawdoc! {"params": self.data}.into(), ..self },
        }
    }
}

/// A stored event.
#[derive(Debug, Clone, PartialEq)]
pub struct Event<T = RawBson> {
    pub id: EventId,
    pub topic: String,
    pub data: T,
    /// The publisher's consumer group.
    pub publisher: Option<String>,
    pub headers: Headers,
    pub created_at: DateTime,
    pub expires_at: Option<DateTime>,
}

impl Event {
    /// `data`, taken out of its envelope. An event that has none is given as it is.
    pub fn payload(&self, envelope: Option<Envelope>) -> RawBsonRef<'_> {
        let data = self.data.as_raw_bson_ref();
        match envelope {
            Some(Envelope::Echoes) => {
                data.as_document().and_then(|data| data.get("params").ok()?).unwrap_or(data)
            }
            None => data,
        }
    }

    /// The event with its payload as a `T`.
    pub fn typed<T: DeserializeOwned>(
        &self,
        envelope: Option<Envelope>,
    ) -> Result<Event<T>, bson::error::Error> {
        #[derive(Deserialize)]
        struct Holder<T> {
            data: T,
        }
        let payload = self.payload(envelope);
        let data = match bson::deserialize_from_slice(rawdoc! {"data": payload}.as_bytes()) {
            Ok(Holder { data }) => data,
            // Node stores every integer beyond 32 bits as a double.
            Err(_) => bson::deserialize_from_bson(with_integers(payload.try_into()?))?,
        };
        Ok(Event {
            id: self.id.clone(),
            topic: self.topic.clone(),
            data,
            publisher: self.publisher.clone(),
            headers: self.headers.clone(),
            created_at: self.created_at,
            expires_at: self.expires_at,
        })
    }
}

fn with_integers(value: Bson) -> Bson {
    match value {
        Bson::Double(number) => json::exact_integer(number).map_or(value, Bson::Int64),
        Bson::Array(items) => items.into_iter().map(with_integers).collect(),
        Bson::Document(fields) => {
            Bson::Document(fields.into_iter().map(|(k, v)| (k, with_integers(v))).collect())
        }
        other => other,
    }
}
