//! Canaries on real pods, with events flowing.

use bson::doc;
use futures::future::join_all;
use serde_json::{Value, json};

use crate::support::{BUSYBOX_IMAGE, Mongod, TestEnv, Traffic, eventually, manual, merged, quick};

fn reasons(events: &[(String, String)]) -> Vec<&str> {
    events.iter().map(|(reason, _)| reason.as_str()).collect()
}

#[tokio::test]
async fn one_apply_tries_a_canary_rolls_the_rest_and_stores_the_version_last() {
    let env = TestEnv::start("two-phase").await;
    let two = json!({"workers": {"replicas": 2}});
    env.subscribe("orders", quick(two.clone())).await;
    let old_pods = env.pod_names("orders").await;
    // The lowest rate at which a canary must still get its share.
    let traffic = Traffic::start(&env.db, "orders", 2);
    traffic.flows_to(&env.sink).await;

    let release = json!({"sink": env.sink_at("/new"), "configVersion": 1, "maxRetries": 7});
    env.declare("orders", quick(merged(two, release))).await;
    eventually("version 1 in MongoDB", async || {
        (env.stored_version("orders").await == 1).then_some(()).ok_or("0")
    })
    .await;
    let running = env
        .kubectl(&["get", "pods", "--field-selector=status.phase=Running", "--output=name"])
        .ok()
        .await;
    assert!(
        old_pods.iter().all(|pod| !running.contains(pod)),
        "an old pod outlived the commit: {running}"
    );

    let progress = env.rollout("status", "orders").ok().await;
    assert!(progress.contains("The canary was promoted: it delivered"), "{progress}");
    let status = env.wait_ready("orders").await["status"].take();
    assert!(status["rollout"]["canary"]["successes"].as_u64().unwrap() >= 3, "{status}");
    assert_eq!(
        (&status["settings"]["maxRetries"], &status["readyReplicas"]),
        (&json!(7), &json!(2))
    );
    env.wait_event("orders", "VersionStored").await;
    let events = env.events("orders").await;
    let phases = ["Complete", "Canary", "Rolling", "Committing", "Complete", "VersionStored"];
    assert!(reasons(&events).ends_with(&phases), "{events:?}");
    traffic.none_lost(&env.sink).await;
    assert_eq!(env.sink.received().last().unwrap().path, "/new");
}

/// Workers whose sink is a sidecar that runs `script`.
pub fn with_sidecar(script: &str) -> Value {
    let restricted = json!({"runAsNonRoot": true, "allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
    let sidecar = json!({
        "name": "handler", "image": BUSYBOX_IMAGE, "imagePullPolicy": "Never", "command": ["sh", "-c", script],
        "readinessProbe": {"tcpSocket": {"port": 8000}, "periodSeconds": 1}, "securityContext": restricted,
    });
    let sink = json!({"url": "http://127.0.0.1:8000/cgi-bin/handle"});
    json!({"sink": sink, "workers": {"podTemplate": {"spec": {"containers": [sidecar]}}}})
}

/// The form that docs/rollouts.md shows.
fn as_native_sidecar(mut spec: Value) -> Value {
    let pod = &mut spec["workers"]["podTemplate"]["spec"];
    let probe = json!({"tcpSocket": {"port": 8000}, "periodSeconds": 1, "failureThreshold": 60});
    let native = json!({"restartPolicy": "Always", "startupProbe": probe, "readinessProbe": null});
    *pod = json!({"initContainers": [merged(pod["containers"][0].take(), native)]});
    spec
}

pub fn answering(status: u16) -> Value {
    with_sidecar(&format!(
        r#"mkdir /tmp/cgi-bin; cd /tmp/cgi-bin
        printf '%s\n' '#!/bin/sh' 'head -c "$CONTENT_LENGTH" >/dev/null' 'printf "Status: {status} No\r\n\r\n"' >handle
        chmod +x handle; httpd -p 8000 -h /tmp; trap exit TERM; sleep 9999 & wait"#
    ))
}

#[tokio::test]
async fn bad_canaries_are_aborted_harm_nothing_and_stay_aborted() {
    let env = TestEnv::start("bad-canaries").await;
    let never_pull =
        json!({"spec": {"containers": [{"name": "worker", "imagePullPolicy": "Never"}]}});
    let faults = [
        ("answers-500", answering(500), "CanaryErrors", "500"),
        ("answers-400", as_native_sidecar(answering(400)), "CanaryErrors", "400"),
        ("crashes", with_sidecar("exit 3"), "CanaryFailing", "exit code 3"),
        (
            "no-image",
            json!({"workers": {"image": "localhost/absent:1", "podTemplate": never_pull}}),
            "CanaryFailing",
            "absent:1",
        ),
        (
            "misspelt",
            json!({"workers": {"podTemplate": {"spec": {"nodeSelecter": {}}}}}),
            "InvalidWorkers",
            "nodeSelecter",
        ),
    ];
    // With no retries, one failure that was not refunded would be a dead letter.
    let good = quick(json!({"maxRetries": 0}));
    let try_fault = async |(name, fault, reason, cause): (&str, Value, &str, &str)| {
        env.subscribe(name, good.clone()).await;
        let stable = env.pod_names(name).await;
        let traffic = Traffic::start(&env.db, name, 4);
        let bad = merged(merged(good.clone(), fault), json!({"configVersion": 1}));
        env.declare(name, bad.clone()).await;

        let aborted = env.wait_rollout(name, "Aborted").await;
        assert_eq!(aborted["reason"], reason, "{aborted}");
        let message = env.wait_condition(name, "Stalled", "True", "RolloutAborted").await;
        assert!(message.contains(cause), "{message}");
        assert_eq!(env.wait_event(name, "RolloutAborted").await, message);
        env.declare(name, bad).await;
        env.wait_pods(name, &stable).await;
        traffic.flows_to(&env.sink).await;
        assert_eq!(env.wait_rollout(name, "Aborted").await["since"], aborted["since"]);
        assert_eq!(env.stored_version(name).await, 0);

        if name == "answers-500" {
            assert_eq!(env.argo_health(name).await, "Degraded");
            env.subscribe(
                name,
                merged(good.clone(), json!({"sink": env.sink_at("/fixed"), "configVersion": 1})),
            )
            .await;
            assert_eq!(env.stored_version(name).await, 1);
        } else {
            env.subscribe(name, good.clone()).await;
            assert_eq!(env.pod_names(name).await, stable);
        }
        traffic.none_lost(&env.sink).await;
        let events = env.events(name).await;
        let tries = reasons(&events).iter().filter(|reason| **reason == "Canary").count();
        assert_eq!(tries, if name == "answers-500" { 2 } else { 1 }, "{events:?}");
    };
    join_all(faults.map(try_fault)).await;
    assert_eq!(env.dead_letters().await, 0);
}

#[tokio::test]
async fn a_person_can_replace_abort_retry_and_promote_a_canary() {
    let env = TestEnv::start("manual").await;
    env.subscribe("orders", json!({})).await;
    let stable = env.pod_names("orders").await;
    assert!(env.rollout("promote", "orders").fails().await.contains("nothing to promote"));
    let traffic = Traffic::start(&env.db, "orders", 4);

    env.declare("orders", manual(json!({"sink": env.sink_at("/first"), "configVersion": 1}))).await;
    let first = env.wait_rollout("orders", "AwaitingPromotion").await;
    assert_eq!(env.argo_health("orders").await, "Suspended");
    env.declare("orders", manual(json!({"sink": env.sink_at("/second"), "configVersion": 1})))
        .await;
    let second = env.wait_rollout("orders", "AwaitingPromotion").await;
    assert_ne!(first["revision"], second["revision"]);
    let pods = env.worker_pods("orders").await;
    let revision = |pod: &Value| pod["metadata"]["labels"]["pulse-operator.dev/revision"].clone();
    assert!(pods.len() == 2 && pods.iter().all(|pod| revision(pod) != first["revision"]));

    env.rollout("abort", "orders").ok().await;
    assert!(env.rollout("status", "orders").fails().await.contains("A person asked for it"));
    env.wait_pods("orders", &stable).await;
    env.rollout("retry", "orders").ok().await;
    env.wait_rollout("orders", "AwaitingPromotion").await;
    assert_eq!(env.stored_version("orders").await, 0);
    env.rollout("promote", "orders").ok().await;
    env.rollout("status", "orders").ok().await;
    assert_eq!(env.stored_version("orders").await, 1);
    traffic.none_lost(&env.sink).await;
    assert_eq!(env.sink.received().last().unwrap().path, "/second");
}

#[tokio::test]
async fn an_idle_canary_is_promoted_but_not_while_the_database_is_busy() {
    let (env, primary) = tokio::join!(TestEnv::start("lag"), Mongod::start());
    let secondary = primary.add_secondary().await;
    env.put_secret("mongodb", &[("uri", &primary.uri("shop"))]).await;
    let canary = json!({"durationSeconds": 1, "idleSeconds": 3, "maxReplicationLagSeconds": 2, "maxQueuedOperations": 2});
    env.subscribe("orders", json!({"rollout": {"canary": canary}})).await;

    secondary.admin(doc! {"configureFailPoint": "stopReplProducer", "mode": "alwaysOn"}).await;
    let _writes = Traffic::start(&primary.client.database("shop"), "another-topic", 2);
    env.declare("orders", json!({"rollout": {"canary": canary}, "maxConcurrency": 2})).await;
    assert!(
        env.wait_event("orders", "DatabaseBusy")
            .await
            .contains("secondary is more than 2 s behind")
    );
    env.let_reconcile(3).await;
    assert_eq!(env.wait_rollout("orders", "DatabaseBusy").await["phase"], "Canary");
    assert_eq!(env.argo_health("orders").await, "Progressing");

    // A lock on another database, with writers queued behind it, takes over from the lag.
    let admin = primary.client.database("admin");
    let lock =
        doc! {"sleep": 1, "secs": 600, "lock": "w", "lockTarget": "locked", "comment": "lock"};
    tokio::spawn(async move { admin.run_command(lock).await });
    let locked = primary.client.database("locked");
    let _writers: Vec<_> = (0..4).map(|_| Traffic::start(&locked, "queued", 10)).collect();
    let queued = |psub: &Value| {
        psub["status"]["rollout"]["message"].to_string().contains("more than 2 operations queued")
    };
    env.wait_for("orders", "a hold on the queue", queued).await;
    secondary.admin(doc! {"configureFailPoint": "stopReplProducer", "mode": "off"}).await;
    let running = primary.admin(doc! {"currentOp": 1, "command.comment": "lock"}).await;
    let lock = running.get_array("inprog").unwrap()[0].as_document().unwrap();
    primary.admin(doc! {"killOp": 1, "op": lock.get("opid")}).await;

    let complete = env.wait_rollout("orders", "Complete").await;
    assert!(complete["message"].as_str().unwrap().contains("it was idle"), "{complete}");
}

async fn wait_canary_revision(env: &TestEnv, topic: &str, set: bool) {
    eventually(&format!("canaryRevision of {topic} to be set: {set}"), async || {
        let stored = env.stored_subscription(topic).await.unwrap();
        let found =
            stored.get_document("control").is_ok_and(|it| it.contains_key("canaryRevision"));
        if found == set { Ok(()) } else { Err(stored) }
    })
    .await
}

#[tokio::test]
async fn a_resource_deleted_during_a_canary_leaves_no_canary_in_mongodb() {
    let env = TestEnv::start("canary-deleted").await;
    let no_workers = json!({"workers": {"replicas": 0}});
    let idle = ["neighbour", "lost"];
    join_all(idle.map(|name| env.subscribe(name, no_workers.clone()))).await;
    env.subscribe("orders", manual(json!({}))).await;
    env.declare("orders", manual(json!({"sink": env.sink_at("/new")}))).await;
    wait_canary_revision(&env, "orders", true).await;
    // What a canary leaves behind if its pod is killed without notice.
    let lose_canary = async || {
        let subscriptions = env.db.collection::<()>("orionjs.pulse.subscriptions");
        let lost = doc! {"$set": {"control.canaryRevision": "lost"}};
        subscriptions.update_one(doc! {"topic": "lost"}, lost).await.unwrap();
    };

    // With no operator, the canary's own pod ends the trial.
    env.operator.uninstall().await;
    lose_canary().await;
    env.kubectl(&["delete", "psub", "orders", "lost"]).ok().await;
    wait_canary_revision(&env, "orders", false).await;

    // The operator ends the others when it starts, and again after each deletion.
    env.operator.install(&[]).await;
    wait_canary_revision(&env, "lost", false).await;
    lose_canary().await;
    env.kubectl(&["delete", "psub", "neighbour"]).ok().await;
    wait_canary_revision(&env, "lost", false).await;
}

#[tokio::test]
async fn a_wrong_url_on_a_quiet_topic_is_aborted_or_shown_and_costs_no_event() {
    let env = TestEnv::start("wrong-url").await;
    let at = |sink: Value| json!({"sink": sink, "maxRetries": 0, "rollout": {"canary": {"durationSeconds": 0, "idleSeconds": 0}}});
    env.sink.answer_with(|call| if call.path == "/typo" { 404 } else { 200 });
    env.subscribe("orders", at(env.sink_at("/events"))).await;

    env.declare("orders", at(json!({"url": "http://127.0.0.1:1/"}))).await;
    let aborted = env.wait_rollout("orders", "SinkUnreachable").await;
    assert!(aborted["message"].as_str().unwrap().contains("refused"), "{aborted}");

    env.subscribe("orders", at(env.sink_at("/typo"))).await;
    env.publish("orders", 0..1).await;
    let message = env.wait_condition("orders", "BacklogHealthy", "False", "SinkUnavailable").await;
    assert!(message.contains("404"), "{message}");
    let row = env.kubectl(&["get", "psub", "--no-headers"]).ok().await;
    assert!(row.contains("True") && row.contains("SinkUnavailable"), "{row}");

    env.subscribe("orders", at(env.sink_at("/events"))).await;
    env.sink.wait_accepted(0..1).await;
    assert_eq!(env.dead_letters().await, 0);
}
