//! What Helm, Flux, Argo CD and autoscalers rely on.

use bson::{DateTime, doc};
use serde_json::{Value, json};

use crate::support::{Cmd, IMAGE, Prometheus, TestEnv, condition, eventually, insert_events};

#[tokio::test]
async fn helm_waits_for_ready_fails_on_stalled_and_can_roll_back_to_a_lower_version() {
    let env = TestEnv::start("helm").await;
    let release = |orders: Value| {
        let common = json!({"sink": {"url": env.sink.url()}, "rollout": {"strategy": "Rolling"}});
        env.helm(&[
            "upgrade",
            "--install",
            "billing",
            "examples/gitops/chart",
            "--values=-",
            "--wait",
            "--timeout=170s",
        ])
        .stdin(json!({"common": common, "subscriptions": {"orders": orders}}))
    };
    release(json!({})).ok().await;
    for name in ["psub/orders", "psub/refunds"] {
        let psub = env.get(name).await;
        assert_eq!(
            (&condition(&psub, "Ready")["status"], &psub["status"]["readyReplicas"]),
            (&json!("True"), &json!(1))
        );
    }
    assert_eq!(env.argo_health("orders").await, "Healthy");

    release(json!({"configVersion": 1, "maxRetries": 9, "maxConcurrency": 2})).ok().await;
    assert_eq!(env.stored_version("order.created").await, 1);
    env.helm(&["rollback", "billing", "1", "--wait", "--timeout=170s"]).ok().await;
    let psub = env.get("psub/orders").await;
    assert_eq!(
        (&condition(&psub, "ConfigSynced")["reason"], &psub["status"]["settings"]["maxRetries"]),
        (&json!("Superseded"), &json!(9))
    );
    assert!(env.wait_event("orders", "Superseded").await.contains("set spec.configVersion to 2"));
    assert_eq!(env.argo_health("orders").await, "Healthy");

    let error = release(json!({"configVersion": 2, "maxRetries": 500})).fails().await;
    assert!(error.contains("Failed") && !error.contains("deadline exceeded"), "{error}");
}

#[tokio::test]
async fn the_api_server_refuses_what_cannot_work() {
    let env = TestEnv::start("schema").await;
    let table: Vec<Value> = serde_saphyr::from_str(include_str!("../tests/specs.yaml")).unwrap();
    let attempt = |manifest: &Value| env.apply_command(manifest).args(["--dry-run=server"]);
    for row in table {
        let mut manifest = env.manifest("table", json!({}));
        manifest["spec"].as_object_mut().unwrap().extend(row["spec"].as_object().unwrap().clone());
        let answer = attempt(&manifest).output().await;
        let as_expected = row["refused"]
            .as_str()
            .map_or(answer.success, |cause| !answer.success && answer.stderr.contains(cause));
        assert!(as_expected, "{row}: {answer:?}");
    }
    assert!(
        attempt(&env.manifest(&"n".repeat(64), json!({}))).fails().await.contains("at most 63")
    );

    env.subscribe("orders", json!({"workers": {"replicas": 0}, "ordered": true})).await;
    let reused = "raise spec.configVersion";
    let changes = [
        (json!({"topic": "other"}), Some("immutable")),
        (json!({"consumerGroup": "other"}), Some("immutable")),
        (json!({"mongodb": {"database": "other"}}), Some("immutable")),
        (json!({"mongodb": {"collectionPrefix": "other"}}), Some("immutable")),
        (json!({"offsetReset": "earliest"}), Some(reused)),
        (json!({"delivery": "at-most-once"}), Some(reused)),
        (json!({"maxRetries": 4}), Some(reused)),
        (json!({"retryDelayMs": 4}), Some(reused)),
        (json!({"retryBackoffMultiplier": 2.5}), Some(reused)),
        (json!({"retryMaxDelayMs": 4}), Some(reused)),
        (json!({"ordered": false}), Some(reused)),
        (json!({"orderingKey": "data.a"}), Some(reused)),
        (json!({"batchSize": 4}), Some(reused)),
        (json!({"maxRetries": 3, "retryBackoffMultiplier": 2}), None),
        (json!({"maxRetries": 4, "configVersion": 1}), None),
    ];
    for (change, cause) in changes {
        let answer = attempt(&env.manifest("orders", change.clone())).output().await;
        assert!(
            cause.map_or(answer.success, |cause| answer.stderr.contains(cause)),
            "{change}: {answer:?}"
        );
    }
}

#[tokio::test]
async fn an_idle_resource_shows_no_drift_and_gets_no_write() {
    let env = TestEnv::start("idle").await;
    let manifest = env.manifest("orders", json!({"deletionPolicy": "Delete"}));
    let server_side = |verb| env.kubectl(&[verb, "--server-side", "--filename=-"]).stdin(&manifest);
    server_side("apply").ok().await;
    env.wait_ready("orders").await;
    env.let_reconcile(2).await;

    let versions = async || {
        env.kubectl(&[
            "get",
            "psub,deployments",
            "--output=jsonpath={.items[*].metadata.resourceVersion}",
        ])
        .ok()
        .await
    };
    let before = (versions().await, env.events("orders").await);
    assert_eq!(server_side("diff").ok().await, "");
    env.let_reconcile(3).await;
    assert_eq!((versions().await, env.events("orders").await), before);
    let psub = env.kubectl(&["get", "psub/orders", "--show-managed-fields"]).json().await;
    let mut managers = psub["metadata"]["managedFields"].as_array().unwrap().iter();
    assert!(
        managers.all(|it| it["manager"] == "kubectl" || it["fieldsV1"]["f:spec"].is_null()),
        "{psub}"
    );

    // A namespace that loses its Role could not finish deleting it.
    env.kubectl(&["delete", "psub/orders", "--timeout=3m"]).ok().await;
}

#[tokio::test]
async fn edits_by_hand_are_put_right_or_reported() {
    let env = TestEnv::start("drift").await;
    env.subscribe("orders", json!({})).await;
    let spec = async || env.get("deployment/orders-pulse").await["spec"].take();
    let right = spec().await;
    let container = json!({"name": "worker", "image": "localhost/absent:1", "env": [{"name": "ADDED", "value": "1"}]});
    let edit = json!({"spec": {"replicas": 2, "template": {"spec": {"containers": [container]}}}})
        .to_string();
    for command in [
        &["patch", "deployment/orders-pulse", "--patch", &edit][..],
        &["delete", "deployment/orders-pulse"],
    ] {
        env.kubectl(command).ok().await;
        eventually("the Deployment to be put right", async || {
            Some(spec().await).filter(|now| *now != right).map_or(Ok(()), Err)
        })
        .await;
    }
    env.wait_event("orders", "DriftCorrected").await;
    env.kubectl(&["rollout", "restart", "deployment/orders-pulse"]).ok().await;
    let restarted = spec().await;
    env.let_reconcile(3).await;
    assert!(restarted != right && spec().await == restarted, "a restart was undone");

    let subscriptions = env.db.collection::<()>("orionjs.pulse.subscriptions");
    subscriptions.update_one(doc! {}, doc! {"$set": {"maxRetries": 8}}).await.unwrap();
    let message = env.wait_condition("orders", "Stalled", "True", "VersionConflict").await;
    assert!(message.contains("maxRetries is 3 (stored: 8)"), "{message}");
    env.subscribe("orders", json!({"maxRetries": 8})).await;

    insert_events(&env.db, "orders", 0..5).await;
    env.sink.wait_accepted(0..5).await;
    env.declare("orders", json!({"maxRetries": 8, "workers": {"replicas": 0}})).await;
    env.kubectl(&["wait", "pods", "--all", "--for=delete", "--timeout=3m"]).ok().await;
    // Starting again from `latest` would skip these.
    insert_events(&env.db, "orders", 5..10).await;
    subscriptions.delete_one(doc! {}).await.unwrap();
    env.wait_event("orders", "DocumentRestored").await;
    env.subscribe("orders", json!({"maxRetries": 8, "workers": {"replicas": 1}})).await;
    env.sink.wait_accepted(5..10).await;
    assert_eq!(env.sink.accepted().len(), 10, "an event was delivered twice");
}

/// Has a real Prometheus scrape the operator, and asks it the KEDA example's query among others.
async fn assert_prometheus_sees_the_backlog(env: &TestEnv, events: u64) {
    let prometheus = Prometheus::start(env).await;
    let keda: Value =
        serde_saphyr::from_str(include_str!("../examples/gitops/autoscaling/keda.yaml")).unwrap();
    let backlog = keda["spec"]["triggers"][0]["metadata"]["query"].as_str().unwrap();
    let backlog = backlog.replace("shop", &env.namespace).replace("billing-orders", "orders");
    let phase = r#"pulse_subscription_rollout_phase{phase="Complete",consumer_group="e2e"}"#;
    for (query, expected) in
        [(&*backlog, events), (phase, 1), ("pulse_subscription_backlog_age_seconds > bool 0", 1)]
    {
        prometheus.wait_sample(&format!("({query}) == {expected}")).await;
    }
}

#[tokio::test]
async fn an_autoscaler_sees_the_backlog_at_zero_and_can_scale_up() {
    let env = TestEnv::start("scale").await;
    let at_zero =
        json!({"workers": {"replicas": 0}, "backlogThreshold": {"maxEvents": 5}, "paused": true});
    env.subscribe("orders", at_zero).await;
    insert_events(&env.db, "orders", 0..8).await;
    env.wait_condition("orders", "BacklogHealthy", "False", "Lagging").await;
    assert_eq!(env.argo_health("orders").await, "Suspended");

    assert_prometheus_sees_the_backlog(&env, 8).await;

    env.kubectl(&["scale", "psub/orders", "--replicas=2"]).ok().await;
    env.wait_ready("orders").await;
    let scale =
        env.kubectl(&["get", "psub/orders", "--subresource=scale"]).json().await["status"].take();
    let selected = env
        .kubectl(&["get", "pods", "--selector", scale["selector"].as_str().unwrap()])
        .json()
        .await;
    assert_eq!((&scale["replicas"], selected["items"].as_array().unwrap().len()), (&json!(2), 2));
    assert_eq!(selected["items"][0]["spec"]["containers"][0]["image"], IMAGE);
    let budget = [
        "wait",
        "pdb/orders-pulse",
        "--for=jsonpath={.status.disruptionsAllowed}=1",
        "--timeout=3m",
    ];
    env.kubectl(&budget).ok().await;
    assert!(env.sink.received().is_empty(), "a paused subscription delivered");

    env.sink.answer(503);
    env.kubectl(&["patch", "psub/orders", "--type=merge", r#"--patch={"spec":{"paused":false}}"#])
        .ok()
        .await;
    assert!(
        env.wait_condition("orders", "BacklogHealthy", "False", "SinkUnavailable")
            .await
            .contains("503")
    );
    env.wait_ready("orders").await;
    env.sink.answer(200);
    env.sink.wait_accepted(0..8).await;
    env.wait_condition("orders", "BacklogHealthy", "True", "WithinThreshold").await;
}

#[tokio::test]
async fn the_status_warns_of_events_near_expiry_and_of_a_node_consumer() {
    let env = TestEnv::start("warnings").await;
    env.subscribe("orders", json!({"workers": {"replicas": 0}, "ordered": true})).await;
    let in_hours = |hours: i64| DateTime::now().saturating_add_millis(hours * 3_600_000);
    insert_events(&env.db, "orders", 0..1).await;
    let aged = doc! {"$set": {"createdAt": in_hours(-167), "expiresAt": in_hours(1)}};
    env.db.collection::<()>("orionjs.pulse.events").update_one(doc! {}, aged).await.unwrap();
    let node_lease =
        doc! {"$set": {"discoveryLockToken": "node", "discoveryLockedUntil": in_hours(1)}};
    env.db
        .collection::<()>("orionjs.pulse.subscriptions")
        .update_one(doc! {}, node_lease)
        .await
        .unwrap();

    env.wait_condition("orders", "BacklogHealthy", "False", "NearExpiry").await;
    env.wait_event("orders", "NodeConsumerActive").await;
    assert_eq!(env.wait_ready("orders").await["status"]["nodeConsumerActive"], true);
}

#[tokio::test]
async fn the_examples_apply_and_an_unseen_resource_is_not_healthy() {
    let env = TestEnv::without_operator("examples").await;
    env.kubectl(&["apply", "--kustomize=examples/gitops/kustomize/production"]).ok().await;
    let psub = env.get("psub/billing-orders").await;
    let secret = psub["spec"]["sink"]["headers"][0]["secretRef"]["name"].as_str().unwrap();
    assert!(
        env.get(&format!("secret/{secret}")).await.is_object(),
        "the generated name was not followed"
    );
    assert_eq!(psub["status"]["observedGeneration"], -1);
    assert_eq!(env.argo_health("billing-orders").await, "Progressing");

    env.kubectl(&["apply", "--filename=examples/gitops/autoscaling/hpa.yaml"]).ok().await;
    env.kubectl(&["wait", "hpa/billing-orders", "--for=condition=AbleToScale", "--timeout=3m"])
        .ok()
        .await;

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().to_str().unwrap();
    Cmd::new("cp").args(["-r", "examples/gitops/argocd", path]).ok().await;
    let config =
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "argocd-cm"}});
    std::fs::write(folder.path().join("argocd-cm.yaml"), config.to_string()).unwrap();
    std::fs::write(
        folder.path().join("kustomization.yaml"),
        "{resources: [argocd-cm.yaml], components: [argocd]}",
    )
    .unwrap();
    env.kubectl(&["apply", "--kustomize", path]).ok().await;
    let check = &env.get("configmap/argocd-cm").await["data"]["resource.customizations.health.pulse-operator.dev_PulseSubscription"];
    assert_eq!(check, include_str!("../examples/gitops/argocd/health.lua"));
}
