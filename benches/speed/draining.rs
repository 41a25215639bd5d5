//! How fast a backlog drains.

use std::{slice, time::Duration};

use axum::http::StatusCode;
use pulse::{Listener, Options, Pulse, Received};
use serde_json::{Value, json};

use crate::{
    contenders, floor,
    lab::{Backlog, GROUP, Lab, PAYLOAD_BYTES},
    network::{delayed, quick_sink, sink},
    table::{Table, medians},
};

pub const OURS: usize = 100_000;
/// Node's rate does not rise with a larger backlog, and this takes it as long.
pub const NODES: usize = 4000;

#[derive(serde::Deserialize)]
#[expect(dead_code, reason = "decoding it is the work")]
struct Payload {
    n: i64,
    text: String,
}

pub fn listener(backlog: &Backlog) -> Listener {
    Listener::new(&backlog.topic).from_earliest().max_concurrency(64)
}

/// A library consumer whose handler does nothing with its typed payload.
pub async fn subscribe(lab: &Lab, listener: Listener) -> Pulse {
    let pulse = Pulse::connect(Options::new(&lab.uri, GROUP)).await.unwrap();
    match listener.settings.batch_size {
        Some(size) => {
            pulse.subscribe_batch(listener, size, async |_: Vec<Received<Payload>>| Ok(())).await
        }
        None => pulse.subscribe(listener, async |_: Received<Payload>| Ok(())).await,
    }
    .unwrap();
    pulse
}

async fn by_library(lab: &Lab, backlog: &Backlog, listener: Listener) -> Option<f64> {
    lab.reset().await;
    let (rate, pulse) =
        tokio::join!(lab.time_drain(slice::from_ref(backlog)), subscribe(lab, listener));
    pulse.close().await;
    Some(rate)
}

/// The rate, and the worker's peak memory.
pub async fn by_worker(
    lab: &Lab,
    uri: &str,
    backlogs: &[Backlog],
    spec: &Value,
) -> [Option<f64>; 2] {
    lab.reset().await;
    let topics: Vec<_> = backlogs.iter().map(|backlog| backlog.topic.as_str()).collect();
    let worker = contenders::worker(uri, &topics, spec);
    [Some(lab.time_drain(backlogs).await), Some(worker.peak_megabytes())]
}

pub async fn by_node(lab: &Lab, uri: &str, backlog: &Backlog, job: Value) -> Option<f64> {
    lab.reset().await;
    let _node = contenders::node(uri, &backlog.topic, &job)?;
    Some(lab.time_drain(slice::from_ref(backlog)).await)
}

pub fn to_sink(url: &str) -> Value {
    json!({"sink": {"url": url}, "maxConcurrency": 64})
}

pub async fn prepare(ours: usize, nodes: usize) -> (Lab, [Backlog; 1], Backlog) {
    let lab = Lab::new().await;
    let (ours, nodes) = (
        lab.fill("ours", ours, PAYLOAD_BYTES).await,
        lab.fill("nodes", nodes, PAYLOAD_BYTES).await,
    );
    (lab, [ours], nodes)
}

pub async fn http(table: &mut Table) {
    let ((lab, ours, nodes), url) = (prepare(OURS, NODES).await, quick_sink().await);
    let run = async || {
        let [rate, _] = by_worker(&lab, &lab.uri, &ours, &to_sink(&url)).await;
        [rate, by_node(&lab, &lab.uri, &nodes, json!({"sinkUrl": url})).await, None]
    };
    table.row("Drain into an HTTP sink, 64 calls in flight", "events/s", medians(run).await);
}

pub async fn library(table: &mut Table) {
    let (lab, [ours], nodes) = prepare(OURS, NODES).await;
    let run = async || {
        [
            by_library(&lab, &ours, listener(&ours)).await,
            by_node(&lab, &lab.uri, &nodes, json!({})).await,
            Some(floor::deliveries(&lab, OURS).await),
        ]
    };
    table.row("Drain into a library handler", "events/s", medians(run).await);
}

/// The search for Node's best settings. Its rate is in the first column.
pub async fn node_settings(table: &mut Table) {
    let (lab, _, nodes) = prepare(0, NODES).await;
    for (replicas, workers, pool) in [
        (1, 4, 1),
        (1, 64, 16),
        (1, 64, 64),
        (2, 32, 8),
        (4, 16, 1),
        (4, 16, 4),
        (4, 16, 16),
        (8, 8, 8),
        (16, 4, 4),
    ] {
        let settings = json!({"replicas": replicas, "workerCount": workers, "maxPoolSize": pool, "pollIntervalMs": 50});
        let [rate] =
            medians(
                async || [by_node(&lab, &lab.uri, &nodes, json!({"settings": settings})).await],
            )
            .await;
        table.alone(&format!("Node Pulse with {settings}"), "events/s", rate);
    }
}

pub async fn batches(table: &mut Table) {
    let (lab, [ours], nodes) = prepare(3 * OURS, OURS / 2).await;
    let mut listener = listener(&ours);
    listener.settings.batch_size = Some(100);
    let run = async || {
        [
            by_library(&lab, &ours, listener.clone()).await,
            by_node(&lab, &lab.uri, &nodes, json!({"batchSize": 100})).await,
            None,
        ]
    };
    table.row("Batches of 100, library handler", "events/s", medians(run).await);
}

pub async fn keys(table: &mut Table) {
    let (lab, [ours], nodes) = prepare(OURS / 5, NODES).await;
    let few = lab.fill("few", 1000, PAYLOAD_BYTES).await;
    let by_key = listener(&ours).ordering_key("data.key".parse().unwrap());
    let [keyed, node, ordered] = medians(async || {
        [
            by_library(&lab, &ours, by_key.clone()).await,
            by_node(&lab, &lab.uri, &nodes, json!({})).await,
            by_library(&lab, &few, listener(&few).ordered(true)).await,
        ]
    })
    .await;
    table.row("`orderingKey`, 64 keys (Node: unordered)", "events/s", [keyed, node, None]);
    table.alone("`ordered`", "events/s", ordered);
}

pub async fn replicas(table: &mut Table) {
    let (lab, many, few) = prepare(12_000, 2000).await;
    let spec = json!({"sink": {"url": sink(Duration::from_millis(50), |_| StatusCode::OK).await}});
    let [one, four] = medians(async || {
        let [one, _] = by_worker(&lab, &lab.uri, slice::from_ref(&few), &spec).await;
        lab.reset().await;
        let _workers = [(); 4].map(|()| contenders::worker(&lab.uri, &["ours"], &spec));
        [one, Some(lab.time_drain(&many).await)]
    })
    .await;
    table.alone("Handlers that take 50 ms, 1 replica of 16 calls", "events/s", one);
    table.alone("The same, 4 replicas", "events/s", four);
}

pub async fn payloads(table: &mut Table) {
    let spec = to_sink(&quick_sink().await);
    for (name, bytes, count) in
        [("100 B", 100, OURS / 2), ("10 kB", 10_000, 20_000), ("1 MB", 1_000_000, 400)]
    {
        let lab = Lab::new().await;
        let backlog = [lab.fill("ours", count, bytes).await];
        let [rate, memory] =
            medians(async || by_worker(&lab, &lab.uri, &backlog, &spec).await).await;
        table.alone(&format!("Payloads of {name}, HTTP"), "events/s", rate);
        table.alone("The worker's peak memory", "MB", memory);
    }
}

pub async fn topics(table: &mut Table) {
    let (lab, spec) = (Lab::new().await, json!({"sink": {"url": quick_sink().await}}));
    let mut backlogs = Vec::new();
    for topic in 0..200 {
        backlogs.push(lab.fill(&format!("topic-{topic}"), 300, PAYLOAD_BYTES).await);
    }
    let [rate, memory] = medians(async || by_worker(&lab, &lab.uri, &backlogs, &spec).await).await;
    table.alone("200 topics of 300 events in one worker, HTTP", "events/s", rate);
    table.alone("The worker's peak memory", "MB", memory);
}

pub async fn trouble(table: &mut Table) {
    let (lab, ours, nodes) = prepare(OURS / 2, NODES / 2).await;
    let flaky =
        |_| if fastrand::u8(..10) == 0 { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK };
    let mut retrying = to_sink(&sink(Duration::ZERO, flaky).await);
    (retrying["maxRetries"], retrying["retryDelayMs"]) = (12.into(), 10.into());
    let (far, url) = (delayed(&lab.uri, Duration::from_millis(5)).await, quick_sink().await);
    let [failing, distant, node] = medians(async || {
        [
            by_worker(&lab, &lab.uri, &ours, &retrying).await[0],
            by_worker(&lab, &far, &ours, &to_sink(&url)).await[0],
            by_node(&lab, &far, &nodes, json!({"sinkUrl": url})).await,
        ]
    })
    .await;
    table.alone("10% of calls failing, HTTP", "events/s", failing);
    table.row("5 ms of delay on the way to MongoDB, HTTP", "events/s", [distant, node, None]);
}
