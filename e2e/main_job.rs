//! From `helm install` to delivered events, with the chart's defaults and the smallest manifest.

use bson::{DateTime, doc};
use serde_json::{Value, json};

use crate::support::{IMAGE, TestEnv, condition, eventually};

const NAME: &str = "billing-orders";
const TOPIC: &str = "order.created";
const FAILING: u64 = 100;

#[tokio::test]
async fn applying_the_smallest_manifest_gets_events_delivered() {
    let env = TestEnv::cluster_wide("main-job").await;
    let example = include_str!("../examples/subscription.yaml");
    let manifest = example.replace("http://billing/events", &env.sink.url());
    env.kubectl(&["apply", "--filename=-"]).stdin(manifest).ok().await;

    let psub = env.wait_ready(NAME).await;
    for stage in ["IndexesReady", "ConfigSynced", "WorkersAvailable"] {
        assert_eq!(condition(&psub, stage)["status"], "True", "{stage}");
    }
    assert_database_is_set_up(&env).await;
    assert_eq!(only_worker(&env).await["spec"]["containers"][0]["image"], IMAGE);

    env.publish(TOPIC, 0..5).await;
    env.sink.wait_accepted(0..5).await;
    let call = &env.sink.received()[0];
    assert_eq!(call.path, "/events");
    assert_eq!(call.headers["ce-type"], TOPIC);
    assert_eq!(call.headers["pulse-attempt"], "1");

    backlog_rises_without_workers_and_drains_with_one(&env).await;
    a_higher_version_reaches_the_running_pod(&env).await;

    let mut accepted = env.sink.accepted();
    accepted.sort_unstable();
    assert_eq!(accepted, Vec::from_iter(0..12), "nothing crashed, so each event arrives once");
}

async fn assert_database_is_set_up(env: &TestEnv) {
    for (collection, index) in [
        ("events", "pulse_events_topic_sequence_id"),
        ("subscriptions", "pulse_subscriptions_group_topic_unique"),
        ("deliveries", "pulse_deliveries_group_event_unique"),
    ] {
        let collection = env.db.collection::<()>(&format!("orionjs.pulse.{collection}"));
        let names = collection.list_index_names().await.unwrap();
        assert!(names.iter().any(|name| name == index), "{index} is not among {names:?}");
    }
    let stored = env.stored_subscription(TOPIC).await.expect("no subscription document");
    assert_eq!(stored.get_str("consumerGroup").unwrap(), "billing");
}

async fn backlog_rises_without_workers_and_drains_with_one(env: &TestEnv) {
    env.kubectl(&["scale", "psub", NAME, "--replicas=0"]).ok().await;
    env.kubectl(&["wait", "pods", "--all", "--for=delete", "--timeout=3m"]).ok().await;
    env.publish(TOPIC, 5..12).await;
    let psub = wait_backlog(env, 7).await;
    assert_eq!(psub["status"]["backlog"]["undiscovered"], 7);
    assert_eq!(column(env, "BACKLOG").await, "7");

    env.kubectl(&["scale", "psub", NAME, "--replicas=1"]).ok().await;
    env.sink.wait_accepted(5..12).await;
    wait_backlog(env, 0).await;
    env.wait_ready(NAME).await;
    assert_eq!(column(env, "BACKLOG").await, "0");
}

/// The first retry would now come after an hour, so the delay that the worker stores shows which
/// settings it runs on.
async fn a_higher_version_reaches_the_running_pod(env: &TestEnv) {
    let before = only_worker(env).await;
    let patch = json!({"spec": {"configVersion": 1, "retryDelayMs": 3_600_000}}).to_string();
    env.kubectl(&["patch", "psub", NAME, "--type=merge", "--patch", &patch]).ok().await;
    env.wait_for(NAME, "version 1", |psub| psub["status"]["configVersion"] == 1).await;
    let stored = json!(env.stored_subscription(TOPIC).await.unwrap());
    assert_eq!(stored["configVersion"].as_f64(), Some(1.0));
    assert_eq!(stored["retryDelayMs"].as_f64(), Some(3_600_000.0));

    env.sink.answer_with(|call| if call.body["n"] == FAILING { 500 } else { 200 });
    let deliveries = env.db.collection::<()>("orionjs.pulse.deliveries");
    let count = async |filter| deliveries.count_documents(filter).await.unwrap();
    let far_ahead = DateTime::now().saturating_add_millis(1_800_000);
    let mut published = 0;
    eventually("a retry on the new schedule", async || {
        // An event may use up its retries on the old schedule before the pod sees the change.
        if count(doc! {"status": "v2-error"}).await == published {
            env.publish(TOPIC, FAILING..FAILING + 1).await;
            published += 1;
        }
        let waiting = count(doc! {"nextAttemptAt": {"$gt": far_ahead}}).await;
        if waiting > 0 { Ok(()) } else { Err(format!("none, of {published} failing events")) }
    })
    .await;

    let after = only_worker(env).await;
    assert_eq!(after["metadata"]["uid"], before["metadata"]["uid"]);
    assert_eq!(after["status"]["containerStatuses"][0]["restartCount"], 0);
}

async fn only_worker(env: &TestEnv) -> Value {
    let mut pods = env.worker_pods(NAME).await;
    assert_eq!(pods.len(), 1);
    pods.remove(0)
}

async fn wait_backlog(env: &TestEnv, total: u64) -> Value {
    let what = format!("a backlog of {total}");
    env.wait_for(NAME, &what, |psub| psub["status"]["backlog"]["total"] == total).await
}

/// What `kubectl get psub` shows under a heading. Cells may be blank, so this goes by position.
async fn column(env: &TestEnv, heading: &str) -> String {
    let table = env.kubectl(&["get", "psub", NAME]).ok().await;
    let (headings, row) = table.split_once('\n').unwrap();
    let start = headings.find(heading).unwrap_or_else(|| panic!("no {heading} in\n{table}"));
    row[start..].split(' ').next().unwrap().to_owned()
}
