//! Which events must wait for each other.

use std::{fmt, str::FromStr};

use bson::{RawBsonRef, RawDocument};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{EventId, Invalid, json::Plain};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Ordering {
    /// One event at a time.
    Total,
    ByKey(OrderingKey),
}

impl Ordering {
    /// The queue that a stored event belongs to.
    pub(crate) fn key_of(&self, id: &EventId, event: &RawDocument) -> HeadKey {
        match self {
            Self::Total => HeadKey::total(),
            Self::ByKey(key) => key.read(event).unwrap_or_else(|| HeadKey::alone(id)),
        }
    }
}

/// Where an event's key is: `headers.NAME` or `data.PATH`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum OrderingKey {
    Header(String),
    /// Field names, or array indexes, joined by dots.
    Data(String),
}

impl OrderingKey {
    /// The key in a stored event. `None` if it is absent or null.
    pub fn read(&self, event: &RawDocument) -> Option<HeadKey> {
        let field = |document, name| RawDocument::get(document, name).ok().flatten();
        let value = match self {
            Self::Header(name) => field(event.get_document("headers").ok()?, name.as_str())?,
            Self::Data(path) => {
                path.split('.').try_fold(field(event, "data")?, |value, name| match value {
                    RawBsonRef::Document(document) => field(document, name),
                    RawBsonRef::Array(array) => array.get(name.parse().ok()?).ok().flatten(),
                    _ => None,
                })?
            }
        };
        // Through JSON, so that a number is one key whichever BSON type holds it.
        let json = serde_json::to_vec(&Plain(value)).ok().filter(|json| json != b"null")?;
        Some(HeadKey(hex::encode(&Sha256::digest(json)[..16])))
    }
}

impl FromStr for OrderingKey {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.split_once('.') {
            Some(("headers", name)) if !name.is_empty() => Ok(Self::Header(name.into())),
            Some(("data", path)) if !path.split('.').any(str::is_empty) => {
                Ok(Self::Data(path.into()))
            }
            _ => Err(Invalid::new("orderingKey", "must be headers.NAME or data.PATH")),
        }
    }
}

impl TryFrom<String> for OrderingKey {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        text.parse()
    }
}

impl From<OrderingKey> for String {
    fn from(key: OrderingKey) -> Self {
        key.to_string()
    }
}

impl fmt::Display for OrderingKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Header(name) => write!(f, "headers.{name}"),
            Self::Data(path) => write!(f, "data.{path}"),
        }
    }
}

/// Names a queue of deliveries that run one at a time. Only the delivery at its head stores it.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct HeadKey(String);

impl HeadKey {
    /// The one queue of an `ordered` subscription.
    pub fn total() -> Self {
        Self("*".into())
    }

    /// An event without the key is a queue of its own.
    pub fn alone(event: &EventId) -> Self {
        Self(format!("#{event}"))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<&str> for HeadKey {
    fn from(stored: &str) -> Self {
        Self(stored.into())
    }
}

#[cfg(test)]
mod tests {
    use bson::rawdoc;

    use super::*;

    #[test]
    fn a_number_is_one_key_in_every_bson_type() {
        let key: OrderingKey = "data.lines.0.id".parse().unwrap();
        let read = |id: RawBsonRef| key.read(&rawdoc! {"data": {"lines": [{"id": id}]}});
        assert!(read(7.into()).is_some());
        assert_eq!(read(7.into()), read(7i64.into()));
        assert_eq!(read(7.into()), read(7.0.into()));
        assert_ne!(read(7.into()), read(8.into()));
        assert_eq!(read(RawBsonRef::Null), None);
    }

    #[test]
    fn a_header_name_may_hold_dots() {
        let key: OrderingKey = "headers.tenant.id".parse().unwrap();
        assert!(key.read(&rawdoc! {"headers": {"tenant.id": "a"}}).is_some());
        assert_eq!(key.read(&rawdoc! {"data": 1}), None);
    }

    #[test]
    fn other_paths_are_refused() {
        for text in ["", "data", "data.", "data.a..b", "headers.", "topic.a"] {
            assert!(text.parse::<OrderingKey>().is_err(), "{text}");
        }
    }
}
