//! What a user declares. The doc comments here are the CRD's descriptions and `docs/resource.md`.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{RolloutSpec, SinkSpec, Status, WorkersSpec};
use crate::model::{DeliveryMode, OffsetReset, limits};

/// The pattern of a Kubernetes object's name.
pub(super) const OBJECT_NAME: &str = r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$";
/// The pattern of a key in a Secret. It becomes a file name, so it is never `.` or `..`.
pub(super) const SECRET_KEY: &str = r"^\.?[-_a-zA-Z0-9][-._a-zA-Z0-9]*$";

/// The subscription, and the workers that deliver its events.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "pulse-operator.dev",
    version = "v1alpha1",
    kind = "PulseSubscription",
    shortname = "psub",
    namespaced,
    doc = "A consumer group's durable subscription to a Pulse topic in MongoDB.",
    status = "Status",
    derive = "PartialEq",
    scale(
        spec_replicas_path = ".spec.workers.replicas",
        status_replicas_path = ".status.replicas",
        label_selector_path = ".status.selector"
    )
)]
#[serde(rename_all = "camelCase")]
pub struct PulseSubscriptionSpec {
    /// Where the events are.
    pub mongodb: MongoDbSpec,
    /// The group that receives each event once. Immutable.
    #[schemars(length(min = 1, max = 255))]
    pub consumer_group: String,
    /// The topic to receive. Immutable.
    #[schemars(length(min = 1, max = 255))]
    pub topic: String,

    /// The version of the stored settings. The highest wins, so raise it with every change to one.
    #[serde(default)]
    #[schemars(range(min = limits::CONFIG_VERSION.min, max = limits::CONFIG_VERSION.max))]
    pub config_version: u64,
    /// Where a new subscription starts: `latest` or `earliest`. A stored setting, which acts only when the subscription document is created.
    #[serde(default)]
    pub offset_reset: OffsetReset,
    /// `at-least-once`, or `at-most-once`, which never retries. A stored setting.
    #[serde(default)]
    pub delivery: DeliveryMode,
    /// Retries before an event becomes a dead letter: 3 if absent, or 0 under `at-most-once`. A stored setting.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = i32::MAX))]
    pub max_retries: Option<u32>,
    /// The wait before the first retry. A stored setting.
    #[serde(default = "number::<{ limits::DEFAULT_RETRY_DELAY_MS }>")]
    #[schemars(range(min = limits::RETRY_DELAY_MS.min, max = limits::RETRY_DELAY_MS.max))]
    pub retry_delay_ms: u64,
    /// How many times longer each further retry waits. A stored setting.
    #[serde(default = "default_backoff_multiplier")]
    pub retry_backoff_multiplier: f64,
    /// The wait stops growing here; if absent, it has no limit. Node Pulse ignores it. A stored setting.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = limits::RETRY_MAX_DELAY_MS.min, max = limits::RETRY_MAX_DELAY_MS.max))]
    pub retry_max_delay_ms: Option<u64>,
    /// Deliver one event at a time, in order, across all replicas. If absent, the stored value stays; a new subscription is unordered. A stored setting.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ordered: Option<bool>,
    /// `headers.NAME` or `data.PATH`: events with the same value are delivered in order, and the others concurrently. A stored setting.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 255), regex(pattern = r"^(headers\..+|data(\.[^.]+)+)$"))]
    pub ordering_key: Option<String>,
    /// Send up to this many events a call, as a JSON array. A stored setting; adding or removing it also rolls the workers.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = limits::BATCH_SIZE.min, max = limits::BATCH_SIZE.max))]
    pub batch_size: Option<u32>,

    /// The HTTP service that receives the events. Without it, Node services consume, and the workers only discover and maintain.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sink: Option<SinkSpec>,
    /// Calls in flight per worker.
    #[serde(default = "small::<{ limits::DEFAULT_MAX_CONCURRENCY }>")]
    #[schemars(range(min = limits::MAX_CONCURRENCY.min, max = limits::MAX_CONCURRENCY.max))]
    pub max_concurrency: u32,
    /// The longest wait between two polls for new events. While a change stream announces them, it is ten times as long, up to 5 s.
    #[serde(default = "number::<{ limits::DEFAULT_POLL_INTERVAL_MS }>")]
    #[schemars(range(min = limits::POLL_INTERVAL_MS.min, max = limits::POLL_INTERVAL_MS.max))]
    pub poll_interval_ms: u64,
    /// Always wake at once through a change stream, which slows every write in the deployment a little. Without this, a topic uses one while it has under 100 events a second: in a pool always, and alone from 10 a second.
    #[serde(default)]
    pub change_stream: bool,
    /// How long a crashed worker's deliveries wait before another takes them.
    #[serde(default = "number::<{ limits::DEFAULT_LOCK_TIMEOUT_MS }>")]
    #[schemars(range(min = limits::LOCK_TIMEOUT_MS.min, max = limits::LOCK_TIMEOUT_MS.max))]
    pub lock_timeout_ms: u64,
    /// How long dead letters are kept; 0 keeps them for ever.
    #[serde(default = "number::<{ limits::DEFAULT_HISTORY_RETENTION_MS }>")]
    #[schemars(range(max = limits::HISTORY_RETENTION_MS.max))]
    pub history_retention_ms: u64,
    /// The worker pods.
    #[serde(default)]
    pub workers: WorkersSpec,

    /// Stop claiming. Events wait, up to their time to live. Only this resource's own workers heed it.
    #[serde(default)]
    pub paused: bool,
    /// How a change reaches the workers.
    #[serde(default)]
    pub rollout: RolloutSpec,
    /// When `BacklogHealthy` turns false.
    #[serde(default)]
    pub backlog_threshold: BacklogThreshold,
    /// What deleting this resource does in MongoDB: `Retain` leaves everything, and `Delete` removes the subscription document and its deliveries. Events always stay.
    #[serde(default)]
    pub deletion_policy: DeletionPolicy,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MongoDbSpec {
    /// The Secret, in this namespace, that holds the connection URI. Its optional keys `ca.crt`, `tls.crt` and `tls.key` carry TLS files.
    pub secret_ref: UriSecretRef,
    /// The database, if not the URI's. Immutable.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63), regex(pattern = r#"^[^/\\. "$\x00]+$"#))]
    pub database: Option<String>,
    /// The collections are `PREFIX.events`, `PREFIX.subscriptions` and `PREFIX.deliveries`. Immutable.
    #[serde(default = "default_prefix")]
    #[schemars(length(max = 120), regex(pattern = r"^[^$\x00]+$"))]
    pub collection_prefix: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct UriSecretRef {
    /// The Secret's name.
    #[schemars(length(max = 253), regex(pattern = OBJECT_NAME))]
    pub name: String,
    /// The key that holds the URI.
    #[serde(default = "uri_key")]
    #[schemars(length(max = 253), regex(pattern = SECRET_KEY))]
    pub key: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct BacklogThreshold {
    /// The greatest healthy age of the oldest event that is still owed.
    #[schemars(range(min = 1, max = i32::MAX))]
    pub max_age_seconds: u32,
    /// The greatest healthy number of events that are still owed.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = i32::MAX))]
    pub max_events: Option<u32>,
}

impl Default for BacklogThreshold {
    fn default() -> Self {
        Self { max_age_seconds: 300, max_events: None }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DeletionPolicy {
    #[default]
    Retain,
    Delete,
}

pub(super) fn number<const N: u64>() -> u64 {
    N
}

fn small<const N: u32>() -> u32 {
    N
}

fn default_backoff_multiplier() -> f64 {
    limits::DEFAULT_RETRY_BACKOFF_MULTIPLIER
}

fn default_prefix() -> String {
    crate::store::DEFAULT_PREFIX.into()
}

fn uri_key() -> String {
    "uri".into()
}
