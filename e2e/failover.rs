//! The operator dies, is cut off, or loses a database.

use bson::{DateTime, doc};
use futures::future::join_all;
use serde_json::{Value, json};

use crate::support::{Cmd, Mongod, TestEnv, Traffic, eventually, manual, merged};

/// One subscription is held in each phase, so that one death falls in all of them.
#[tokio::test]
async fn an_operator_killed_in_any_phase_finishes_the_rollout() {
    let (env, server) = tokio::join!(TestEnv::start("killed"), Mongod::start());
    let db = server.client.database("shop");
    env.put_secret("mongodb", &[("uri", &server.uri("shop"))]).await;
    let strategy = |name| json!({"rollout": {"strategy": name}});
    let gate = json!({"workers": {"podTemplate": {"spec": {"readinessGates": [{"conditionType": "Open"}]}}}});
    let phases = [
        (
            "indexes",
            "WaitingForIndexes",
            merged(strategy("Rolling"), json!({"orderingKey": "data.n"})),
        ),
        ("canary", "Canary", manual(json!({}))),
        ("rolling", "Rolling", merged(strategy("Rolling"), gate)),
        ("draining", "Draining", strategy("Drain")),
        ("committing", "Committing", strategy("Rolling")),
    ];
    join_all(phases.iter().map(|(name, ..)| env.subscribe(name, json!({})))).await;
    let traffic: Vec<_> = phases.iter().map(|(name, ..)| Traffic::start(&db, name, 2)).collect();
    traffic[0].flows_to(&env.sink).await;

    let deliveries = db.collection("orionjs.pulse.deliveries");
    let in_flight = doc! {
        "_id": "elsewhere", "eventId": "elsewhere", "consumerGroup": "e2e", "topic": "draining",
        "attempt": 1, "nextAttemptAt": DateTime::now(), "lockToken": "elsewhere",
        "status": "v2-processing", "lockedUntil": DateTime::now().saturating_add_millis(3_600_000),
    };
    deliveries.insert_one(in_flight).await.unwrap();
    let validate =
        |rule| db.run_command(doc! {"collMod": "orionjs.pulse.subscriptions", "validator": rule});
    validate(doc! {"$nor": [{"topic": "committing", "configVersion": 1}]}).await.unwrap();
    server.hold_index_builds(true).await;
    let release = json!({"sink": env.sink_at("/new"), "configVersion": 1});
    for (name, _, spec) in &phases {
        env.declare(name, merged(release.clone(), spec.clone())).await;
    }
    join_all(phases.iter().map(|(name, phase, _)| env.wait_rollout(name, phase))).await;

    env.operator.kill().await;
    let subscriptions = db.collection::<()>("orionjs.pulse.subscriptions");
    assert_eq!(subscriptions.count_documents(doc! {"configVersion": 0}).await.unwrap(), 5);
    server.hold_index_builds(false).await;
    validate(doc! {}).await.unwrap();
    deliveries.delete_one(doc! {"_id": "elsewhere"}).await.unwrap();
    env.rollout("promote", "canary").ok().await;
    let gated = eventually("the gated pod", async || {
        let pods = env.worker_pods("rolling").await;
        pods.into_iter().find(|pod| pod["spec"]["readinessGates"].is_array()).ok_or("none")
    });
    let pod = format!("pod/{}", gated.await["metadata"]["name"].as_str().unwrap());
    let open = json!({"status": {"conditions": [{"type": "Open", "status": "True"}]}}).to_string();
    env.kubectl(&["patch", &pod, "--subresource=status", "--patch", &open]).ok().await;

    for ((name, ..), traffic) in phases.iter().zip(traffic) {
        let status = env.wait_ready(name).await["status"].take();
        assert_eq!(
            (&status["configVersion"], &status["rollout"]["phase"]),
            (&json!(1), &json!("Complete")),
            "{name}"
        );
        let pods = env.worker_pods(name).await;
        let revisions: Vec<_> = pods
            .iter()
            .map(|pod| &pod["metadata"]["labels"]["pulse-operator.dev/revision"])
            .collect();
        assert_eq!(revisions, [&status["rollout"]["revision"]], "{name}");
        traffic.none_lost(&env.sink).await;
    }
}

#[tokio::test]
async fn a_leader_that_is_cut_off_stops_before_the_standby_takes_over() {
    let env = TestEnv::without_operator("standby").await;
    env.operator.install(&["--set=replicas=2"]).await;
    let version = |version: u32| json!({"workers": {"replicas": 0}, "configVersion": version});
    env.subscribe("orders", version(0)).await;
    let lease =
        async || env.operator.kubectl(&["get", "lease/pulse-operator"]).json().await["spec"].take();
    let leader = lease().await["holderIdentity"].as_str().unwrap().to_owned();
    let leader_pod =
        async || env.operator.kubectl(&["get", "pod", &leader]).json().await["status"].take();

    // In the cluster's own network namespace. The leader can still reach MongoDB.
    let address = leader_pod().await["podIP"].as_str().unwrap().to_owned();
    let rule = |verb| {
        Cmd::new("iptables").args([
            "-w", verb, "INPUT", "-s", &address, "-p", "tcp", "--dport", "6443", "-j", "DROP",
        ])
    };
    rule("-I").ok().await;
    assert_eq!(env.subscribe("orders", version(1)).await["status"]["configVersion"], 1);
    let taken = lease().await;
    rule("-D").ok().await;

    assert_ne!(taken["holderIdentity"], leader);
    let ended = eventually("the old leader's exit", async || {
        let container = leader_pod().await["containerStatuses"][0].take();
        Some(container["lastState"]["terminated"].clone()).filter(Value::is_object).ok_or(container)
    });
    let time = |value: &Value| value.as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    assert!(time(&ended.await["finishedAt"]) < time(&taken["acquireTime"]));
    assert!(
        env.operator
            .kubectl(&["logs", &leader, "--previous"])
            .ok()
            .await
            .contains("lost the leader's Lease")
    );
}

#[tokio::test]
async fn a_database_that_hangs_delays_no_other_and_gets_few_connections() {
    let (env, server) = tokio::join!(TestEnv::start("hang"), Mongod::start());
    env.put_secret("slow", &[("uri", &format!("{}&appName=counted", server.uri("shop")))]).await;
    let spec = |secret, version: u32| json!({"mongodb": {"secretRef": {"name": secret}}, "workers": {"replicas": 0}, "configVersion": version});
    let fleet = |version| {
        let items: Vec<_> =
            (0..40).map(|n| env.manifest(&format!("slow-{n}"), spec("slow", version))).collect();
        json!({"apiVersion": "v1", "kind": "List", "items": items})
    };
    let all_have = async |path: &str, value: &str| {
        eventually(&format!("{path} to be {value}"), async || {
            let values = env
                .kubectl(&[
                    "get",
                    "psub",
                    &format!("--output=jsonpath={{.items[*].status.{path}}}"),
                ])
                .ok()
                .await;
            (values.split(' ').filter(|it| *it == value).count() >= 40).then_some(()).ok_or(values)
        })
        .await
    };
    env.apply(&fleet(0)).await;
    all_have("rollout.phase", "Complete").await;

    server.freeze().await;
    env.apply(&fleet(7)).await;
    env.subscribe("healthy", spec("mongodb", 0)).await;
    assert_eq!(env.subscribe("healthy", spec("mongodb", 1)).await["status"]["configVersion"], 1);
    env.wait_condition("slow-39", "Reconciling", "True", "DatabaseUnreachable").await;

    server.thaw().await;
    all_have("configVersion", "7").await;
    let open = doc! {"aggregate": 1, "cursor": {}, "pipeline": [
        {"$currentOp": {"idleConnections": true, "allUsers": true}}, {"$match": {"appName": "counted"}}, {"$count": "n"},
    ]};
    let connections =
        json!(server.admin(open).await)["cursor"]["firstBatch"][0]["n"].as_u64().unwrap();
    // A store that has met a stall keeps its first client beside the one that replaced it.
    assert!(connections <= 20, "{connections} connections, beyond two pools and their monitors");
}
