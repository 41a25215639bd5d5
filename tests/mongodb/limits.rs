//! Memory stays bounded, in a publisher and in a worker.

use std::time::Duration;

use axum::http::StatusCode;
use bson::doc;
use pulse::{NewEvent, Options, Pulse};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::support::*;

const MEGABYTE: usize = 1 << 20;

/// Stores events of a megabyte each. They are not made from JSON, which is slow in a debug build.
async fn store_large_events(db: &TestDb, topic: &str, count: usize) {
    let (data, events) = ("x".repeat(MEGABYTE), db.collection("events"));
    for n in 0..count {
        let event = doc! {
            "_id": format!("{topic}-{n}"), "topic": topic, "data": &data,
            "sequence": bson::Timestamp { time: 0, increment: 0 }, "createdAt": bson::DateTime::now(),
        };
        events.insert_one(event).await.unwrap();
    }
}

fn start_worker(db: &TestDb, subscriptions: &[(&str, &Sink)]) -> WorkerProcess {
    let manifest = |(index, (topic, sink)): (usize, &(&str, &Sink))| {
        db.manifest(json!({
            "consumerGroup": format!("group{index}"), "topic": topic, "maxConcurrency": 256,
            "sink": {"url": sink.url(), "timeoutMs": 600_000},
        }))
    };
    let manifests: Vec<Value> = subscriptions.iter().enumerate().map(manifest).collect();
    WorkerProcess::start(&manifests, &[("mongodb/uri", &db.uri)], |_| {})
}

/// Leaves out the program's own file, which is 50 MiB in a debug build.
#[cfg(target_os = "linux")]
fn peak_megabytes(worker: &WorkerProcess) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", worker.pid())).unwrap();
    let kilobytes = |name| -> usize {
        let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        line.split_whitespace().next().unwrap().parse().unwrap()
    };
    (kilobytes("VmHWM:") - kilobytes("RssFile:")) / 1024
}

#[tokio::test]
async fn the_publish_queue_is_bounded_while_mongodb_blocks_and_callers_give_up() {
    let db = TestDb::new().await;
    let proxy = Proxy::start(&db.uri).await;
    let pulse = Pulse::connect(Options::new(&proxy.uri, GROUP)).await.unwrap();
    pulse.publish("first", &0).await.unwrap();
    proxy.stall_requests(usize::MAX, "insert");
    let event = NewEvent::new(TOPIC, &"x".repeat(MEGABYTE)).unwrap();
    for n in 0..100 {
        let publish = pulse.publish_event(event.clone().id(&format!("e{n}")));
        assert!(timeout(Duration::from_millis(1), publish).await.is_err());
    }
    proxy.resume_requests();
    pulse.close().await;
    // All that was queued has been written now, so this is how much the queue held.
    let queued = db.count("events", doc! {"topic": TOPIC}).await;
    assert!((1..=32).contains(&queued), "{queued} events were queued");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn large_events_fit_in_a_workers_memory_with_one_subscription_or_several() {
    // After a small event, a worker expects small ones and asks for many at a time.
    for (subscriptions, small, large) in [(1, 0, 300), (12, 1, 20)] {
        let db = TestDb::new().await;
        db.publish(0..small).await;
        store_large_events(&db, TOPIC, large).await;
        // A slow sink makes the worker hold as many events as it is willing to.
        let slow = async |_| {
            sleep(Duration::from_secs(1)).await;
            StatusCode::OK
        };
        let sink = Sink::start(slow).await.forgetful();
        let worker = start_worker(&db, &vec![(TOPIC, &sink); subscriptions]);
        db.wait_status("v2-success", (subscriptions * (small as usize + large)) as u64).await;
        let peak = peak_megabytes(&worker);
        println!("{subscriptions} subscriptions: {peak} MiB");
        assert!(peak < 216, "{subscriptions} subscriptions took {peak} MiB");
    }
}

#[tokio::test]
async fn a_subscription_that_holds_large_events_starves_no_other() {
    let db = TestDb::new().await;
    store_large_events(&db, "held", 48).await;
    let stuck = Sink::start(|_| std::future::pending::<StatusCode>()).await;
    // A retry is claimed by another task than a new event is, and both need memory.
    let fails_once = async |request: Request| match request.header("pulse-attempt") {
        "1" if request.header("ce-id").ends_with("-0") => StatusCode::INTERNAL_SERVER_ERROR,
        _ => StatusCode::OK,
    };
    let sink = Sink::start(fails_once).await;
    let _worker = start_worker(&db, &[("held", &stuck), ("large", &sink), (TOPIC, &sink)]);
    stuck.wait_requests(30).await;
    store_large_events(&db, "large", 5).await;
    db.publish(0..200).await;
    db.wait_status("v2-success", 205).await;
    assert!(stuck.requests().len() < 48, "the first subscription was never short of memory");
}
