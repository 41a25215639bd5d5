//! `make bench`: this crate beside other queues, its last release, Node Pulse and MongoDB's bare writes.
//!
//! Arguments pick scenarios by name. docs/contributing.md lists the environment variables.

mod commands;
mod conditions;
mod consumers;
mod contenders;
mod draining;
mod floor;
mod footprint;
mod http;
mod knobs;
mod lab;
mod latency;
mod network;
mod plot;
mod publishing;
mod quiet;
mod rivals;
mod sink;
mod steady;
#[expect(dead_code, unused_imports, reason = "the benchmark needs only the servers and the waits")]
#[path = "../../tests/mongodb/support/mod.rs"]
mod support;
mod table;
mod traffic;

use std::time::Instant;

use futures::{FutureExt, future::LocalBoxFuture};
use table::Table;

type Scenario = for<'a> fn(&'a mut Table) -> LocalBoxFuture<'a, ()>;

/// These run only when an argument names them.
const ON_REQUEST: [&str; 2] = ["million", "node-settings"];
const SCENARIOS: [(&str, Scenario); 23] = [
    ("http", |table| draining::http(table).boxed_local()),
    ("library", |table| draining::library(table).boxed_local()),
    ("sink", |table| draining::sink_alone(table).boxed_local()),
    ("keys", |table| draining::keys(table).boxed_local()),
    ("replicas", |table| draining::replicas(table).boxed_local()),
    ("publish", |table| publishing::library(table).boxed_local()),
    ("gateway", |table| publishing::gateway(table).boxed_local()),
    ("latency", |table| latency::latency(table).boxed_local()),
    ("https", |table| conditions::https(table).boxed_local()),
    ("signing", |table| conditions::signing(table).boxed_local()),
    ("failures", |table| conditions::failures(table).boxed_local()),
    ("delay", |table| conditions::delay(table).boxed_local()),
    ("replica-set", |table| conditions::replica_set(table).boxed_local()),
    ("million", |table| footprint::million(table).boxed_local()),
    ("node-settings", |table| draining::node_settings(table).boxed_local()),
    // The consumers of these two stay idle for three minutes, until their cleanup. That takes a little
    // CPU from the later scenarios, so none of those has a target for its rate.
    ("steady", |table| steady::steady(table).boxed_local()),
    ("cpu", |table| footprint::cpu(table).boxed_local()),
    ("topics", |table| draining::topics(table).boxed_local()),
    ("payloads", |table| conditions::payloads(table).boxed_local()),
    ("batches", |table| draining::batches(table).boxed_local()),
    ("bulk", |table| commands::in_bulk(table).boxed_local()),
    ("idle", |table| footprint::idle(table).boxed_local()),
    ("quiet", |table| quiet::quiet(table).boxed_local()),
];

#[tokio::main]
async fn main() {
    let wanted: Vec<_> = std::env::args().skip(1).filter(|arg| arg != "--bench").collect();
    let names = SCENARIOS.map(|(name, _)| name);
    assert!(wanted.iter().all(|it| names.contains(&it.as_str())), "the scenarios are {names:?}");
    print_notes();
    let (mut table, mut times) = (Table::start(), Vec::new());
    for (name, scenario) in SCENARIOS {
        if wanted.is_empty() && !ON_REQUEST.contains(&name) || wanted.iter().any(|it| it == name) {
            let began = Instant::now();
            scenario(&mut table).await;
            times.push(format!("{name} {}", began.elapsed().as_secs()));
        }
    }
    let plotted = table.finish().await;
    println!("\nSeconds for each scenario, without the wait for cleanup: {}.", times.join(", "));
    if let Some(path) = knobs::plot() {
        assert!(!plotted.is_empty(), "BENCH_PLOT needs the scenario `http` or `library`");
        std::fs::write(path, plot::svg(plotted)).unwrap();
    }
}

/// Says how this run differs from a full one.
fn print_notes() {
    if cfg!(debug_assertions) {
        println!("This is a debug build, so its figures say nothing about speed.\n");
    }
    if let Some(scale) = knobs::scale() {
        println!("BENCH_SCALE is set: each number of events is {scale} times the usual one.\n");
    }
    if knobs::is_quick() {
        return println!("LEFT OUT: every other contender, because BENCH_QUICK is set.\n");
    }
    for (variable, contender) in [
        (knobs::RIVALS, "NATS JetStream, graphile-worker and BullMQ"),
        (knobs::RELEASE_BINARY, "the last release"),
        (knobs::NODE_MODULE, contenders::NODE),
    ] {
        if knobs::contender(variable).is_none() {
            println!("LEFT OUT: {contender}, because {variable} is not set.\n");
        }
    }
}
