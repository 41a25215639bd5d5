//! Pure builders of the workers' pod template, Deployments and disruption budget.
//!
//! They build JSON, so that a pod field newer than this operator passes through `podTemplate`.

mod pool;

use kube::ResourceExt;
pub use pool::{Member, members_in, pool_revision, with_members};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::Options;
use super::plan::Revision;
use crate::crd::{PulseResource, PulseSubscription};
use crate::worker::{CONFIG_ENV, HEALTH_PORT, SECRETS_DIR};

/// Every pod, Deployment and budget of the operator's has this label.
pub const TRACK: &str = "pulse-operator.dev/track";
pub const REVISION: &str = "pulse-operator.dev/revision";
const NON_ROOT: u32 = 65532;
/// Time to write the outcomes of the last calls, after those have ended.
const SHUTDOWN_MARGIN_SECONDS: u64 = 15;
/// A handler built on the library has no time-out. A pod that is done sooner exits sooner.
const OWN_HANDLER_SECONDS: u64 = 285;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Track {
    Stable,
    Canary,
}

impl Track {
    pub fn label(self) -> &'static str {
        match self {
            Self::Stable => "stable",
            Self::Canary => "canary",
        }
    }

    pub fn object_name<R: PulseResource>(self, owner: &str) -> String {
        match self {
            Self::Stable => format!("{owner}-{}", R::SUFFIX),
            Self::Canary => format!("{owner}-{}-canary", R::SUFFIX),
        }
    }
}

pub fn stable_selector<R: PulseResource>(owner: &str) -> String {
    format!("{}={owner},{TRACK}={}", R::LABEL, Track::Stable.label())
}

/// The revision that the spec asks for, under this operator's options.
pub fn revision(resource: &PulseSubscription, options: &Options) -> Revision {
    if let Some(pool) = &resource.spec.workers.pool {
        return pool::member_revision(resource, pool);
    }
    let id = digest(template(resource, options, "", Track::Stable));
    Revision {
        spec_hash: digest(worker_fields(resource)),
        has_default_image: resource.spec.workers.image.is_none(),
        template: template(resource, options, &id, Track::Stable).to_string(),
        id,
    }
}

/// The fields of the spec that a worker is told when it starts.
fn worker_fields(resource: &PulseSubscription) -> Value {
    let spec = &resource.spec;
    let pod = (&spec.workers.image, &spec.workers.resources, &spec.workers.pod_template);
    let tuning = (
        spec.max_concurrency,
        spec.poll_interval_ms,
        spec.lock_timeout_ms,
        spec.history_retention_ms,
    );
    json!([spec.mongodb, spec.sink, pod, tuning, spec.change_stream, spec.batch_size.is_some()])
}

pub fn digest(mut value: Value) -> String {
    value.sort_all_objects();
    hex::encode(&Sha256::digest(value.to_string())[..5])
}

fn grace_seconds(sink_timeout_ms: Option<u64>, own_image: Option<&String>) -> u64 {
    let own_handler = own_image.map_or(0, |_| OWN_HANDLER_SECONDS);
    sink_timeout_ms.map_or(own_handler, |ms| ms.div_ceil(1000)) + SHUTDOWN_MARGIN_SECONDS
}

/// What a user has declared about the pods.
#[derive(Clone, Copy)]
struct Shape<'a> {
    image: Option<&'a String>,
    resources: Option<&'a Value>,
    overlay: Option<&'a Value>,
}

/// What the pods run.
struct Workload<'a> {
    config: Value,
    secrets: Vec<&'a str>,
    grace_seconds: u64,
    /// The request, if the user has declared no resources.
    memory: &'a str,
}

/// The pods of a subscription that has no pool.
pub fn template(
    resource: &PulseSubscription,
    options: &Options,
    revision: &str,
    track: Track,
) -> Value {
    let (spec, workers) = (&resource.spec, &resource.spec.workers);
    let shape = Shape {
        image: workers.image.as_ref(),
        resources: workers.resources.as_ref(),
        overlay: workers.pod_template.as_ref(),
    };
    let config = spec.worker_config(Some(revision), track == Track::Canary);
    let workload = Workload {
        config: json!(config),
        secrets: config.secrets().into_keys().collect(),
        grace_seconds: grace_seconds(spec.sink.as_ref().map(|it| it.timeout_ms), shape.image),
        memory: "64Mi",
    };
    let mut template = build(shape, workload, options);
    set_labels(&mut template, resource, revision, track);
    template
}

/// Kubernetes expands `$(NAME)` in a variable's value, and reads `$$` as `$`.
fn literal(config: &Value) -> String {
    config.to_string().replace('$', "$$")
}

/// The volumes of these Secrets, and the worker's mounts of them.
fn secret_volumes(secrets: &[&str]) -> (Vec<Value>, Vec<Value>) {
    let volume = |(index, secret)| {
        let (name, path) = (format!("pulse-secret-{index}"), format!("{SECRETS_DIR}/{secret}"));
        let mount = json!({"name": name, "mountPath": path, "readOnly": true});
        (json!({"name": name, "secret": {"secretName": secret}}), mount)
    };
    secrets.iter().enumerate().map(volume).unzip()
}

fn build(shape: Shape, workload: Workload, options: &Options) -> Value {
    let (mut volumes, mut mounts) = secret_volumes(&workload.secrets);
    volumes.insert(0, json!({"name": "pulse-tmp", "emptyDir": {"medium": "Memory"}}));
    mounts.insert(0, json!({"name": "pulse-tmp", "mountPath": "/tmp"}));
    let probe = |path, period, failures| {
        let get = json!({"path": path, "port": "metrics"});
        json!({"httpGet": get, "periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": failures})
    };
    let requests = json!({"requests": {"cpu": "10m", "memory": workload.memory}});
    let mut worker = json!({
        "name": "worker",
        "image": shape.image.unwrap_or(&options.worker_image),
        "env": [
            {"name": CONFIG_ENV, "value": literal(&workload.config)},
            {"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
        ],
        "ports": [{"name": "metrics", "containerPort": HEALTH_PORT}],
        "readinessProbe": probe("/readyz", 2, 3),
        "livenessProbe": probe("/healthz", 10, 6),
        "resources": shape.resources.unwrap_or(&requests),
        "volumeMounts": mounts,
        "securityContext": {
            "runAsNonRoot": true,
            "runAsUser": NON_ROOT,
            "runAsGroup": NON_ROOT,
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"]},
        },
    });
    if let (None, Some(policy)) = (shape.image, &options.worker_image_pull_policy) {
        worker["imagePullPolicy"] = json!(policy);
    }
    let mut template = json!({
        "metadata": {"annotations": {"kubectl.kubernetes.io/default-container": "worker"}},
        "spec": {
            "containers": [worker],
            "volumes": volumes,
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "terminationGracePeriodSeconds": workload.grace_seconds,
            "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
        },
    });
    if let Some(overlay) = shape.overlay {
        merge(&mut template, overlay);
    }
    template
}

/// This comes last, so that no overlay can take a pod out of its selector.
fn set_labels(template: &mut Value, owner: &impl PulseResource, revision: &str, track: Track) {
    let mut labels = labels(owner, track);
    labels[REVISION] = json!(revision);
    merge(template, &json!({"metadata": {"labels": labels}}));
}

/// Objects merge by key and lists by their items' `name`, null removes a field, and the rest replaces.
fn merge(base: &mut Value, overlay: &Value) {
    let named = |items: &[Value]| items.iter().all(|item| item["name"].is_string());
    match (base, overlay) {
        (Value::Object(base), Value::Object(overlay)) => {
            for (key, value) in overlay {
                if value.is_null() {
                    base.shift_remove(key);
                } else {
                    merge(base.entry(key).or_insert(Value::Null), value);
                }
            }
        }
        (Value::Array(base), Value::Array(overlay)) if named(base) => {
            let ours = base.len();
            for item in overlay {
                match base[..ours].iter_mut().find(|existing| existing["name"] == item["name"]) {
                    Some(existing) => merge(existing, item),
                    None => base.push(item.clone()),
                }
            }
        }
        (base, overlay) => *base = overlay.clone(),
    }
}

fn labels<R: PulseResource>(resource: &R, track: Track) -> Value {
    json!({
        "app.kubernetes.io/name": "pulse-worker",
        "app.kubernetes.io/managed-by": "pulse-operator",
        R::LABEL: resource.name_any(),
        TRACK: track.label(),
    })
}

fn child<R: PulseResource>(
    resource: &R,
    track: Track,
    api_version: &str,
    kind: &str,
    mut spec: Value,
) -> Value {
    spec["selector"] =
        json!({"matchLabels": {R::LABEL: resource.name_any(), TRACK: track.label()}});
    json!({
        "apiVersion": api_version,
        "kind": kind,
        "metadata": {
            "name": track.object_name::<R>(&resource.name_any()),
            "labels": labels(resource, track),
            "ownerReferences": Vec::from_iter(resource.controller_owner_ref(&())),
        },
        "spec": spec,
    })
}

pub fn deployment(
    resource: &impl PulseResource,
    track: Track,
    template: Value,
    replicas: u32,
) -> Value {
    // A stable pod stops only once its replacement is ready. A canary that is replaced goes at once.
    let unavailable = u32::from(track == Track::Canary);
    let spec = json!({
        "replicas": replicas,
        "revisionHistoryLimit": 2,
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": unavailable, "maxSurge": "25%"}},
        "template": template,
    });
    child(resource, track, "apps/v1", "Deployment", spec)
}

/// One pod at a time, which never blocks the drain of a node, even with a single replica.
pub fn disruption_budget(resource: &impl PulseResource) -> Value {
    let spec = json!({"maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow"});
    child(resource, Track::Stable, "policy/v1", "PodDisruptionBudget", spec)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::crd::tests::resource;

    fn options() -> Options {
        Options { worker_image: "pulse:1".into(), ..Options::default() }
    }

    fn revision_of(changes: Value) -> String {
        revision(&resource(changes), &options()).id
    }

    #[test]
    fn only_worker_fields_make_a_new_revision() {
        let same = [
            json!({"configVersion": 3, "maxRetries": 9, "ordered": true}),
            json!({"workers": {"replicas": 7}, "paused": true, "deletionPolicy": "Delete"}),
            json!({"rollout": {"strategy": "Drain"}, "backlogThreshold": {"maxEvents": 5}}),
        ];
        for changes in same {
            assert_eq!(revision_of(changes.clone()), revision_of(json!({})), "{changes}");
        }
        assert_eq!(revision_of(json!({"batchSize": 5})), revision_of(json!({"batchSize": 50})));
        let other = [
            json!({"batchSize": 5}),
            json!({"sink": {"url": "http://other/"}}),
            json!({"maxConcurrency": 3}),
            json!({"pollIntervalMs": 30}),
            json!({"changeStream": true}),
            json!({"lockTimeoutMs": 3000}),
            json!({"historyRetentionMs": 0}),
            json!({"mongodb": {"secretRef": {"name": "other"}}}),
            json!({"workers": {"image": "mine:2"}}),
            json!({"workers": {"resources": {"limits": {"memory": "1Gi"}}}}),
            json!({"workers": {"podTemplate": {"spec": {"nodeName": "a"}}}}),
        ];
        let before = revision(&resource(json!({})), &options());
        for changes in other {
            let after = revision(&resource(changes.clone()), &options());
            assert!(after.id != before.id && after.spec_hash != before.spec_hash, "{changes}");
        }
    }

    #[test]
    fn a_new_default_image_changes_the_revision_unless_the_image_is_pinned() {
        let upgraded = Options { worker_image: "pulse:2".into(), ..options() };
        let (plain, pinned) =
            (resource(json!({})), resource(json!({"workers": {"image": "mine:1"}})));
        assert_ne!(revision(&plain, &options()).id, revision(&plain, &upgraded).id);
        assert_eq!(revision(&plain, &options()).spec_hash, revision(&plain, &upgraded).spec_hash);
        assert_eq!(revision(&pinned, &options()), revision(&pinned, &upgraded));
    }

    /// Otherwise an upgrade of the operator would replace pods whose image is pinned, and would take
    /// every other rollout for its owner's.
    #[test]
    fn a_revision_is_what_release_0_1_0_made_of_the_same_spec() {
        let revision = revision(&resource(json!({"workers": {"image": "mine:1"}})), &options());
        assert_eq!([revision.id, revision.spec_hash], ["1c7a3dfb82", "36697b7510"]);
    }

    #[test]
    fn a_pod_template_adds_to_the_worker_and_cannot_change_its_selector() {
        let overlay = json!({
            "metadata": {"labels": {"team": "billing", TRACK: "mine"}},
            "spec": {"containers": [
                {"name": "handler", "image": "handler:1"},
                {"name": "worker", "env": [{"name": "RUST_LOG", "value": "debug"}], "securityContext": {"runAsUser": null}},
            ]},
        });
        let pod = template(
            &resource(json!({"workers": {"podTemplate": overlay}})),
            &options(),
            "r",
            Track::Stable,
        );
        let containers = &pod["spec"]["containers"];
        assert_eq!(
            (&containers[0]["image"], &containers[1]["image"]),
            (&json!("pulse:1"), &json!("handler:1"))
        );
        let variables =
            containers[0]["env"].as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap());
        assert_eq!(variables.collect::<Vec<_>>(), ["PULSE_WORKER_CONFIG", "POD_NAME", "RUST_LOG"]);
        assert_eq!(containers[0]["securityContext"].get("runAsUser"), None);
        assert_eq!(containers[0]["securityContext"]["runAsNonRoot"], true);
        assert_eq!(pod["metadata"]["labels"]["team"], "billing");
        assert_eq!(pod["metadata"]["labels"][TRACK], "stable");
    }

    #[test]
    fn a_stable_pod_stops_only_once_its_replacement_is_ready() {
        let stable = deployment(&resource(json!({})), Track::Stable, json!({}), 2);
        assert_eq!(stable["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"], 0);
    }

    #[test]
    fn a_dollar_in_a_topic_is_not_expanded_by_kubernetes() {
        let pod =
            template(&resource(json!({"topic": "$(POD_NAME)"})), &options(), "r", Track::Stable);
        assert!(
            pod["spec"]["containers"][0]["env"][0]["value"]
                .as_str()
                .unwrap()
                .contains(r#""$$(POD_NAME)""#)
        );
    }
}
