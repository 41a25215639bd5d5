//! What it costs: memory, commands, and MongoDB's CPU.

use std::{slice, time::Duration};

use bson::doc;
use pulse::{model::SubscriptionKey, store::BACKLOG_COUNT_LIMIT};
use serde_json::json;
use tokio::time::sleep;

use crate::{
    contenders::{self, Process},
    draining::{NODES, OURS, by_worker, listener, prepare, subscribe, to_sink},
    lab::{GROUP, Lab, PAYLOAD_BYTES},
    network::quick_sink,
    table::{Table, medians},
};

/// Commands a second, and mongod's CPU in percent.
async fn load(lab: &Lab) -> [f64; 2] {
    const WINDOW: Duration = Duration::from_secs(20);
    let before = lab.server_load().await;
    sleep(WINDOW).await;
    let after = lab.server_load().await;
    let cpu = (after.0 - before.0).div_duration_f64(WINDOW) * 100.0;
    [(after.1 - before.1) / WINDOW.as_secs_f64(), cpu]
}

/// Commands a second (its driver's heartbeats too), memory, and mongod's CPU in percent.
async fn idle_load(lab: &Lab, start: impl FnOnce() -> Option<Process>) -> [Option<f64>; 3] {
    let [our_own, _] = load(lab).await;
    let Some(process) = start() else { return [None; 3] };
    sleep(Duration::from_secs(4)).await;
    let [commands, cpu] = load(lab).await;
    [commands - our_own, process.peak_megabytes(), cpu].map(Some)
}

pub async fn idle(table: &mut Table) {
    let (lab, spec) = (Lab::new().await, json!({"sink": {"url": quick_sink().await}}));
    let worker = || Some(contenders::worker(&lab.uri, &["idle"], &spec));
    let ours = idle_load(&lab, worker).await;
    lab.reset().await;
    let node = idle_load(&lab, || {
        contenders::node(&lab.uri, "idle", &json!({"settings": {"replicas": 1}}))
    })
    .await;
    table.row(
        "An idle worker (Node: its default 3 s polls)",
        "commands/s",
        [ours[0], node[0], None],
    );
    table.row("Its memory", "MB", [ours[1], node[1], None]);
    table.alone("mongod's CPU meanwhile", "% of a core", ours[2]);

    lab.reset().await;
    let pending = |n| {
        let due = bson::DateTime::from_millis(0);
        doc! {"consumerGroup": GROUP, "topic": "huge", "eventId": format!("{n}"), "status": "v2-pending", "nextAttemptAt": due}
    };
    lab.collection("deliveries").insert_many((0..2 * OURS).map(pending)).await.unwrap();
    lab.admin(doc! {"fsync": 1}).await;
    let beside = idle_load(&lab, worker).await;
    table.alone("The same beside a sibling topic with 200,000 pending", "% of a core", beside[2]);
}

/// One run, since ours waits out the 120 s lag and the cleanup after it.
pub async fn cpu(table: &mut Table) {
    let (lab, ours, nodes) = prepare(3 * OURS, NODES).await;
    let per_event = async |before: Duration, count| {
        (lab.server_load().await.0 - before).as_secs_f64() * 1e6 / count as f64
    };
    lab.reset().await;
    let before = lab.server_load().await.0;
    let pulse = subscribe(&lab, listener(&ours[0])).await;
    lab.time_drain(&ours).await;
    let draining = per_event(before, ours[0].count).await;
    while lab.collection("deliveries").estimated_document_count().await.unwrap() > 0 {
        sleep(Duration::from_secs(1)).await;
    }
    let whole = per_event(before, ours[0].count).await;
    pulse.close().await;

    lab.reset().await;
    let (before, mut node) = (lab.server_load().await.0, None);
    if let Some(_running) = contenders::node(&lab.uri, &nodes.topic, &json!({})) {
        lab.time_drain(slice::from_ref(&nodes)).await;
        node = Some(per_event(before, nodes.count).await);
    }
    table.row("mongod's CPU for each event while draining", "µs", [Some(draining), node, None]);
    table.row(
        "With our sweeps and cleanup (Node: without its cleanup)",
        "µs",
        [Some(whole), node, None],
    );
}

/// One run of each drain.
pub async fn million(table: &mut Table) {
    let ((lab, [million], small), spec) =
        (prepare(1_000_000, OURS).await, to_sink(&quick_sink().await));
    let [before, _] = by_worker(&lab, &lab.uri, slice::from_ref(&small), &spec).await;

    let store = lab.pulse.store();
    let key = SubscriptionKey::new(GROUP, &million.topic);
    let subscription =
        store.declare_subscription(&key, &listener(&million).settings).await.unwrap();
    let [status] = medians(async || {
        let before = lab.server_load().await.0;
        store.backlog(&subscription, BACKLOG_COUNT_LIMIT).await.unwrap();
        [Some((lab.server_load().await.0 - before).as_secs_f64() / 5.0 * 100.0)]
    })
    .await;

    let [rate, memory] = by_worker(&lab, &lab.uri, slice::from_ref(&million), &spec).await;
    let more = [lab.fill("more", OURS, PAYLOAD_BYTES).await];
    let worker = contenders::worker(&lab.uri, &["more"], &spec);
    let retained = lab.time_drain(&more).await;
    drop(worker);
    table.alone("A worker behind 100,000 events, HTTP", "events/s", before);
    table.alone("Behind 1,000,000", "events/s", rate);
    table.alone("Its peak memory", "MB", memory);
    table.alone("Behind 100,000, with a million deliveries retained", "events/s", retained);
    table.alone("Status of a backlog of 1,000,000, every 5 s", "% of a core", status);

    crate::commands::on_a_million(table, &lab).await;
}
