//! The few fields of Deployments, pods and budgets that the operator reads. Caching whole ones would
//! cost it most of its memory.

use k8s_openapi::api::{apps, core, policy};
use k8s_openapi::jiff::Timestamp;
use kube::api::ObjectMeta;
use kube::{Resource, ResourceExt};
use serde::Deserialize;

use super::plan::{self, Trouble};
use super::pods::{REVISION, TRACK, Track, members_in};

#[derive(Resource, Clone, Debug, Deserialize)]
#[resource(inherit = apps::v1::Deployment)]
pub struct Deployment {
    metadata: ObjectMeta,
    spec: DeploymentSpec,
    #[serde(default)]
    status: DeploymentStatus,
}

#[derive(Clone, Debug, Deserialize)]
struct DeploymentSpec {
    replicas: u32,
    template: Template,
}

#[derive(Clone, Debug, Deserialize)]
struct Template {
    metadata: ObjectMeta,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct DeploymentStatus {
    observed_generation: Option<i64>,
    replicas: u32,
    updated_replicas: u32,
    ready_replicas: u32,
    conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Condition {
    last_transition_time: Option<Timestamp>,
    r#type: String,
    status: String,
    message: String,
}

fn find<'a>(conditions: &'a [Condition], kind: &str, status: &str) -> Option<&'a Condition> {
    conditions.iter().find(|condition| condition.r#type == kind && condition.status == status)
}

impl Deployment {
    pub fn summary(&self) -> plan::Deployment {
        let labels = self.spec.template.metadata.labels.as_ref();
        plan::Deployment {
            revision: labels.and_then(|it| it.get(REVISION)).cloned().unwrap_or_default(),
            wanted: self.spec.replicas,
            observed: self.status.observed_generation == self.metadata.generation,
            replicas: self.status.replicas,
            updated: self.status.updated_replicas,
            ready: self.status.ready_replicas,
            is_overdue: find(&self.status.conditions, "Progressing", "False").is_some(),
            failure: find(&self.status.conditions, "ReplicaFailure", "True")
                .map(|failure| failure.message.clone()),
        }
    }

    pub fn pod_annotation(&self, name: &str) -> Option<&String> {
        self.spec.template.metadata.annotations.as_ref()?.get(name)
    }

    /// For a pool's Deployment: the revision of this member that its new pods run.
    pub fn revision_of(&self, member: &str) -> Option<&str> {
        revision_in(&self.spec.template.metadata, member)
    }
}

fn revision_in<'a>(pod: &'a ObjectMeta, member: &str) -> Option<&'a str> {
    members_in(pod).find(|(name, _)| *name == member).map(|(_, revision)| revision)
}

#[derive(Resource, Clone, Debug, Deserialize)]
#[resource(inherit = policy::v1::PodDisruptionBudget)]
pub struct Budget {
    metadata: ObjectMeta,
}

#[derive(Resource, Clone, Debug, Deserialize)]
#[resource(inherit = core::v1::Pod)]
pub struct Pod {
    metadata: ObjectMeta,
    #[serde(default)]
    status: PodStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct PodStatus {
    phase: String,
    conditions: Vec<Condition>,
    init_container_statuses: Vec<Container>,
    container_statuses: Vec<Container>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Container {
    name: String,
    image: String,
    ready: bool,
    restart_count: u32,
    state: State,
    last_state: State,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct State {
    waiting: Option<Detail>,
    terminated: Option<Detail>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Detail {
    reason: String,
    message: String,
    exit_code: i32,
}

/// One crash may be bad luck.
const CRASH_LOOP_RESTARTS: u32 = 2;

impl Pod {
    /// For a pool's pod: the revision of this member that it runs.
    pub fn revision_of(&self, member: &str) -> Option<&str> {
        revision_in(&self.metadata, member)
    }

    pub fn ready_since(&self) -> Option<Timestamp> {
        find(&self.status.conditions, "Ready", "True")?.last_transition_time
    }

    /// `None` once all its containers have ended for good.
    pub fn summary(&self) -> Option<plan::Pod> {
        if matches!(self.status.phase.as_str(), "Succeeded" | "Failed") {
            return None;
        }
        let canary = self.labels().get(TRACK).is_some_and(|track| track == Track::Canary.label());
        let containers =
            self.status.init_container_statuses.iter().chain(&self.status.container_statuses);
        let unscheduled =
            find(&self.status.conditions, "PodScheduled", "False").map(|condition| Trouble {
                message: format!(
                    "cannot be scheduled: {}",
                    condition.message.trim_end_matches('.')
                ),
                fatal: false,
            });
        let troubles =
            containers.filter_map(|container| container.trouble(canary)).chain(unscheduled);
        let name = self.name_any();
        Some(plan::Pod {
            revision: self.labels().get(REVISION).cloned().unwrap_or_default(),
            pool_is_outdated: false,
            canary,
            ready: find(&self.status.conditions, "Ready", "True").is_some(),
            terminating: self.metadata.deletion_timestamp.is_some(),
            trouble: troubles.max_by_key(|trouble| trouble.fatal).map(|trouble| Trouble {
                message: format!("Pod {name} {}", trouble.message),
                ..trouble
            }),
            name,
        })
    }
}

impl Container {
    fn trouble(&self, canary: bool) -> Option<Trouble> {
        let Self { name, image, state, .. } = self;
        let down = !self.ready && (state.waiting.is_some() || state.terminated.is_some());
        // A stable pod's restarts may be months apart, so they count only while it is down.
        if self.restart_count >= CRASH_LOOP_RESTARTS && (canary || down) {
            let end = state.terminated.as_ref().or(self.last_state.terminated.as_ref());
            let end = end
                .map(|end| format!(" ({}, exit code {})", end.reason, end.exit_code))
                .unwrap_or_default();
            return Some(Trouble {
                message: format!("keeps crashing in container {name}{end}: read its log"),
                fatal: true,
            });
        }
        let Detail { reason, message, .. } = state.waiting.as_ref()?;
        let (message, fatal) = match reason.as_str() {
            "ContainerCreating" | "PodInitializing" | "CrashLoopBackOff" | "" => return None,
            "ErrImageNeverPull" | "InvalidImageName" => {
                (format!("cannot get the image {image} ({reason})"), true)
            }
            // The registry may come back, or the image be pushed a little late.
            "ErrImagePull" | "ImagePullBackOff" => {
                (format!("cannot pull the image {image}"), false)
            }
            _ => (format!("cannot start container {name} ({reason}): {message}"), false),
        };
        Some(Trouble { message, fatal })
    }
}
