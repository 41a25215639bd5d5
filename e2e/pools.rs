//! Pools on real pods.

use std::{assert_matches, collections::BTreeSet};

use bson::doc;
use futures::future::join_all;
use serde_json::{Value, json};

use crate::canaries::{answering, with_sidecar};
use crate::support::{Mongod, NEXT_IMAGE, TestEnv, Traffic, condition, eventually, merged};

/// Judged in seconds, and never taken for idle.
fn brief_canary() -> Value {
    json!({"canary": {"durationSeconds": 1, "minDeliveries": 1, "idleSeconds": 600}})
}

fn pool(name: &str, spec: Value) -> Value {
    json!({
        "apiVersion": "pulse-operator.dev/v1alpha1", "kind": "PulseWorkerPool",
        "metadata": {"name": name}, "spec": merged(json!({"rollout": brief_canary()}), spec),
    })
}

fn in_pool(pool: &str, spec: Value) -> Value {
    merged(json!({"workers": {"pool": pool}, "rollout": brief_canary()}), spec)
}

fn topic(number: usize) -> String {
    format!("topic-{number}")
}

impl TestEnv {
    async fn apply_all(&self, items: impl IntoIterator<Item = Value>) {
        self.apply(&json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(items)}))
            .await;
    }

    async fn wait_all_rolled_out(&self) {
        let all = ["rollout", "status", "--all", "--timeout=400", "--namespace", &self.namespace];
        self.pulse(&all).ok().await;
    }

    /// How many pod templates the pool's Deployment has had.
    async fn rolls_of(&self, pool: &str) -> u32 {
        let deployment = self.get(&format!("deployment/{pool}-pulse-pool")).await;
        let annotations = &deployment["metadata"]["annotations"];
        annotations["deployment.kubernetes.io/revision"].as_str().unwrap().parse().unwrap()
    }

    /// The names of the Deployments whose pods have reported for this topic, once only those are left.
    async fn wait_runs_in(&self, topic: &str, deployment: &str, pods: usize) {
        eventually(&format!("{topic} to run in {deployment} alone"), async || {
            let workers = self.db.collection::<()>("orionjs.pulse.workers");
            let names = workers.distinct("name", doc! {"topic": topic}).await.unwrap();
            let is_there = |name: &bson::Bson| {
                name.as_str().unwrap().rsplitn(3, '-').last() == Some(deployment)
            };
            (names.len() == pods && names.iter().all(is_there))
                .then_some(())
                .ok_or(format!("{names:?}"))
        })
        .await
    }

    /// Since when each resource has been Ready.
    async fn ready_times(&self) -> Vec<Value> {
        let list = self.kubectl(&["get", "psub,ppool"]).json().await;
        let since = |it: &Value| {
            json!([it["metadata"]["name"], condition(it, "Ready")["lastTransitionTime"]])
        };
        list["items"].as_array().unwrap().iter().map(since).collect()
    }
}

async fn all_flow(env: &TestEnv, traffic: &[Traffic]) {
    join_all(traffic.iter().map(|it| it.flows_to(&env.sink))).await;
}

#[tokio::test]
async fn a_pool_of_thirty_loses_and_repeats_nothing_through_every_kind_of_change() {
    let env = TestEnv::start_alone("thirty").await;
    let billing = |spec| pool("billing", merged(json!({"replicas": 2}), spec));
    let member = |number, spec| env.manifest(&topic(number), in_pool("billing", spec));
    let lone = |number| env.manifest(&topic(number), json!({"rollout": brief_canary()}));
    let others = [lone(0), billing(json!({})), pool("other", json!({}))];
    env.apply_all((1..30).map(|number| member(number, json!({}))).chain(others)).await;
    env.wait_all_rolled_out().await;
    let traffic: Vec<_> =
        (0..30).map(|number| Traffic::start(&env.db, &topic(number), 1)).collect();
    all_flow(&env, &traffic).await;

    // One joins, one moves and one leaves.
    let moved = env.manifest(&topic(1), in_pool("other", json!({})));
    env.apply_all([member(0, json!({})), moved, lone(2)]).await;
    env.wait_all_rolled_out().await;
    env.wait_runs_in(&topic(0), "billing-pulse-pool", 2).await;
    env.wait_runs_in(&topic(1), "other-pulse-pool", 1).await;
    env.wait_runs_in(&topic(2), "topic-2-pulse", 1).await;
    assert_eq!(env.get("deployment/topic-0-pulse").await, Value::Null);

    // Twenty get a new sink, each through a canary of its own, and a new version.
    let (rolls, release) =
        (env.rolls_of("billing").await, json!({"sink": env.sink_at("/new"), "configVersion": 1}));
    env.apply_all((10..30).map(|number| member(number, release.clone()))).await;
    env.wait_all_rolled_out().await;
    // The pool waits only 150 s for the last canary, which a busy machine can exceed.
    let (before, rolls) = (rolls, env.rolls_of("billing").await);
    assert_matches!(rolls - before, 1 | 2);
    assert_eq!(env.stored_version(&topic(29)).await, 1);

    // A sidecar that crashes costs the pool one canary.
    let crashing = with_sidecar("exit 3")["workers"].take();
    env.apply(&billing(crashing)).await;
    assert!(env.rollout("status", "ppool/billing").fails().await.contains("exit code 3"));
    assert_eq!(env.argo_health("ppool/billing").await, "Degraded");
    env.apply(&billing(json!({}))).await;
    env.rollout("status", "ppool/billing").ok().await;
    assert_eq!(env.rolls_of("billing").await, rolls);

    // The operator is upgraded, and is killed on the way.
    let ready_times = env.ready_times().await;
    env.operator.install(&["--set=image.tag=e2e-next"]).await;
    let is_upgrading = |it: &Value| it["status"]["rollout"]["upgrade"] == true;
    env.wait_for("ppool/billing", "its upgrade", is_upgrading).await;
    env.operator.kill().await;
    env.wait_all_rolled_out().await;
    let images = ["get", "deployments", "--output=jsonpath={..containers[0].image}"];
    assert_eq!(env.kubectl(&images).ok().await, [NEXT_IMAGE; 3].join(" "));
    assert_eq!(env.ready_times().await, ready_times);

    // Three members are in trouble: a failing sink, a missing Secret and a dead database. The pool
    // replaces its pods all the same.
    let mut server = Mongod::start().await;
    env.put_secret("vanishes", &[("uri", &env.uri)]).await;
    env.put_secret("dies", &[("uri", &server.uri("shop"))]).await;
    let with_secret = |name| json!({"mongodb": {"secretRef": {"name": name}}});
    let specs =
        [json!({"sink": env.sink_at("/broken")}), with_secret("vanishes"), with_secret("dies")];
    env.apply_all((30..).zip(specs).map(|(number, spec)| member(number, spec))).await;
    env.wait_all_rolled_out().await;
    env.sink.answer_with(|call| if call.path == "/broken" { 503 } else { 200 });
    crate::support::insert_events(&env.db, &topic(30), 0..5000).await;
    env.kubectl(&["delete", "secret", "vanishes"]).ok().await;
    server.stop();
    env.apply(&billing(json!({"workerCount": 200}))).await;
    env.rollout("status", "ppool/billing").ok().await;
    let troubles =
        ["topic-30 (SinkUnavailable), topic-31 (SecretMissing), topic-32 (DatabaseUnreachable)"];
    let names_them =
        |it: &Value| troubles.iter().all(|text| it["status"]["message"].to_string().contains(text));
    let status =
        env.wait_for("ppool/billing", "its members' trouble", names_them).await["status"].take();
    assert_eq!((&status["members"], &status["readyMembers"]), (&json!(31), &json!(29)));
    assert!(status["backlog"]["total"].as_u64().unwrap() >= 4990, "{status}");
    assert_eq!(env.argo_health("ppool/billing").await, "Healthy");

    all_flow(&env, &traffic).await;
    join_all(traffic.into_iter().map(|it| it.none_lost(&env.sink))).await;
    let (mut seen, mut repeats) = (BTreeSet::new(), env.sink.accepted());
    repeats.retain(|number| !seen.insert(*number));
    assert_eq!(repeats, [0; 0], "events were repeated");
    assert_eq!(env.dead_letters().await, 0);
}

#[tokio::test]
async fn a_pool_may_come_after_its_members_scales_and_tries_a_sidecar_on_them_all() {
    let env = TestEnv::start("sidecar-pool").await;
    let (good, bad) = (answering(200), answering(500));
    let spec = in_pool(
        "billing",
        json!({"sink": good["sink"], "maxRetries": 0, "deletionPolicy": "Delete"}),
    );
    env.apply_all(["a", "b"].map(|name| env.manifest(name, spec.clone()))).await;
    let message = env.wait_condition("a", "Ready", "False", "PoolMissing").await;
    assert!(message.contains("no PulseWorkerPool billing"), "{message}");
    env.apply(&pool("billing", good["workers"].clone())).await;
    env.wait_all_rolled_out().await;

    // Only one member has traffic, and the sidecar fails it.
    let _traffic = Traffic::start(&env.db, "a", 4);
    env.apply(&pool("billing", bad["workers"].clone())).await;
    let aborted = env.wait_rollout("ppool/billing", "CanaryErrors").await;
    assert!(aborted["message"].as_str().unwrap().contains("for a"), "{aborted}");
    assert_eq!(env.dead_letters().await, 0);
    env.apply(&pool("billing", good["workers"].clone())).await;

    assert!(
        env.kubectl(&["scale", "psub/a", "--replicas=2"])
            .fails()
            .await
            .contains("on the PulseWorkerPool")
    );
    env.kubectl(&["scale", "ppool/billing", "--replicas=2"]).ok().await;
    env.wait_for("b", "two workers", |it| it["status"]["readyReplicas"] == 2).await;
    env.wait_for("ppool/billing", "Ready", |it| it["status"]["reason"] == "Ready").await;
    let table = env.kubectl(&["get", "ppool", "--no-headers"]).ok().await;
    assert_eq!(table.split_whitespace().take(4).collect::<Vec<_>>(), ["billing", "2", "True", "2"]);
    let members =
        format!("pulse_pool_members{{pool_namespace=\"{}\",pool=\"billing\"}} 2", env.namespace);
    assert!(env.operator_metrics().await.contains(&members));

    // Its document goes only when no pod of the pool runs it any more.
    env.kubectl(&["delete", "psub", "b"]).ok().await;
    assert_eq!(env.stored_subscription("b").await, None);
    let running = "--field-selector=status.phase=Running";
    let pods =
        env.kubectl(&["get", "pods", running, "--output=jsonpath={..annotations}"]).ok().await;
    assert!(pods.contains("\"a=") && !pods.contains(",b="), "{pods}");
}
