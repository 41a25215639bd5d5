//! From the resource's words to the runtime's, and back for what the status shows.

use super::{Header, PositionStatus, PulseSubscriptionSpec, SecretKeyRef, SinkSpec};
use crate::model::{DeclaredSettings, Position, SubscriptionKey};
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
            offset_reset: self.offset_reset,
            delivery: self.delivery,
            max_retries: self.max_retries,
            retry_delay_ms: Some(self.retry_delay_ms as f64),
            retry_backoff_multiplier: Some(self.retry_backoff_multiplier),
            retry_max_delay_ms: self.retry_max_delay_ms.map(|ms| ms as f64),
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
            format: self.format,
            envelope: self.envelope,
            headers: self.headers.iter().map(header).collect(),
            signing_secret: self.signing_secret_ref.as_ref().map(secret),
            tls_secret: self.tls_secret_ref.as_ref().map(|reference| reference.name.clone()),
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
