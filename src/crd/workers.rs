//! The part of the spec that shapes the worker pods, and says how they are replaced.

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::spec::OBJECT_NAME;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct WorkersSpec {
    /// A PulseWorkerPool in this namespace, whose pods run this subscription. The other fields of `workers` then belong on the pool.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63), regex(pattern = OBJECT_NAME))]
    pub pool: Option<String>,
    /// How many workers run; 0 is allowed. Leave it out when an autoscaler sets it.
    #[schemars(range(max = 1000))]
    pub replicas: u32,
    /// The workers' image, if not the operator's default: a pinned release, or a service built on the library.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 512), regex(pattern = r"^\S+$"))]
    pub image: Option<String>,
    /// The worker container's `requests` and `limits`, as in a pod. If absent, it requests 10m of CPU and 64Mi of memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "any_object")]
    pub resources: Option<Value>,
    /// A pod template (`metadata` and `spec`) to merge into the workers': sidecars, placement, a service account. Lists of named items merge by name, and the worker's container is `worker`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "any_object")]
    pub pod_template: Option<Value>,
}

impl Default for WorkersSpec {
    fn default() -> Self {
        Self { pool: None, replicas: 1, image: None, resources: None, pod_template: None }
    }
}

/// A pod's full schema would not fit the annotation of a client-side `kubectl apply`. The API server
/// checks these fields when the operator writes the Deployment.
pub(super) fn any_object(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct RolloutSpec {
    /// `Canary` tries one new pod first. `Rolling` does not. `Drain` stops every worker, stores the settings and then starts the new ones.
    pub strategy: Strategy,
    /// How long a step may wait for pods or for a healthy database. Index builds and manual waits do not count.
    #[schemars(range(min = 1, max = 86_400))]
    pub progress_deadline_seconds: u32,
    /// How the canary is judged.
    pub canary: CanarySpec,
}

impl Default for RolloutSpec {
    fn default() -> Self {
        Self {
            strategy: Strategy::Canary,
            progress_deadline_seconds: 600,
            canary: CanarySpec::default(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Strategy {
    Canary,
    Rolling,
    Drain,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct CanarySpec {
    /// How many deliveries the canary must have tried.
    #[schemars(range(min = 1, max = 1_000_000))]
    pub min_deliveries: u32,
    /// How far its share of failures may exceed the stable pods'.
    #[schemars(range(min = 0, max = 1))]
    pub max_error_rate: f64,
    /// How long it must have been ready.
    #[schemars(range(max = 86_400))]
    pub duration_seconds: u32,
    /// After this long, a ready canary is judged on the deliveries that it has had, even none.
    #[schemars(range(max = 86_400))]
    pub idle_seconds: u32,
    /// Wait for `pulse rollout promote` once the canary has passed.
    pub manual: bool,
    /// Promotion waits while more operations than this are queued in MongoDB.
    #[schemars(range(max = 1_000_000))]
    pub max_queued_operations: u32,
    /// Promotion waits while a secondary is further behind than this.
    #[schemars(range(max = 86_400))]
    pub max_replication_lag_seconds: u32,
}

impl Default for CanarySpec {
    fn default() -> Self {
        Self {
            min_deliveries: 20,
            max_error_rate: 0.05,
            duration_seconds: 30,
            idle_seconds: 120,
            manual: false,
            max_queued_operations: 50,
            max_replication_lag_seconds: 10,
        }
    }
}
