//! What a leader's crash or freeze does to the calls that it had not recorded.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use axum::http::StatusCode;
use bson::{DateTime, doc};
use serde_json::{Value, json};

use crate::support::*;

/// Only a checkpoint writes this field.
const CHECKPOINT: &str = "lastInsertToken";

fn worker_behind(proxy: &Proxy, db: &TestDb, spec: &Value) -> WorkerProcess {
    WorkerProcess::start(&[db.manifest(spec.clone())], &[("mongodb/uri", &proxy.uri)], |_| {})
}

/// Saves the wait for a dead worker's lease and locks.
async fn let_time_pass(db: &TestDb) {
    let past = DateTime::from_millis(1);
    let (lease, locks) = (doc! {"discoveryLockedUntil": past}, doc! {"lockedUntil": past});
    let locked = doc! {"status": "v2-processing"};
    db.collection("deliveries").update_many(locked, doc! {"$set": locks}).await.unwrap();
    db.collection("subscriptions").update_one(doc! {}, doc! {"$set": lease}).await.unwrap();
}

fn numbers(sink: &Sink) -> Vec<u32> {
    sink.requests().iter().map(Request::n).collect()
}

async fn wait_drained(db: &TestDb) {
    until_equal("the backlog", 0, async || db.backlog().await.total()).await;
}

#[tokio::test]
async fn a_leader_whose_checkpoints_stall_stops_calling_so_its_crash_repeats_few_events() {
    let (db, sink) = (TestDb::new().await, Sink::accepting().await);
    let proxy = Proxy::start(&db.uri).await;
    let spec = json!({"sink": {"url": sink.url()}});
    let mut leader = worker_behind(&proxy, &db, &spec);
    db.publish(0..100).await;
    db.wait_status("v2-success", 100).await;
    proxy.stall_requests(usize::MAX, CHECKPOINT);
    db.publish(100..8000).await;
    eventually("the stall to be noticed", async || {
        leader.log().contains("MongoDB is slow to answer").then_some(()).ok_or("not yet")
    })
    .await;
    let unrecorded = sink.requests().len() - 100;
    assert!((1..=5000).contains(&unrecorded), "{unrecorded} calls");
    leader.signal("KILL");
    leader.exit().await;

    let _successor = db.worker(spec);
    db.wait_status("v2-success", 8000).await;
    let mut called = numbers(&sink);
    assert_eq!(called.len(), 8000 + unrecorded);
    called.sort();
    called.dedup();
    assert_eq!(called, Vec::from_iter(0..8000));
}

#[tokio::test]
async fn an_event_that_crashes_its_worker_runs_out_of_retries() {
    let (db, pid) = (TestDb::new().await, Arc::new(AtomicU32::new(0)));
    let victim = pid.clone();
    let sink = Sink::start(move |_| {
        signal(victim.load(Relaxed), "KILL");
        async { StatusCode::OK }
    })
    .await;
    let ids = db.publish(0..1).await;
    let spec = json!({"sink": {"url": sink.url()}, "maxRetries": 2, "retryDelayMs": 10});
    for round in 0..4 {
        let proxy = Proxy::start(&db.uri).await;
        // However slow the machine is, the first crash comes before the call is recorded.
        proxy.stall_requests(usize::from(round == 0), CHECKPOINT);
        let mut worker = worker_behind(&proxy, &db, &spec);
        pid.store(worker.pid(), Relaxed);
        worker.exit().await;
        let_time_pass(&db).await;
    }
    let _worker = db.worker(spec);
    db.wait_status("v2-error", 1).await;
    wait_drained(&db).await;
    assert_eq!(error_field(&db.delivery(&ids[0]).await, "code"), "worker_lost");
    let requests = sink.requests();
    let attempts = requests.iter().map(|it| it.header("pulse-attempt"));
    assert_eq!(attempts.collect::<Vec<_>>(), ["1", "1", "2", "3"]);
}

#[tokio::test]
async fn a_checkpoint_that_arrives_after_a_change_of_leader_stores_nothing() {
    let db = TestDb::new().await;
    let (proxy, sink) = (Proxy::start(&db.uri).await, Sink::accepting().await);
    let never = Sink::start(async |_| std::future::pending::<()>().await).await;
    proxy.stall_requests(1, CHECKPOINT);
    let ids = db.publish(0..1).await;
    let stale = worker_behind(&proxy, &db, &json!({"sink": {"url": never.url()}}));
    proxy.wait_stalled(1).await;
    stale.signal("STOP");

    let mut successor = db.worker(json!({"sink": {"url": sink.url()}}));
    db.wait_status("v2-success", 1).await;
    db.wait_cursor(&ids[0]).await;
    successor.terminate().await;
    // As cleanup or a seek would. The unique index can then no longer stop the stale leader.
    db.collection("deliveries").delete_many(doc! {}).await.unwrap();
    let settled = db.subscription().await.cursor;
    let mark = doc! {"settledSequence": settled.sequence, "settledEventId": settled.event_id};
    db.collection("subscriptions").update_one(doc! {}, doc! {"$set": mark}).await.unwrap();

    proxy.resume_requests();
    stale.signal("CONT");
    eventually("the stale leader to lead again", async || {
        (stale.log().matches("leading discovery").count() == 2).then_some(()).ok_or("not yet")
    })
    .await;
    assert_eq!(db.find("deliveries", doc! {}).await, []);
}

#[tokio::test]
async fn after_a_crash_no_event_is_repeated_after_a_newer_one_of_its_key() {
    for (ordering, keys, events) in [
        (json!({"ordered": true}), 1, 300),
        (json!({"orderingKey": "data.key", "maxConcurrency": 256}), 10, 1500),
    ] {
        let (db, sink) = (TestDb::for_ordering().await, Sink::accepting().await);
        let event = |n| pulse::NewEvent::new(TOPIC, &doc! {"n": n, "key": n % keys}).unwrap();
        db.publisher().await.publish_many((0..events).map(event)).await.unwrap();
        let mut spec = ordering;
        spec["sink"] = json!({"url": sink.url()});
        spec["retryDelayMs"] = json!(10);
        let mut leader = db.worker(spec.clone());
        sink.wait_requests(events as usize / 3).await;
        leader.signal("KILL");
        leader.exit().await;
        let_time_pass(&db).await;
        let _successor = db.worker(spec);
        db.wait_status("v2-success", events.into()).await;

        let called = numbers(&sink);
        assert!(called.len() <= (events + keys) as usize, "{} calls", called.len());
        for key in 0..keys {
            let mut of_key: Vec<_> = called.iter().copied().filter(|n| n % keys == key).collect();
            of_key.dedup();
            assert_eq!(of_key, Vec::from_iter((key..events).step_by(keys as usize)));
        }
    }
}
