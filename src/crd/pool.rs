//! The `PulseWorkerPool` resource. The doc comments here are the CRD's descriptions and `docs/resource.md`.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{RolloutSpec, Status, workers::any_object};

/// The pods that run all the subscriptions that name this pool.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "pulse-operator.dev",
    version = "v1alpha1",
    kind = "PulseWorkerPool",
    shortname = "ppool",
    namespaced,
    doc = "One Deployment of workers for many PulseSubscriptions.",
    status = "Status",
    derive = "PartialEq",
    scale(
        spec_replicas_path = ".spec.replicas",
        status_replicas_path = ".status.replicas",
        label_selector_path = ".status.selector"
    )
)]
#[serde(rename_all = "camelCase", default)]
pub struct PulseWorkerPoolSpec {
    /// How many pods run, each with every member; 0 is allowed. Leave it out when an autoscaler sets it.
    #[schemars(range(max = 1000))]
    pub replicas: u32,
    /// The most calls in flight in one pod, over all members. If absent, only each member's `maxConcurrency` limits them.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 1_000_000))]
    pub worker_count: Option<u32>,
    /// The workers' image, if not the operator's default: a pinned release, or a service built on the library.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 512), regex(pattern = r"^\S+$"))]
    pub image: Option<String>,
    /// The worker container's `requests` and `limits`, as in a pod. If absent, it requests 10m of CPU and 128Mi of memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "any_object")]
    pub resources: Option<Value>,
    /// A pod template to merge into the workers', as a subscription's `workers.podTemplate` is.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "any_object")]
    pub pod_template: Option<Value>,
    /// How a change of this resource reaches the pods. It has the fields of a subscription's `rollout`.
    pub rollout: RolloutSpec,
}

impl Default for PulseWorkerPoolSpec {
    fn default() -> Self {
        let (worker_count, image, resources, pod_template, rollout) = Default::default();
        Self { replicas: 1, worker_count, image, resources, pod_template, rollout }
    }
}
