//! What a program can choose, for a connection and for each listener.

use std::{num::NonZeroU32, time::Duration};

use crate::{
    consumer::Tuning,
    model::{DeclaredSettings, DeliveryMode, Envelope, OffsetReset, OrderingKey},
    store::Connection,
};

/// For [`Pulse::connect`](super::Pulse::connect).
#[derive(Debug, Clone)]
pub struct Options {
    pub connection: Connection,
    /// Replicas with the same group share its events; each group gets them all.
    pub consumer_group: String,
    /// How long published events stay; `None` is for ever. 7 days.
    pub event_retention: Option<Duration>,
    /// Caps the calls in flight over all subscriptions. No cap by default.
    pub worker_count: Option<NonZeroU32>,
}

impl Options {
    /// The URI names the database, unless `connection.database` is then set.
    pub fn new(uri: impl Into<String>, consumer_group: impl Into<String>) -> Self {
        Self {
            connection: Connection::new(uri),
            consumer_group: consumer_group.into(),
            event_retention: Some(crate::model::DEFAULT_EVENT_RETENTION),
            worker_count: None,
        }
    }
}

/// A topic and how to listen to it. A topic's name alone converts to one with the defaults.
///
/// Everything up to [`ordering_key`](Self::ordering_key) is stored and shared by all replicas: to
/// change it, raise [`config_version`](Self::config_version).
#[derive(Debug, Clone)]
pub struct Listener {
    pub topic: String,
    pub settings: DeclaredSettings,
    pub tuning: Tuning,
    pub envelope: Option<Envelope>,
    /// Discover and maintain, but claim nothing.
    pub paused: bool,
}

impl From<&str> for Listener {
    fn from(topic: &str) -> Self {
        Self::new(topic)
    }
}

impl Listener {
    pub fn new(topic: impl Into<String>) -> Self {
        let (settings, tuning) = Default::default();
        Self { topic: topic.into(), settings, tuning, envelope: None, paused: false }
    }

    /// The highest version wins. 0 by default.
    pub fn config_version(mut self, version: i64) -> Self {
        self.settings.config_version = version;
        self
    }

    /// A new subscription starts at the topic's oldest event, rather than now.
    pub fn from_earliest(mut self) -> Self {
        self.settings.offset_reset = OffsetReset::Earliest;
        self
    }

    /// Never a second call for an event, and so no retries.
    pub fn at_most_once(mut self) -> Self {
        self.settings.delivery = DeliveryMode::AtMostOnce;
        self
    }

    /// 3 by default. Echoes calls it `attemptsBeforeDeadLetter`.
    pub fn max_retries(mut self, retries: u32) -> Self {
        self.settings.max_retries = Some(retries);
        self
    }

    /// The wait before the first retry. 1 s by default.
    pub fn retry_delay(mut self, delay: Duration) -> Self {
        self.settings.retry_delay_ms = Some(delay.as_millis() as f64);
        self
    }

    /// Each further wait is this much longer. 2 by default.
    pub fn retry_backoff_multiplier(mut self, multiplier: f64) -> Self {
        self.settings.retry_backoff_multiplier = Some(multiplier);
        self
    }

    /// The wait stops growing here. No limit by default. Node Pulse ignores it.
    pub fn retry_max_delay(mut self, delay: Duration) -> Self {
        self.settings.retry_max_delay_ms = Some(delay.as_millis() as f64);
        self
    }

    /// One event at a time, across all replicas. Left unset, the stored value stays.
    pub fn ordered(mut self, ordered: bool) -> Self {
        self.settings.ordered = Some(ordered);
        self
    }

    /// Ordered within a key, and concurrent across keys: `"data.customerId".parse()?`.
    pub fn ordering_key(mut self, key: OrderingKey) -> Self {
        self.settings.ordering_key = Some(key);
        self
    }

    /// Calls in flight in this process. 16 by default.
    pub fn max_concurrency(mut self, calls: usize) -> Self {
        self.tuning.max_concurrency = calls;
        self
    }

    /// The handler gets the payload out of its envelope.
    pub fn envelope(mut self, envelope: Envelope) -> Self {
        self.envelope = Some(envelope);
        self
    }
}
