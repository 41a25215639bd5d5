//! What a steady 200 events a second to five consumer groups costs MongoDB.
//!
//! Each program has a mongod of its own, so that it can wait for its cleanup while others run.

use std::time::{Duration, Instant};

use bson::{Document, Timestamp, doc};
use futures::{TryStreamExt, future::join_all};
use serde_json::json;
use tokio::time::sleep;

use crate::{
    contenders::Binary,
    knobs::{self, scaled},
    lab::{Lab, micros_each},
    table::{Row, Table},
    traffic::{self, TOPIC, Traffic},
};

const PER_SECOND: f64 = 200.0;
const GROUPS: usize = 5;
const EVENTS: usize = 4000;

/// While the events are published.
struct Load {
    cpu_percent: f64,
    millis_to_sink: f64,
    /// For each delivery.
    oplog_bytes: f64,
}

/// For each delivery, from the first publish until the cleanup has ended.
struct Cost {
    oplog_bytes: f64,
    cpu_micros: f64,
}

pub async fn steady(table: &mut Table) {
    let (count, mut results, mut costs) = (scaled(EVENTS), Vec::new(), Vec::new());
    let deliveries = count * GROUPS;
    let alone = Lab::with_own_servers(1).await;
    let (_, publishes_alone) =
        with_cpu_percent(&alone, traffic::publish(&alone, PER_SECOND, count.div_ceil(4))).await;
    drop(alone);

    for binary in Binary::all() {
        let (lab, mut traffic) = (Lab::with_own_servers(1).await, Traffic::new(GROUPS));
        let workers: [_; GROUPS] = std::array::from_fn(|group| {
            let spec = json!({"consumerGroup": format!("group-{group}"), "sink": {"url": traffic.sink.url}});
            binary.worker(&lab.uri, &[TOPIC], &spec)
        });
        traffic.wait_for_consumers(&lab).await;
        let (oplog_start, cpu_before) = (newest_oplog_entry(&lab).await, lab.cpu_time().await);
        let (latency, cpu_percent) =
            with_cpu_percent(&lab, traffic.run(&lab, PER_SECOND, count)).await;
        // The last outcomes are stored within this time.
        sleep(Duration::from_secs(1)).await;
        let cpu_of_load = lab.cpu_time().await - cpu_before;
        let oplog_bytes = oplog_bytes_after(&lab, oplog_start).await / deliveries as f64;
        results.push((
            binary.name,
            Load { cpu_percent, millis_to_sink: latency.to_sink, oplog_bytes },
        ));
        if knobs::is_quick() {
            continue;
        }
        costs.push(tokio::spawn(async move {
            // Our own read of the oplog is left out.
            let cpu_before = lab.cpu_time().await;
            lab.wait_for_cleanup().await;
            let cpu = cpu_of_load + lab.cpu_time().await - cpu_before;
            let cpu_micros = micros_each(cpu, deliveries);
            drop((workers, traffic));
            let oplog_bytes = oplog_bytes_after(&lab, oplog_start).await / deliveries as f64;
            (binary.name, Cost { oplog_bytes, cpu_micros })
        }));
    }

    let work = "A steady 200 events/s to five groups: mongod's CPU";
    let cpu = Row::of(work, "% of a core", &results, |load| load.cpu_percent);
    table.add(cpu.beside("The publishes alone", publishes_alone));
    let work = "From a publish to the sink meanwhile, p50";
    table.add(Row::of(work, "ms", &results, |load| load.millis_to_sink));
    table.add(Row::of("Oplog for each delivery meanwhile", "bytes", &results, |load| {
        load.oplog_bytes
    }));
    if knobs::is_quick() {
        return;
    }
    table.add_later(async {
        let costs: Vec<_> = join_all(costs).await.into_iter().map(Result::unwrap).collect();
        let oplog = "The steady load and its cleanup: oplog for each delivery";
        let cpu = "The same: mongod's CPU for each delivery, with the publishes and the wait";
        vec![
            Row::of(oplog, "bytes", &costs, |cost| cost.oplog_bytes),
            Row::of(cpu, "µs", &costs, |cost| cost.cpu_micros),
        ]
    });
}

/// The result of `work`, and the percentage of a core that mongod used meanwhile.
async fn with_cpu_percent<T>(lab: &Lab, work: impl Future<Output = T>) -> (T, f64) {
    let (before, began) = (lab.cpu_time().await, Instant::now());
    let result = work.await;
    (result, (lab.cpu_time().await - before).div_duration_f64(began.elapsed()) * 100.0)
}

fn oplog(lab: &Lab) -> mongodb::Collection<Document> {
    lab.db.client().database("local").collection("oplog.rs")
}

async fn newest_oplog_entry(lab: &Lab) -> Timestamp {
    let newest = oplog(lab).find_one(doc! {}).sort(doc! {"$natural": -1}).await.unwrap();
    newest.unwrap().get_timestamp("ts").unwrap()
}

/// The size of all entries after `start`, except those that insert events.
async fn oplog_bytes_after(lab: &Lab, start: Timestamp) -> f64 {
    let insert = doc! {"op": "i", "ns": lab.collection("events").namespace().to_string()};
    // MongoDB logs an insert of several documents as one `applyOps` entry.
    let inserts = doc! {"o.applyOps": {"$elemMatch": &insert}};
    let pipeline = [
        doc! {"$match": {"ts": {"$gt": start}, "$nor": [insert, inserts]}},
        doc! {"$group": {"_id": null, "bytes": {"$sum": {"$toDouble": {"$bsonSize": "$$ROOT"}}}}},
    ];
    let total = oplog(lab).aggregate(pipeline).await.unwrap().try_next().await.unwrap();
    total.unwrap().get_f64("bytes").unwrap()
}
