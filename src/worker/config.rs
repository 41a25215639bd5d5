//! What one worker runs. The operator passes it to a pod as JSON, and `pulse worker -f` makes it
//! from a manifest. It names Secrets and never holds their values.

use std::{collections::BTreeMap, num::NonZeroU32, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    consumer::Tuning,
    model::{Envelope, Invalid, SubscriptionKey, limits},
    sink::Format,
    store::{check_database, check_prefix},
};

pub const CONFIG_ENV: &str = "PULSE_WORKER_CONFIG";
/// A pod has each Secret that its configuration names in a folder of that name under this one.
pub const SECRETS_DIR: &str = "/var/run/secrets/pulse";
/// Serves `/healthz`, `/readyz` and `/metrics` in a pod.
pub const HEALTH_PORT: u16 = 9464;
/// Pinned images lag behind the operator. Raise this when a worker that ignored a change would
/// do the wrong thing: an older one then refuses to start, and its rollout is aborted.
pub const CONFIG_VERSION: u32 = 1;
/// In a pool's pod, [`CONFIG_ENV`] holds a [`PoolConfig`] of this version. So an image from before pools
/// says why it cannot start.
pub const POOL_CONFIG_VERSION: u32 = 2;
/// In a pool's pod, each variable whose name begins with this holds one member's [`WorkerConfig`]. One
/// variable can hold 128 kB at most.
pub const MEMBER_ENV_PREFIX: &str = "PULSE_MEMBER_";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PoolConfig {
    /// [`POOL_CONFIG_VERSION`].
    pub version: u32,
    pub worker_count: Option<NonZeroU32>,
}

impl PoolConfig {
    /// `None` if it is not a pool's.
    pub fn from_json(json: &str) -> Option<Self> {
        serde_json::from_str(json).ok().filter(|it: &Self| it.version == POOL_CONFIG_VERSION)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WorkerConfig {
    /// [`CONFIG_VERSION`].
    pub version: u32,
    pub subscription: SubscriptionKey,
    pub mongodb: MongoConfig,
    /// Without one, `pulse worker` only discovers and maintains.
    pub sink: Option<SinkConfig>,
    /// Whether calls carry arrays, whatever shape a delivery was stored in.
    pub batch: bool,
    pub max_concurrency: u32,
    pub poll_interval_ms: u64,
    pub change_stream: bool,
    pub lock_timeout_ms: u64,
    /// 0 is for ever.
    pub history_retention_ms: u64,
    /// The operator's name for this pod's template.
    pub revision: Option<String>,
    pub canary: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MongoConfig {
    /// The URI. The same Secret may hold `ca.crt`, `tls.crt` and `tls.key`.
    pub uri: SecretKey,
    pub database: Option<String>,
    pub collection_prefix: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SecretKey {
    pub name: String,
    pub key: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SinkConfig {
    pub url: String,
    pub timeout_ms: u64,
    pub format: Format,
    pub envelope: Option<Envelope>,
    pub headers: Vec<(String, HeaderSource)>,
    /// `whsec_…` keys, separated by white space: two while rotating.
    pub signing_secret: Option<SecretKey>,
    /// A Secret with `ca.crt`, or `tls.crt` and `tls.key`, or all three.
    pub tls_secret: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum HeaderSource {
    Value(String),
    Secret(SecretKey),
}

impl WorkerConfig {
    pub fn from_json(json: &str) -> Result<Self, Invalid> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let invalid = |error| Invalid::new(CONFIG_ENV, error);
        let Versioned { version } = serde_json::from_str(json).map_err(invalid)?;
        Invalid::unless(
            version == CONFIG_VERSION,
            CONFIG_ENV,
            format_args!(
                "it has version {version} and this worker reads {CONFIG_VERSION}; use a worker \
                 image that matches the operator"
            ),
        )?;
        serde_json::from_str(json).map_err(invalid)
    }

    /// Every Secret that it names, with the keys that it names there.
    pub fn secrets(&self) -> BTreeMap<&str, Vec<&str>> {
        let (mut secrets, mut keys) = (BTreeMap::<_, Vec<_>>::new(), vec![&self.mongodb.uri]);
        if let Some(sink) = &self.sink {
            secrets.extend(sink.tls_secret.as_deref().map(|name| (name, Vec::new())));
            keys.extend(&sink.signing_secret);
            keys.extend(sink.headers.iter().filter_map(|(_, source)| match source {
                HeaderSource::Secret(secret) => Some(secret),
                HeaderSource::Value(_) => None,
            }));
        }
        for SecretKey { name, key } in keys {
            secrets.entry(name.as_str()).or_default().push(key.as_str());
        }
        secrets
    }

    pub fn tuning(&self) -> Tuning {
        Tuning {
            max_concurrency: self.max_concurrency as usize,
            poll_interval: Duration::from_millis(self.poll_interval_ms),
            change_stream: self.change_stream,
            lock_timeout: Duration::from_millis(self.lock_timeout_ms),
            history_retention: Some(Duration::from_millis(self.history_retention_ms))
                .filter(|retention| !retention.is_zero()),
            ..Tuning::default()
        }
    }

    /// Checks all that can be checked without the Secrets.
    pub fn validate(&self) -> Result<(), Invalid> {
        self.subscription.validate()?;
        self.tuning().validate()?;
        check_prefix(&self.mongodb.collection_prefix)
            .and(self.mongodb.database.as_deref().map_or(Ok(()), check_database))
            .map_err(|it| Invalid::new(format!("mongodb.{}", it.field), it.problem))?;
        let Some(sink) = &self.sink else { return Ok(()) };
        crate::sink::parse_url(&sink.url)?;
        limits::SINK_TIMEOUT_MS.check(sink.timeout_ms)?;
        sink.headers.iter().try_for_each(|(name, source)| {
            let value = match source {
                HeaderSource::Value(value) => value.as_str(),
                HeaderSource::Secret(_) => "",
            };
            crate::sink::parse_header(name, value).map(drop)
        })
    }
}
