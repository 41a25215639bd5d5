//! A pool's pods: a template with no members, which is what the pool rolls out, and the members on top.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    Shape, Track, Workload, digest, grace_seconds, literal, merge, secret_volumes, set_labels,
};
use crate::crd::{Membership, PulseResource, PulseSubscription, PulseWorkerPool};
use crate::operator::{Options, plan::Revision};
use crate::worker::{MEMBER_ENV_PREFIX, POOL_CONFIG_VERSION, PoolConfig, WorkerConfig};

/// On a pool's pods: each member and its revision, as `NAME=REVISION,NAME=REVISION`.
pub const MEMBERS: &str = "pulse-operator.dev/members";

/// A subscription, as a pool's pod runs it.
#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub name: String,
    pub membership: Membership,
}

/// The members and revisions in the annotations of a pod or a pod template.
pub fn members_in(metadata: &ObjectMeta) -> impl Iterator<Item = (&str, &str)> {
    let list = metadata.annotations.as_ref().and_then(|it| it.get(MEMBERS));
    list.into_iter().flat_map(|list| list.split(',')).filter_map(|entry| entry.split_once('='))
}

/// The revision that the pool's spec asks for, under this operator's options.
pub fn pool_revision(pool: &PulseWorkerPool, options: &Options) -> Revision {
    let spec = &pool.spec;
    let shape = Shape {
        image: spec.image.as_ref(),
        resources: spec.resources.as_ref(),
        overlay: spec.pod_template.as_ref(),
    };
    let worker_count = spec.worker_count.and_then(|count| count.try_into().ok());
    let workload = Workload {
        config: json!(PoolConfig { version: POOL_CONFIG_VERSION, worker_count }),
        secrets: Vec::new(),
        grace_seconds: grace_seconds(None, shape.image),
        memory: "128Mi",
    };
    let mut template = super::build(shape, workload, options);
    let id = digest(template.clone());
    set_labels(&mut template, pool, &id, Track::Stable);
    Revision {
        id,
        spec_hash: digest(json!([spec.image, spec.resources, spec.pod_template, worker_count])),
        has_default_image: spec.image.is_none(),
        template: template.to_string(),
    }
}

/// A member's revision covers its own configuration and the pool's name. The pool rolls out the rest.
pub(super) fn member_revision(resource: &PulseSubscription, pool: &str) -> Revision {
    let id = digest(json!([pool, super::worker_fields(resource)]));
    let config = json!(resource.spec.worker_config(Some(&id), false)).to_string();
    let membership = Membership { pool: pool.into(), revision: id.clone(), config };
    let template = json!(membership).to_string();
    Revision { spec_hash: id.clone(), id, has_default_image: false, template }
}

/// The pods of `owner` that run these members. `owner` is the pool, or a member that has a canary of its
/// own. In a canary, every member takes the deliveries that are reserved for `revision`.
pub fn with_members(
    pool_template: &str,
    members: &[Member],
    owner: &impl PulseResource,
    (revision, track): (&str, Track),
) -> Value {
    let mut template: Value = serde_json::from_str(pool_template).unwrap_or_default();
    let read = |member: &Member| {
        let config: WorkerConfig = serde_json::from_str(&member.membership.config).ok()?;
        Some(match track {
            Track::Stable => config,
            Track::Canary => {
                WorkerConfig { revision: Some(revision.into()), canary: true, ..config }
            }
        })
    };
    let configs: Vec<_> = members.iter().filter_map(read).collect();
    let variable = |(index, config)| json!({"name": format!("{MEMBER_ENV_PREFIX}{index}"), "value": literal(&json!(config))});
    let env: Vec<_> = configs.iter().enumerate().map(variable).collect();
    let mut secrets: Vec<_> = configs.iter().flat_map(|it| it.secrets().into_keys()).collect();
    secrets.sort_unstable();
    secrets.dedup();
    let (mut volumes, mounts) = secret_volumes(&secrets);
    // A pod would otherwise not start while one member's Secret is missing.
    volumes.iter_mut().for_each(|volume| volume["secret"]["optional"] = json!(true));
    let timeouts = configs.iter().filter_map(|it| Some(it.sink.as_ref()?.timeout_ms));
    let grace = template["spec"]["terminationGracePeriodSeconds"].as_u64().unwrap_or_default();
    let list: Vec<_> =
        members.iter().map(|it| format!("{}={}", it.name, it.membership.revision)).collect();
    let added = json!({
        "metadata": {"annotations": {MEMBERS: list.join(",")}, "labels": {PulseWorkerPool::LABEL: null}},
        "spec": {
            "containers": [{"name": "worker", "env": env, "volumeMounts": mounts}],
            "volumes": volumes,
            "terminationGracePeriodSeconds": grace.max(grace_seconds(timeouts.max(), None)),
        },
    });
    merge(&mut template, &added);
    set_labels(&mut template, owner, revision, track);
    template
}

impl Member {
    /// What the subscription's status asks this pool to run.
    pub fn of(subscription: &PulseSubscription, pool: &str) -> Option<Self> {
        let membership = subscription.status.as_ref()?.pools.iter().find(|it| it.pool == pool)?;
        let is_staying = subscription.metadata.deletion_timestamp.is_none();
        is_staying.then(|| Self { name: subscription.name_any(), membership: membership.clone() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::crd::tests::{pool, resource};

    fn member(name: &str, changes: Value) -> Member {
        let template = member_revision(&resource(changes), "billing").template;
        Member { name: name.into(), membership: serde_json::from_str(&template).unwrap() }
    }

    #[test]
    fn a_pod_has_every_member_and_needs_none_of_their_secrets_to_start() {
        let signed = json!({"url": "http://b/", "timeoutMs": 90_000, "signingSecretRef": {"name": "keys", "key": "k"}});
        let members = [member("a", json!({"topic": "$(A)"})), member("b", json!({"sink": signed}))];
        let pool = pool(json!({"workerCount": 8}));
        let revision = pool_revision(&pool, &Options::default());
        let pod = with_members(&revision.template, &members, &pool, (&revision.id, Track::Stable));

        let env = pod["spec"]["containers"][0]["env"].as_array().unwrap();
        let names: Vec<_> = env.iter().map(|it| it["name"].as_str().unwrap()).collect();
        assert_eq!(names, ["PULSE_WORKER_CONFIG", "POD_NAME", "PULSE_MEMBER_0", "PULSE_MEMBER_1"]);
        let own = env[0]["value"].as_str().unwrap();
        assert_eq!(PoolConfig::from_json(own).unwrap().worker_count.unwrap().get(), 8);
        assert!(WorkerConfig::from_json(own).unwrap_err().problem.contains("matches the operator"));
        assert!(env[2]["value"].as_str().unwrap().contains("$$(A)"));
        let secrets =
            pod["spec"]["volumes"].as_array().unwrap()[1..].iter().map(|it| &it["secret"]);
        let optional = |name| json!({"secretName": name, "optional": true});
        assert!(secrets.eq(&["keys", "mongodb"].map(optional)), "{pod}");
        assert_eq!(pod["spec"]["terminationGracePeriodSeconds"], 105);
        let metadata = serde_json::from_value(pod["metadata"].clone()).unwrap();
        let listed = members.iter().map(|it| (&*it.name, &*it.membership.revision));
        assert!(members_in(&metadata).eq(listed));
    }

    #[test]
    fn a_members_canary_has_the_pools_sidecar_and_is_not_among_the_pools_pods() {
        let sidecar = json!({"spec": {"containers": [{"name": "handler", "image": "handler:1"}]}});
        let revision = pool_revision(&pool(json!({"podTemplate": sidecar})), &Options::default());
        let (members, owner) = ([member("orders", json!({}))], resource(json!({})));
        let pod = with_members(&revision.template, &members, &owner, ("r", Track::Canary));
        let (labels, containers) = (&pod["metadata"]["labels"], &pod["spec"]["containers"]);
        assert_eq!(labels.get(PulseWorkerPool::LABEL), None);
        assert_eq!(labels[PulseSubscription::LABEL], "orders");
        assert_eq!(containers[1]["image"], "handler:1");
        let config = WorkerConfig::from_json(containers[0]["env"][2]["value"].as_str().unwrap());
        assert_eq!(config.map(|it| (it.canary, it.revision)).unwrap(), (true, Some("r".into())));
    }
}
