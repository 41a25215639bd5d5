//! How fast a backlog drains, by the kind of consumer.

use std::time::Duration;

use serde_json::json;

use crate::{
    consumers::{Backlogs, Drains, NODE_BACKLOG, Workers, by_library, by_node, rate_row},
    contenders::{listener, merged},
    floor,
    http::post_repeatedly,
    knobs::{self, scaled},
    lab::{CALLS, KEYS, Lab, PAYLOAD_BYTES, payload},
    publishing, rivals,
    sink::{Behaviour, Sink},
    table::{RATE, Row, Table},
};

/// The drains that are compared with the rivals run this often, and all others once.
const RUNS_BESIDE_RIVALS: usize = 3;

fn cpu_row(drains: &Drains) -> Row {
    Row::of("The store's CPU for each event meanwhile", "µs", drains, |drain| drain.store_micros)
}

pub async fn http(table: &mut Table) {
    let lab = Lab::new().await;
    let backlogs = Backlogs::fill(&lab, [500_000, 40_000]).await;
    let nodes = lab.fill("node", NODE_BACKLOG).await;
    let workers = Workers::new(&lab, Sink::accepting());
    let sink = &workers.sink;
    let run = async || {
        let (mut drains, memory) = workers.drain_each(&lab, &backlogs).await;
        drains.extend(by_node(&lab, &lab.uri, &nodes, Some(sink), json!({})).await);
        drains.extend(rivals::drain_each(true));
        let rate = rate_row("Drain into an HTTP sink, 64 calls in flight", &drains);
        [rate.plotted(), cpu_row(&drains), memory]
    };
    table.add_medians_of(RUNS_BESIDE_RIVALS, run).await;
}

pub async fn library(table: &mut Table) {
    let lab = Lab::new().await;
    let (ours, nodes) = (lab.fill("ours", 1_000_000).await, lab.fill("node", NODE_BACKLOG).await);
    let run = async || {
        let mut drains = by_library(&lab, &ours, listener("ours")).await;
        drains.extend(by_node(&lab, &lab.uri, &nodes, None, json!({})).await);
        drains.extend(rivals::drain_each(false));
        [rate_row("Drain into a library handler", &drains).plotted(), cpu_row(&drains)]
    };
    table.add_medians_of(RUNS_BESIDE_RIVALS, run).await;
}

/// The most that a drain into the sink could reach on this machine.
pub async fn sink_alone(table: &mut Table) {
    let (sink, each) = (Sink::accepting(), scaled(5000));
    let run = async || {
        let rate = publishing::rate(CALLS, each, || post_repeatedly(sink.address, "/", each)).await;
        [Row::new("The sink alone, called by 64 bare connections", RATE, rate)]
    };
    table.add_medians(run).await;
}

/// The search for Node's best settings. Its rate is in the first column.
pub async fn node_settings(table: &mut Table) {
    knobs::contender(knobs::NODE_MODULE).expect("this scenario needs Node Pulse");
    let lab = Lab::new().await;
    let nodes = lab.fill("node", NODE_BACKLOG).await;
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
        let run = async || {
            let drains = by_node(&lab, &lab.uri, &nodes, None, json!({"settings": settings})).await;
            [rate_row(&format!("Node Pulse with {settings}"), &drains)]
        };
        table.add_medians(run).await;
    }
}

pub async fn batches(table: &mut Table) {
    let lab = Lab::new().await;
    let (ours, nodes) = (lab.fill("ours", 500_000).await, lab.fill("node", 30_000).await);
    let mut listener = listener("ours");
    listener.settings.batch_size = Some(100);
    let run = async || {
        let mut drains = by_library(&lab, &ours, listener.clone()).await;
        drains.extend(by_node(&lab, &lab.uri, &nodes, None, json!({"batchSize": 100})).await);
        [rate_row("Batches of 100, library handler", &drains)]
    };
    table.add_medians(run).await;
}

pub async fn keys(table: &mut Table) {
    let lab = Lab::new().await;
    let random_key =
        |n| merged(payload(n, PAYLOAD_BYTES), &json!({"key": fastrand::usize(..KEYS)}));
    let by_key = |topic| listener(topic).ordering_key("data.key".parse().unwrap());
    let ordered = lab.fill("ordered", 4000).await;
    let rotating = lab.fill("rotating", 80_000).await;
    let random = lab.fill_with("random", 80_000, random_key).await;
    let run = async || {
        let writes = floor::inserts(&lab, 1, scaled(3000)).await;
        let row = async |work, backlog, listener| {
            let drains = by_library(&lab, backlog, listener).await;
            rate_row(work, &drains).beside("Lone majority writes", writes)
        };
        [
            row("`ordered`", &ordered, listener("ordered").ordered(true)).await,
            row("`orderingKey`, 50 keys in rotation", &rotating, by_key("rotating")).await,
            row("`orderingKey`, 50 keys at random", &random, by_key("random")).await,
        ]
    };
    table.add_medians(run).await;
}

pub async fn replicas(table: &mut Table) {
    const CALL_TIME: Duration = Duration::from_millis(50);
    const REPLICAS: usize = 4;
    const CALLS_EACH: usize = 256;
    let lab = Lab::new().await;
    let backlogs = Backlogs::fill(&lab, [150_000, 60_000]).await;
    let sink = Sink::start(Behaviour { delay: CALL_TIME, ..Behaviour::default() });
    let mut workers = Workers { replicas: REPLICAS, ..Workers::new(&lab, sink) };
    workers.spec["maxConcurrency"] = CALLS_EACH.into();
    let work = "Four replicas of 256 calls, handlers that take 50 ms";
    let ideal = (REPLICAS * CALLS_EACH) as f64 / CALL_TIME.as_secs_f64();
    let run = async || [workers.rate(work, &lab, &backlogs).await.beside("The ideal", ideal)];
    table.add_medians(run).await;
}

pub async fn topics(table: &mut Table) {
    let lab = Lab::new().await;
    let fill = async |prefix: &str, count| {
        let mut backlogs = Vec::new();
        for topic in 0..200 {
            backlogs.push(lab.fill(&format!("{prefix}-{topic}"), count).await);
        }
        backlogs
    };
    // A topic's first events cost more than its later ones, so both programs get the same number.
    let backlogs = Backlogs::fill_with([500; 2], fill).await;
    let mut workers = Workers::new(&lab, Sink::accepting());
    workers.spec["maxConcurrency"] = 16.into();
    let work = "200 topics of 500 events in one worker, 16 calls each";
    table.add_medians(async || workers.rate_and_memory(work, &lab, &backlogs).await).await;
}
