//! The drain into an HTTP sink, with one condition made harder in each row.

use std::time::Duration;

use serde_json::json;

use crate::{
    consumers::{Backlogs, NODE_BACKLOG, Workers, by_node, rate_row},
    lab::{Lab, payload},
    network::delayed,
    sink::{Behaviour, Sink, self_signed},
    table::Table,
};

/// The backlogs of ours and of the last release.
const COUNTS: [usize; 2] = [250_000, 30_000];

pub async fn payloads(table: &mut Table) {
    for (size, bytes, counts) in
        [("10 kB", 10_000, [50_000, 20_000]), ("1 MB", 1_000_000, [800, 400])]
    {
        let lab = Lab::new().await;
        let fill = async |topic: &str, count| {
            vec![lab.fill_with(topic, count, |n| payload(n, bytes)).await]
        };
        let backlogs = Backlogs::fill_with(counts, fill).await;
        let (work, workers) =
            (format!("Payloads of {size}"), Workers::new(&lab, Sink::accepting()));
        table.add_medians(async || workers.rate_and_memory(&work, &lab, &backlogs).await).await;
    }
}

pub async fn https(table: &mut Table) {
    let (lab, (tls, certificate)) = (Lab::new().await, self_signed());
    let sink = Sink::start(Behaviour { tls: Some(tls), ..Behaviour::default() });
    let mut workers = Workers::new(&lab, sink);
    workers.secret["ca.crt"] = certificate.into();
    workers.spec["sink"]["tlsSecretRef"] = json!({"name": "sink"});
    add_rate(table, "HTTPS", &lab, &workers).await;
}

pub async fn signing(table: &mut Table) {
    let lab = Lab::new().await;
    let mut workers = Workers::new(&lab, Sink::accepting());
    workers.secret["key"] = format!("whsec_{}", "A".repeat(32)).into();
    workers.spec["sink"]["signingSecretRef"] = json!({"name": "sink", "key": "key"});
    add_rate(table, "Signed calls", &lab, &workers).await;
}

pub async fn failures(table: &mut Table) {
    for percent in [1.0, 10.0] {
        let lab = Lab::new().await;
        let sink = Sink::start(Behaviour { failing: percent / 100.0, ..Behaviour::default() });
        let mut workers = Workers::new(&lab, sink);
        (workers.spec["maxRetries"], workers.spec["retryDelayMs"]) = (12.into(), 10.into());
        add_rate(table, &format!("{percent}% of calls failing"), &lab, &workers).await;
    }
}

pub async fn delay(table: &mut Table) {
    let lab = Lab::new().await;
    let backlogs = Backlogs::fill(&lab, COUNTS).await;
    let nodes = lab.fill("node", NODE_BACKLOG).await;
    let uri = delayed(&lab.uri, Duration::from_millis(5)).await;
    let workers = Workers { uri, ..Workers::new(&lab, Sink::accepting()) };
    let run = async || {
        let (mut drains, _) = workers.drain_each(&lab, &backlogs).await;
        drains.extend(by_node(&lab, &workers.uri, &nodes, Some(&workers.sink), json!({})).await);
        [rate_row("5 ms of delay on the way to MongoDB", &drains)]
    };
    table.add_medians(run).await;
}

pub async fn replica_set(table: &mut Table) {
    let lab = Lab::with_own_servers(3).await;
    let workers = Workers::new(&lab, Sink::accepting());
    add_rate(table, "A replica set of three members", &lab, &workers).await;
}

async fn add_rate(table: &mut Table, work: &str, lab: &Lab, workers: &Workers) {
    let backlogs = Backlogs::fill(lab, COUNTS).await;
    table.add_medians(async || [workers.rate(work, lab, &backlogs).await]).await;
}
