//! Identifiers. Those that Pulse makes are UUIDv7 strings.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Invalid;

/// The longest topic, consumer group or event id that we write.
pub const MAX_NAME_BYTES: usize = 1024;

pub(crate) fn new_uuid() -> String {
    Uuid::now_v7().hyphenated().encode_lower(&mut Uuid::encode_buffer()).to_owned()
}

/// Checks a topic, a consumer group or an event id.
pub fn check_name(field: &str, name: &str) -> Result<(), Invalid> {
    Invalid::unless(!name.trim().is_empty(), field, "must not be empty")?;
    let too_long = format_args!("must be at most {MAX_NAME_BYTES} bytes");
    Invalid::unless(name.len() <= MAX_NAME_BYTES, field, too_long)
}

macro_rules! text_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(Arc<str>);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl From<&str> for $name {
            fn from(text: &str) -> Self {
                Self(text.into())
            }
        }

        impl From<$name> for bson::Bson {
            fn from(id: $name) -> Self {
                id.as_str().into()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

text_id! {
    /// An event's `_id`, and the idempotency key of every call made for it.
    EventId
}
text_id! {
    /// Fences a claim or a discovery lease: a write that carries a stale one changes nothing.
    LockToken
}
text_id! {
    /// The owner of locks and leases: one subscription in one process.
    WorkerId
}

impl EventId {
    pub fn generate() -> Self {
        Self(new_uuid().into())
    }
}

impl LockToken {
    pub fn generate() -> Self {
        Self(new_uuid().into())
    }
}

impl WorkerId {
    /// Replaces 32 of the UUID's random bits, so that a lock shows whether Node or we took it.
    pub const SUFFIX: &str = "70756c73";

    pub fn generate() -> Self {
        let mut id = new_uuid();
        id.replace_range(id.len() - Self::SUFFIX.len().., Self::SUFFIX);
        Self(id.into())
    }

    pub fn is_node(&self) -> bool {
        !self.0.ends_with(Self::SUFFIX)
    }
}

/// Names a subscription: there is one for each consumer group and topic.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SubscriptionKey {
    pub consumer_group: String,
    pub topic: String,
}

impl SubscriptionKey {
    pub fn new(consumer_group: impl Into<String>, topic: impl Into<String>) -> Self {
        Self { consumer_group: consumer_group.into(), topic: topic.into() }
    }

    pub fn validate(&self) -> Result<(), Invalid> {
        check_name("consumerGroup", &self.consumer_group)?;
        check_name("topic", &self.topic)
    }
}

/// Escapes control characters, since this ends up in logs and terminals.
impl fmt::Display for SubscriptionKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.consumer_group.escape_debug(), self.topic.escape_debug())
    }
}
