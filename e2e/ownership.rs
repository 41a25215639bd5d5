//! Who owns a subscription, and what is left when something is deleted.

use std::collections::BTreeSet;

use bson::doc;
use serde_json::{Value, json};

use crate::support::{Cmd, Mongod, TestEnv, Traffic, insert_events};

#[tokio::test]
async fn a_second_resource_for_one_pair_waits_until_it_takes_over_or_the_owner_is_gone() {
    let env = TestEnv::start("conflict").await;
    let deleting = json!({"topic": "orders", "deletionPolicy": "Delete"});
    env.subscribe("first", deleting.clone()).await;
    let traffic = Traffic::start(&env.db, "orders", 4);
    let owner = format!("{}/first", env.namespace);

    env.declare(
        "second",
        json!({"topic": "orders", "configVersion": 1, "sink": env.sink_at("/second")}),
    )
    .await;
    assert!(env.wait_condition("second", "Stalled", "True", "Conflict").await.contains(&owner));
    assert_eq!((env.stored_version("orders").await, env.pod_names("second").await.len()), (0, 0));

    env.kubectl(&["annotate", "psub/second", &format!("pulse-operator.dev/take-over={owner}")])
        .ok()
        .await;
    env.wait_ready("second").await;
    env.wait_condition("first", "Stalled", "True", "Conflict").await;
    env.wait_pods("first", &BTreeSet::new()).await;
    env.kubectl(&["delete", "psub/first", "--timeout=3m"]).ok().await;
    assert_eq!(env.stored_version("orders").await, 1, "the former owner deleted or wrote");

    env.declare(
        "third",
        json!({"topic": "orders", "configVersion": 1, "sink": env.sink_at("/third")}),
    )
    .await;
    env.wait_condition("third", "Stalled", "True", "Conflict").await;
    env.kubectl(&["delete", "psub/second", "--cascade=foreground", "--timeout=3m"]).ok().await;
    env.wait_ready("third").await;
    traffic.none_lost(&env.sink).await;
    assert_eq!(env.sink.received().last().unwrap().path, "/third");
}

#[tokio::test]
async fn an_owner_in_another_cluster_is_never_taken_for_gone() {
    let env = TestEnv::start("foreign").await;
    env.subscribe("orders", json!({"workers": {"replicas": 0}})).await;
    let theirs = doc! {"$set": {"owner.cluster": "west", "owner.name": "theirs"}};
    let subscriptions = env.db.collection::<()>("orionjs.pulse.subscriptions");
    subscriptions.update_one(doc! {}, theirs).await.unwrap();
    let message = env.wait_condition("orders", "Stalled", "True", "Conflict").await;
    assert!(message.contains(&format!("west/{}/theirs", env.namespace)), "{message}");
}

#[tokio::test]
async fn retain_resumes_at_the_same_place_and_delete_removes_all_but_the_events() {
    let env = TestEnv::start("deletion").await;
    let (psub, _) =
        tokio::join!(env.subscribe("orders", json!({})), env.subscribe("sibling", json!({})));
    assert_eq!(psub["metadata"]["finalizers"], Value::Null);
    insert_events(&env.db, "orders", 0..5).await;
    insert_events(&env.db, "sibling", 100..101).await;
    env.sink.wait_accepted(0..5).await;

    env.kubectl(&["delete", "psub/orders", "--cascade=foreground", "--timeout=3m"]).ok().await;
    insert_events(&env.db, "orders", 5..10).await;
    env.subscribe("orders", json!({"deletionPolicy": "Delete"})).await;
    env.sink.wait_accepted(5..10).await;
    env.sink.wait_accepted(100..101).await;
    assert_eq!(env.sink.accepted().len(), 11);

    // More than one batch of deletes.
    let dead = (0..2500).map(|n| doc! {"consumerGroup": "e2e", "topic": "orders", "eventId": n.to_string(), "status": "v2-error"});
    env.db.collection("orionjs.pulse.deliveries").insert_many(dead).await.unwrap();
    env.kubectl(&["delete", "psub/orders", "--timeout=3m"]).ok().await;
    assert_eq!(env.stored_subscription("orders").await, None);
    assert_eq!(env.count_deliveries(doc! {"topic": "orders"}).await, 0);
    assert_eq!(env.count_deliveries(doc! {"topic": "sibling"}).await, 1);
    assert_eq!(
        env.db.collection::<()>("orionjs.pulse.events").count_documents(doc! {}).await.unwrap(),
        11
    );
}

#[tokio::test]
async fn a_deployment_that_is_someone_elses_is_not_touched() {
    let env = TestEnv::start("name-taken").await;
    env.kubectl(&[
        "create",
        "deployment",
        "orders-pulse",
        "--image=localhost/theirs:1",
        "--replicas=0",
    ])
    .ok()
    .await;
    env.declare("orders", json!({"workers": {"replicas": 0}})).await;
    env.wait_condition("orders", "Stalled", "True", "NameTaken").await;
    assert_eq!(env.get("deployment/orders-pulse").await["metadata"]["generation"], 1);
    env.kubectl(&["delete", "deployment/orders-pulse"]).ok().await;
    env.wait_ready("orders").await;
}

/// One test, since each of these needs the cluster to itself.
#[tokio::test]
async fn the_chart_upgrades_the_crd_uninstalls_gently_and_lets_a_namespace_go_with_mongodb_down() {
    let env = TestEnv::cluster_wide("lifecycle").await;
    let folder = tempfile::tempdir().unwrap();
    let older = folder.path().join("older");
    Cmd::new("cp").args(["-r", "charts/pulse-operator", older.to_str().unwrap()]).ok().await;
    let file = older.join("files/pulsesubscriptions.yaml");
    std::fs::write(
        &file,
        std::fs::read_to_string(&file).unwrap().replace(" changeStream:", " olderField:"),
    )
    .unwrap();
    let has_field = async || {
        env.get("crd/pulsesubscriptions.pulse-operator.dev")
            .await
            .to_string()
            .contains("\"changeStream\"")
    };
    env.operator.install_chart(older.to_str().unwrap(), &[]).ok().await;
    assert!(!has_field().await);
    env.operator.install(&[]).await;
    assert!(has_field().await);

    let mut server = Mongod::start().await;
    env.put_secret("mongodb", &[("uri", &server.uri("shop"))]).await;
    env.subscribe("orders", json!({"deletionPolicy": "Delete", "sink": {"timeoutMs": 1000}})).await;
    let pods = env.pod_names("orders").await;
    env.operator.uninstall().await;
    Traffic::start(&server.client.database("shop"), "orders", 5).none_lost(&env.sink).await;
    assert_eq!(env.pod_names("orders").await, pods);

    env.operator.install(&[]).await;
    server.stop();
    env.kubectl(&["delete", "namespace", &env.namespace, "--timeout=3m"]).ok().await;
    let log = env.operator.logs().await;
    assert!(log.contains("DeletionAbandoned") && log.contains("may be left in MongoDB"), "{log}");
}
