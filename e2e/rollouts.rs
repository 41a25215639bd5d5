//! The steps around the canary: index builds, drains, and upgrades of the whole fleet.

use std::net::IpAddr;
use std::time::Duration;

use bson::doc;
use serde_json::{Value, json};

use crate::support::{
    Mongod, NEXT_IMAGE, Received, TestEnv, Traffic, condition, eventually, insert_events, manual,
    merged, quick,
};

#[tokio::test]
async fn a_rollout_waits_for_an_index_build_and_a_dropped_index_is_rebuilt() {
    let (env, server) = tokio::join!(TestEnv::start("index-build"), Mongod::start());
    let db = server.client.database("shop");
    env.put_secret("mongodb", &[("uri", &server.uri("shop"))]).await;
    let neighbour = |version: u32| json!({"workers": {"replicas": 0}, "configVersion": version});
    tokio::join!(
        env.subscribe("orders", quick(json!({}))),
        env.subscribe("neighbour", neighbour(0))
    );
    let stable = env.pod_names("orders").await;
    let traffic = Traffic::start(&db, "orders", 5);
    traffic.flows_to(&env.sink).await;

    // Ordering needs one more index, on a collection that now has documents.
    server.hold_index_builds(true).await;
    env.declare(
        "orders",
        quick(json!({"orderingKey": "data.n", "configVersion": 1, "sink": env.sink_at("/new")})),
    )
    .await;
    let shows_progress = |psub: &Value| psub["status"]["rollout"]["indexes"][0]["percent"].is_u64();
    let psub = env.wait_for("orders", "the build's progress", shows_progress).await;
    assert_eq!(psub["status"]["rollout"]["phase"], "WaitingForIndexes");
    assert_eq!(psub["status"]["rollout"]["indexes"][0]["name"], "pulse_deliveries_heads_unique");
    assert_eq!(condition(&psub, "IndexesReady")["reason"], "BuildingIndexes");
    assert_eq!(env.subscribe("neighbour", neighbour(1)).await["status"]["configVersion"], 1);
    traffic.flows_to(&env.sink).await;
    assert_eq!(env.pod_names("orders").await, stable);

    server.hold_index_builds(false).await;
    assert_eq!(env.wait_ready("orders").await["status"]["configVersion"], 1);

    const DROPPED: &str = "pulse_deliveries_topic_pending";
    let deliveries = db.collection::<()>("orionjs.pulse.deliveries");
    deliveries.drop_index(DROPPED).await.unwrap();
    eventually("the index to be back", async || {
        let names = deliveries.list_index_names().await.unwrap();
        names.iter().any(|name| name == DROPPED).then_some(()).ok_or(format!("{names:?}"))
    })
    .await;
    env.wait_ready("orders").await;
    traffic.none_lost(&env.sink).await;
}

fn overlap(calls: &[&Received]) -> bool {
    calls.windows(2).any(|pair| pair[1].at < pair[0].at + pair[0].delay)
}

#[tokio::test]
async fn a_drain_from_ordered_to_unordered_has_no_overlap() {
    let env = TestEnv::start("drain").await;
    let drain = json!({"rollout": {"strategy": "Drain"}, "workers": {"replicas": 2}});
    env.subscribe("orders", merged(drain.clone(), json!({"ordered": true}))).await;
    let address = |pod: &Value| pod["status"]["podIP"].as_str().unwrap().parse().unwrap();
    let old_pods: Vec<IpAddr> = env.worker_pods("orders").await.iter().map(address).collect();
    // More than the ordered pods can deliver before they are stopped.
    env.sink.delay(Duration::from_secs(1));
    insert_events(&env.db, "orders", 0..200).await;
    env.sink.wait_accepted(0..2).await;

    env.subscribe("orders", merged(drain, json!({"ordered": false, "configVersion": 1}))).await;
    env.sink.wait_accepted(0..200).await;
    let calls = env.sink.received();
    let (old, new): (Vec<_>, Vec<_>) = calls.iter().partition(|call| old_pods.contains(&call.from));
    assert!(!overlap(&old), "the old pods ran events side by side");
    assert!(overlap(&new), "the new pods still run one at a time");
    let last = old.last().unwrap();
    assert!(new[0].at >= last.at + last.delay, "a new pod began before the old ones had finished");
    assert_eq!(env.sink.accepted()[..old.len()], Vec::from_iter(0..old.len() as u64));
    assert_eq!(calls.len(), 200);
}

/// Waits until that many resources are at each step, and returns those at the first.
async fn wait_steps(env: &TestEnv, steps: &[(&str, usize)]) -> Vec<String> {
    eventually(&format!("{steps:?}"), async || {
        let list = env.kubectl(&["get", "psub"]).json().await;
        let at = |field: &str, step: &str| -> Vec<String> {
            let all = list["items"].as_array().unwrap().iter();
            let there = all.filter(|psub| psub["status"]["rollout"][field] == step);
            there.map(|psub| psub["metadata"]["name"].as_str().unwrap().to_owned()).collect()
        };
        let counts: Vec<_> =
            steps.iter().map(|(step, _)| (*step, at("reason", step).len())).collect();
        if counts == steps { Ok(at("reason", steps[0].0)) } else { Err(format!("{counts:?}")) }
    })
    .await
}

/// Manual canaries keep their turn until they are promoted, so the counts here do not depend on timing.
#[tokio::test]
async fn a_new_image_reaches_ten_subscriptions_three_at_a_time_and_holds_after_an_abort() {
    let env = TestEnv::start("upgrade").await;
    let fleet = |spec: Value| {
        let items: Vec<_> =
            (0..10).map(|n| env.manifest(&format!("topic-{n}"), spec.clone())).collect();
        json!({"apiVersion": "v1", "kind": "List", "items": items})
    };
    env.apply(&fleet(manual(json!({})))).await;
    wait_steps(&env, &[("Complete", 10)]).await;
    let traffic = Traffic::start(&env.db, "topic-0", 2);
    traffic.flows_to(&env.sink).await;

    env.operator.install(&["--set=image.tag=e2e-next,maxConcurrentRollouts=3"]).await;
    // One turn is kept for the subscription that has traffic. Promoting that one proves the image.
    let mut first = wait_steps(&env, &[("AwaitingPromotion", 3), ("Queued", 7)]).await;
    first.sort();
    assert_eq!(first[0], "topic-0");
    let has_delivered = |it: &Value| it["status"]["rollout"]["canary"]["successes"] != 0;
    env.wait_for("topic-0", "a delivery by its canary", has_delivered).await;
    env.rollout("promote", &first[0]).ok().await;
    wait_steps(&env, &[("Complete", 1), ("AwaitingPromotion", 3), ("Queued", 6)]).await;

    env.rollout("abort", &first[1]).ok().await;
    let held =
        wait_steps(&env, &[("UpgradeHeld", 6), ("AwaitingPromotion", 2), ("AbortRequested", 1)])
            .await;
    assert!(env.wait_event(&held[0], "UpgradeHeld").await.contains(&first[1]));
    env.wait_ready(&held[0]).await;
    assert_eq!(env.wait_ready(&first[1]).await["status"]["reason"], "UpgradeFailed");
    // A new leader knows of the abort, and turns that come free are not taken.
    env.operator.kill().await;
    env.apply(&fleet(manual(json!({"rollout": {"canary": {"manual": false}}})))).await;
    wait_steps(&env, &[("Complete", 3), ("UpgradeHeld", 6)]).await;
    let all = ["rollout", "status", "--all", "--timeout=180", "--namespace", &env.namespace];
    assert!(env.pulse(&all).fails().await.contains("A person asked for it"));

    env.rollout("retry", &first[1]).ok().await;
    wait_steps(&env, &[("Complete", 10)]).await;
    let images = env
        .kubectl(&["get", "deployments", "--output=jsonpath={..containers[0].image}"])
        .ok()
        .await;
    assert_eq!(images.split(' ').collect::<Vec<_>>(), [NEXT_IMAGE; 10]);
    traffic.none_lost(&env.sink).await;
}

#[tokio::test]
async fn a_subscription_in_the_older_format_is_left_alone() {
    let env = TestEnv::start("older").await;
    let older = doc! {"_id": "a", "consumerGroup": "e2e", "topic": "orders", "executionVersion": 1};
    env.db.collection("orionjs.pulse.subscriptions").insert_one(older.clone()).await.unwrap();
    env.declare("orders", json!({"configVersion": 3})).await;
    assert!(
        env.wait_condition("orders", "Stalled", "True", "MigrationRequired")
            .await
            .contains("pulse migrate")
    );
    assert_eq!(env.stored_subscription("orders").await, Some(older));
    assert_eq!(env.db.list_collection_names().await.unwrap().len(), 1);
}
