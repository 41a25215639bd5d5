//! From the resource's words to the runtime's, and back for what the status shows.

use super::{
    Delivery, Envelope, Header, OffsetReset, PositionStatus, PulseSubscriptionSpec, SecretKeyRef,
    SinkFormat, SinkSpec, StoredSettings,
};
use crate::model::{
    self, DeclaredSettings, DeliveryMode, Position, RetryPolicy, Settings, SubscriptionKey,
};
use crate::sink::Format;
use crate::worker::{
    CONFIG_VERSION, HeaderSource, MongoConfig, SecretKey, SinkConfig, WorkerConfig,
};

impl PulseSubscriptionSpec {
    pub fn key(&self) -> SubscriptionKey {
        SubscriptionKey::new(&self.consumer_group, &self.topic)
    }

    /// The durable settings. Meaningful once [`Self::validate`] has passed.
    pub fn declared_settings(&self) -> DeclaredSettings {
        DeclaredSettings {
            config_version: self.config_version as i64,
            offset_reset: self.offset_reset.into(),
            delivery: self.delivery.into(),
            max_retries: self.max_retries,
            retry_delay_ms: Some(self.retry_delay_ms as f64),
            retry_backoff_multiplier: Some(self.retry_backoff_multiplier),
            ordered: self.ordered,
            ordering_key: self.ordering_key.as_ref().and_then(|key| key.parse().ok()),
            batch_size: self.batch_size,
        }
    }

    /// What a worker runs. Outside a cluster there is no revision, and no canary.
    pub fn worker_config(&self, revision: Option<&str>, canary: bool) -> WorkerConfig {
        let secret = &self.mongodb.secret_ref;
        WorkerConfig {
            version: CONFIG_VERSION,
            subscription: self.key(),
            mongodb: MongoConfig {
                uri: SecretKey { name: secret.name.clone(), key: secret.key.clone() },
                database: self.mongodb.database.clone(),
                collection_prefix: self.mongodb.collection_prefix.clone(),
            },
            sink: self.sink.as_ref().map(SinkSpec::config),
            batch: self.batch_size.is_some(),
            max_concurrency: self.max_concurrency,
            poll_interval_ms: self.poll_interval_ms,
            change_stream: self.change_stream,
            lock_timeout_ms: self.lock_timeout_ms,
            history_retention_ms: self.history_retention_ms,
            revision: revision.map(Into::into),
            canary,
        }
    }
}

impl SinkSpec {
    fn config(&self) -> SinkConfig {
        let secret = |SecretKeyRef { name, key }: &SecretKeyRef| SecretKey {
            name: name.clone(),
            key: key.clone(),
        };
        let header = |header: &Header| {
            let source = match &header.secret_ref {
                Some(reference) => HeaderSource::Secret(secret(reference)),
                None => HeaderSource::Value(header.value.clone().unwrap_or_default()),
            };
            (header.name.clone(), source)
        };
        SinkConfig {
            url: self.url.clone(),
            timeout_ms: self.timeout_ms,
            format: match self.format {
                SinkFormat::CloudEvents => Format::CloudEvents,
                SinkFormat::Pulse => Format::Pulse,
            },
            envelope: self.envelope.map(|Envelope::Echoes| model::Envelope::Echoes),
            headers: self.headers.iter().map(header).collect(),
            signing_secret: self.signing_secret_ref.as_ref().map(secret),
            tls_secret: self.tls_secret_ref.as_ref().map(|reference| reference.name.clone()),
        }
    }
}

impl From<OffsetReset> for model::OffsetReset {
    fn from(reset: OffsetReset) -> Self {
        if reset == OffsetReset::Latest { Self::Latest } else { Self::Earliest }
    }
}

impl From<Delivery> for DeliveryMode {
    fn from(delivery: Delivery) -> Self {
        if delivery == Delivery::AtLeastOnce { Self::AtLeastOnce } else { Self::AtMostOnce }
    }
}

impl From<&Settings> for StoredSettings {
    fn from(settings: &Settings) -> Self {
        let latest = settings.offset_reset == model::OffsetReset::Latest;
        Self {
            offset_reset: if latest { OffsetReset::Latest } else { OffsetReset::Earliest },
            delivery: if settings.at_most_once() {
                Delivery::AtMostOnce
            } else {
                Delivery::AtLeastOnce
            },
            max_retries: settings.retry.max_retries,
            retry_delay_ms: settings.retry.delay_ms as u64,
            retry_backoff_multiplier: settings.retry.backoff_multiplier,
            ordered: settings.ordered,
            ordering_key: settings.ordering_key.as_ref().map(ToString::to_string),
            batch_size: settings.batch_size,
        }
    }
}

impl StoredSettings {
    /// These settings as they were stored at `version`.
    pub fn at_version(&self, version: u64) -> Settings {
        Settings {
            config_version: version as i64,
            offset_reset: self.offset_reset.into(),
            delivery: self.delivery.into(),
            retry: RetryPolicy {
                max_retries: self.max_retries,
                delay_ms: self.retry_delay_ms as f64,
                backoff_multiplier: self.retry_backoff_multiplier,
            },
            ordered: self.ordered,
            ordering_key: self.ordering_key.as_ref().and_then(|key| key.parse().ok()),
            batch_size: self.batch_size,
        }
    }
}

impl From<&Position> for PositionStatus {
    fn from(Position { sequence, event_id }: &Position) -> Self {
        Self {
            seconds: sequence.time,
            increment: sequence.increment,
            event_id: event_id.to_string(),
        }
    }
}

impl From<&PositionStatus> for Position {
    fn from(status: &PositionStatus) -> Self {
        let sequence = bson::Timestamp { time: status.seconds, increment: status.increment };
        Self { sequence, event_id: status.event_id.as_str().into() }
    }
}
